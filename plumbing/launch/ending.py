"""The two ways to end, and the one flag that a signal sets.

A failure that all ranks have agreed on is a `UserError` on each, so a run can save. Any other prints its line and
exits, and torchrun ends the other ranks.
"""

import contextlib
import errno
import functools
import io
import math
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from plumbing.console import UserError, printable
from plumbing.launch import old_defaults

OUT_OF_MEMORY = (
    "out of memory. These flags leave the result as it is, and the run resumes with them: a lower "
    "--micro-batch-tokens, and --cache-gib if it samples; if it trains, --activation-checkpointing, --cpu-offload, or "
    "more ranks. For a new training run, try --lora-rank 16 and --quantize, "
    "--train-top-layers, or a lower --max-length or --max-new-tokens. A sampler's cache also grows with --batch-size."
)
GRACE = 10.0  # seconds for a step to end after SIGTERM. torchrun waits 30, and the save needs some.
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
at_the_end: list[Callable[[], Any]] = []  # called before the process group is destroyed


@dataclass
class _Stop:
    number: int = 0  # of the signal that has come
    time: float = math.inf
    patience: float = math.inf  # after it, the user's code is no longer waited for

    def is_overdue(self, since: float = -math.inf) -> bool:
        """For work that began at `since`, and so before the signal."""
        return since < self.time < time.monotonic() - self.patience


stop = _Stop()


def _are_deferred() -> bool:
    return getattr(signal.getsignal(signal.SIGTERM), "__module__", "") == __name__


@contextlib.contextmanager
def signals_deferred(saves: bool) -> Iterator[None]:
    """Inside, SIGTERM and Ctrl-C only set `stop`. A block that `saves` obeys it itself, and any other as it ends."""

    def handle(number: int, _: Any) -> None:
        if stop.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.number, stop.time = number, time.monotonic()
        stop.patience = 0 if not saves else GRACE if number == signal.SIGTERM else math.inf
        if saves and os.environ.get("RANK", "0") == "0":
            with contextlib.suppress(OSError):  # Ctrl-C may have ended what reads our output
                os.write(2, b"\nsaving after this step; Ctrl-C twice leaves at once\n")

    if _are_deferred():  # an outer block has them
        yield
        return
    before = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield
    finally:
        for each in before.items():
            signal.signal(*each)
        number, stop.number, stop.time = stop.number, 0, math.inf
        if number and not saves:
            raise SystemExit(128 + number)


def _in_a_worker() -> None:
    """A reward's worker must finish the step at Ctrl-C, and end at once when its pool sends SIGTERM."""
    if _are_deferred():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    _let_through()


# That SIGTERM may come before the worker has run a line, so it is held until then.
_hold, _let_through = (
    functools.partial(signal.pthread_sigmask, x, _SIGNALS) for x in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
)
os.register_at_fork(before=_hold, after_in_parent=_let_through, after_in_child=_in_a_worker)


def exit_after(seconds: float, line: str) -> threading.Timer:
    """For a wait that may never end. Cancel the timer if it does."""

    def leave() -> None:
        os.write(2, f"{printable(line)}\n".encode())
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()
    return timer


def out_of_memory(error: BaseException) -> str:
    """With torch's own account of the sizes."""
    sizes = re.search(r"Tried to allocate.*?(?= If reserved|$)", str(error), re.DOTALL)
    return OUT_OF_MEMORY + (f" torch says: {sizes[0]}" if sizes else "")


def describe(error: Exception) -> str:
    """Of what the user can fix. Anything else is raised again."""
    if isinstance(error, UserError):
        return str(error)
    # Libraries that write from Rust or C++ report a full disk in types of their own.
    is_full = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    if not (is_full or isinstance(error, OSError)):
        raise error
    place, reason = getattr(error, "filename", None) or "file error", getattr(error, "strerror", None) or error
    return f"{place}: {reason}. Fix that, then run the same command again."


class _Unbreakable:
    """A stream whose reader may die, as `tee` does at Ctrl-C. The run must still save."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        if isinstance(stream, io.TextIOWrapper):  # a line is one write, also under torchrun's `python -u`
            errors = None if stream.errors == "backslashreplace" else "backslashreplace"
            stream.reconfigure(errors=errors, write_through=False, line_buffering=True)

    def __getattr__(self, name: str) -> Any:
        def forgiving(*args: Any) -> Any:
            try:
                return method(*args)
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
                return method(*args)

        method = getattr(self._stream, name)
        return forgiving if name in ("write", "flush") else method


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """Turn what the user can fix into one line and a non-zero exit. Anything else is a bug and keeps its traceback."""
    try:
        with contextlib.redirect_stdout(_Unbreakable(sys.stdout)), contextlib.redirect_stderr(_Unbreakable(sys.stderr)):
            yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        rank = f"rank {dist.get_rank()}: " if dist.is_initialized() and dist.get_world_size() > 1 else ""
        if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
            sys.exit(f"{rank}another rank has ended, so this one does")
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
        message = ("" if isinstance(error, UserError) else rank) + (
            out_of_memory(error) if is_memory else describe(error)
        )
        new_line = "\n" * (bool(rank) and not isinstance(error, UserError))  # rank 0's progress bar may be open
        sys.exit(f"{new_line}error: " + printable(" ".join(message.splitlines())))
    while at_the_end:
        at_the_end.pop()()
    if dist.is_initialized():
        dist.destroy_process_group()


def script(main: Callable[[Any], None], args_class: type) -> None:
    """Run `main` on the command line's flags, as all that this process does."""
    try:
        with clean_exit():
            main(old_defaults.parse(args_class, description=sys.modules[args_class.__module__].__doc__))
    except BaseException as error:  # Python waits at exit for every thread, such as one stuck in `asyncio.to_thread`
        if getattr(error, "code", 1) and sum(not thread.daemon for thread in threading.enumerate()) > 1:
            exit_after(5, "warning: a thread is still running, and is not waited for")
        raise
