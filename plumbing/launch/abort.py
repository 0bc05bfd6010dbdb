"""Ending every rank when one cannot go on. The others are in a collective, and would wait for its timeout."""

import atexit
import contextlib
import os
import threading
import time
from typing import Any

import torch.distributed as dist

_KEY = "plain-rlhf/abort"
_POLL = 1.0  # seconds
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
