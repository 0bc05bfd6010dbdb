"""Living through SIGTERM and Ctrl-C for long enough to save."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_STOPS = (signal.SIGTERM, signal.SIGINT)
_handlers_before: dict[int, Any] = {}
_masks: dict[int, Any] = {}


@contextlib.contextmanager
def caught(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """SIGTERM and Ctrl-C go to `handler`, in this process alone."""
    _handlers_before.update({number: signal.signal(number, handler) for number in _STOPS})
    try:
        yield
    finally:
        _restore_handlers()


def _restore_handlers() -> None:
    while _handlers_before:
        signal.signal(*_handlers_before.popitem())


def _in_a_child() -> None:
    """Ctrl-C reaches a reward's workers too. They must finish the step, so that it can be saved."""
    if _handlers_before:
        _restore_handlers()
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _hold_signals() -> None:
    _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop(threading.get_ident()))


# A reward's pool ends its workers with SIGTERM, at times before they have run a line. It waits until they can take it.
os.register_at_fork(after_in_child=_in_a_child)
os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_release_signals)


class _Unbreakable:
    """A stream whose reader may die, as `tee` does at Ctrl-C. The run must still save."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except BrokenPipeError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            return method(*args)

    def write(self, text: str) -> int:
        return self._try(self._stream.write, text)

    def flush(self) -> None:
        self._try(self._stream.flush)


@contextlib.contextmanager
def unbreakable_output() -> Iterator[None]:
    """Neither a reader that has died, nor an accent under an ASCII locale, ends the run.

    A line is one write, also under torchrun's `python -u`, so that two ranks' lines do not run into each other.
    """
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stderr, None)):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors, write_through=False, line_buffering=True)
    with contextlib.redirect_stdout(_Unbreakable(sys.stdout)), contextlib.redirect_stderr(_Unbreakable(sys.stderr)):
        yield
