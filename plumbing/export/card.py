"""README.md, the model card. None of the user's text is in it but the names of metrics, in a code block."""

import contextlib
import json
import re
from pathlib import Path

import huggingface_hub

from plumbing.console import printable
from plumbing.storage import model_names, records

_METHODS = {"sft": "supervised fine-tuning", "reward": "reward modelling", "dpo": "DPO", "ppo": "PPO", "grpo": "GRPO"}
_METHODS["distill"] = "on-policy distillation"


def _origin(start: str) -> dict[str, str]:
    """The first base model on the hub, and its licence. A local model's own card may name them, as ours do."""
    root, stated = model_names.root_of(start), dict[str, object]()
    with contextlib.suppress(Exception):  # a card is free text
        stated = huggingface_hub.metadata_load(model_names.file(root, "README.md") or "") or {}
    stated |= {} if Path(root).exists() else {"base_model": model_names.repository(root)}
    found = {name: stated.get(name) for name in ("base_model", "license", "license_name", "license_link")}
    return {name: x for name, x in found.items() if isinstance(x, str) and re.fullmatch(r"\w[\w.:/-]*", x)}


def write(folder: Path, run: Path, start: str, step: float) -> None:
    """For the model of `run` at `step`, which began as `start`."""
    settings, origin, latest = records.read_settings(run) or {}, _origin(start), dict[str, str]()
    for line in records.logged(run / "metrics.jsonl", step):
        shown = [name for name in line if name.startswith("eval/") or name in ("loss", "accuracy", "score", "kl")]
        latest |= {name: f"{line[name]:.4g} at step {line['step']}" for name in shown if line[name] is not None}
    library = "peft" if (folder / "adapter_config.json").exists() else "transformers"
    header = {"library_name": library, "tags": ["plain-rlhf"]} | origin
    base = f"`{origin['base_model']}`" if "base_model" in origin else "a local model"
    licence = f"`{origin['license']}`" if "license" in origin else "not known here"
    lines = ["---", *(f"{name}: {json.dumps(value)}" for name, value in header.items()), "---", ""]
    lines += [f"This model descends from {base}, whose licence is {licence}."]
    lines += [f"Its last stage was {_METHODS.get(settings.get('script', ''), 'training')} with plain-rlhf.", ""]
    lines += ["    " + " ".join(printable(f"{name}: {value}").split()) for name, value in latest.items()]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
