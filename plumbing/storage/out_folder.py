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
from plumbing.storage.records import logged, read_settings, write_settings
from plumbing.storage.settings import Settings

_LOG = re.compile(r"(?:^|[._-])(?:logs?|out|err|output|stdout|stderr)(?:$|[._-])|^slurm|\.[oe]\d+$")  # a shell's
_WORK = ("checkpoints/*step-*", "model", "progress/*", "summary.json")  # what makes a folder worth keeping


def claim(out: Path, held: contextlib.ExitStack) -> dict[str, Any]:
    """Lock a folder until `held` closes. Returns the settings of the work that is in it, if there is any."""
    out.mkdir(parents=True, exist_ok=True)
    others = [path for path in out.iterdir() if path.name not in (".lock", "args.json.partial")]
    if read_settings(out) is None and not all(path.is_file() and _LOG.search(path.name) for path in others):
        raise UserError(f"{out} holds files that are not a run of ours: choose another --out")
    try:
        lock = held.enter_context((out / ".lock").open("a"))
        os.register_at_fork(after_in_child=lock.close)  # or a reward's worker that outlived the run would keep it
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another live run is using {out}: stop it, or choose another --out") from None
    except OSError as error:
        warn(f"cannot lock {out} ({error.strerror}): see that no other run uses it")
    has_steps = any(row["step"] for row in logged(out / "metrics.jsonl"))
    has_work = has_steps or any(any(out.glob(pattern)) for pattern in _WORK)
    return (read_settings(out) or {}) if has_work else {}


def _refuse_changes(out: Path, stored: Mapping[str, Any], settings: Settings) -> None:
    changes = settings.changes_from(stored)
    if "script" in changes:
        raise UserError(f"{out} holds another run ({changes['script']}): choose another --out")
    if changes:
        fix = f"to resume it, add {words}" if (words := settings.flags_of(stored, changes)) else "restore that"
        advice = f". {how_to_go_on(out)}" * any(out.glob("checkpoints/step-*"))
        raise UserError(
            f"{out} holds another run ({'; '.join(changes.values())}): {fix}, or choose another --out{advice}"
        )


def how_to_go_on(out: Path) -> str:
    return f"To train on from it, use --start-from {out} with a new --out."


def check(out: Path, settings: Settings) -> None:
    """Refuse what `hold` would, as far as these settings can tell. Every rank must call this, and nothing is made."""

    def peek() -> None:
        nearest = next(path for path in (out, *out.resolve().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"--out {out}: {nearest} is not a folder that can be written to")
        with contextlib.ExitStack() as held:
            _refuse_changes(out, claim(out, held) if out.exists() else {}, settings)

    settings.refuse_unless_ranks_agree()
    launch.on_rank_zero(peek)


def hold(out: Path, settings: Settings, result: str, held: contextlib.ExitStack) -> bool:
    """Lock the folder until `held` closes, and write the settings there. Every rank must call this.

    Returns whether the work has already finished, as its last file, `result`, shows. The folder then stays as it is.
    """

    def take() -> bool:
        _refuse_changes(out, claim(out, held), settings)
        if not (is_finished := (out / result).exists()):
            write_settings(out, settings, settings.may_change)
        return is_finished

    settings.refuse_unless_ranks_agree()
    return launch.on_rank_zero(take)
