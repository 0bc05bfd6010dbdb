"""SIGKILL CPU runs at random moments, resume them, and compare with an unbroken run bit for bit.

python -m benchmarks.kills --kills 20
"""

import contextlib
import importlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch.distributed as dist
import tyro

from plumbing import launch

_SCRIPTS = ("sft", "reward", "dpo", "ppo", "grpo")
# Each attempt forks from a server that has paid for the imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([*_SCRIPTS, "transformers.models.llama.modeling_llama", "torch._dynamo"])


def _rank(script: str, argv: list[str], rank: int, ranks: int, store: str) -> None:
    os.environ["RANK"] = str(rank)
    with open(store + ".log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    module = importlib.import_module(script)
    module.main(launch.parse(module.Args, argv))


def _start(script: str, argv: list[str], ranks: int, folder: Path) -> Sequence[BaseProcess]:
    store = str(Path(tempfile.mkdtemp(dir=folder), "store"))
    processes = [_CONTEXT.Process(target=_rank, args=(script, argv, rank, ranks, store)) for rank in range(ranks)]
    for process in processes:
        process.start()
    return processes


def _finish(processes: Sequence[BaseProcess]) -> None:
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a run that was not killed failed")


def _place(out: Path, since: float) -> str:
    """Say where a run is, by the folders that it has written to. Those left by an earlier kill do not count."""
    for place, name in (("finished", "model"), ("export", "model.partial"), ("save", "checkpoints/partial")):
        with contextlib.suppress(FileNotFoundError):
            if (out / name).stat().st_ctime > since:
                return place
    return "elsewhere"


def _kill(processes: Sequence[BaseProcess], out: Path, aim: str, delay: float, rng: random.Random) -> str:
    """Kill one rank, then the rest as torchrun would. Return where the run was."""
    since = time.time()
    time.sleep(delay)
    while any(process.is_alive() for process in processes) and aim not in ("any", _place(out, since)):
        time.sleep(0.0005)
    for process in rng.sample(processes, len(processes)):
        process.kill()
    for process in processes:
        process.join()
    exit_codes = [process.exitcode or 0 for process in processes]  # That of a killed process is negative.
    if max(exit_codes) > 0 and min(exit_codes) >= 0:
        raise RuntimeError("a resumed run failed by itself")
    return _place(out, since)


def main(kills: int = 20, ranks: int = 2, seed: int = 0) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TESTS_PYTHON": sys.executable}
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))
    helpers = importlib.import_module("helpers")
    rng = random.Random(seed)
    print("| Script | Kills survived | In a save | In the export |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = helpers.write_rows(folder / "pairs.jsonl", helpers.make_pairs(30))
        flags = dict(model=helpers.make_model(folder / "lm"), data=data, batch_size=4, max_steps=8, lr=1e-3)
        judge = helpers.make_model(folder / "judge", classifier=True, num_labels=1)
        sampling = dict(reward=judge, max_new_tokens=8, ppo_epochs=1)
        own = {"ppo": sampling | dict(kl_target=1, critic="separate"), "grpo": sampling | dict(group_size=2)}
        for script in _SCRIPTS:
            argv = helpers.argv(flags | dict(save_every=1, eval_every=3) | own.get(script, {}))
            unbroken = folder / script
            started = time.monotonic()
            _finish(_start(script, [*argv, "--out", str(unbroken)], ranks, folder))
            seconds = min(time.monotonic() - started, 3)
            places = Counter[str]()
            while places.total() < kills:
                out = Path(tempfile.mkdtemp(dir=folder))
                for aim in ("any", "save", "any", "save", "export")[: kills - places.total()]:
                    processes = _start(script, [*argv, "--out", str(out)], ranks, folder)
                    delay = rng.uniform(0, seconds / 2)
                    place = _kill(processes, out, aim, 0 if aim == "export" else delay, rng)
                    if place == "finished":
                        break
                    places[place] += 1
                _finish(_start(script, [*argv, "--out", str(out)], ranks, folder))
                helpers.assert_same_run(unbroken, out, 0)
            print(f"| {script} | {places.total()} | {places['save']} | {places['export']} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
