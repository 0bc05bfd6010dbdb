"""--start-from: which checkpoint a branch starts from, and whether it can."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plumbing.console import UserError, say, warn_once
from plumbing.flags import Rule
from plumbing.runs import trained_prompts
from plumbing.storage import checkpoints, model_names, records
from plumbing.storage.model_names import Checkpoint
from plumbing.storage.settings import Settings


def _intact_checkpoint(name: Path, out: Path) -> Checkpoint:
    """Return the checkpoint that is named, or else the newest intact one of the run that is named."""
    named = model_names.checkpoint_at(name)
    run = named.run if named else name.resolve()
    settings = records.read_settings(run)
    if settings is None:
        raise UserError(f"--start-from {name} is neither a run's folder nor its checkpoint; a model is for --model")
    if out.resolve().is_relative_to(run):
        raise UserError(f"--start-from leaves {run} as it is: choose an --out outside that folder")
    if named:
        if not checkpoints.is_intact(named.path, alone=True):
            raise UserError(f"the checkpoint {name} is damaged: name another")
        return named
    for path in reversed(checkpoints.saved(run / "checkpoints")):
        if checkpoints.is_intact(path, alone=True):
            return Checkpoint(path, settings)
        warn_once(f"{path} is damaged, so --start-from passes over it")
    raise UserError(f"--start-from {name} has no intact checkpoint")


def _split_seed(settings: Mapping[str, Any]) -> int | None:
    """Return the seed that draws the held-out rows from the data."""
    if settings.get("split_seed") is None:
        return settings.get("seed")
    return settings["split_seed"]


def _draws_held_out_rows(settings: Settings) -> bool:
    return settings["eval_fraction"] > 0 and not settings["eval_data"]


def find(name: Path, out: Path, settings: Settings) -> Checkpoint:
    """Find the checkpoint, and refuse a branch that cannot start from it. `settings` are the branch's, so far."""
    source = _intact_checkpoint(name, out)
    changes = settings.changes_from(source.settings)

    fixed = [setting for setting in ("script", *settings.flags_with(Rule.FIXED)) if setting in changes]
    if fixed:
        listing = "; ".join(changes[setting] for setting in fixed)
        fix = "use its script" if "script" in fixed else f"add {settings.flags_of(source.settings, fixed)}"
        raise UserError(f"{source.run} is another kind of run ({listing}): {fix}")
    split_seed = _split_seed(source.settings)
    if _draws_held_out_rows(settings) and _split_seed(settings) != split_seed:
        raise UserError(f"another seed would hold out rows that {source.run} trained on: add --split-seed {split_seed}")
    if "model" in changes:
        raise UserError(
            f"{source.path} needs the --model that it started from, {source.settings['model']}, as it was then. "
            "To begin at step 0 with a new reference, give the checkpoint as --model instead."
        )
    return source


def announce(source: Checkpoint, settings: Settings, last_step: int) -> list[str]:
    """Say where the branch starts, once its data is read. Return the names of the settings in which it differs."""
    if last_step <= source.step:
        raise UserError(
            f"{source.path} is at step {source.step}, and this run would end at step {last_step}: "
            "raise --max-steps or --epochs, which count from the first run's start"
        )
    changes = settings.changes_from(source.settings)
    changes.pop("start_from", None)
    has_same_sources = source.settings.get(records.ROWS) == settings[records.ROWS]
    draws_same_rows = has_same_sources and "eval_fraction" not in changes and "max_length" not in changes
    may_draw_others = "held-out data" in changes and _draws_held_out_rows(settings) and not draws_same_rows
    if may_draw_others and not trained_prompts.are_recorded(source.run):
        raise UserError(
            f"{source.run} kept no record of its prompts, so on other data a branch could hold out some that it "
            "trained on: give --eval-data, or --eval-fraction 0"
        )
    say("; ".join([f"starting from {source.path}", *changes.values()]))
    return list(changes)
