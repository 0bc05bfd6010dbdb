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


def _sources(script: ModuleType) -> dict[str, tuple[Path, bytes, bool]]:
    """By name: a file, its text, and whether it is copied. What the others import is not, since it may hold keys."""
    own, modules = Path(str(script.__file__)).resolve(), map(inspect.getmodule, vars(script).values())
    imported = {Path(file).resolve() for module in modules if (file := getattr(module, "__file__", None))}
    files = [own, *sorted({_ROOT / "common.py", *(path for path in imported if path.parent == own.parent)} - {own})]
    groups = [{path: path.read_bytes() for path in files if path.is_file()}, *user_code.sources()]
    copied = {_ROOT / "common.py", own, *(next(iter(group)) for group in groups[1:])}
    named: dict[str, tuple[Path, bytes, bool]] = {}
    for path, source in {path: source for group in groups for path, source in group.items()}.items():
        named[f"{len(named)}-{path.name}" if path.name in named else path.name] = path, source, path in copied
    return named


def record(out: Path, script: ModuleType, settings: Settings, done: int) -> None:
    """For rank 0, as the run starts or resumes after step `done`. Code that has changed gets an entry of its own."""
    sources, earlier = _sources(script), [each for each in records.read_code(out) if each["after_step"] <= done]
    now = {"files": {name: _hash(source) for name, (_, source, _) in sources.items()}} | _installed()
    for last in earlier[-1:] if done else ():
        changed = [x for kind in now for x in last[kind] | now[kind] if last[kind].get(x) != now[kind].get(x)]
        if not changed:
            return
        listed = ", ".join(changed[:6]) + f" and {len(changed) - 6} more" * (len(changed) > 6)
        warn(f"the run resumes after step {done} with other code: {listed} changed. {out / 'code'} keeps the copies")
    disk.remove(folder := out / "code" / f"after-step-{done}")
    folder.mkdir(parents=True)
    for name, (path, source, is_copied) in sources.items():
        if is_copied:
            (folder / name).touch(path.stat().st_mode & 0o666 | 0o600 if path.exists() else 0o600)
            (folder / name).write_bytes(source)
    flags = {name: x for name, x in settings.items() if name.isidentifier() and settings.defaults.get(name, ...) != x}
    path = Path(str(script.__file__)).resolve()
    entry = {"after_step": done, "script": path.name, "commit": _commit(path.parent), "ranks": dist.get_world_size()}
    entry |= {"flags": redaction.of_settings(flags)} | now
    disk.replace(out / "code.json", [json.dumps([*(x for x in earlier if x["after_step"] < done), entry], indent=1)])
