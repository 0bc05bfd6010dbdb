"""A run survives faults, and a folder is never overwritten."""

import errno
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import (
    PRELOADED,
    ROOT,
    SCRIPTS,
    argv,
    assert_same_run,
    make_model,
    make_pairs,
    metrics,
    run,
    weights,
    write_rows,
)
from safetensors import SafetensorError

import common
from plumbing import checkpoints, launch, runs
from plumbing.console import UserError


def run_until(last, script, flags, number=signal.SIGTERM):
    """The last rank alone gets a signal during a step."""
    steps = runs.Run.steps

    def interrupted(self):
        for step in steps(self):
            if step == last and dist.get_rank() == dist.get_world_size() - 1:
                os.kill(os.getpid(), number)
            yield step

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(runs.Run, "steps", interrupted)
        run(script, **flags)
    return stop.value.code


def saved(out):
    return sorted(path.name for path in Path(out, "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        *((s, {}) for s in SCRIPTS),
        ("ppo", dict(critic="separate")),
        ("ppo", dict(lora_rank=2)),
        ("dpo", dict(lora_rank=2)),
    ],
    ids=str,
)
def test_a_resumed_run_equals_the_unbroken_one(script, changes, flags, two_ranks, tmp_path):
    def of(name):
        return flags(script, tmp_path / name, eval_every=2, **changes)

    assert run_until(1, script, of("one"), signal.SIGINT) == 130 and saved(tmp_path / "one") == ["step-1"]
    assert two_ranks.call(run_until, 1, script, of("two")) == [143, 143]
    shutil.copytree(tmp_path / "one", tmp_path / "one-then-two")
    shutil.copytree(tmp_path / "two", tmp_path / "two-then-one")
    unbroken = run(script, **of("unbroken"))
    assert [line["step"] for line in metrics(unbroken)] == [0, 1, 2, 3]
    assert_same_run(unbroken, run(script, **of("one")), 0)
    assert_same_run(two_ranks.run(script, **of("unbroken-two")), two_ranks.run(script, **of("two")), 0)
    assert_same_run(unbroken, two_ranks.run(script, **of("one-then-two")))
    assert_same_run(unbroken, run(script, **of("two-then-one") | dict(micro_batch_tokens=30, save_every=1)))


@pytest.mark.parametrize("damage", ["flip", "cut", "manifest", "missing"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, flags, tmp_path, capsys):
    run_until(3, "sft", settings := flags("sft", tmp_path / "out", save_every=1, max_steps=4))
    assert saved(tmp_path / "out") == ["step-2", "step-3"]
    newest = tmp_path / "out/checkpoints/step-3"
    path = newest / "manifest.json" if damage == "manifest" else next(newest.glob("*.distcp"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink() if damage == "missing" else path.write_bytes(content if damage == "flip" else content[:20])
    with (tmp_path / "out/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    assert_same_run(run("sft", **settings), run("sft", **settings | dict(out=tmp_path / "unbroken")), 0)
    assert "step-3 is damaged, so the run goes on from step-2" in capsys.readouterr().out


def test_a_full_disk_loses_nothing(flags, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    def full_in_safetensors(*args, **kwargs):
        raise SafetensorError("No space left on device")

    run_until(1, "sft", settings := flags("sft", tmp_path / "out"))
    for target, name, fault in (
        (torch, "save", full),
        (transformers.PreTrainedModel, "save_pretrained", full_in_safetensors),
    ):
        with monkeypatch.context() as patch, pytest.raises(UserError, match="free some space"):
            patch.setattr(target, name, fault)
            run("sft", **settings)
        assert "step-1" in saved(tmp_path / "out") and not (tmp_path / "out/model").exists()
    assert_same_run(run("sft", **settings), run("sft", **settings | dict(out=tmp_path / "unbroken")), 0)


def run_poisoned(script, flags):
    """The last rank's gradients are NaN in every update of step 1."""
    hidden_states = common.hidden_states

    def poisoned(lm, *args, **kwargs):
        hidden = hidden_states(lm, *args, **kwargs)
        trains = hidden.requires_grad and next(lm.parameters()).requires_grad  # the start-up check freezes them
        if trains and dist.get_rank() == dist.get_world_size() - 1:
            hidden.register_hook(lambda grad: grad * torch.nan)
        return hidden

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="step 1: .* not finite"):
        patch.setattr(common, "hidden_states", poisoned)
        run(script, **flags)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_nan_gradient_never_reaches_the_weights(script, ranks, flags, two_ranks, tmp_path):
    settings = flags(script, tmp_path / "out", max_steps=1)
    run_poisoned(script, settings) if ranks == 1 else two_ranks.call(run_poisoned, script, settings)
    untrained = run(script, **flags(script, tmp_path / "untrained", max_steps=0))
    torch.testing.assert_close(weights(run(script, **settings)), weights(untrained), rtol=0, atol=0)
    assert metrics(tmp_path / "out")[1]["grad_norm"] is None


def test_other_arguments_data_or_weights_are_refused_with_the_difference(flags, tmp_path):
    data, model = write_rows(tmp_path / "d.jsonl", make_pairs(7)), make_model(tmp_path / "start")
    run_until(1, "sft", settings := flags("sft", tmp_path / "out", data=data, model=model))
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    with pytest.raises(UserError, match="lr was 0.001, now 0.5"):
        run("sft", **settings | dict(lr=0.5))
    with pytest.raises(UserError, match="script was sft, now dpo"):
        run("dpo", **settings)
    write_rows(data, make_pairs(8))
    make_model(model, seed=5)
    with pytest.raises(UserError, match="training data was 7 rows .* now 8 rows.*starting models was"):
        run("sft", **settings)
    assert before == {path: path.read_bytes() for path in before}


def test_finished_foreign_busy_and_newer_folders_are_left_alone(flags, tmp_path, capsys):
    out = run("sft", **flags("sft", tmp_path / "done"))
    written = (out / "model/model.safetensors").stat().st_mtime_ns
    with pytest.raises(SystemExit, match="0"):
        run("sft", **flags("sft", out))
    assert "already finished" in capsys.readouterr().out
    assert (out / "model/model.safetensors").stat().st_mtime_ns == written
    with (out / ".lock").open() as lock, pytest.raises(UserError, match="another live run"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("sft", **flags("sft", out))
    (out / "args.json").write_text(json.dumps({"plain_rlhf_format": 99, "settings": {}}))
    with pytest.raises(UserError, match="format 99"):
        run("sft", **flags("sft", out))
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/args.json").write_text('{"lr": 1}')
    with pytest.raises(UserError, match="not a run of ours"):
        run("sft", **flags("sft", tmp_path / "theirs"))
    assert os.listdir(tmp_path / "theirs") == ["args.json"]


def test_format_1_keeps_its_keys(flags, tmp_path):
    """Stored runs depend on these names: changing one needs a new format and a migration."""
    folder = run("ppo", **flags("ppo", tmp_path, max_steps=1)) / "checkpoints/step-1"
    keys = set(checkpoints.dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)
    assert json.loads((folder / "manifest.json").read_text()).keys() == {"format", "step", "files"}
    assert keys >= {"extra/kl_coef", "extra/score_moments", "weights/policy.value_head.weight"}
    assert keys >= {f"adam/policy.lm.model.norm.weight/{name}" for name in ("step", "exp_avg", "exp_avg_sq")}


def test_out_of_memory_names_the_flags():
    with pytest.raises(SystemExit, match="out of memory.*--micro-batch-tokens.*--lora-rank"), launch.clean_exit():
        torch.empty(2**58, dtype=torch.uint8)


# Rank 1 dies in a step, then rank 0 in a save, then rank 0 in the export: one death for each attempt.
DYING = """
import os, runpy, signal, sys
from plumbing import checkpoints, export, runs

def die_in(owner, name, when):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: os.kill(os.getpid(), signal.SIGKILL) if when(*args) else original(*args))

who = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
die_in(runs.Run, "end_step", lambda run, step: who == ("0", "1") and step == 2)
die_in(checkpoints, "sync", lambda path: who == ("1", "0") and path.name == "manifest.json")
die_in(checkpoints, "sync", lambda path: who == ("2", "0") and path.name == "model.safetensors")
runpy.run_module("ppo", run_name="__main__")
"""


# torchrun with workers that are forks, so that a restart does not import everything again
FORKING = [
    "-c",
    f"import multiprocessing as m, torch.distributed.run as t; m.set_forkserver_preload({PRELOADED}); t.main()",
    *("--start-method", "forkserver", "--run-path"),
]


def torchrun(*words, start=("-m", "torch.distributed.run")):
    command = [sys.executable, *start, *map(str, words)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process):
    try:
        return process.communicate(timeout=400)[0]
    finally:
        process.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_torchrun_restarts_after_sigkill_in_a_step_a_save_and_the_export(flags, two_ranks, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    settings = flags("ppo", tmp_path / "out", save_every=1)
    launcher = ["--nproc-per-node", 2, "--max-restarts", 3, "--master-port", free_port()]
    process = torchrun(*launcher, tmp_path / "dying.py", *argv(settings), start=FORKING)
    output = finish(process)
    assert process.returncode == 0 and output.count("resuming after step") == 3, output
    assert_same_run(tmp_path / "out", two_ranks.run("ppo", **settings | dict(out=tmp_path / "unbroken")), 0)


def test_two_torchrun_agents_give_the_one_process_result(flags, tmp_path):
    launcher = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    agents = [torchrun(*launcher, "--node-rank", i, "dpo.py", *argv(flags("dpo", tmp_path / "two"))) for i in range(2)]
    outputs = [finish(agent) for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    assert_same_run(tmp_path / "two", run("dpo", **flags("dpo", tmp_path / "one")))


def test_a_users_mistake_is_one_line_and_a_failing_exit(flags, tmp_path):
    command = [sys.executable, ROOT / "sft.py", *argv(flags("sft", tmp_path / "out", data="absent\x1b[2J.jsonl"))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("error: absent\\x1b") and result.stderr.count("\n") == 1


# Each child exits while a gloo thread, last in line for its core, still has a tensor to free. A race, so repeat it.
LAGGING = """
import gc, os, pathlib, signal, sys, time, torch
from plumbing import launch

class Pause:  # freed while Python shuts down: the lagging thread gets the GIL just then
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

sys.setswitchinterval(10)  # and cannot force its turn before
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
gc.freeze()
for _ in range(5):
    if os.fork() == 0:
        signal.alarm(30)  # a torch that renames its threads fails the test, and leaves no child spinning
        launch.start(0)
        workers = []
        while len(workers) < 2:  # until they have named themselves
            threads = pathlib.Path("/proc/self/task").iterdir()
            workers = [int(thread.name) for thread in threads if (thread / "comm").read_text().startswith("pt_gloo")]
        for worker in workers:
            os.sched_setscheduler(worker, os.SCHED_IDLE, os.sched_param(0))
        torch.distributed.all_reduce(torch.ones(1), async_op=True)
        sys.pause = Pause()
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_the_exit_code_survives_gloo_threads_that_lag_behind():
    result = subprocess.run([sys.executable, "-c", LAGGING], cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert result.stdout.split() == ["7"] * 5, result.stderr
