"""What a run writes of itself: args.json and logs with a line for each step; and the one way to compare two runs."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from plumbing import disk, redaction
from plumbing.console import UserError

FORMAT = 1  # of args.json, metrics.jsonl and samples.jsonl
ROWS = "hash of the sources"  # in the settings: of the data, whatever the seed
ID = "id of "  # in the settings, before each flag that names models or files


def listed(value: Any) -> list[str]:
    """A flag's values, whether it takes one or several."""
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]


def _by_id(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With each path replaced by what it holds, which is the same in any place and on any machine."""
    return {name: settings.get(ID + name, value) for name, value in settings.items() if not name.startswith(ID)}


def differences(stored: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, str]:
    """Each setting that changed, with words for it. One that either side lacks is no change."""
    old, new = _by_id(stored), _by_id(now)
    names = [name for name in old if name in new and name not in ignored and old[name] != new[name]]
    return {
        name: f"{name} was {stored[name]}, now {now[name]}"
        if stored[name] != now[name]
        else f"{name} {now[name]} has changed"
        for name in names
    }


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


def write_settings(out: Path, settings: dict[str, Any], may_change: Collection[str]) -> None:
    """Resuming compares the flags as they were given. So if one holds a secret, only the owner may read the file."""
    with disk.atomically(out / "args.json") as partial:
        partial.touch(0o666 if redaction.of_settings(settings) == settings else 0o600)
        stored = {"plain_rlhf_format": FORMAT, "settings": settings, "may_change": sorted(may_change)}
        partial.write_text(json.dumps(stored, indent=1))


def read_code(out: Path) -> list[dict[str, Any]]:
    """An entry for each version of the code that the run has had. Releases up to 992f7d2 kept none."""
    return json.loads((out / "code.json").read_text()) if (out / "code.json").exists() else []


def logged(path: Path, last_step: float = math.inf) -> list[dict[str, Any]]:
    """A log's rows as far as a step, without one that a kill tore."""
    rows = [row for _, row in disk.read_lines(path)] if path.exists() else []
    return [row for row in rows if isinstance(row.get("step"), int | float) and row["step"] <= last_step]
