"""A stored run keeps the defaults of the release that began it, so the command that began it also resumes it.

The same holds for a branch of that run. A flag that the command gives always wins over an old default.
When you change a default, or add a flag whose default changes what a run does, add the old value to `of_settings`.
"""

import argparse
import dataclasses
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from plumbing import disk, flags
from plumbing.console import say

_Args = TypeVar("_Args")
KEY = "old defaults"  # in the settings, once a later release has written them again

# These are the defaults of the releases up to 08c9a8b.
_LEARNING_RATES = {"sft": 2e-5, "reward": 1e-5, "dpo": 1e-6, "ppo": 3e-6, "grpo": 3e-6}  # with LoRA too
_DEFAULTS = {
    "max_length": 1024,
    "max_new_tokens": 64,
    "temperature": 0.7,
    "kl_coef": 0.05,
    "missing_eos_penalty": 1.0,
    "importance_cap": None,
    "prompt_format": "raw",
    "balance_experts": False,
}
# These only spare a run's own data a refusal that is newer than the run. So they are not announced, and a branch,
# which may have other data, does not get them.
_ONLY_TO_RESUME = ("repeated_prompt",)
_RESULTS = ("checkpoints/*step-*", "model", "progress/*", "summary.json")


def _up_to_08c9a8b(stored: Mapping[str, Any]) -> dict[str, Any]:
    defaults = dict(_DEFAULTS)
    if stored.get("lora_rank") and stored["script"] in _LEARNING_RATES:
        defaults["lr"] = _LEARNING_RATES[stored["script"]]
    if stored.get("lora_rank") or stored.get("train_top_layers"):
        defaults["train_template_tokens"] = False
    if stored.get("chat_template"):
        defaults["all_template_tokens"] = False
    return {name: value for name, value in defaults.items() if stored.get(name, value) == value}


def of_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the old defaults that a run with these settings relies on, by the flags' names."""
    if not stored:
        return {}
    has_ids = "id of model" in stored  # ids came after 08c9a8b
    defaults = dict(stored.get(KEY, {})) if has_ids else _up_to_08c9a8b(stored)
    if stored.get("all_template_tokens") is False:  # Release dfa566d had a flag for it.
        defaults["all_template_tokens"] = False
    if "repeated_prompt" not in stored and stored.get("script") != "sample":
        defaults["repeated_prompt"] = "keep"
    return defaults


def holds_work(out: Path) -> bool:
    """Say whether a folder has a step or a result to go on from. Without one, any command may use it anew."""
    if any(any(out.glob(pattern)) for pattern in _RESULTS):
        return True
    log = out / "metrics.jsonl"
    return log.exists() and any(line.get("step") for _, line in disk.read_lines(log))


def _of_folder(run: Path) -> dict[str, Any]:
    try:
        return of_settings(json.loads((run / "args.json").read_text())["settings"])
    except (OSError, ValueError, KeyError, TypeError):  # It is no run of ours, which a later check reports.
        return {}


def of_run(out: Path, start_from: Path | None) -> dict[str, Any]:
    """Return the old defaults of the run that a command resumes, or else of the run that it branches from."""
    if holds_work(out):
        return _of_folder(out)
    if start_from is None:
        return {}
    source = start_from.resolve()
    if source.parent.name == "checkpoints":
        source = source.parent.parent
    return {name: value for name, value in _of_folder(source).items() if name not in _ONLY_TO_RESUME}


def _of_command(declared: Mapping[str, flags.Flag], words: Sequence[str]) -> dict[str, Any]:
    """Return the old defaults of the run that --out or --start-from names, before the command line is parsed."""
    if "out" not in declared or not isinstance(declared["out"].default, Path):
        return {}
    folders = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    # A missing value is tolerated here, so that the real parser reports it.
    folders.add_argument("--out", type=Path, nargs="?", default=declared["out"].default, const=declared["out"].default)
    folders.add_argument("--start-from", "--start_from", type=Path, nargs="?")
    given, _ = folders.parse_known_args(words)
    defaults = of_run(given.out, given.start_from)
    return {name: value for name, value in defaults.items() if name in declared and value != declared[name].default}


def _with_value(args: Any, flag: flags.Flag, value: object) -> Any:
    """Return a copy of `args` in which one flag of a group has another value."""
    group = dataclasses.replace(getattr(args, flag.group), **{flag.name: value})
    return dataclasses.replace(args, **{flag.group: group})


def parse(args_class: type[_Args], argv: Sequence[str] | None = None, description: str | None = None) -> _Args:
    """Read the command line as `flags.parse` does, over the old defaults of any stored run that it names."""
    words = sys.argv[1:] if argv is None else argv
    declared = {flag.name: flag for flag in flags.declared(args_class)}
    defaults = _of_command(declared, words)
    inherited = [name for name in defaults if flags.Rule.INHERITED in declared[name].marks]
    old_words = {name: flags.as_words(name, value) for name, value in defaults.items() if name not in inherited}

    # Where a flag comes twice, the later value counts.
    args = flags.parse(args_class, [word for own in old_words.values() for word in own] + list(words), description)
    for name in inherited:
        args = _with_value(args, declared[name], defaults[name])

    announced = [name for name in old_words if name not in _ONLY_TO_RESUME]
    in_force = [shlex.join(old_words[name]) for name in announced if declared[name].value(args) == defaults[name]]
    if in_force:
        say(f"this run began under an earlier release, and keeps its defaults: {' '.join(in_force)}")
    return args
