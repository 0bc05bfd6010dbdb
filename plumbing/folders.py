"""An --out folder: whose it is, the flags that it was used with, and files that survive a kill."""

import contextlib
import fcntl
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from plumbing import checkpoints
from plumbing.console import UserError, warn

FORMAT = 1  # of args.json, metrics.jsonl and samples.jsonl
_LOG = re.compile(r"(?:^|[._-])(?:logs?|out|err|output|stdout|stderr)(?:$|[._-])|^slurm|\.[oe]\d+$")  # a shell's
_WORK = ("checkpoints/*step-*", "model", "progress/*", "summary.json")  # what makes a folder worth keeping


def replace(path: Path, parts: Iterable[str]) -> None:
    """Write a file whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("w", encoding="utf-8") as file:
        file.writelines(parts)
    checkpoints.sync(partial)
    partial.rename(path)


def as_lines(rows: Iterable[Mapping[str, Any]]) -> Iterable[str]:
    return (json.dumps(row) + "\n" for row in rows)


def append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a") as file:
        file.writelines(as_lines(rows))
        file.flush()
        os.fsync(file.fileno())  # a checkpoint must never be ahead of the logs


def logged(path: Path, last_step: float = math.inf) -> list[dict[str, Any]]:
    """A log's rows as far as a step, without one that a kill tore."""
    kept = []
    for line in path.read_text(errors="replace").split("\n") if path.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            if row["step"] <= last_step:
                kept.append(row)
    return kept


def flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Groups of flags as one dictionary, in the types that JSON gives back."""
    result: dict[str, Any] = {}
    for name, value in settings.items():
        result |= flat(value) if isinstance(value, dict) else {name: json.loads(json.dumps(value, default=str))}
    return result


def read_settings(out: Path) -> dict[str, Any] | None:
    """None if the folder has no args.json of ours."""
    try:
        stored = json.loads((out / "args.json").read_text())
        version, settings = int(stored["plain_rlhf_format"]), dict(stored["settings"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT:
        raise UserError(f"{out} has format {version}, and this version reads up to {FORMAT}: upgrade plain-rlhf")
    return settings


def differences(stored: Mapping[str, Any], settings: Mapping[str, Any], ignored: Collection[str]) -> dict[str, str]:
    """Each setting that changed, with words for it. One that either side lacks is no change."""
    compared = [name for name in stored if name in settings and name not in ignored]
    return {n: f"{n} was {stored[n]}, now {settings[n]}" for n in compared if stored[n] != settings[n]}


def claim(out: Path, held: contextlib.ExitStack) -> dict[str, Any]:
    """Lock a folder until `held` closes. Returns the settings of the work that is in it, if there is any."""
    out.mkdir(parents=True, exist_ok=True)
    others = [path for path in out.iterdir() if path.name not in (".lock", "args.json.partial")]
    if read_settings(out) is None and not all(path.is_file() and _LOG.search(path.name) for path in others):
        raise UserError(f"{out} holds files that are not a run of ours: choose another --out")
    try:
        fcntl.flock(held.enter_context((out / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another live run is using {out}: stop it, or choose another --out") from None
    except OSError as error:
        warn(f"cannot lock {out} ({error.strerror}): see that no other run uses it")
    has_steps = any(row["step"] for row in logged(out / "metrics.jsonl"))
    has_work = has_steps or any(any(out.glob(pattern)) for pattern in _WORK)
    return (read_settings(out) or {}) if has_work else {}


def peek(out: Path, held: contextlib.ExitStack) -> dict[str, Any]:
    """As `claim`, but a folder that is not there yet is not made."""
    nearest = next(path for path in (out, *out.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--out {out}: {nearest} is not a folder that can be written to")
    return claim(out, held) if out.exists() else {}


def write_settings(out: Path, settings: Mapping[str, Any]) -> None:
    replace(out / "args.json", [json.dumps({"plain_rlhf_format": FORMAT, "settings": settings}, indent=1)])
