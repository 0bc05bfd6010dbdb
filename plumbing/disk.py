"""Files that survive a kill or a power cut: atomic writes, and JSONL."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def cache_folder() -> str:
    """Return the folder of our cache. It is empty if the user has turned the cache off."""
    all_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("PLAIN_RLHF_CACHE", os.path.join(all_caches, "plain-rlhf"))


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def remove(path: Path) -> None:
    """Remove a file, a link or a folder, if it is there."""
    if _is_folder(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def publish(partial: Path, path: Path) -> None:
    """Give a finished file, link or folder its real name."""
    is_folder = _is_folder(partial)
    contents = list(partial.iterdir()) if is_folder else [partial]
    for entry in contents:
        if not entry.is_symlink():
            sync(entry)
    partial.replace(path)
    if is_folder:  # It is a checkpoint or a model, which must be there before an older one is removed
        sync(path.parent)


@contextlib.contextmanager
def atomically(path: Path, suffix: str = ".partial") -> Iterator[Path]:
    """Yield a place to write a file, a link or a folder. That then becomes `path`, whole or not at all."""
    partial = path.with_name(path.name + suffix)
    remove(partial)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def replace(path: Path, parts: Iterable[str]) -> None:
    """Write a text file atomically."""
    with atomically(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(parts)


def as_lines(rows: Iterable[Mapping[str, Any]]) -> Iterable[str]:
    """Turn rows into the lines of a JSONL file."""
    return (json.dumps(row) + "\n" for row in rows)


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Add rows to a JSONL file."""
    with path.open("a") as file:
        file.writelines(as_lines(rows))
    sync(path)  # A checkpoint must never be ahead of the logs.


def read_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and its object, which is empty if the line is damaged.

    It passes over blank lines, and a last line that a kill or a live run has left unfinished.
    """
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield number, dict(json.loads(line))
            except (ValueError, TypeError):
                if line.strip() and line.endswith(b"\n"):
                    yield number, {}
