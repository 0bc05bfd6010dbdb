"""The user's own functions: loading them, calling them, and saying where one failed or is stuck.

They run on the main thread, where `signal.alarm` works, and `async` ones share one event loop for the process.
"""

import asyncio
import contextlib
import functools
import importlib.util
import inspect
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Literal

from plumbing.console import UserError, printable

_FIRST_REPORT = 60.0  # seconds. Each later one comes after twice as long.
_GRACE = 10.0  # seconds after SIGTERM. torchrun waits 30, and the save needs some.
_POLL = 0.001  # seconds for which coroutines run, when no answer is waited for
_terminations: list[float] = []
_modules: dict[Path, ModuleType] = {}


class Failure(UserError):
    """A reward or an environment failed, and every rank knows. The run saves what it has done."""


class _Late(BaseException):
    """No `except Exception` in the user's retry loop catches this."""


@dataclass(frozen=True)
class Call:
    title: str  # as in "step 3: the reward my.py:check"
    subject: str  # as in "for the prompt 'Hi'"
    function: Callable[..., Any]
    arguments: Mapping[str, Any]  # it gets those that it names, or all if it takes **kwargs
    read: Callable[[Any], Any]  # checks the result, and raises UserError


def forget() -> None:
    """A new run imports the files anew."""
    _modules.clear()


def note_sigterm() -> None:
    """torchrun sends it to a reward's pool too. A call that was running may then never return."""
    _terminations.append(time.monotonic())


def load(flag: str, spec: str) -> Callable[..., Any]:
    """FILE.py:FUNCTION. A file is imported once a run, so that its functions can share state."""
    file, _, name = spec.rpartition(":")
    path = Path(file).resolve()
    module_spec = importlib.util.spec_from_file_location(f"_reward_{path.stem}", path)
    if not file.endswith(".py"):
        raise UserError(f"{flag} {spec}: name a file and its function, as FILE.py:FUNCTION")
    if not path.is_file() or module_spec is None or module_spec.loader is None:
        raise UserError(f"{flag} {spec}: there is no file {file}")
    if path not in _modules:
        module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
        sys.path.append(str(path.parent))  # for the modules beside it
        asyncio.set_event_loop(_event_loop(os.getpid()))
        try:
            module_spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            raise UserError(f"{flag} {spec}: importing {file} raised {error!r}") from None
        _modules[path] = module
    if not callable(getattr(_modules[path], name, None)):
        raise UserError(f"{flag} {spec}: {file} has no function called {name}")
    return getattr(_modules[path], name)


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _place(frames: Sequence[tuple[FrameType, int]]) -> str:
    """The innermost line of a file that the user named. `frames` go inwards."""
    named = [(frame, line) for frame, line in frames if Path(frame.f_code.co_filename) in _modules]
    return "".join(f" at {frame.f_code.co_filename}:{line}" for frame, line in named[-1:])


@contextlib.contextmanager
def blamed(title: str, subject: str) -> Iterator[None]:
    """Whatever the user's code raises, `sys.exit` too, becomes one line that names its place."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{title} {error}, {subject}") from None
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        place = _place(list(traceback.walk_tb(error.__traceback__)))
        raise UserError(f"{title} failed with {error!r}{place}, {subject}") from None


@contextlib.contextmanager
def _watched(describe: Callable[[FrameType | None, str], str], timeout: float | None, since: float) -> Iterator[None]:
    """Interrupt the main thread to report a long wait, and to end one that is over `timeout`.

    `since` is when the oldest call began.
    """
    started, done, report_at, limit = time.monotonic(), threading.Event(), _FIRST_REPORT, timeout or math.inf

    def is_overtaken() -> bool:
        return any(since < moment < time.monotonic() - _GRACE for moment in _terminations)

    def look(_: int, frame: FrameType | None) -> None:
        nonlocal report_at
        waited = 0 if done.is_set() else time.monotonic() - started
        if waited >= limit:
            raise _Late(describe(frame, f"gave no answer within --reward-timeout {limit:g}"))
        if waited and is_overtaken():
            raise _Late(describe(frame, "gave no answer after SIGTERM, which may have ended its workers"))
        if waited >= report_at:
            line = describe(frame, f"has kept rank {os.environ.get('RANK', 0)} waiting for {waited:.0f} s")
            os.write(2, printable(f"\nwarning: {line}. --reward-timeout sets a limit.\n").encode())
            report_at *= 2

    def wake(thread: int) -> None:
        while not done.wait(0.2):
            if time.monotonic() - started >= min(limit, report_at) or is_overtaken():
                signal.pthread_kill(thread, signal.SIGVTALRM)

    # The thread wakes a call that sleeps. The timer counts CPU time, for one that holds the GIL, as a regex does.
    signal.signal(signal.SIGVTALRM, look)
    signal.setitimer(signal.ITIMER_VIRTUAL, min(limit, report_at), 1)
    threading.Thread(target=wake, args=[threading.get_ident()], daemon=True).start()
    try:
        yield
    except _Late as late:
        raise UserError(str(late)) from None
    finally:
        done.set()  # the handler stays, since a signal may be on its way
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _wanted(call: Call) -> Mapping[str, Any]:
    parameters = inspect.signature(call.function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in call.arguments.items() if takes_all or name in parameters}


class Calls(contextlib.AbstractContextManager["Calls"]):
    """Those that have not answered yet. They make progress only within `answers`, and only that time is limited."""

    def __init__(self, timeout: float | None) -> None:
        self._loop, self._timeout = _event_loop(os.getpid()), timeout
        self._open: dict[int, tuple[Call, float]] = {}  # with when each was added, oldest first
        self._begun: dict[int, tuple[Any, asyncio.Task]] = {}  # the user's coroutine, and our task that awaits it

    def __len__(self) -> int:
        return len(self._open)

    def __exit__(self, *_: Any) -> None:
        for _coroutine, task in self._begun.values():  # after a failure. Their own errors would only repeat it.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            task.cancel()

    def add(self, key: int, call: Call) -> None:
        self._open[key] = call, time.monotonic()

    def _describe(self, frame: FrameType | None, what: str) -> str:
        """The plain function that is running, or else the oldest coroutine."""
        unanswered = (key for key, (_, task) in self._begun.items() if not task.done())
        key = next(unanswered, self._current) if self._current in self._begun else self._current
        waiting = getattr(self._begun[key][0], "cr_frame", None) if key in self._begun else None
        frames = [(waiting, waiting.f_lineno)] if waiting else list(traceback.walk_stack(frame))[::-1]
        call, _ = self._open[key]
        return f"{call.title} {what}{_place(frames)}, {call.subject}"

    def answers(self, wait_for: Literal["none", "one", "all"]) -> dict[int, Any]:
        """Checked results, by key. New plain functions run in turn, and then all `async` ones together."""
        if not self._open:
            return {}
        results, self._current = {}, next(iter(self._open))
        with _watched(self._describe, self._timeout, since=self._open[self._current][1]):
            for key in [key for key in self._open if key not in self._begun]:
                self._current, (call, _) = key, self._open[key]
                with blamed(call.title, call.subject):
                    result = call.function(**_wanted(call))
                    if inspect.isawaitable(result):
                        self._begun[key] = result, self._loop.create_task(_finish(call, result))
                    else:
                        results[key] = call.read(result)
            if tasks := {key: task for key, (_, task) in self._begun.items()}:
                self._current = next(iter(tasks))
                blocks = wait_for == "all" or (wait_for == "one" and not results)
                until = asyncio.FIRST_COMPLETED if blocks and wait_for == "one" else asyncio.FIRST_EXCEPTION
                self._loop.run_until_complete(
                    asyncio.wait(tasks.values(), timeout=None if blocks else _POLL, return_when=until)
                )
                results |= {key: task.result() for key, task in tasks.items() if task.done()}
        for key in results:
            del self._open[key]
            self._begun.pop(key, None)
        return results


async def _finish(call: Call, coroutine: Any) -> Any:
    with blamed(call.title, call.subject):
        return call.read(await coroutine)


def run(calls: Sequence[Call], timeout: float | None) -> list[Any]:
    """Each call's checked result."""
    with Calls(timeout) as open_calls:
        for index, call in enumerate(calls):
            open_calls.add(index, call)
        results = open_calls.answers("all")
    return [results[index] for index in range(len(calls))]
