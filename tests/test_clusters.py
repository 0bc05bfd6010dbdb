"""Rewards with pools and servers, and runs among shells, schedulers and several machines."""

import asyncio
import contextlib
import datetime
import http.server
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import urllib.error

import pytest
import torch.distributed as dist
from helpers import ROOT, argv, assert_same_run, make_model, make_pairs, metrics, run, write_rows
from test_environments import write
from test_resume import FORKING, finish, free_port, run_until, saved

import sft
from examples import judge
from plumbing import launch
from plumbing.console import UserError


def test_a_reward_can_use_a_pool_and_async_ones_run_together(flags, tmp_path):
    code = """
    import multiprocessing
    first, second = asyncio.Queue(), asyncio.Queue()

    def pooled(completions):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.apply_async(time.sleep, [999])  # only SIGTERM ends this worker
            return pool.map(len, completions)

    async def one(completions):
        await first.put(1)
        return [await second.get()] * len(completions)

    async def other(completions):
        await second.put(await first.get() + 1)
        return [0] * len(completions)
    """
    rewards = [f"{write(tmp_path, code)}:{name}" for name in ("pooled", "one", "other")]
    lines = metrics(run("ppo", **flags("ppo", tmp_path / "out", reward=rewards, reward_timeout=30)))
    assert [line["score/2"] for line in lines[1:]] == [2] * 3 and lines[1]["score/1"] > 0


def test_a_reward_that_sigterm_leaves_stuck_does_not_lose_the_save(flags, tmp_path, monkeypatch):
    code = """
    def score(completions, trainer_state):
        if trainer_state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(999)
        return [len(text) for text in completions]
    """
    monkeypatch.setattr(launch.user_code, "_GRACE", 0.1)
    with pytest.raises(UserError, match="no answer after SIGTERM.*Step 2 is saved"):
        run("ppo", **flags("ppo", tmp_path / "out", reward=f"{write(tmp_path, code)}:score"))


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


@pytest.fixture
def server(monkeypatch):
    """Answers with each status in its list, and then with the reply's text as the verdict."""
    statuses = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_right = (self.path, request["model"], self.headers["Authorization"]) == (
                "/v1/chat/completions",
                "m",
                "Bearer k",
            )
            self.send_response(statuses.pop(0) if statuses else 200 if is_right else 400)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": request["messages"][-1]}]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{listening.server_port}/v1"
        for name, value in dict(JUDGE_URL=url, JUDGE_MODEL="m", JUDGE_KEY="k", no_proxy="127.0.0.1").items():
            monkeypatch.setenv(name, value)
        yield statuses
        listening.shutdown()


def test_the_example_judge_retries_what_is_worth_retrying(server, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "_FIRST_WAIT", 0)
    server += [429, 503, 500]
    replies = ["Mark: 2, no, **Mark:** 7.5", [{"role": "assistant", "content": "Mark: 10"}], "Mark: 11", "?"]
    assert asyncio.run(judge.mark(["Q"] * 4, replies)) == [0.75, 1, None, None]
    for statuses in ([401, 200], [503] * 5 + [200]):
        server[:] = statuses
        with pytest.raises(urllib.error.HTTPError):
            asyncio.run(judge.mark(["Q"], ["A"]))
        assert server == [200]
    data = write_rows(tmp_path / "d.jsonl", [{"prompt": "Mark: 3 "}])
    out = run("ppo", **flags("ppo", tmp_path / "out", data=data, eval_data=data, reward=f"{judge.__file__}:mark"))
    assert metrics(out)[-1]["score"] == pytest.approx(0.3)


def wait_for_a_step(out, process):
    log = out / "metrics.jsonl"
    while not (log.exists() and len(log.read_text().splitlines()) > 1):
        assert process.poll() is None
        time.sleep(0.05)


def assert_no_step_is_lost(out):
    assert saved(out) == [f"step-{metrics(out)[-1]['step']}"]


def test_ctrl_c_saves_after_tee_has_gone_from_a_folder_that_held_its_log(flags, tmp_path):
    words = shlex.join([sys.executable, "sft.py", *argv(flags("sft", tmp_path, max_steps=10**6, save_every=0))])
    command = f"trap : INT; {words} 2>&1 | tee {tmp_path}/train.log >/dev/null; exit ${{PIPESTATUS[0]}}"
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(["bash", "-c", command], cwd=ROOT, start_new_session=True, preexec_fn=default) as shell:
        wait_for_a_step(tmp_path, shell)
        os.killpg(shell.pid, signal.SIGINT)
        assert shell.wait(120) == 130
    assert_no_step_is_lost(tmp_path)


@pytest.mark.parametrize("script", ["sft", "ppo"])
def test_a_diverged_run_stays_failed(script, flags, tmp_path):
    for _ in range(4):
        with pytest.raises(UserError, match="lower --lr"):
            run(script, **flags(script, tmp_path, lr=1e18))
    assert not (tmp_path / "model").exists()


def test_a_second_bad_step_in_a_row_is_not_passed(flags, tmp_path, monkeypatch):
    step = sft.train_step
    monkeypatch.setattr(sft, "train_step", lambda *args: step(*args) | {"grad_norm": float("nan")})
    for message in ("step 1: .* skipped", "step 2: .* diverged", "step 2: .* diverged"):
        with pytest.raises(UserError, match=message):
            run("sft", **flags("sft", tmp_path))


def test_a_resume_goes_by_content_and_not_by_spelling(flags, llama, tmp_path, monkeypatch, capsys):
    labelled = make_model(tmp_path / "labelled", classifier=True, num_labels=2, pad_token_id=255)
    settings = flags("ppo", tmp_path / "out", reward=f"{labelled}:1")
    run_until(1, "ppo", settings)
    monkeypatch.chdir(tmp_path)
    run_until(2, "ppo", settings | dict(model=f"{shutil.copytree(llama, 'moved')}/", reward="./labelled/:1"))
    assert "resuming after step 1" in capsys.readouterr().out
    with pytest.raises(UserError, match="reward was"):
        run("ppo", **settings | dict(reward="labelled:0"))
    make_model(labelled, classifier=True, num_labels=2, pad_token_id=255, seed=4)
    with pytest.raises(UserError, match="hash of the rewards with a label was"):
        run("ppo", **settings)


def run_own(flags_by_rank):
    return run("sft", **flags_by_rank[dist.get_rank()])


def test_ranks_that_were_started_differently_all_say_how(flags, two_ranks, tmp_path):
    other = write_rows(tmp_path / "d.jsonl", make_pairs(7, seed=3))
    differences = [(dict(lr=0.5), "lr is 0.001 on rank 0 and 0.5 on rank 1"), (dict(data=other), "different data")]
    differences += [(dict(model=make_model(tmp_path / "lm", seed=3)), "hash of the starting models is")]
    (tmp_path / "own.jinja").write_text("{{ messages[-1].content }}")
    differences += [(dict(chat_template=tmp_path / "own.jinja"), "chat_template is None on rank 0")]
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
    runs.Run.end_step = lambda run, step: die() if (attempt, step) == ("0", 2) else end_step(run, step)
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(2 * int(attempt))
runpy.run_module("dpo", run_name="__main__")
"""


def test_two_agents_resume_after_a_worker_is_killed_under_one(flags, tmp_path):
    (tmp_path / "uneven.py").write_text(UNEVEN)
    settings, port, agents = flags("dpo", tmp_path / "two", save_every=1), free_port(), []
    with two_machines() as machines:
        for number, (prefix, address, interface) in enumerate(machines):
            launcher = f"--nnodes 2 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint {machines[0][1]}:{port}"
            launcher += f" --local-addr {address} --rdzv-conf is_host={int(number == 0)}"
            command = [*prefix, sys.executable, *FORKING, *launcher.split(), tmp_path / "uneven.py"]
            own = {"GLOO_SOCKET_IFNAME": interface, "MACHINE": str(number)}
            pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            agents.append(subprocess.Popen([*command, *argv(settings)], cwd=ROOT, env=os.environ | own, **pipes))
        output = "".join(map(finish, agents))
    assert [agent.returncode for agent in agents] == [0, 0] and "resuming after step 1" in output, output
    assert_same_run(tmp_path / "two", run("dpo", **settings | dict(out=tmp_path / "one")))


def test_the_slurm_recipe_saves_and_then_requeues(flags, tmp_path):
    out = tmp_path / "out"
    stand_ins = {
        "srun": f'echo $$ > {tmp_path}/step; exec "$@"',
        "torchrun": f'exec {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
        "scancel": f'[ "$*" = "--signal=TERM 7" ] && kill -TERM $(cat {tmp_path}/step)',
        "scontrol": f'[ "$*" != "requeue 7" ] && echo 127.0.0.1 || ls {out}/checkpoints > {tmp_path}/requeued',
    }
    for name, line in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{line}\n")
        (tmp_path / name).chmod(0o755)
    slurm = dict(SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="1", SLURM_GPUS_ON_NODE="1", PORT=str(free_port()))
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", "examples/slurm.sh", "sft.py", *argv(flags("sft", out, max_steps=10**6, save_every=0))]
    with subprocess.Popen(command, cwd=ROOT, env=environment) as job:
        wait_for_a_step(out, job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(120) == 0
    assert_no_step_is_lost(out)
    assert (tmp_path / "requeued").read_text().split() == saved(out)


def test_every_module_can_be_the_first_import():
    names = [
        f"{path.parent.name}.{path.stem}" for folder in ("plumbing", "fastpath") for path in ROOT.glob(f"{folder}/*.py")
    ]
    code = f"""
import importlib, sys, torch, common
torch.library.custom_op = lambda *_, **__: lambda function: type("", (), {{"register_fake": print}})
for name in {names}:
    for loaded in [each for each in sys.modules if each.split(".")[0] in ("plumbing", "fastpath", "common")]:
        del sys.modules[loaded]
    importlib.import_module(name)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
