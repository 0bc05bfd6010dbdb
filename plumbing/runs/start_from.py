"""--start-from: which checkpoint a new run starts from, and whether it can."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plumbing.console import UserError, warn
from plumbing.storage import checkpoints, model_names, records
from plumbing.storage.settings import Settings


def _newest(run: Path) -> Path:
    if records.read_settings(run) is None:
        raise UserError(
            f"--start-from {run} is neither a run's folder nor its checkpoints/step-N; a model is for --model"
        )
    for path in reversed(checkpoints.saved(run / "checkpoints")):
        if checkpoints.is_intact_alone(path):
            return path
        warn(f"{path} is damaged, so --start-from passes over it")
    raise UserError(f"--start-from {run} has no intact checkpoint")


def _split(settings: Mapping[str, Any]) -> int | None:
    return settings.get("seed") if settings.get("split_seed") is None else settings["split_seed"]


def find(name: Path, out: Path, settings: Settings, steps: float = math.inf) -> model_names.Checkpoint:
    """`settings` and `steps` are the new run's, as far as they are known. Nothing is written."""
    source = model_names.checkpoint(name) or model_names.checkpoint(_newest(name))
    assert source is not None
    if out.resolve().is_relative_to(source.run):
        raise UserError(f"--start-from leaves {source.run} as it is: choose an --out outside that folder")
    if not checkpoints.is_intact_alone(source.path):
        raise UserError(f"the checkpoint {name} is damaged: name another")
    changes = settings.changes_from(source.settings)
    if fixed := [setting for setting in ("script", *settings.marked("fixed")) if setting in changes]:
        fix = "use its script" if "script" in fixed else f"add {settings.flags_of(source.settings, fixed)}"
        raise UserError(
            f"--start-from {name} is another kind of run ({'; '.join(map(changes.__getitem__, fixed))}): {fix}"
        )
    if settings.get("eval_fraction") and not settings.get("eval_data") and _split(settings) != _split(source.settings):
        raise UserError(
            f"another seed would hold out rows that {source.run} trained on: add --split-seed {_split(source.settings)}"
        )
    if "model" in changes:
        raise UserError(
            f"--start-from {name} needs the --model that it started from, {source.settings['model']}, as it was then. "
            "To begin at step 0 with a new reference, give the checkpoint as --model instead."
        )
    if steps <= source.step:
        raise UserError(
            f"--start-from {name} is at step {source.step}, and this run would end at step {steps}: "
            "raise --max-steps or --epochs, which count from the first run's start"
        )
    if "held-out data" in changes and not settings.get("eval_data") and settings.get("eval_fraction"):
        warn(f"the data is not that of {source.run}, which may have trained on rows that are now held out")
    return source
