"""A source's tokens on disk, named by a hash of all that decides them. Nothing here can change a result."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from plumbing import disk
from plumbing.console import warn
from plumbing.data.store import BUFFERS, Store

_CODE = Path(__file__).parent.parent  # all of plumbing/, which forks edit
_UNUSED_DAYS = 30
_BLOCK = 2**24
_LIBRARIES = ("transformers", "tokenizers", "jinja2", "charset-normalizer", "numpy")


def _folder() -> Path | None:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "plain-rlhf")
    folder = os.environ.get("PLAIN_RLHF_CACHE", default)
    return Path(folder) if folder else None


def hash_files(paths: Iterable[str | Path]) -> str:
    digests = []
    for path in paths:
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


@functools.cache
def _program() -> list[str]:
    """What reads the rows in this process: our code, and the libraries' versions."""
    code = hash_files(sorted(_CODE.rglob("*.py")))
    return [code, *map(importlib.metadata.version, _LIBRARIES)]


def _name(*settings: Any) -> str:
    return hashlib.sha256(json.dumps([_program(), settings], default=str).encode()).hexdigest()


def key(tokenizer: Any, *settings: Any) -> str:
    """Of the tokenizer, the code that reads, and `settings`, which must say the rest."""
    own = (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map)
    return _name(own, type(tokenizer).__name__, tokenizer.split_special_tokens, settings)


def remembered(what: str, find: Callable[[], str]) -> str:
    """A word that is slow to find, kept as the one column of a store with no rows. `what` is all that decides it."""
    if (store := load(_name(what), 0)) is None:
        save(_name(what), store := Store(0, columns={find(): None}))
    return next(iter(store.columns))


def load(name: str, answers: int) -> Store | None:
    """None if it is not there, or not whole: a zip file has a checksum for each part."""
    folder, store = _folder(), Store(answers)
    if folder is None or not os.path.isfile(path := folder / f"{name}.tokens"):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            for member in BUFFERS:
                buffer = getattr(store, member)
                del buffer[:]
                with archive.open(f"{name}/{member}") as file:
                    while block := file.read(_BLOCK):
                        buffer.frombytes(block)
            for member, values in json.loads(archive.read(f"{name}/summary")).items():
                getattr(store, member).update(values)
    except Exception as error:  # damage shows as many kinds
        warn(f"the cached tokens in {path} cannot be read ({error}), so they are made again")
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return store


def save(name: str, store: Store) -> None:
    """Whole or not at all. It also removes what has lain unused."""
    if (folder := _folder()) is None:
        return
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # the tokens spell the user's data
        for old in [*folder.glob("*.tokens"), *folder.glob("*.partial"), *folder.glob("partial-*/tokens")]:
            with contextlib.suppress(FileNotFoundError):  # another run was quicker
                if time.time() - old.stat().st_mtime > _UNUSED_DAYS * 86400:
                    old.unlink()
        entry, own_suffix = folder / f"{name}.tokens", f".{uuid.uuid4().hex}.partial"  # two runs may write at once
        with disk.atomically(entry, own_suffix) as partial, zipfile.ZipFile(partial, "w") as archive:
            for member in BUFFERS:
                with archive.open(f"{name}/{member}", "w", force_zip64=True) as file:
                    file.write(memoryview(getattr(store, member)))
            summary = {member: getattr(store, member) for member in ("columns", "seen", "counts", "places")}
            archive.writestr(f"{name}/summary", json.dumps(summary))
    except OSError as error:
        warn(f"cannot cache the tokens in {folder} ({error.strerror}); PLAIN_RLHF_CACHE names another folder, or none")
