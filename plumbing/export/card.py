"""README.md, the model card. All of the user's text is in code blocks, with secrets and private paths taken out."""

import json
import math
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from plumbing.console import printable
from plumbing.flags import spelt
from plumbing.redaction import redacted
from plumbing.storage import model_names, records

_METHODS = {"sft": "Supervised fine-tuning", "reward": "A reward model, trained on pairs"}
_PRIVATE_PATHS = [
    (r"""(?<![^\s="',:])(?!//)[^\s="',:]*/(?:home|Users)/[^/\s"',]+""", "~"),
    (r"""(?<![^\s="',:])(?:~|/[^/\s"',]+)/(?:[^/\s"',]+/)*""", ".../"),  # of a path from the root, its last name
]


def _public(value: Any) -> str:
    text = str(value)
    text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}\b", "~", text) if Path.home().name else text
    text = (
        f".../{Path(text).name}"
        if text.startswith(("/", "~/")) and Path(text).parent.name not in ("home", "Users")
        else text
    )
    text = redacted(text)
    for pattern, replacement in _PRIVATE_PATHS:
        text = re.sub(pattern, replacement, text)
    return printable(text).replace("\n", "\\n")


def _words(name: str, value: Any) -> list[str]:
    flag, *values = spelt(name, redacted(value, name))
    return [flag, *(shlex.quote(_public(each)) for each in values)]


def _section(title: str, lines: Iterable[str]) -> str:
    """An indented block, which no text inside it can close."""
    block = "".join(f"    {line}\n" for line in lines)
    return f"\n## {title}\n\n{block}" if block else ""


def write(folder: Path, run: Path, step: float = math.inf, library: str = "transformers") -> None:
    """For the model of `run` at `step`."""
    if (settings := records.read_settings(run)) is None:
        return
    attempts = [each for each in records.read_code(run) if each["after_step"] < step]
    code: dict[str, Any] = attempts[-1] if attempts else {"script": f"{settings.get('script')}.py", "flags": settings}
    flags = {name: value for name, value in code["flags"].items() if name.isidentifier() and name != "script"}
    launcher = f"torchrun --nproc-per-node {code['ranks']}" if code.get("ranks", 1) > 1 else "python"
    command = [f"{launcher} {shlex.quote(_public(code['script']))}"]
    command += ["    " + " ".join(_words(name, value)) for name, value in flags.items()]
    latest: dict[str, str] = {}
    for line in records.logged(run / "metrics.jsonl", step):
        shown = [name for name in line if name.startswith("eval/") or name in ("loss", "accuracy", "score", "kl")]
        latest |= {name: f"{line[name]:.4g} at step {line['step']}" for name in shown if line[name] is not None}
    versions = [f"{name} {version}" for name, version in code.get("versions", {}).items()]
    versions += [f"commit {code['commit']}"] if code.get("commit") else []
    versions += [f"the code changed after step {each['after_step']}" for each in attempts[1:]]

    base, script = str(settings.get("model")), str(settings.get("script"))
    header = {"library_name": library, "tags": ["plain-rlhf"]}
    if (hub := re.fullmatch(r"([\w.-]+(/[\w.-]+)?)(@.*)?", base)) and model_names.started_on_the_hub(settings):
        header["base_model"] = hub[1]
    sources = [(use, each) for use in ("data", "eval_data", "reward") for each in settings.get(use) or ()]
    sizes = [f"{name}: {settings[name]}" for name in ("training data", "held-out data") if name in settings]
    parts = [
        "---\n" + "".join(f"{name}: {json.dumps(value)}\n" for name, value in header.items()) + "---\n",
        "\n# A model trained with plain-rlhf\n",
        _section("Base model", [_public(base)]),
        _section("Method", [_METHODS.get(script) or _public(script.upper() if len(script) < 5 else script)]),
        _section("Data and rewards", [*(f"{use}: {_public(each)}" for use, each in sources), *sizes]),
        _section("Command", [*(f"{line} \\" for line in command[:-1]), command[-1]]),
        _section("Final metrics", (f"{_public(name)}: {value}" for name, value in latest.items())),
        _section("Versions", versions),
    ]
    (folder / "README.md").write_text("".join(parts), encoding="utf-8")
