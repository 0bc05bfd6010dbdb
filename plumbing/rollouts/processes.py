"""What the user's code takes from the operating system: child processes, and open files."""

import contextlib
import multiprocessing
import os
import resource
import secrets
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_MARK = "PLAIN_RLHF_AGENTS"  # A process inherits this variable, and keeps it when its parent has gone.
_GRACE = 3.0  # seconds between SIGTERM and SIGKILL
_OWN_FILES = 128  # what a rank needs besides its episodes
_FILES_PER_EPISODE = 8  # both ends of a few connections, and a child's pipes


@dataclass(frozen=True)
class _Process:
    pid: int
    start_time: int  # A pid can be used again, and then this differs.


def _running() -> dict[_Process, int]:
    """Returns each process with its parent's pid, from Linux's /proc."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has just ended
            fields = (path / "stat").read_bytes().rpartition(b")")[2].split()
            state, parent, start_time = fields[0], fields[1], fields[19]
            if state != b"Z":
                parents[_Process(int(path.name), int(start_time))] = int(parent)
    return parents


def _has_mark(process: _Process, mark: str) -> bool:
    with contextlib.suppress(OSError):  # it has ended, or is another user's
        return f"{_MARK}={mark}".encode() in Path(f"/proc/{process.pid}/environ").read_bytes()
    return False


def _started_since(before: set[_Process], mark: str) -> set[_Process]:
    """Returns this process's new children, their descendants, and the orphans that any of them left."""
    # Python ends a pool's workers itself, and would hang at exit on a lock that a killed worker held.
    pool_workers = {child.pid for child in multiprocessing.active_children() if child.daemon}
    parents = {
        process: parent
        for process, parent in _running().items()
        if process not in before and process.pid not in pool_workers
    }
    found = {process for process, parent in parents.items() if parent == os.getpid() or _has_mark(process, mark)}
    while True:
        pids = {process.pid for process in found}
        children = {process for process, parent in parents.items() if parent in pids} - found
        if not children:
            return found
        found |= children


def _send(processes: set[_Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(OSError):  # it has just ended
            os.kill(process.pid, number)


@contextlib.contextmanager
def children_ended() -> Iterator[None]:
    """Ends, as the block ends, every process that was started inside it."""
    before = set(_running())
    mark = secrets.token_hex(16)
    os.environ[_MARK] = mark
    try:
        yield
    finally:
        os.environ.pop(_MARK, None)
        left = _started_since(before, mark)
        _send(left, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE
        while left and time.monotonic() < deadline:
            time.sleep(0.02)
            left &= _running().keys()
        _send(left | _started_since(before, mark), signal.SIGKILL)


def make_room_for_episodes(wanted: int) -> int:
    """Raises the limit on open files as far as is needed and allowed. Returns how many episodes can be open at once."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserved = len(os.listdir("/dev/fd")) + _OWN_FILES
    needed = reserved + _FILES_PER_EPISODE * wanted
    if soft_limit == resource.RLIM_INFINITY or needed <= soft_limit:
        return wanted
    limit = needed if hard_limit == resource.RLIM_INFINITY else min(needed, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
    return min(wanted, max(1, (limit - reserved) // _FILES_PER_EPISODE))
