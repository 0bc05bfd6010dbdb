"""What a run was made with: code.json, and under code/ a copy of the script and of the files that flags name."""

import functools
import hashlib
import importlib.metadata
import inspect
import json
import platform
import shutil
import subprocess
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

from plumbing import disk, redaction
from plumbing.console import warn
from plumbing.launch import user_code
from plumbing.storage import records
from plumbing.storage.settings import Settings

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("torch", "transformers", "tokenizers", "numpy", "peft", "bitsandbytes", "vllm", "plain-rlhf")


def _hash(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:12]


@functools.cache
def _installed() -> dict[str, dict[str, str]]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = {"python": platform.python_version()} | {name: each.version for name, each in found.items() if each}
    shared = sorted([*_ROOT.glob("fastpath/*.py"), *_ROOT.glob("plumbing/**/*.py")])
    return {"versions": versions, "shared": {str(path.relative_to(_ROOT)): _hash(path.read_bytes()) for path in shared}}


@functools.cache
def _commit(folder: Path) -> str | None:
    """With -dirty after it if a tracked file is edited. None outside a checkout."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    if shutil.which("git") is None:
        return None
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip() or None


def files_of(script_module: ModuleType) -> list[Path]:
    """A script's own, and then those beside it that it imports from, such as common.py."""
    script, modules = Path(str(script_module.__file__)).resolve(), map(inspect.getmodule, vars(script_module).values())
    imported = {Path(file).resolve() for module in modules if (file := getattr(module, "__file__", None))}
    return [script, *sorted({_ROOT / "common.py", *(x for x in imported if x.parent == script.parent)} - {script})]


def record(out: Path, files: list[Path], settings: Settings, done: int) -> None:
    """For rank 0, as the run starts or resumes after step `done`. Code that has changed gets an entry of its own."""
    script, users, sources = files[0], user_code.sources(), dict[str, tuple[Path, bytes]]()
    earlier = [each for each in records.read_code(out) if each["after_step"] <= done]
    for group in ({path: path.read_bytes() for path in files if path.is_file()}, *users):
        for path, source in (each for each in group.items() if each not in sources.values()):
            sources[f"{len(sources)}-{path.name}" if path.name in sources else path.name] = path, source
    now: dict[str, Any] = {"files": {name: _hash(source) for name, (_, source) in sources.items()}} | _installed()
    for last in earlier[-1:] if done else ():
        changed = [
            name for kind in now for name in last[kind] | now[kind] if last[kind].get(name) != now[kind].get(name)
        ]
        if not changed:
            return
        listed = ", ".join(changed[:6]) + f" and {len(changed) - 6} more" * (len(changed) > 6)
        warn(f"the run resumes after step {done} with other code: {listed} changed. {out / 'code'} keeps the copies")
    folder, defaults = out / "code" / f"after-step-{done}", settings.defaults
    disk.remove(folder)
    folder.mkdir(parents=True)
    for name, (path, source) in sources.items():  # of what these import, which may hold keys, only the hash is kept
        if path in (script, _ROOT / "common.py", *(next(iter(group)) for group in users)):
            (folder / name).touch(path.stat().st_mode & 0o666 | 0o600 if path.exists() else 0o600)
            (folder / name).write_bytes(source)
    flags = {name: x for name, x in settings.items() if name.isidentifier() and defaults.get(name, ...) != x}
    entry = {
        "after_step": done,
        "script": script.name,
        "commit": _commit(script.parent),
        "ranks": dist.get_world_size(),
    }
    entries = [
        *(each for each in earlier if each["after_step"] < done),
        entry | {"flags": redaction.of_settings(flags)} | now,
    ]
    disk.replace(out / "code.json", [json.dumps(entries, indent=1)])
