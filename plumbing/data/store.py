"""Tokenised rows in flat arrays, at five bytes a token, and their cache on disk, which changes no result."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import time
import uuid
from array import array
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common import Example
from plumbing import disk
from plumbing.console import warn

PROMPT, ANSWER, FOLLOWS = range(3)  # the kinds of an example's parts
_CODE = Path(__file__).parent.parent  # all of plumbing/, which forks edit
_UNUSED_DAYS = 30


class Store:
    def __init__(self) -> None:
        self.arrays: dict[str, array] = {
            "ids": array("i"),
            "targets": array("B"),
            "sizes": array("q"),  # of each prompt and continuation in `ids`
            "kinds": array("B"),  # of the same
            "margins": array("f"),
            "records": array("B"),  # JSON, for prompts
            "record_sizes": array("q"),
            "texts": array("B"),  # two an example, by which it is held out: its opening question, and its whole prompt
            "text_sizes": array("q"),
        }
        self.columns: dict[str, None] = {}  # of all records
        self.unread: dict[str, None] = {}
        self.seen: dict[str, None] = {}  # what any row had, of what the flags need to know
        self.counts: Counter[str] = Counter()  # how often each thing happened to the rows
        self.places: dict[str, str] = {}  # and where first

    def __len__(self) -> int:
        return len(self.arrays["margins"])

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self.arrays[name])

    def count(self, event: str, where: str, times: int = 1) -> None:
        self.counts[event] += times
        self.places.setdefault(event, where)

    def _add_text(self, name: str, text: str) -> None:
        self.arrays[f"{name}s"].frombytes(data := text.encode(errors="replace"))
        self.arrays[f"{name}_sizes"].append(len(data))

    def add(self, example: Example, margin: float, texts: Iterable[str], record: dict[str, Any] | None) -> None:
        parts = (example.prompt, *example.continuations)
        self.arrays["ids"].frombytes(b"".join(map(bytes, parts)))
        self.arrays["targets"].frombytes(bytes(len(example.prompt)) + b"".join(map(bytes, example.targets or ())))
        self.arrays["sizes"].extend(map(len, parts))
        self.arrays["kinds"].extend([PROMPT, *(ANSWER + follows for follows in example.follows)])
        self.arrays["margins"].append(margin)
        for text in texts:
            self._add_text("text", text)
        if record is not None:
            self.columns |= dict.fromkeys(record)
            self._add_text("record", json.dumps(record, default=str))

    def extend(self, other: "Store") -> None:
        for name, own in self.arrays.items():
            own.extend(other.arrays[name])
        self._merge(vars(other))

    def _merge(self, summary: dict[str, Any]) -> None:
        self.places = summary["places"] | self.places
        for name in ("columns", "unread", "seen", "counts"):
            getattr(self, name).update(summary[name])


def hash_files(paths: Iterable[str | Path]) -> str:
    digests = []
    for path in paths:
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


@functools.cache
def _program() -> list[str]:
    libraries = map(importlib.metadata.version, ("transformers", "tokenizers", "jinja2", "chardet", "numpy"))
    return [hash_files(sorted(_CODE.rglob("*.py"))), *libraries]


def cache_path(tokenizer: Any, *settings: Any) -> Path | None:
    """Named by the code that reads, the tokenizer, and `settings`, which must say the rest. None with no cache."""
    own = (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map)
    name = hashlib.sha256(json.dumps([_program(), own, settings], default=str).encode()).hexdigest()
    return Path(folder, f"{name}.tokens") if (folder := disk.cache_folder()) else None


def load(path: Path) -> Store | None:
    """None if it is not there, or not whole: it is a zip file, with a checksum for each array."""
    if not os.path.isfile(path):
        return None
    store = Store()
    try:
        with np.load(path) as saved:
            for name, own in store.arrays.items():
                own.frombytes(saved[name].view(np.uint8))
            store._merge(json.loads(saved["summary"].tobytes()))
    except Exception as error:  # damage shows as many kinds
        warn(f"the cached tokens in {path} cannot be read ({error}), so they are made again")
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return store


def save(path: Path, store: Store) -> None:
    """Whole or not at all. It also removes what has lain unused."""
    summary = json.dumps({name: value for name, value in vars(store).items() if name != "arrays"})
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # the tokens spell the user's data
        for old in [*path.parent.glob("*.tokens"), *path.parent.glob("*.partial")]:
            with contextlib.suppress(FileNotFoundError):  # another run was quicker
                if time.time() - old.stat().st_mtime > _UNUSED_DAYS * 86400:
                    old.unlink()
        with disk.atomically(path, f".{uuid.uuid4().hex}.partial") as partial, open(partial, "wb") as file:
            np.savez(file, summary=np.frombuffer(summary.encode(), np.uint8), **store.arrays)  # type: ignore[arg-type]
    except OSError as error:
        warn(f"cannot cache the tokens in {path.parent} ({error.strerror}); set PLAIN_RLHF_CACHE to another folder")
