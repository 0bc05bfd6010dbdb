"""README.md, the model card. None of the user's text is in it but the names of metrics, in a code block."""

import contextlib
import json
import re
from pathlib import Path

import huggingface_hub

from plumbing.console import printable
from plumbing.storage import records
from plumbing.storage.model_names import ModelSource

_METHODS = {
    "sft": "supervised fine-tuning",
    "reward": "reward modelling",
    "dpo": "DPO",
    "ppo": "PPO",
    "grpo": "GRPO",
    "distill": "on-policy distillation",
}
_INHERITED_FIELDS = ("base_model", "license", "license_name", "license_link")
_TRAINING_METRICS = ("loss", "accuracy", "score", "kl")  # These are shown beside all of eval/.


def _origin(start: ModelSource) -> dict[str, str]:
    """Return the first base model on the hub, and its licence. A local model's own card may name them, as ours do."""
    root = start.root
    stated: dict[str, object] = {}
    with contextlib.suppress(Exception):  # A card is free text, and may be absent or broken in any way.
        stated = huggingface_hub.metadata_load(root.file("README.md") or "") or {}
    if root.repository:
        stated["base_model"] = root.repository

    origin = {}
    for field in _INHERITED_FIELDS:
        value = stated.get(field)
        if isinstance(value, str) and re.fullmatch(r"\w[\w.:/-]*", value):  # Anything else could hold markup.
            origin[field] = value
    return origin


def _latest_metrics(run: Path, step: float) -> dict[str, str]:
    """Describe each main metric's last value, as far as this step."""
    latest = {}
    for line in records.logged(run / "metrics.jsonl", step):
        for name, value in line.items():
            is_shown = name.startswith("eval/") or name in _TRAINING_METRICS
            if is_shown and value is not None:
                latest[name] = f"{value:.4g} at step {line['step']}"
    return latest


def write(folder: Path, run: Path, start: ModelSource, step: float) -> None:
    """Write the card of the model that `run` had at `step`, and that began as the model `start`."""
    origin = _origin(start)
    library = "peft" if (folder / "adapter_config.json").exists() else "transformers"
    header = {"library_name": library, "tags": ["plain-rlhf"], **origin}
    base = f"`{origin['base_model']}`" if "base_model" in origin else "a local model"
    licence = f"`{origin['license']}`" if "license" in origin else "not known here"
    settings = records.read_settings(run) or {}
    method = _METHODS.get(settings.get("script", ""), "training")

    lines = [
        "---",
        *(f"{name}: {json.dumps(value)}" for name, value in header.items()),
        "---",
        "",
        f"This model descends from {base}, whose licence is {licence}.",
        f"Its last stage was {method} with plain-rlhf.",
        "",
    ]
    for name, value in _latest_metrics(run, step).items():
        on_one_line = " ".join(printable(f"{name}: {value}").split())
        lines.append(f"    {on_one_line}")
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
