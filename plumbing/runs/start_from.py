"""--start-from: which checkpoint a new run starts from, and whether it can."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plumbing.console import UserError, say, warn, warn_once
from plumbing.flags import Rule
from plumbing.storage import checkpoints, model_names, records
from plumbing.storage.model_names import Checkpoint
from plumbing.storage.settings import Settings


def _intact(name: Path, out: Path) -> Checkpoint:
    """The one that is named, or a run's newest."""
    named = model_names.checkpoint(name)
    run = named.run if named else name.resolve()
    if (settings := records.read_settings(run)) is None:
        raise UserError(f"--start-from {name} is neither a run's folder nor its checkpoint; a model is for --model")
    if out.resolve().is_relative_to(run):
        raise UserError(f"--start-from leaves {run} as it is: choose an --out outside that folder")
    for path in [named.path] if named else reversed(checkpoints.saved(run / "checkpoints")):
        if checkpoints.is_intact(path, alone=True):
            return Checkpoint(path, settings)
        if named:
            raise UserError(f"the checkpoint {name} is damaged: name another")
        warn_once(f"{path} is damaged, so --start-from passes over it")
    raise UserError(f"--start-from {name} has no intact checkpoint")


def _split(settings: Mapping[str, Any]) -> int | None:
    """The seed that draws the held-out rows from the data."""
    return settings.get("seed") if settings.get("split_seed") is None else settings["split_seed"]


def _draws_held_out(settings: Settings) -> bool:
    return settings["eval_fraction"] and not settings["eval_data"]


def find(name: Path, out: Path, settings: Settings) -> Checkpoint:
    """`settings` are the new run's, as far as they are known. Nothing is written."""
    source = _intact(name, out)
    changes, split = settings.changes_from(source.settings), _split(source.settings)
    if fixed := [setting for setting in ("script", *settings.flags_with(Rule.FIXED)) if setting in changes]:
        fix = "use its script" if "script" in fixed else f"add {settings.flags_of(source.settings, fixed)}"
        raise UserError(f"{source.run} is another kind of run ({'; '.join(changes[name] for name in fixed)}): {fix}")
    if _draws_held_out(settings) and _split(settings) != split:
        raise UserError(f"another seed would hold out rows that {source.run} trained on: add --split-seed {split}")
    if "model" in changes:
        raise UserError(
            f"{source.path} needs the --model that it started from, {source.settings['model']}, as it was then. "
            "To begin at step 0 with a new reference, give the checkpoint as --model instead."
        )
    return source


def announce(source: Checkpoint, settings: Settings, steps: int) -> list[str]:
    """Once the data is read. Returns the settings that differ."""
    if steps <= source.step:
        raise UserError(
            f"{source.path} is at step {source.step}, and this run would end at step {steps}: "
            "raise --max-steps or --epochs, which count from the first run's start"
        )
    changes = {name: words for name, words in settings.changes_from(source.settings).items() if name != "start_from"}
    say("; ".join([f"starting from {source.path}", *changes.values()]))
    if "held-out data" in changes and _draws_held_out(settings):
        warn(f"the data is not that of {source.run}, which may have trained on rows that are now held out")
    return list(changes)
