"""Telling whether a model or a file is still the one that a release up to 08c9a8b stored a hash of.

Those releases stored no ids. They stored the `_fingerprint` of each model, in a few lists.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plumbing.storage import model_names, records
from plumbing.storage.records import ID

_STARTING_MODELS = "hash of the starting models"
_TEMPLATE = "hash of the chat template's file"
_LISTS_OF_HASHES = (_STARTING_MODELS, _TEMPLATE, "hash of the rewards with a label", "hash of the models")


def _fingerprint(source: model_names.ModelSource) -> str:
    """Hash a template's file whole, or 64 blocks of each of a model's weight files."""
    name = source.name
    if Path(name).is_file():
        return hashlib.sha256(Path(name).read_bytes()).hexdigest()[:12]
    digest = hashlib.sha256()
    if source.checkpoint:
        digest.update(source.checkpoint.settings.get(_STARTING_MODELS, "")[:12].encode())
    elif source.base:
        digest.update(_fingerprint(source.base).encode())
    for path in sorted(file for pattern in model_names.WEIGHTS for file in Path(name).glob(pattern)):
        with path.open("rb") as file:
            for block in range(64):
                file.seek(path.stat().st_size * block // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()[:12]


def _hashed_names(flag: str, value: object, stored: Mapping[str, Any]) -> list[str]:
    """Of the names in a flag's value, return those that the stored run would have hashed."""
    names = [model_names.split_label(spec)[0] for spec in records.listed(value)]
    if flag in ("model", "reward", "reference"):
        return [name for name in names if Path(name).is_dir()]
    if flag == "chat_template" and _TEMPLATE in stored:
        return [name for name in names if Path(name).is_file()]
    return []


def _is_unchanged(flag: str, value: object, stored: Mapping[str, Any]) -> bool:
    hashes = " ".join(stored.get(name) or "" for name in _LISTS_OF_HASHES).split()
    hashed_names = _hashed_names(flag, value, stored)
    hashes_now = [_fingerprint(model_names.resolve(name)) for name in hashed_names]
    if flag == "model" and hashed_names == [value] and hashes_now[0] == hashes[0]:
        return True  # The starting model's hash comes first, so that model is known even if it has moved.
    paths_then = [Path(spec) for spec in records.listed(stored.get(flag))]
    paths_now = [Path(spec) for spec in records.listed(value)]
    return paths_then == paths_now and set(hashes_now) <= set(hashes)


def with_ids(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Add the ids that the stored settings lack. A flag gets today's id if what it names still has the old hashes."""
    completed = dict(stored)
    for name in now:
        if name.startswith(ID) and name not in stored:
            flag = name.removeprefix(ID)
            completed[name] = now[name] if _is_unchanged(flag, now[flag], stored) else records.OTHER_ID
    return completed
