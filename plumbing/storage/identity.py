"""A model's id tells what its name stands for: a hub model's commit, or a checksum of every byte of a local one."""

import hashlib
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from plumbing import flags, launch
from plumbing.console import UserError
from plumbing.launch import user_code
from plumbing.storage import checkpoints, model_names, older_runs, records
from plumbing.storage.records import ID

_CONFIGS = ("*config.json", "tokenizer.*", "*.jinja", "special_tokens_map.json", "added_tokens.json", "score_mean.json")


def _digest(name: str, patterns: Sequence[str], digest_of_base: str) -> str:
    """Hash a model's files that match these patterns. A hub model counts by its commit, and a single file whole."""
    path = Path(name)
    on_the_hub = "" if path.exists() else f"{model_names.repository(name)}@{model_names.commit(name)}"
    files = [path] if path.is_file() else sorted(file for pattern in patterns for file in path.glob(pattern))
    checksums = [checkpoints.checksum(file) for file in files]
    return hashlib.sha256(repr((on_the_hub, digest_of_base, checksums)).encode()).hexdigest()[:12]


def of(spec: str) -> str:
    """Return an id. A model's is WEIGHTS+CONFIGS, and covers the models beneath it. Code's is its function's name."""
    name, label = model_names.split_label(spec)
    if user_code.is_code(name):
        return f"code:{label}"
    if checkpoint := model_names.checkpoint(name):
        check(checkpoint)
    base_weights = ""
    base_configs = ""
    if base := model_names.base_of(name):
        base_weights, base_configs = of(base).split("+")
    own = f"{_digest(name, model_names.WEIGHTS, base_weights)}+{_digest(name, _CONFIGS, base_configs)}"
    return f"{own}:{label}" if label else own


def of_all(specs: Sequence[str]) -> list[str]:
    """Return each one's id. Every rank must call this. Of the ranks that see the same files, the first reads them."""
    places = [(socket.gethostname(), str(Path(spec).resolve())) for spec in specs]
    places_by_rank = launch.gather(places)
    read_by_others = {place for other in places_by_rank[: dist.get_rank()] for place in other}

    def read_own_share() -> dict[tuple[str, str], str]:
        return {place: of(spec) for place, spec in zip(places, specs) if place not in read_by_others}

    ids: dict[tuple[str, str], str] = {}
    for share in launch.on_every_rank(read_own_share):
        ids |= share
    return [ids[place] for place in places]


def of_flags(settings: Mapping[str, Any], flag_names: Sequence[str]) -> dict[str, str]:
    """Return the settings that hold an id for each of these flags, and the commit of each hub model."""
    specs = [spec for flag in flag_names for spec in records.listed(settings[flag])]
    id_of = dict(zip(specs, of_all(specs)))
    ids = {ID + flag: " ".join(id_of[spec] for spec in records.listed(settings[flag])) for flag in flag_names}
    names = [model_names.split_label(spec)[0] for spec in specs]
    return ids | model_names.commits([name for name in names if not user_code.is_code(name)])


def check(checkpoint: model_names.Checkpoint) -> None:
    """Refuse a checkpoint as a model, unless it is whole and what its run started from is still as it was."""
    if not checkpoints.is_intact(checkpoint.path, alone=True):
        raise UserError(f"the checkpoint {checkpoint.path} is damaged: name another")
    for flag, name in (("model", checkpoint.start), ("chat_template", checkpoint.chat_template)):
        if not name:
            continue
        id_now = of(name)
        stored = older_runs.with_ids(checkpoint.settings | {flag: name}, {flag: name, ID + flag: id_now})
        if stored[ID + flag] != id_now:
            raise UserError(
                f"{checkpoint.path} needs the {flags.dashed(flag)} that its run started from, and {name} has changed "
                "since, or is not there: restore it, or work from the folder where that run was started"
            )
