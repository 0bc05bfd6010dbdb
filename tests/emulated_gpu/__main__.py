"""Run the rest of the command line as Python would, on the emulated GPU."""

import atexit
import contextlib
import os
import runpy
import subprocess
import sys
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
sys.path[0] = os.path.dirname(_FOLDER)

import emulated_gpu  # noqa: E402

_START = subprocess.Popen.__init__


def _start_emulated(process: Any, args: Any, *rest: Any, **options: Any) -> None:
    if isinstance(args, list | tuple) and args[0] == sys.executable and _FOLDER not in args:
        flags = 2 if "-u" in args[1:2] else 1  # as torchrun starts its workers
        args = [*args[:flags], _FOLDER, *args[flags:]]
    _START(process, args, *rest, **options)


def _print_syncs(state: emulated_gpu.State) -> None:
    lines = [f"{count:8} {place}" for place, count in state.syncs.most_common()]
    heading = f"emulated GPU {state.index}: {state.syncs.total()} host syncs, {state.peak / 2**20:.1f} MiB at the peak"
    print("\n".join([heading, *lines]), file=sys.stderr)


def main(words: list[str]) -> None:
    if len(words) < 1 + (words[:1] in (["-m"], ["-c"])):
        sys.exit(emulated_gpu.__doc__)
    state = emulated_gpu.install(contextlib.ExitStack(), emulated_gpu.Card.from_environment())  # never undone
    subprocess.Popen.__init__ = _start_emulated
    if os.environ.get("EMULATED_SYNCS") == "1":
        atexit.register(_print_syncs, state)
    if words[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *words[2:]], ""
        exec(words[1], {"__name__": "__main__"})
    elif words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], os.getcwd()
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, os.path.dirname(os.path.abspath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
