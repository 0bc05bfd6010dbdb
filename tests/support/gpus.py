"""Running the scripts on a GPU: a real one if there is one, and otherwise the emulated one."""

import contextlib
import functools
import io
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from emulated_gpu import emulated
from helpers import Ranks, run, run_in_full

from plumbing.models import probe

_VISIBLE = os.environ["TESTS_CUDA_DEVICES"]
_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
_ENVIRONMENT |= {} if _VISIBLE == "all" else {"CUDA_VISIBLE_DEVICES": _VISIBLE}


@contextlib.contextmanager
def on_emulated(**card):
    with emulated(**card) as gpu:
        yield gpu


@contextlib.contextmanager
def on_exact_gpu():
    """An emulated H100 whose flash kernel also takes fp32, in which a test can be exact."""
    obstacle = probe._varlen_obstacle
    with (
        on_emulated(capability=(9, 0), flash_in_fp32=True) as gpu,
        mock.patch.object(probe, "_varlen_obstacle", lambda lm, _: obstacle(lm, torch.bfloat16)),
    ):
        yield gpu


def _emulating(function, *args, **kwargs):
    with on_emulated():
        return function(*args, **kwargs)


def heard(script, flags, checked=True):
    """Run it as a GPU's defaults would have it. Returns what it printed."""
    own = {"micro_batch_tokens": 4096} | ({"cache_gib": "None"} if "max_new_tokens" in flags else {})
    with contextlib.redirect_stdout(io.StringIO()) as said:
        (run_in_full if checked else run)(script, **own | flags)
    return said.getvalue()


def warnings_in(said):
    return [line for line in said.splitlines() if line.startswith("warning: ")]


def _capability():
    return torch.cuda.get_device_capability()


@functools.cache
def _real_gpus():
    if "EMULATED_CAPABILITY" in os.environ or not torch.backends.cuda.is_built():
        return 0
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command, env=_ENVIRONMENT))


class Gpus:
    """Where there are too few real ones for a test, it takes emulated ones, unless TESTS_NEED_REAL_GPUS is set."""

    def __init__(self, two_ranks, folder):
        self._two_ranks = two_ranks
        self._real = {n: Ranks(folder, n, _ENVIRONMENT) for n in (1, 2) if n <= _real_gpus()}

    def call(self, ranks, function, *args):
        """Rank 0's result."""
        if ranks in self._real:
            result = self._real[ranks].call(function, *args)[0]
        elif os.environ.get("TESTS_NEED_REAL_GPUS"):
            pytest.skip(f"it needs {ranks} real GPUs")
        else:
            result = _emulating(function, *args) if ranks == 1 else self._two_ranks.call(_emulating, function, *args)[0]
        if isinstance(result, BaseException):
            raise result
        return result

    def capability(self, ranks=1):
        return self.call(ranks, _capability)

    def run(self, ranks, script, flags, expected=()):
        """It fails at any warning that is not `expected`, since a CUDA fault shows as a slower path and exit code 0."""
        said = self.call(ranks, heard, script, flags)
        if self.capability(ranks) < (8, 0) or flags.get("precision") == "fp32":
            expected = [*expected, "no native bf16", "no flash attention, because it needs bf16"]
        assert all(any(words in line for words in expected) for line in warnings_in(said)), said
        return said

    def close(self):
        for ranks in self._real.values():
            ranks.close()
