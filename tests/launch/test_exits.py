"""How a process ends: one line for a user's mistake, and the right exit code."""

import io
import subprocess
import sys

import pytest
import torch
from helpers import PYTHON, ROOT, argv

from plumbing import launch


def test_out_of_memory_names_the_flags():
    with pytest.raises(SystemExit, match="out of memory.*--micro-batch-tokens.*--lora-rank"), launch.clean_exit():
        torch.empty(2**58, dtype=torch.uint8)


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


@pytest.mark.thorough
def test_the_exit_code_survives_gloo_threads_that_lag_behind():
    result = subprocess.run([PYTHON, "-c", LAGGING], cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert result.stdout.split() == ["7"] * 5, result.stderr


def test_a_line_is_one_write_so_that_the_lines_of_ranks_do_not_mix(monkeypatch):
    writes = []

    class Descriptor(io.BytesIO):
        def write(self, data):
            writes.append(bytes(data))

    for name in ("stdout", "stderr"):  # as under `python -u`
        monkeypatch.setattr(sys, name, io.TextIOWrapper(Descriptor(), write_through=True))
    with launch.clean_exit():
        print("a warning")
    print("an error", file=sys.stderr)  # Python prints that of `sys.exit` after the block
    assert writes == [b"a warning\n", b"an error\n"]
