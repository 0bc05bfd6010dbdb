"""A first run on a GPU: the CUDA tests, and the benchmark's exactness check, with a report to attach to an issue.

    make gpu-check
    python tests/emulated_gpu -m benchmarks.gpu_check --tiny    the same steps with no GPU

It needs no network. The report holds versions and what the two commands printed.
"""

import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

_ROOT = Path(__file__).parent.parent
_PACKAGES = ("torch", "transformers", "triton", "peft", "bitsandbytes")


@dataclass(frozen=True)
class Args:
    out: Path = Path("runs/gpu-check.txt")
    """The report."""
    minutes: float = 9.5
    """For all of it. What is still running then is ended, and counts as failed."""
    tiny: bool = False
    """A tiny model in the exactness check, and of the tests only the quick ones."""


def _versions() -> list[str]:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    lines = [platform.platform(), f"Python {platform.python_version()}", f"CUDA {torch.version.cuda}"]
    lines += [f"{name} {installed.get(name, 'is not installed')}" for name in _PACKAGES]
    for index in range(torch.cuda.device_count()):
        capability = ".".join(map(str, torch.cuda.get_device_capability(index)))
        lines.append(f"GPU {index}: {torch.cuda.get_device_name(index)}, compute capability {capability}")
    return [*lines, "commit: " + subprocess.getoutput(f"git -C '{_ROOT}' describe --always --dirty")]


def _run(words: list[str], seconds: float) -> tuple[str, str]:
    """A verdict on `python WORDS`, and what it printed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *words], cwd=_ROOT, stdout=output, stderr=output, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED, since the time ran out: raise --minutes"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the ranks and workers that it started
            process.wait()
        output.seek(0)
        return verdict, output.read()


def main(args: Args) -> None:
    if not torch.cuda.is_available():
        sys.exit("error: there is no GPU here. `make test-gpu` runs the same tests on an emulated one.")
    summary, details, deadline = _versions(), [], time.monotonic() + 60 * args.minutes
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        checks = {
            "exactness": ["-m", "benchmarks.gpu", "--rows", "exactness", "--out", folder, *["--tiny"] * args.tiny],
            "CUDA tests": ["-m", "pytest", "-v", "--tb=short", "tests/gpu/test_cuda.py"],
        }
        checks["CUDA tests"] += ["-m", "not thorough"] if args.tiny else ["-n", str(min(4, os.cpu_count() or 1))]
        for name, words in checks.items():
            print(f"running: {name}", flush=True)
            started = time.monotonic()
            verdict, printed = _run(words, deadline - started)
            logs = [log.read_text() for log in Path(folder).glob("*.log") if name == "exactness"]
            summary.append(f"{name}: {verdict} ({time.monotonic() - started:.0f} s)")
            details += [f"\n==== python {' '.join(words)}", printed, *logs]
            args.out.write_text("\n".join([*summary, *details]))
    print(*summary, f"The report is {args.out}", sep="\n")
    sys.exit(any("FAILED" in line for line in summary))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
