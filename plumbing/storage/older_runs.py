"""What a release's args.json means today."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plumbing.storage import model_names
from plumbing.storage.records import ID, listed

_STARTS, _TEMPLATE = "hash of the starting models", "hash of the chat template's file"
_HASHES = (_STARTS, _TEMPLATE, "hash of the rewards with a label", "hash of the models")


def with_flags(stored: Mapping[str, Any]) -> dict[str, Any]:
    """With what the run did for each flag that it lacks, where that is not the flag's default."""
    has_frozen = stored.get("lora_rank") or stored.get("train_top_layers")
    tokens = {"train_template_tokens": not has_frozen, "all_template_tokens": not stored.get("chat_template")}
    return {"importance_cap": None, "prompt_format": "raw", "balance_experts": False, **tokens, **stored}


def _fingerprint(name: str) -> str:
    """Of a few blocks of each weight file, or of a template's file."""
    if Path(name).is_file():
        return hashlib.sha256(Path(name).read_bytes()).hexdigest()[:12]
    found, base = model_names.checkpoint(name), model_names.adapter_base(name)
    digest = hashlib.sha256(
        (found.settings.get(_STARTS, "")[:12] if found else _fingerprint(base) if base else "").encode()
    )
    for path in sorted(file for pattern in model_names.WEIGHTS for file in Path(name).glob(pattern)):
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()[:12]


def with_ids(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Up to 08c9a8b, a run stored other hashes. A flag has today's id if what it names now has those."""
    ids, hashes = {}, " ".join(stored.get(name) or "" for name in _HASHES).split()
    for flag in (name.removeprefix(ID) for name in now if name.startswith(ID) and name not in stored):
        names = [model_names.split_label(spec)[0] for spec in listed(now[flag])]
        is_hashed = Path.is_dir if flag in ("model", "reward", "reference") else Path.is_file
        local = [name for name in names if is_hashed(Path(name))]
        local *= is_hashed is Path.is_dir or (flag == "chat_template" and _TEMPLATE in stored)
        has_moved = flag == "model" and local == [now[flag]] and _fingerprint(local[0]) == hashes[0]
        is_same = [*map(Path, listed(stored.get(flag)))] == [*map(Path, listed(now[flag]))] and all(
            _fingerprint(x) in hashes for x in local
        )
        ids[ID + flag] = now[ID + flag] if is_same or has_moved else "another"
    return {**stored, **ids}
