"""What makes a run the same run: hashes of the files that its flags name, on every rank, and whether it has begun."""

import json
from pathlib import Path
from typing import Any

from plumbing import data, launch
from plumbing.console import UserError
from plumbing.launch import user_code
from plumbing.storage import checkpoints, model_names
from plumbing.storage.model_names import HASHES, PROMPTING, contents, fingerprint, split_label
from plumbing.storage.settings import Settings, differences


def of_files(settings: Settings, train: data.Dataset, held_out: data.Dataset) -> dict[str, Any]:
    """What flags do not pin down: what is in the files that they name."""
    values = [settings[flag] for flag in settings.rules.models]
    names = [name for value in values for name in (value if isinstance(value, list) else [value]) if name]
    named = [parts for parts in map(split_label, names) if not user_code.is_code(parts[0])]
    return {
        "training data": f"{len(train)} rows with hash {train.fingerprint[:12]}",
        "held-out data": f"{len(held_out)} rows with hash {held_out.fingerprint[:12]}",
        PROMPTING: json.dumps(train.prompting),
        HASHES: " ".join(map(fingerprint, names)),
        "hash of the rewards with a label": " ".join(fingerprint(name) for name, label in named if label),
    } | contents([name for name, _ in named])


def refuse_unless_ranks_agree(settings: Settings) -> None:
    """Paths may differ from machine to machine, since what is in the files is compared."""
    first, *others = launch.gather(
        {name: model_names.portable(x) if name in settings.rules.paths else x for name, x in settings.items()}
    )
    for rank, other in enumerate(others, 1):
        if names := differences(first, other, settings.rules.per_rank):
            listed = "; ".join(f"{name} is {first[name]} on rank 0 and {other[name]} on rank {rank}" for name in names)
            raise UserError(f"the ranks were started differently ({listed}): give them all the same command and files")


def is_new(out: Path) -> bool:
    return not checkpoints.saved(out / "checkpoints") and not (out / "model").exists()


def how_to_go_on(out: Path) -> str:
    return f"To train on from it, use --start-from {out} with a new --out."


def advice(out: Path) -> str:
    """For a folder that is refused."""
    return "" if is_new(out) else f". {how_to_go_on(out)}"
