"""Ending a run that would hang: on ranks that wait in a collective for one that cannot go on, or on a stuck thread."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from plumbing.launch import signals, user_code

_KEY = "plain-rlhf/abort"
_POLL = 1.0  # seconds
_PATIENCE = 5.0  # seconds that a failed run waits for the user's threads
_WAIT_FOR_OTHERS = 60.0  # seconds
_TIDYING = 20.0  # seconds that another rank's failure waits for an `unwinding` block
_heard = threading.Event()
_unwinding = threading.Lock()
_signals: list[int] = []
_watching: list[tuple[Any, threading.Thread]] = []


def _watch(store: Any, done: threading.Event) -> None:
    with contextlib.suppress(dist.DistError):  # the store ends with the process that serves it
        while not done.wait(_POLL):
            if store.check([_KEY]):
                _heard.set()
                os.write(2, b"\nerror: " + store.get(_KEY) + b"\n")
                time.sleep(2 * _POLL)  # so that all have heard before a connection closes
                _unwinding.acquire(timeout=_TIDYING)
                os._exit(1)


def listen(store: Any) -> None:
    """From now on this process ends when any rank calls `all_ranks`."""
    done = threading.Event()
    thread = threading.Thread(target=_watch, args=(store.clone(), done), daemon=True)
    thread.start()
    _watching.append((store, thread))
    atexit.register(thread.join)
    atexit.register(done.set)  # they run in reverse


def all_ranks(message: str) -> None:
    """Each prints the message as its error, and exits. It returns only if there are no others."""
    for store, thread in _watching:
        store.set(_KEY, message)
        thread.join()


@contextlib.contextmanager
def unless_soon_over(message: str) -> Iterator[None]:
    """For a rank that has failed, and waits to tell others that may never come."""
    timer = threading.Timer(
        _WAIT_FOR_OTHERS, all_ranks, [f"{message}. Other ranks are stuck, so nothing more is saved"]
    )
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def wait_if_heard() -> None:
    """A collective that fails because the others are leaving needs no traceback."""
    for _, thread in _watching if _heard.is_set() else ():
        thread.join()


def is_asked() -> bool:
    """Should an `unwinding` block stop?"""
    return _heard.is_set() or bool(_signals) or user_code.is_overdue()


def _note(number: int, _: Any) -> None:
    if _signals and number == signal.SIGINT:
        raise KeyboardInterrupt
    _signals.append(number)
    user_code.note_sigterm()  # a call that never returns is then given up


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """For a block that must clean up, and polls `is_asked`. An abort or a signal ends the process only after it."""
    is_handled = signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    try:
        with _unwinding, contextlib.nullcontext() if is_handled else signals.caught(_note):
            yield
    finally:
        if _signals:
            raise SystemExit(128 + _signals.pop())


def _leave() -> None:
    main = sys._current_frames()[threading.main_thread().ident or 0]
    if any(frame.f_code.co_name == "_shutdown" for frame, _ in traceback.walk_stack(main)):  # where Python waits
        os.write(2, b"warning: a thread of the user's code is still running, and is not waited for\n")
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(1)


@contextlib.contextmanager
def leaving_stuck_threads() -> Iterator[None]:
    """After a failure. Python waits at exit for every thread, such as that of a call stuck in `asyncio.to_thread`."""
    try:
        yield
    except BaseException:
        timer = threading.Timer(_PATIENCE, _leave)
        timer.daemon = True
        timer.start()
        raise
