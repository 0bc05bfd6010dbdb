"""Runs among shells, schedulers, restarts and several machines."""

import contextlib
import datetime
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch.distributed as dist
from faults import finish, free_port, saved, torchrun
from helpers import (
    PYTHON,
    ROOT,
    argv,
    assert_same_run,
    make_model,
    make_pairs,
    metrics,
    run,
    run_in_full,
    watch,
    write_rows,
)

from plumbing import launch
from plumbing.console import UserError
from plumbing.storage import checkpoints


def test_ranks_wait_for_a_reward_in_a_group_with_no_practical_timeout(two_ranks):
    assert two_ranks.call(gather_beside_an_impatient_world) == [[0, 1]] * 2


def gather_beside_an_impatient_world():
    launch.gather(None)
    dist.group.WORLD.set_timeout(datetime.timedelta(milliseconds=100))
    try:
        time.sleep(0.6 * dist.get_rank())
        return launch.gather(dist.get_rank())
    finally:
        dist.group.WORLD.set_timeout(datetime.timedelta(minutes=30))


def wait_for_a_step(out, process):
    log = out / "metrics.jsonl"
    while not (log.exists() and len(log.read_text().splitlines()) > 1):
        assert process.poll() is None
        time.sleep(0.05)


def assert_no_step_is_lost(out):
    assert saved(out) == [f"step-{metrics(out)[-1]['step']}"]


def test_ctrl_c_saves_after_tee_has_gone_from_a_folder_that_held_its_log(flags, tmp_path):
    words = shlex.join([PYTHON, "sft.py", *argv(flags("sft", tmp_path, max_steps=10**6, save_every=0))])
    command = f"trap : INT; {words} 2>&1 | tee {tmp_path}/train.log >/dev/null; exit ${{PIPESTATUS[0]}}"
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(["bash", "-c", command], cwd=ROOT, start_new_session=True, preexec_fn=default) as shell:
        wait_for_a_step(tmp_path, shell)
        os.killpg(shell.pid, signal.SIGINT)
        assert shell.wait(120) == 130
    assert_no_step_is_lost(tmp_path)


def run_own(flags_by_rank):
    return run("sft", **flags_by_rank[dist.get_rank()])


def test_ranks_that_were_started_differently_all_say_how(flags, two_ranks, tmp_path):
    other = write_rows(tmp_path / "d.jsonl", make_pairs(7, seed=3))
    differences = [
        (dict(lr=0.5), "rank 1 differs from rank 0 (lr was 0.001, now 0.5)"),
        (dict(data=other), "different data"),
    ]
    differences += [(dict(model=make_model(tmp_path / "lm", seed=3)), "(model was")]
    (tmp_path / "own.jinja").write_text("{{ messages[-1].content }}")
    differences += [(dict(chat_template=tmp_path / "own.jinja"), "chat_template was None")]
    for changes, message in differences:
        errors = two_ranks.call(run_own, [flags("sft", tmp_path / "out"), flags("sft", tmp_path / "out", **changes)])
        assert all(isinstance(error, UserError) and message in str(error) for error in errors), errors


@contextlib.contextmanager
def two_machines():
    """A command's prefix and an address for each: network namespaces where they are allowed, or else loopback."""
    names = [f"plain-rlhf-{os.getpid()}-{number}" for number in range(2)]
    steps = [f"netns add {name}" for name in names]
    steps += [f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for number, name in enumerate(names, 1):
        steps += [
            f"-n {name} {x}" for x in (f"addr add 192.0.2.{number}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        if shutil.which("ip") and all(subprocess.run(["ip", *step.split()]).returncode == 0 for step in steps):
            yield [(["ip", "netns", "exec", name], f"192.0.2.{n}", "wire") for n, name in enumerate(names, 1)]
        else:
            yield [([], "127.0.0.1", "lo")] * 2
    finally:
        for name in names if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "delete", name])


# The second machine's worker dies once. That machine also counts its restarts unlike the first.
UNEVEN = """
import os, runpy, signal
from plumbing import runs

end_step, attempt = runs.Run.end_step, os.environ["TORCHELASTIC_RESTART_COUNT"]
if os.environ["MACHINE"] == "1":
    die = lambda: os.kill(os.getpid(), signal.SIGKILL)
    runs.Run.end_step = lambda run: die() if (attempt, run.step) == ("0", 2) else end_step(run)
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(2 * int(attempt))
runpy.run_module("dpo", run_name="__main__")
"""


@pytest.mark.thorough
def test_two_agents_resume_after_a_worker_is_killed_under_one(flags, tmp_path):
    (tmp_path / "uneven.py").write_text(UNEVEN)
    settings, port, agents = flags("dpo", tmp_path / "two", save_every=1), free_port(), []
    with two_machines() as machines:
        for number, (prefix, address, _) in enumerate(machines):
            launcher = f"--nnodes 2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint {machines[0][1]}:{port}"
            launcher += f" --local-addr {address} --rdzv-conf is_host={int(number == 0)}"
            own = dict(prefix=prefix, GLOO_SOCKET_IFNAME=None, MACHINE=str(number))
            agents.append(torchrun(*launcher.split(), tmp_path / "uneven.py", *argv(settings), **own))
        output = "".join(map(finish, agents))
    assert [agent.returncode for agent in agents] == [0, 0] and "resuming after step 1" in output, output
    assert_same_run(tmp_path / "two", run("dpo", **settings | dict(out=tmp_path / "one")))


@pytest.mark.thorough
def test_the_slurm_recipe_saves_and_then_requeues(flags, tmp_path):
    out, job_id = tmp_path / "out", uuid.uuid4().hex
    stand_ins = {
        "srun": 'exec "$@"',
        "torchrun": f'exec {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
        "scontrol": f'[ "$*" != "requeue {job_id}" ] && echo 127.0.0.1 || ls {out}/checkpoints > {tmp_path}/requeued',
    }
    for name, line in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{line}\n")
        (tmp_path / name).chmod(0o755)
    slurm = dict(SLURM_JOB_ID=job_id, SLURM_JOB_NUM_NODES="1", SLURM_GPUS_ON_NODE="1", PORT=str(free_port()))
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", "examples/slurm.sh", "sft.py", *argv(flags("sft", out, max_steps=10**6, save_every=0))]
    with subprocess.Popen(command, cwd=ROOT, env=environment) as job:
        wait_for_a_step(out, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(120) == 0
    assert_no_step_is_lost(out)
    assert (tmp_path / "requeued").read_text().split() == saved(out)


# Rank 1 dies in a step, then rank 0 in a save, then rank 0 in the export: one death for each attempt.
DYING = """
import os, runpy, signal
from plumbing import disk, runs

def die_in(owner, name, when):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: os.kill(os.getpid(), signal.SIGKILL) if when(*args) else original(*args))

who = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
die_in(runs.Run, "end_step", lambda run: who == ("0", "1") and run.step == 2)
die_in(disk, "sync", lambda path: who == ("1", "0") and path.name == "manifest.json")
die_in(disk, "sync", lambda path: who == ("2", "0") and path.name == "model.safetensors")
runpy.run_module("ppo", run_name="__main__")
"""


def test_torchrun_restarts_after_sigkill_in_a_step_a_save_and_the_export(flags, two_ranks, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    settings = flags("ppo", tmp_path / "out", save_every=1)
    launcher = ["--nproc-per-node", 2, "--max-restarts", 3, "--master-port", free_port()]
    process = torchrun(*launcher, tmp_path / "dying.py", *argv(settings))
    output = finish(process)
    assert process.returncode == 0 and output.count("resuming after step") == 3, output
    assert_same_run(
        tmp_path / "out", two_ranks.call(run_in_full, "ppo", **settings | dict(out=tmp_path / "unbroken"))[0], 0
    )


def test_two_torchrun_agents_give_the_one_process_result(flags, tmp_path):
    launcher = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    agents = [torchrun(*launcher, "--node-rank", i, "dpo.py", *argv(flags("dpo", tmp_path / "two"))) for i in range(2)]
    outputs = [finish(agent) for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    assert_same_run(tmp_path / "two", run("dpo", **flags("dpo", tmp_path / "one")))


def files_read_for_ids(flags):
    with pytest.MonkeyPatch.context() as patch:
        calls = watch(patch, checkpoints, "checksum")
        run("sft", **flags)
    return {path.name for path, _ in calls if path.parent == Path(flags["model"])}


def test_one_rank_checksums_a_model_that_all_of_them_see(flags, two_ranks, tmp_path):
    first, second = two_ranks.call(files_read_for_ids, flags("sft", tmp_path / "out", max_steps=1))
    assert {"model.safetensors", "config.json"} <= first and not second


def test_a_failure_of_one_rank_alone_is_one_error_line_and_torchrun_ends_the_rest(flags, tmp_path):
    code = "import os, runpy, torch\nfrom plumbing import models\n"
    code += "if os.environ['RANK'] == '1':\n    models.full_tensor = lambda _: torch.empty(2**58, dtype=torch.uint8)\n"
    (tmp_path / "short.py").write_text(code + "runpy.run_module('sft', run_name='__main__')")
    launcher = ["--nproc-per-node", 2, "--master-port", free_port(), tmp_path / "short.py"]
    output = finish(process := torchrun(*launcher, *argv(flags("sft", tmp_path / "out"))))
    assert process.returncode and output.count("error: ") == 1 and "error: rank 1: out of memory" in output, output
    assert "[rank0]: Traceback" not in output, output
