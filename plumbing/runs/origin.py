"""Where a run starts: anew, from its own checkpoint, or as a branch of another run. Nothing here writes a file."""

import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from plumbing import data, flags, launch, trackers
from plumbing.console import UserError, say
from plumbing.launch import user_code
from plumbing.runs import start_from, trained_prompts
from plumbing.runs.args import RunArgs, ScriptArgs
from plumbing.storage import checkpoints, model_names, out_folder, records
from plumbing.storage.model_names import Checkpoint, Commits
from plumbing.storage.settings import Settings

_STARTED_FROM = "started from"  # In the settings, this is the checkpoint that --start-from led to.


def _is_new(out: Path) -> bool:
    return not checkpoints.saved(out / "checkpoints") and not (out / "model").exists()


def _stored_settings(args: RunArgs) -> dict[str, Any]:
    """Return the settings of the run that a new branch starts from, or else of the run that is in --out."""
    if args.start_from is None or not _is_new(args.out):
        return records.read_settings(args.out) or {}
    if checkpoint := model_names.checkpoint_at(args.start_from):
        return checkpoint.settings
    return records.read_settings(args.start_from) or {}


def pinned_commits(args: RunArgs) -> Commits:
    """Return the commits that hub names meant to the run that this one goes on from. Every rank must call this."""
    return model_names.commits_in(launch.on_rank_zero(_stored_settings, args))


def _refuse_checkpoints_of_unfinished_runs(settings: Settings) -> None:
    for source in settings.models:
        checkpoint = source.checkpoint
        if checkpoint and not (checkpoint.run / "model").exists():
            raise UserError(
                f"a run needs its models to the end, and {checkpoint.run} has not finished, so it may yet remove "
                f"{source.name}. Use a copy: python -m plumbing.export {checkpoint.path} --out FOLDER"
            )


def _hash_of_user_code() -> int:
    return zlib.crc32(b"".join(source for group in user_code.sources() for source in group.values()))


class Origin:
    """It is completed in two stages: by `check` from the flags, and then by `add_data`. Every rank must call both."""

    settings: Settings  # from `check` on
    is_evaluated: np.ndarray  # From `add_data` on, this is false for each held-out row that an ancestor trained on.
    trained_prompts: np.ndarray  # From `add_data` on, these are the hashes of this run's and its ancestors' prompts.

    def __init__(self, script: str, args: ScriptArgs) -> None:
        self._script = script
        self._args = args
        self._out = args.run.out
        self.is_checked = False
        self.is_new = launch.on_rank_zero(_is_new, self._out)  # It has no checkpoint of its own.
        self.source: Checkpoint | None = None  # A new branch starts from this.
        self.changed: Collection[str] = ()  # A new branch differs from its source's run in these settings.
        self._stored = launch.on_rank_zero(_stored_settings, args.run)
        self.pinned = model_names.commits_in(self._stored)

    def check(self) -> None:
        """Refuse what the flags alone show to be wrong. Every flag must have its final value."""
        is_dry_run = self._args.inputs.dry_run
        self.settings = Settings(self._script, self._args, reads=not is_dry_run, pinned=self.pinned)
        self.is_checked = True
        flags.refuse_idle(self._args)
        if is_dry_run:
            return
        launch.on_rank_zero(trackers.check, self._args.run.track)
        out_folder.check(self._out, self.settings)
        if self.is_new:
            launch.on_rank_zero(_refuse_checkpoints_of_unfinished_runs, self.settings)
        self._find_source()  # This only refuses early what `add_data` would.

    def _find_source(self) -> Checkpoint | None:
        if not self.is_new or self._args.run.start_from is None:
            return None
        return launch.on_rank_zero(start_from.find, self._args.run.start_from, self._out, self.settings)

    def add_data(
        self, last_step: int, train: data.Dataset, held_out: data.Dataset, other_data: Mapping[str, data.Dataset]
    ) -> None:
        """Add the data's hashes to the settings, and settle which checkpoint a new branch starts from."""
        self.settings["training data"] = f"{len(train)} rows with hash {train.fingerprint[:12]}"
        self.settings["held-out data"] = f"{len(held_out)} rows with hash {held_out.fingerprint[:12]}"
        for name, dataset in other_data.items():
            self.settings[f"{name} data"] = dataset.fingerprint[:12]
        self.settings.note(
            {
                model_names.PROMPTING: json.dumps(train.prompting),
                records.ROWS: train.sources,
                "the user's code": _hash_of_user_code(),
            }
        )

        # A live run may have removed the checkpoint that `check` found, while the data was being read.
        self.source = self._find_source()
        if self.source:
            self.changed = launch.on_rank_zero(start_from.announce, self.source, self.settings, last_step)
            self.settings.note({_STARTED_FROM: str(self.source.path)})
        elif not self.is_new and _STARTED_FROM in self._stored:
            self.settings.note({_STARTED_FROM: self._stored[_STARTED_FROM]})
        self._set_aside_trained_rows(train, held_out)

    def _set_aside_trained_rows(self, train: data.Dataset, held_out: data.Dataset) -> None:
        """Keep out of evaluation every held-out prompt that a run before this branch trained on."""
        recorded_in = None
        if self.source:
            recorded_in = self.source.run
        elif not self.is_new:
            recorded_in = self._out
        before = launch.on_rank_zero(trained_prompts.read, recorded_in)
        own = np.setdiff1d(train.every_prompt_hash(), held_out.prompt_hashes)
        self.trained_prompts = np.union1d(before, own)
        self.is_evaluated = ~np.isin(held_out.prompt_hashes, before)
        set_aside = len(held_out) - self.is_evaluated.sum()
        if set_aside and not self.is_evaluated.any():
            raise UserError(
                "the run that this one branches from trained on every held-out prompt: "
                "give --eval-data with other prompts, or evaluate nothing with only --eval-fraction 0"
            )
        if set_aside:
            say(f"{set_aside:,} held-out rows are not evaluated, since they were trained on before this branch")
