"""The user's own functions: loading them, calling them, and saying where one failed or is stuck.

They run on the main thread, where `signal.alarm` works, and `async` ones share one event loop for the process.
"""

import asyncio
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import math
import os
import random
import signal
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Literal

import numpy as np

from plumbing.console import UserError, printable
from plumbing.launch.ending import stop

_FIRST_REPORT = 60.0  # seconds. Each later one comes after twice as long.
_POLL = 0.001  # seconds for which coroutines run, when no answer is waited for
_OURS = ("common", "fastpath", "plumbing", "examples")
_SOURCES = (
    "__plain_rlhf_sources__"  # on a module that a flag names: its file as imported, and those beside that it took
)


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
    seed: int | None = None  # for `random` and `numpy.random`, so that the call draws the same on any rank


def _loaded() -> dict[str, dict[Path, bytes]]:
    """The sources of each module that a flag has named."""
    found = {name: getattr(module, "__dict__", {}).get(_SOURCES) for name, module in list(sys.modules.items())}
    return {name: sources for name, sources in found.items() if sources}


def forget() -> None:
    """A new run imports the files anew."""
    files = {str(file) for own in _loaded().values() for file in own}
    sys.path[:] = [folder for folder in sys.path if not isinstance(folder, _UsersFolder)]
    for name, module in list(sys.modules.items()) if files else ():
        if getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]


class _UsersFolder(str):
    """In `sys.path`."""


def _key(name: str) -> str:
    """In `sys.modules`. Files of one name in two folders are two modules."""
    return f"_users_{zlib.crc32(bytes(Path(name).resolve())):08x}" if name.endswith(".py") else name


def _import(name: str) -> None:
    """A file, or else a module from what is installed or from the working folder."""
    folder, known = Path(name).resolve().parent if name.endswith(".py") else Path.cwd(), set(sys.modules)
    others = {Path(each) for each in sys.path if isinstance(each, _UsersFolder)} - {folder}
    sys.path.append(_UsersFolder(folder))
    asyncio.set_event_loop(_event_loop(os.getpid()))
    if name.endswith(".py"):
        module = sys.modules[_key(name)] = ModuleType(_key(name))
        module.__file__ = str(path := Path(name).resolve())
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # not from a .pyc, which can miss a quick edit
    else:
        module = importlib.import_module(name)
    files = [Path(module.__file__)] if getattr(module, "__file__", None) else []  # type: ignore[arg-type]
    for helper in sorted(each for each in sys.modules.keys() - known if each.partition(".")[0] not in _OURS):
        top, file = folder / helper.partition(".")[0], Path(getattr(sys.modules[helper], "__file__", None) or "")
        files += [file] * (name.endswith(".py") and (file == top.with_suffix(".py") or file.is_relative_to(top)))
    setattr(module, _SOURCES, {file: file.read_bytes() for file in files})
    for twin in (other / file.name for file in folder.glob("*.py") for other in others if (other / file.name).exists()):
        if getattr(sys.modules.get(twin.stem), "__file__", None) in (str(twin), str(folder / twin.name)):
            raise UserError(f"shares the module name {twin.stem} with {twin}: rename one of the two files")


def is_code(name: str) -> bool:
    """Is this FILE.py or package.module, and not a model?"""
    if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
        return name.endswith(".py")
    if Path(name).is_dir():
        return Path(name, "__init__.py").exists()
    return "." in name or Path(f"{name}.py").exists() or importlib.util.find_spec(name) is not None


def version(spec: str) -> str:
    """Of the code that FILE.py:FUNCTION runs, once it is loaded."""
    files = getattr(sys.modules[_key(spec.rpartition(":")[0])], _SOURCES)
    return "+".join(hashlib.sha256(source).hexdigest()[:12] for source in files.values())


def sources() -> list[dict[Path, bytes]]:
    """As they were imported: each file that a flag names, and then the modules beside it that it took."""
    return list(_loaded().values())


def load(flag: str, spec: str) -> Callable[..., Any]:
    """FILE.py:NAME or package.module:NAME. A file is imported once a run, so that its functions can share state."""
    file, _, name = spec.rpartition(":")
    if not (file.endswith(".py") or all(map(str.isidentifier, file.split(".")))):
        raise UserError(f"{flag} {spec}: name a file and its function, as FILE.py:FUNCTION or package.module:FUNCTION")
    if not hasattr(sys.modules.get(_key(file)), _SOURCES):
        if file.endswith(".py") and not Path(file).is_file():
            raise UserError(f"{flag} {spec}: there is no file {file}")
        with blamed(f"{flag} {spec}: importing {file}", "at start-up"):
            _import(file)
    if not callable(function := getattr(sys.modules[_key(file)], name, None)):
        raise UserError(f"{flag} {spec}: {file} has no function called {name}")
    return function


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _place(frames: Sequence[tuple[FrameType, int]]) -> str:
    """The innermost line of a file that the user named. `frames` go inwards."""
    named = [(frame, line) for frame, line in frames if _SOURCES in frame.f_globals]
    return "".join(f" at {frame.f_code.co_filename}:{line}" for frame, line in named[-1:])


@contextlib.contextmanager
def blamed(title: str, subject: str) -> Iterator[None]:
    """Whatever the user's code raises, `sys.exit` too, becomes one line that names its place."""
    folder = os.getcwd()
    try:
        with contextlib.chdir(folder):  # our paths may be relative, and other episodes share the process
            yield
            if not os.path.samefile(".", folder):
                raise UserError("changed the working folder; use absolute paths, or a subprocess's `cwd`")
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

    def look(_: int, frame: FrameType | None) -> None:
        nonlocal report_at
        waited = 0 if done.is_set() else time.monotonic() - started
        if waited >= limit:
            raise _Late(describe(frame, f"gave no answer within --reward-timeout {limit:g}"))
        if waited and stop.is_overdue(since):
            raise _Late(describe(frame, "gave no answer after a signal, which may have ended its workers"))
        if waited >= report_at:
            line = describe(frame, f"has kept rank {os.environ.get('RANK', 0)} waiting for {waited:.0f} s")
            os.write(2, printable(f"\nwarning: {line}. --reward-timeout sets a limit.\n").encode())
            report_at *= 2

    def wake(thread: int) -> None:
        while not done.wait(0.2):
            if time.monotonic() - started >= min(limit, report_at) or stop.is_overdue(since):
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


def wanted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _seed_for(call: Call) -> None:
    if call.seed is not None:
        random.seed(call.seed)
        np.random.seed(call.seed)


class Calls(contextlib.AbstractContextManager["Calls"]):
    """Those that have not answered yet. They make progress only within `answers`, and only that time is limited."""

    def __init__(self, timeout: float | None) -> None:
        self._loop, self._timeout = _event_loop(os.getpid()), timeout
        self._open: dict[int, tuple[Call, float]] = {}  # with when each was added, oldest first
        self._begun: dict[int, tuple[Any, asyncio.Task]] = {}  # the user's coroutine, and our task that awaits it
        self.met_a_coroutine = False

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
                    _seed_for(call)
                    result = call.function(**wanted(call.function, call.arguments))
                    if inspect.isawaitable(result):
                        self.met_a_coroutine = True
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
        _seed_for(call)
        return call.read(await coroutine)


def run(calls: Sequence[Call], timeout: float | None) -> list[Any]:
    """Each call's checked result."""
    with Calls(timeout) as open_calls:
        for index, call in enumerate(calls):
            open_calls.add(index, call)
        results = open_calls.answers("all")
    return [results[index] for index in range(len(calls))]
