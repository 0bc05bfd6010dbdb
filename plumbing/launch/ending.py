"""The two ways to end, and the one flag that a signal sets.

A failure that all ranks have agreed on is a `UserError` on each, so a run can save. Any other prints its line and
exits, and torchrun ends the other ranks.
"""

import contextlib
import errno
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
from types import FrameType
from typing import Any, TextIO, TypeVar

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
GRACE = 10.0  # A step has this many seconds to end after SIGTERM. torchrun waits 30, and the save needs some.
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_Args = TypeVar("_Args")
at_the_end: list[Callable[[], object]] = []  # These are called before the process group is destroyed.


@dataclass
class _StopRequest:
    number: int = 0  # of the signal that has come, or 0
    time: float = math.inf  # when it came
    patience: float = math.inf  # This many seconds later, the user's code is no longer waited for.

    def is_overdue(self, since: float = -math.inf) -> bool:
        """Say whether patience has run out for work that began at `since`. Work begun after the signal is let be."""
        return since < self.time < time.monotonic() - self.patience


stop = _StopRequest()


def _are_deferred() -> bool:
    """Say whether this is inside `signals_deferred`, which shows in who handles SIGTERM."""
    return getattr(signal.getsignal(signal.SIGTERM), "__module__", "") == __name__


@contextlib.contextmanager
def signals_deferred(saves: bool) -> Iterator[None]:
    """Inside, SIGTERM and Ctrl-C only set `stop`. A block that `saves` obeys it itself, and any other as it ends."""

    def request_stop(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and stop.number == signal.SIGINT:  # This is the second Ctrl-C.
            raise KeyboardInterrupt
        stop.number = number
        stop.time = time.monotonic()
        if not saves:
            stop.patience = 0
            return
        stop.patience = GRACE if number == signal.SIGTERM else math.inf
        if os.environ.get("RANK", "0") == "0":
            with contextlib.suppress(OSError):  # Ctrl-C may have ended what reads our output.
                os.write(2, b"\nsaving after this step; Ctrl-C twice leaves at once\n")

    if _are_deferred():  # An outer block handles them.
        yield
        return
    earlier_handlers = {number: signal.signal(number, request_stop) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)
        received = stop.number
        stop.number = 0
        stop.time = math.inf
        if received and not saves:
            raise SystemExit(128 + received)


def _block_signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _set_signals_of_worker() -> None:
    """A reward's worker must finish the step at Ctrl-C, and end at once when its pool sends SIGTERM."""
    if _are_deferred():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    _unblock_signals()


# A pool's SIGTERM may come before its worker has run a line, so signals are blocked across a fork.
os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_set_signals_of_worker)


def exit_after(seconds: float, line: str) -> threading.Timer:
    """Print a line and end the process after this long, unless the timer is cancelled. It guards an endless wait."""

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
    """Return our advice for a lack of memory, with torch's own account of the sizes."""
    if sizes := re.search(r"Tried to allocate.*?(?= If reserved|$)", str(error), re.DOTALL):
        return f"{OUT_OF_MEMORY} torch says: {sizes[0]}"
    return OUT_OF_MEMORY


def describe(error: Exception) -> str:
    """Return a message for an error that the user can fix. Any other error is raised again."""
    if isinstance(error, UserError):
        return str(error)
    # Libraries that write from Rust or C++ report a full disk in types of their own.
    is_disk_full = any(os.strerror(number) in str(error) for number in _DISK_IS_FULL)
    if not (is_disk_full or isinstance(error, OSError)):
        raise error
    place = getattr(error, "filename", None) or "file error"
    reason = getattr(error, "strerror", None) or error
    return f"{place}: {reason}. Fix that, then run the same command again."


class _StreamThatOutlivesItsReader:
    """Its reader may die, as `tee` does at Ctrl-C. The run must still save, so what follows goes to /dev/null."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        if isinstance(stream, io.TextIOWrapper):  # A line is then one write, also under torchrun's `python -u`.
            errors = None if stream.errors == "backslashreplace" else "backslashreplace"
            stream.reconfigure(errors=errors, write_through=False, line_buffering=True)

    def _discard_output(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except BrokenPipeError:
            self._discard_output()
            return self._stream.write(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._discard_output()
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _last_line(error: Exception) -> str:
    """Return the line that the process ends with. An error that the user cannot fix is raised again."""
    has_other_ranks = dist.is_initialized() and dist.get_world_size() > 1
    rank = f"rank {dist.get_rank()}: " if has_other_ranks else ""
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer|Broken pipe", str(error)):
        return f"{rank}another rank has ended, so this one does"

    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        message = out_of_memory(error)
    else:
        message = describe(error)
    message = printable(" ".join(message.splitlines()))
    if isinstance(error, UserError) or not has_other_ranks:
        return f"error: {message}"
    return f"\nerror: {rank}{message}"  # Rank 0's progress bar may be open.


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """Turn what the user can fix into one line and a non-zero exit. Anything else is a bug and keeps its traceback."""
    try:
        with (
            contextlib.redirect_stdout(_StreamThatOutlivesItsReader(sys.stdout)),
            contextlib.redirect_stderr(_StreamThatOutlivesItsReader(sys.stderr)),
        ):
            yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        sys.exit(_last_line(error))
    while at_the_end:
        callback = at_the_end.pop()
        callback()
    if dist.is_initialized():
        dist.destroy_process_group()


def script(main: Callable[[_Args], None], args_class: type[_Args]) -> None:
    """Run `main` on the command line's flags, as all that this process does."""
    try:
        with clean_exit():
            main(old_defaults.parse(args_class, description=sys.modules[args_class.__module__].__doc__))
    except BaseException as error:
        # Python waits at exit for every thread, such as one that is stuck in `asyncio.to_thread`.
        is_success = isinstance(error, SystemExit) and not error.code
        awaited_threads = [thread for thread in threading.enumerate() if not thread.daemon]
        if not is_success and len(awaited_threads) > 1:
            exit_after(5, "warning: a thread is still running, and is not waited for")
        raise
