"""Ending a run that would hang: on ranks that wait in a collective for one that cannot go on, or on a stuck thread."""

import atexit
import contextlib
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

_KEY = "plain-rlhf/abort"
_POLL = 1.0  # seconds
_PATIENCE = 5.0  # seconds that a failed run waits for the user's threads
_heard = threading.Event()
_watching: list[tuple[Any, threading.Thread]] = []


def _watch(store: Any, done: threading.Event) -> None:
    with contextlib.suppress(dist.DistError):  # the store ends with the process that serves it
        while not done.wait(_POLL):
            if store.check([_KEY]):
                _heard.set()
                os.write(2, b"\nerror: " + store.get(_KEY) + b"\n")
                time.sleep(2 * _POLL)  # so that all have heard before a connection closes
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


def wait_if_heard() -> None:
    """A collective that fails because the others are leaving needs no traceback."""
    for _, thread in _watching if _heard.is_set() else ():
        thread.join()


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
