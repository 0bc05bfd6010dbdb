"""The user's own functions: loading them, and saying where one has failed."""

import asyncio
import concurrent.futures
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, TypeVar

import torch

from plumbing import redaction
from plumbing.console import UserError

_Result = TypeVar("_Result")
_OURS = ("common", "fastpath", "plumbing", "examples")
_PREFIX = "_users_"  # in `sys.modules`, of each module that a flag names
_SOURCES = "__plain_rlhf_sources__"  # on a module that a flag names: its file as imported, and those that it took


class Failure(UserError):
    """A reward or an environment failed, and every rank knows. The run saves what it has done."""


class Fault(UserError):
    """Of one call of the user's code. Those that are alike have the same `kind`."""

    def __init__(self, message: str, kind: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.kind, self.reason = kind, reason  # the reason is for a model to read, and names no file


class Interrupted(BaseException):
    """No `except Exception` in the user's retry loop catches this."""


def sources() -> list[dict[Path, bytes]]:
    """As they were imported: each file that a flag names, and then the modules beside it that it took."""
    named = [sys.modules[name] for name in list(sys.modules) if name.startswith(_PREFIX)]
    return list(filter(None, (getattr(module, _SOURCES, None) for module in named)))


def forget() -> None:
    """A new run imports the files anew."""
    files = {str(file) for own in sources() for file in own}
    sys.path[:] = [folder for folder in sys.path if not isinstance(folder, _UsersFolder)]
    for name, module in list(sys.modules.items()) if files else ():
        if name.startswith(_PREFIX) or getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]


class _UsersFolder(str):
    """In `sys.path`."""


def _key(name: str) -> str:
    """In `sys.modules`. Files of one name in two folders are two modules."""
    return _PREFIX + (f"{zlib.crc32(bytes(Path(name).resolve())):08x}" if name.endswith(".py") else name)


def _import(name: str) -> None:
    """A file, or else a module from what is installed or from the working folder."""
    folder, known = Path(name).resolve().parent if name.endswith(".py") else Path.cwd(), set(sys.modules)
    others = {Path(each) for each in sys.path if isinstance(each, _UsersFolder)} - {folder}
    sys.path.append(_UsersFolder(folder))
    asyncio.set_event_loop(event_loop(os.getpid()))
    if name.endswith(".py"):
        module = sys.modules[_key(name)] = ModuleType(_key(name))
        module.__file__ = str(path := Path(name).resolve())
        as_run = {path: path.read_bytes()}
        exec(compile(as_run[path], path, "exec"), vars(module))  # not from a .pyc, which can miss a quick edit
    else:
        module, as_run = sys.modules.setdefault(_key(name), importlib.import_module(name)), {}
    files = [Path(module.__file__)] if getattr(module, "__file__", None) else []  # type: ignore[arg-type]
    for helper in sorted(each for each in sys.modules.keys() - known if each.partition(".")[0] not in _OURS):
        top, file = folder / helper.partition(".")[0], Path(getattr(sys.modules[helper], "__file__", None) or "")
        files += [file] * (name.endswith(".py") and (file == top.with_suffix(".py") or file.is_relative_to(top)))
    setattr(module, _SOURCES, {file: file.read_bytes() for file in files} | as_run)
    for twin in (other / file.name for file in folder.glob("*.py") for other in others if (other / file.name).exists()):
        if getattr(sys.modules.get(twin.stem), "__file__", None) in (str(twin), str(folder / twin.name)):
            raise UserError(f"shares the module name {twin.stem} with {twin}: rename one of the two files")


def is_code(name: str) -> bool:
    """Is this FILE.py or package.module, and not a model?"""
    if name.endswith(".py") or not all(map(str.isidentifier, name.split("."))):
        return name.endswith(".py")
    if Path(name).exists():
        return Path(name, "__init__.py").exists()
    return "." in name or Path(f"{name}.py").exists() or importlib.util.find_spec(name) is not None


def version(spec: str) -> str:
    """Of the code that FILE.py:FUNCTION runs, once it is loaded."""
    files = getattr(sys.modules[_key(spec.rpartition(":")[0])], _SOURCES)
    return "+".join(hashlib.sha256(source).hexdigest()[:12] for source in files.values())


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


def on_this_gpu(work: Callable[[], _Result]) -> Callable[[], _Result]:
    """Returns the same work for another thread, in which "cuda" would otherwise be the first card on every rank."""
    if not torch.cuda.is_initialized():
        return work
    index = torch.cuda.current_device()

    def with_device() -> _Result:
        torch.cuda.set_device(index)
        return work()

    return with_device


class _Threads(concurrent.futures.ThreadPoolExecutor):
    """These run what the user's code gives to `asyncio.to_thread`, on the rank's own GPU."""

    def submit(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future:
        return super().submit(on_this_gpu(functools.partial(function, *args, **kwargs)))


@functools.cache
def event_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Threads())
    return loop


def place(frames: Sequence[tuple[FrameType, int]]) -> str:
    """The innermost line of a file that the user named. `frames` go inwards."""
    named = [
        (frame, line) for frame, line in frames if _SOURCES in frame.f_globals and frame.f_code.co_filename[0] != "<"
    ]
    return "".join(f" at {frame.f_code.co_filename}:{line}" for frame, line in named[-1:])


@contextlib.contextmanager
def blamed(title: str, subject: str, lateness: Callable[[], str] = str) -> Iterator[None]:
    """Whatever the user's code raises, `sys.exit` too, becomes one line that names its place.

    Secrets are taken out here, since the text goes on to the model, the console, the samples and the trackers.
    """
    folder = os.getcwd()
    try:
        with contextlib.chdir(folder):  # our paths may be relative, and other episodes share the process
            yield
            if not os.path.samefile(".", folder):
                raise UserError("changed the working folder; use absolute paths, or a subprocess's `cwd`")
    except UserError as error:
        text = redaction.redacted(str(error))
        raise Fault(f"{title} {text}, {subject}", f"{title} {text.split()[0]}", text) from None
    except (Exception, SystemExit, asyncio.CancelledError, Interrupted) as error:
        where, kind = place(list(traceback.walk_tb(error.__traceback__))), type(error).__name__
        late = "" if isinstance(error, Exception) else lateness()
        text = "".join(traceback.format_exception_only(error)).partition(": ")[2].strip()  # its `str` may raise
        text = redaction.redacted(text)
        reason = late or f"{kind}: {text}"
        what = late or f"failed with {kind}({text[:300]!r})"
        raise Fault(f"{title} {what}{where}, {subject}", f"{title} {late or kind}{where}", reason) from None


def wanted(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}
