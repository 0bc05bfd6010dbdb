"""The one way to tell what a name stands for: a hub model's commit, or a checksum of every byte of a local one."""

import hashlib
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from plumbing import launch
from plumbing.console import UserError
from plumbing.launch import user_code
from plumbing.storage import checkpoints, model_names, older_runs
from plumbing.storage.model_names import WEIGHTS
from plumbing.storage.records import ID, listed

_CONFIGS = ("*config.json", "tokenizer.*", "*.jinja", "special_tokens_map.json", "added_tokens.json", "score_mean.json")


def of(spec: str) -> str:
    """A model's is WEIGHTS+CONFIGS, over those of all beneath it. Of code, only its function's name counts."""
    name, label = model_names.split_label(spec)
    if user_code.is_code(name):
        return f"code:{label}"
    if found := model_names.checkpoint(name):
        check(found)
    base, path = model_names.base_of(name), Path(name)
    own = f"{model_names.repository(name)}@{model_names.commit(name)}" if not path.exists() else ""
    digests = []
    for patterns, below in zip((WEIGHTS, _CONFIGS), of(base).split("+") if base else ("", "")):
        files = [path] if path.is_file() else sorted(file for each in patterns for file in path.glob(each))
        sums = [checkpoints.checksum(file) for file in files]
        digests.append(hashlib.sha256(repr((own, below, sums)).encode()).hexdigest()[:12])
    return "+".join(digests) + f":{label}" * bool(label)


def of_all(specs: Sequence[str]) -> list[str]:
    """Every rank must call this. Of the ranks that see the same files, only the first reads them."""
    places = [(socket.gethostname(), str(Path(spec).resolve())) for spec in specs]
    earlier = {place for other in launch.gather(places)[: dist.get_rank()] for place in other}
    found = launch.on_every_rank(lambda: {x: of(spec) for x, spec in zip(places, specs) if x not in earlier})
    return [next(each[place] for each in found if place in each) for place in places]


def of_flags(settings: Mapping[str, Any], flags: Sequence[str]) -> dict[str, str]:
    """For a run's settings: an id for each of these flags, and the commit of each hub model."""
    specs = [spec for flag in flags for spec in listed(settings[flag])]
    ids = dict(zip(specs, of_all(specs)))
    names = [name for name, _ in map(model_names.split_label, specs) if not user_code.is_code(name)]
    by_flag = {ID + flag: " ".join(ids[spec] for spec in listed(settings[flag])) for flag in flags}
    return by_flag | model_names.commits(names)


def check(found: model_names.Checkpoint) -> None:
    """A checkpoint is a model only if it is whole, and what its run started from is still as it was."""
    if not checkpoints.is_intact(found.path, alone=True):
        raise UserError(f"the checkpoint {found.path} is damaged: name another")
    for flag, name in (("model", found.start), ("chat_template", found.chat_template)):
        now = {flag: name, ID + flag: of(name) if name else ""}
        if name and older_runs.with_ids({**found.settings, flag: name}, now)[ID + flag] != now[ID + flag]:
            raise UserError(
                f"{found.path} needs the --{flag.replace('_', '-')} that its run started from, and {name} has changed "
                "since, or is not there: restore it, or work from the folder where that run was started"
            )
