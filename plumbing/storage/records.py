"""What a run writes about itself, which is args.json and logs with a line for each step, and how two runs compare."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from plumbing import disk, redaction
from plumbing.console import UserError

FORMAT = 1  # of args.json, metrics.jsonl and samples.jsonl
ROWS = "hash of the sources"  # In the settings, this identifies the data, whatever the seed.
ID = "id of "  # In the settings, this comes before each flag that names models or files.
OTHER_ID = "another"  # This stands for a stored id that is known only to differ from today's.


def listed(value: object) -> list[str]:
    """Return a flag's values as a list, whether it takes one or several."""
    values = value if isinstance(value, list) else [value]
    return [str(item) for item in values if item]


def _by_id(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each path by the id of its content, which is the same in any place and on any machine."""
    return {name: settings.get(ID + name, value) for name, value in settings.items() if not name.startswith(ID)}


def differences(stored: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, str]:
    """Describe each setting that has changed, by its name. A setting that either side lacks is no change."""
    old = _by_id(stored)
    new = _by_id(now)
    changes = {}
    for name in old:
        if name in ignored or name not in new or old[name] == new[name]:
            continue
        if stored[name] == now[name]:
            changes[name] = f"{name} {now[name]} has changed"
        else:
            changes[name] = f"{name} was {stored[name]}, now {now[name]}"
    return changes


def read_settings(out: Path) -> dict[str, Any] | None:
    """Return the settings in a folder's args.json, or None if it has no such file of ours."""
    try:
        stored = json.loads((out / "args.json").read_text())
        version = int(stored["plain_rlhf_format"])
        settings = dict(stored["settings"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT:
        raise UserError(f"{out} has format {version}, and this version reads up to {FORMAT}: upgrade plain-rlhf")
    return settings


def write_settings(out: Path, settings: dict[str, Any], may_change: Collection[str]) -> None:
    """Write args.json. Resuming needs the flags as they were given, so a file that holds a secret is private."""
    has_secret = redaction.of_settings(settings) != settings
    stored = {"plain_rlhf_format": FORMAT, "settings": settings, "may_change": sorted(may_change)}
    with disk.atomically(out / "args.json") as partial:
        partial.touch(0o600 if has_secret else 0o666)
        partial.write_text(json.dumps(stored, indent=1))


def read_code(out: Path) -> list[dict[str, Any]]:
    """Return an entry for each version of the code that the run has had. Releases up to 992f7d2 kept none."""
    path = out / "code.json"
    if not path.exists():
        return []
    return json.loads(path.read_text())


def logged(path: Path, last_step: float = math.inf) -> list[dict[str, Any]]:
    """Return a log's lines as far as a step, without any line that a kill left unfinished."""
    if not path.exists():
        return []
    lines = [line for _, line in disk.read_lines(path)]
    return [line for line in lines if isinstance(line.get("step"), int | float) and line["step"] <= last_step]
