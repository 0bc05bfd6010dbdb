"""Our speed and memory beside tuned TRL's on the same work, on a CPU. On a GPU, use gpu.py.

    python -m benchmarks.speed --data pairs.jsonl

For each stage it searches for TRL's best setting, and then times us and that setting in turn.
"""

import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
import tyro

from benchmarks.jobs import SHAPES, Job, Row, make_random_model, table
from plumbing import data, launch
from plumbing.chat import tokenizers
from plumbing.chat.templates import ChatFormat

_Stage = Literal["sft", "reward", "dpo", "ppo", "grpo", "grpo-tool"]
_ROOT = Path(__file__).parent.parent
_WORKERS = {"ours": "speed_ours", "checks": "gpu_exactness", "trl": "speed_trl", "trl-1.12": "speed_trl"}
_SWITCHES = {"sft": "full-logits", "dpo": "live-reference"}
_CLUSTER = 4  # rows of nearly one length


@dataclass(frozen=True)
class Args:
    data: str | None = None  # Preference pairs. By default, made-up rows as long as HH-RLHF's.
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Or hybrid-100M, a random model of Qwen3.5's kind.
    stages: tuple[_Stage, ...] = ("sft", "reward", "dpo", "ppo", "grpo", "grpo-tool")  # The last has ten turns.
    batch_size: int = 8  # Rows in the timed step. GRPO has twice as many episodes, or as many with the tool.
    repeats: int = 3
    setting: str | None = None  # TRL's, in place of a search: SIDE/MICRO_BATCH[+SWITCH], such as trl-1.12/4.
    out: Path = Path("runs/speed")  # For the models and the workers' log.


def interpreter(side: str) -> str:
    """`trl` is the installed version. 1.12, the last with PPO, gets an environment of its own."""
    folder = _ROOT / ".venv-trl-1.12"
    if side == "trl-1.12" and not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = ["torch==2.13.0", "trl==1.12.*", "transformers==5.27.1", "requests"]
        subprocess.run([folder / "bin/pip", "install", "-q", *packages], check=True)
        (folder / "ready").touch()
    return str(folder / "bin/python") if side == "trl-1.12" else sys.executable


class Bench:
    """Runs jobs in one worker for each side."""

    def __init__(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.out, self._workers = out.resolve(), dict[str, Any]()

    def measure(self, side: str, job: Job) -> Any:
        """None if the job failed."""
        if side not in self._workers:
            command = [interpreter(side), "-m", f"benchmarks.{_WORKERS[side]}"]
            environment = os.environ | {"THP_MEM_ALLOC_ENABLE": "1", "TOKENIZERS_PARALLELISM": "false"}
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            with (self.out / "workers.log").open("a") as log:
                self._workers[side] = subprocess.Popen(command, stderr=log, cwd=_ROOT, env=environment, **pipes)
        path, result, worker = self.out / "job.json", self.out / "job.result", self._workers[side]
        path.write_text(json.dumps(asdict(job)))
        result.unlink(missing_ok=True)
        print(path, file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            self._workers.pop(side).wait()
        found = json.loads(result.read_text()) if result.exists() else None
        said = f"{found['seconds']:.2f} s" if found else f"FAILED, see {self.out / 'workers.log'}"
        print(f"{job.stage}, {side}" + f"/{job.micro}" * ("trl" in side), *job.options, said, file=sys.stderr)
        return found

    def peer(self, setting: str, job: Job) -> Any:
        """TRL gets the rows sorted by length, which is length grouping at its best."""
        head, *options = setting.split("+")
        (side, micro), batches = head.split("/"), [sorted(batch, key=_width) for batch in job.batches]
        return self.measure(side, replace(job, batches=batches, micro=min(int(micro), job.sequences), options=options))


def _width(row: Row) -> int:
    return len(row["prompt"]) + max(map(len, row["answers"]), default=0)


def tokens(row: Row) -> int:
    return len(row["prompt"]) + sum(map(len, row["answers"]))


def _made_up_pairs(tokenizer: Any) -> str:
    """JSONL with log-normal lengths: medians of about 110 tokens in a prompt and 50 in an answer."""
    rng = random.Random(0)
    words = [tokenizer.decode([i]).strip() for i in range(min(len(tokenizer), 5000))]
    words = [w for w in words if w.isalnum() and len(tokenizer.encode(" " + w, add_special_tokens=False)) == 1]

    def text(median: int) -> str:
        return "".join(" " + w for w in rng.choices(words, k=1 + int(median * rng.lognormvariate(0, 0.8))))

    rows = ({"prompt": text(110), "chosen": text(55), "rejected": text(45)} for _ in range(1000))
    return "".join(json.dumps(row) + "\n" for row in rows)


def _all_rows(args: Args, model: str, stage: str) -> list[Row]:
    """The data as our scripts tokenise it, without the rows that are too long."""
    answers, limit = {"sft": (1, 512), "reward": (2, 512), "dpo": (2, 512)}.get(stage, (0, 256))
    tokenizer, source = tokenizers.load(model), args.data or str(args.out / "made-up.jsonl")
    if not args.data:
        Path(source).write_text(_made_up_pairs(tokenizer))
    inputs = data.DataArgs((source,), eval_fraction=0, max_length=limit)
    dataset, _ = data.load(inputs, ChatFormat(tokenizer), limit, 0, answers)
    return [
        {
            "prompt": example.prompt.tolist(),
            "answers": [answer.tolist() for answer in example.continuations],
            "targets": [mask.astype(int).tolist() for mask in example.targets or ()],
            "record": None if answers else {"prompt": dataset.record(i)["prompt"]},
        }
        for i, example in ((i, dataset[i]) for i in range(len(dataset)))
    ]


def typical(rows: Sequence[Row], count: int, seed: int) -> list[Row]:
    """A shuffled batch whose mean prompt, answer and target counts are close to those of all the rows.

    It has four rows of nearly one length for each band of lengths. Sorted, it gives a peer micro-batches
    with as little padding as grouping a whole file by length would.
    """
    rng = np.random.default_rng(seed)
    widths = np.array([_width(row) for row in rows])
    sizes = np.array([[_width(r), len(r["prompt"]), tokens(r), sum(map(sum, r["targets"]))] for r in rows]) + 1
    bands = np.array_split(np.sort(widths), -(-count // _CLUSTER))
    pools = [np.abs(widths - band.mean()).argsort(kind="stable")[: 6 * _CLUSTER] for band in bands]
    draws = [np.concatenate([rng.permutation(pool)[:_CLUSTER] for pool in pools])[:count] for _ in range(300)]
    best = min(draws, key=lambda draw: np.abs(sizes[draw].mean(0) / sizes.mean(0) - 1).max())
    return [rows[i] for i in rng.permutation(best)]


def classifier_of(model: str, out: Path) -> str:
    """One with a random head, from which every side starts."""
    folder = out.resolve() / f"classifier-{Path(model).name}"
    torch.manual_seed(0)
    lm = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    lm.config.score_mean = 0.0  # as reward.py's models have
    lm.save_pretrained(folder)
    tokenizers.load(model).save_pretrained(folder)
    return str(folder)


def make_job(args: Args, stage: str) -> Job:
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model
    if args.model in SHAPES:
        make_random_model(Path(model := str(args.out.resolve() / args.model)), False, args.model)
    rows = typical(
        _all_rows(args, model, stage), max(1, args.batch_size // {"grpo": 4, "grpo-tool": 8}.get(stage, 1)), 0
    )
    classifier = classifier_of(model, args.out) if stage in ("reward", "ppo") else ""
    job = Job(
        stage.removesuffix("-tool"), model, classifier, [rows], options=["--critic", "separate"] * (stage == "ppo")
    )
    return replace(job, turns=10, new_tokens=16) if stage == "grpo-tool" else job


def _search(bench: Bench, job: Job) -> str:
    """Micro-batches of 2 and 4, and the next beyond the better. At the best size, a switch and the newer version."""
    seconds: dict[str, float] = {}

    def best_with(*settings: str) -> str:
        seconds.update({each: (bench.peer(each, job) or {}).get("seconds", np.inf) for each in settings})
        return min(seconds, key=seconds.__getitem__)

    best = best_with("trl-1.12/8" if best_with("trl-1.12/2", "trl-1.12/4").endswith("4") else "trl-1.12/1")
    switched = [f"{best}+{_SWITCHES[job.stage]}"] if job.stage in _SWITCHES else []
    return best_with(*switched, *[best.replace("-1.12", "")] * (job.stage != "ppo"))


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the repeats' own ratios of seconds, with the lowest and highest."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def _line(args: Args, bench: Bench, stage: str) -> list[str]:
    job = make_job(args, stage)
    best = args.setting or _search(bench, job)
    sides = list(zip(*((bench.measure("ours", job), bench.peer(best, job)) for _ in range(args.repeats))))
    if not all(map(all, sides)):
        sys.exit(f"error: {stage} failed: see {args.out / 'workers.log'}")
    seconds, peaks = ([[result[name] for result in side] for side in sides] for name in ("seconds", "peak_gib"))
    checked = ["sampled"] if job.stage in ("ppo", "grpo") else ["loss", "grad_norm"]
    same = "; ".join(f"{name} {sides[0][0][name]:.6g}, {sides[1][0][name]:.6g}" for name in checked)
    medians, most = (f"{statistics.median(each):.1f}" for each in seconds), (f"{max(each):.1f}" for each in peaks)
    return [stage, ratio(*seconds), ", ".join(medians), ", ".join(most), best, same]


def main(args: Args) -> None:
    if launch.start(0).type != "cpu":
        sys.exit("error: on a GPU use `python -m benchmarks.gpu`, or set CUDA_VISIBLE_DEVICES=")
    bench = Bench(args.out)
    header = ["Stage", "Speed-up", "Seconds: ours, TRL's", "Peak GiB", "TRL's best setting", "The same work"]
    print(table(header, [_line(args, bench, stage) for stage in args.stages]))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
