"""Claiming an --out folder: locking it, and refusing one that is not ours or was used with other settings."""

import contextlib
import fcntl
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plumbing import launch
from plumbing.console import UserError, warn
from plumbing.launch import old_defaults
from plumbing.storage import records
from plumbing.storage.settings import Settings

# A shell or a scheduler may have put its log in the folder before the run starts.
_LOG_NAME = re.compile(r"(?:^|[._-])(?:logs?|out|err|output|stdout|stderr)(?:$|[._-])|^slurm|\.[oe]\d+$")
_LEFTOVERS = (".lock", "args.json.partial")  # of a run that was killed as it began


def _refuse_foreign_files(out: Path) -> None:
    if records.read_settings(out) is not None:
        return
    for path in out.iterdir():
        is_log = path.is_file() and _LOG_NAME.search(path.name)
        if not is_log and path.name not in _LEFTOVERS:
            raise UserError(f"{out} holds files that are not a run of ours: choose another --out")


def _lock(out: Path, held: contextlib.ExitStack) -> None:
    try:
        lock = held.enter_context((out / ".lock").open("a"))
        os.register_at_fork(after_in_child=lock.close)  # or a reward's worker that outlived the run would keep it
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another live run is using {out}: stop it, or choose another --out") from None
    except OSError as error:
        warn(f"cannot lock {out} ({error.strerror}): see that no other run uses it")


def claim(out: Path, held: contextlib.ExitStack) -> dict[str, Any]:
    """Lock a folder until `held` closes. Return the settings of the work that is in it, if there is any."""
    out.mkdir(parents=True, exist_ok=True)
    _refuse_foreign_files(out)
    _lock(out, held)
    if not old_defaults.holds_work(out):
        return {}
    return records.read_settings(out) or {}


def how_to_go_on(out: Path) -> str:
    return f"To train on from it, use --start-from {out} with a new --out."


def _refuse_changes(out: Path, stored: Mapping[str, Any], settings: Settings) -> None:
    changes = settings.changes_from(stored)
    if not changes:
        return
    if "script" in changes:
        raise UserError(f"{out} holds another run ({changes['script']}): choose another --out")
    words = settings.flags_of(stored, changes)
    fix = f"to resume it, add {words}" if words else "restore that"
    message = f"{out} holds another run ({'; '.join(changes.values())}): {fix}, or choose another --out"
    if any(out.glob("checkpoints/step-*")):
        message += f". {how_to_go_on(out)}"
    raise UserError(message)


def check(out: Path, settings: Settings) -> None:
    """Refuse what `hold` would, as far as these settings can tell. Every rank must call this, and nothing is made."""

    def check_folder() -> None:
        nearest = next(path for path in (out, *out.resolve().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"--out {out}: {nearest} is not a folder that can be written to")
        if out.exists():
            with contextlib.ExitStack() as held:
                _refuse_changes(out, claim(out, held), settings)

    settings.refuse_unless_ranks_agree()
    launch.on_rank_zero(check_folder)


def _write_settings(out: Path, settings: Settings) -> None:
    """Write args.json. It keeps any old defaults, so that the same command resumes the run the next time too."""
    start_from = Path(settings["start_from"]) if settings.get("start_from") else None
    notes = {}
    if defaults := old_defaults.of_run(out, start_from):
        notes[old_defaults.KEY] = defaults
    records.write_settings(out, {**settings, **notes}, settings.may_change | notes.keys())


def hold(out: Path, settings: Settings, result: str, held: contextlib.ExitStack) -> bool:
    """Lock the folder until `held` closes, and write the settings there. Every rank must call this.

    Return whether the work has already finished, as its last file, `result`, shows. The folder then stays as it is.
    """

    def take_folder() -> bool:
        _refuse_changes(out, claim(out, held), settings)
        is_finished = (out / result).exists()
        if not is_finished:
            _write_settings(out, settings)
        return is_finished

    settings.refuse_unless_ranks_agree()
    return launch.on_rank_zero(take_folder)
