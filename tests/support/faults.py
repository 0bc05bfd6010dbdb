"""Stopping a run, and torchrun in a process of its own."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch.distributed as dist
from helpers import (
    PYTHON,
    ROOT,
    importing,
    run,
)

from plumbing import runs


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


def torchrun(*words, prefix=(), **variables):
    command = [*prefix, PYTHON, "-m", "torch.distributed.run", *map(str, words)]
    environment = importing(ROOT) | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    environment = {name: value for name, value in environment.items() if value is not None}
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
