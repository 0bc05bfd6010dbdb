"""What a run writes of itself: args.json, and logs with a line for each step."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plumbing import disk, redaction
from plumbing.console import UserError

FORMAT = 1  # of args.json, metrics.jsonl and samples.jsonl


def before_the_flags(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What a run did if its args.json lacks one of these flags, where that is not the flag's default."""
    has_frozen = stored.get("lora_rank") or stored.get("train_top_layers")
    tokens = {"train_template_tokens": not has_frozen, "all_template_tokens": not stored.get("chat_template")}
    return {"importance_cap": None, "prompt_format": "raw"} | tokens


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


def write_settings(out: Path, settings: dict[str, Any]) -> None:
    """Resuming compares the flags as they were given. So if one holds a secret, only the owner may read the file."""
    with disk.atomically(out / "args.json") as partial:
        partial.touch(0o666 if redaction.of_settings(settings) == settings else 0o600)
        partial.write_text(json.dumps({"plain_rlhf_format": FORMAT, "settings": settings}, indent=1))


def read_code(out: Path) -> list[dict[str, Any]]:
    """An entry for each version of the code that the run has had. Releases up to 992f7d2 kept none."""
    return json.loads((out / "code.json").read_text()) if (out / "code.json").exists() else []


def logged(path: Path, last_step: float = math.inf) -> list[dict[str, Any]]:
    """A log's rows as far as a step, without one that a kill tore."""
    rows = [row for _, row in disk.read_lines(path)] if path.exists() else []
    return [row for row in rows if isinstance(row.get("step"), int | float) and row["step"] <= last_step]
