"""What a run was made with: code.json, and under code/ a copy of the script and of the files that flags name."""

import functools
import hashlib
import importlib.metadata
import inspect
import json
import platform
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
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
_MOST_LISTED = 6  # changed files and packages, in the warning


@dataclass(frozen=True)
class _SourceFile:
    path: Path
    content: bytes
    is_copied: bool  # A file that is only imported is hashed and not copied, since it may hold keys.


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        if distribution := next(iter(importlib.metadata.distributions(name=name)), None):
            versions[name] = distribution.version
    return versions


@functools.cache
def _hashes_of_shared_code() -> dict[str, str]:
    paths = sorted([*_ROOT.glob("fastpath/*.py"), *_ROOT.glob("plumbing/**/*.py")])
    return {str(path.relative_to(_ROOT)): _hash(path.read_bytes()) for path in paths}


@functools.cache
def _git_commit(folder: Path) -> str | None:
    """Return the commit, with -dirty after it if a tracked file is edited. Outside a checkout, return None."""
    if shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.strip() or None


def _path_of(module: ModuleType) -> Path:
    return Path(str(module.__file__)).resolve()


def _imported_beside(script: ModuleType) -> set[Path]:
    """Return the files in the script's own folder that it imports from."""
    modules = [inspect.getmodule(value) for value in vars(script).values()]
    paths = {_path_of(module) for module in modules if module and getattr(module, "__file__", None)}
    return {path for path in paths if path.parent == _path_of(script).parent}


def _source_files(script: ModuleType) -> dict[str, _SourceFile]:
    """Return the script's files and the user's, each under a name that no other has."""
    script_path = _path_of(script)
    common_path = _ROOT / "common.py"
    neighbours = (_imported_beside(script) | {common_path}) - {script_path}
    contents = {path: path.read_bytes() for path in [script_path, *sorted(neighbours)] if path.is_file()}
    copied = {script_path, common_path}
    for group in user_code.sources():  # Each is a file that a flag names, and then those that it imports.
        contents |= group
        copied.add(next(iter(group)))

    files: dict[str, _SourceFile] = {}
    for path, content in contents.items():
        name = f"{len(files)}-{path.name}" if path.name in files else path.name
        files[name] = _SourceFile(path, content, is_copied=path in copied)
    return files


def _what_changed(before: Mapping[str, Any], now: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Name the files and packages whose hash or version differs from that in an entry of code.json."""
    changed = []
    for section, values in now.items():
        names = before[section] | values
        changed += [name for name in names if before[section].get(name) != values.get(name)]
    return changed


def _copy(files: Mapping[str, _SourceFile], folder: Path) -> None:
    """Copy the files into a new folder. No copy is readable by anyone who cannot read its original."""
    disk.remove(folder)
    folder.mkdir(parents=True)
    for name, file in files.items():
        if not file.is_copied:
            continue
        mode = 0o600
        if file.path.exists():
            mode |= file.path.stat().st_mode & 0o666
        (folder / name).touch(mode)
        (folder / name).write_bytes(file.content)


def _flags_not_at_default(settings: Settings) -> dict[str, Any]:
    flags = {name: value for name, value in settings.items() if name.isidentifier()}
    return {name: value for name, value in flags.items() if (name, value) not in settings.defaults.items()}


def record(out: Path, script: ModuleType, settings: Settings, after_step: int) -> None:
    """Record the code as a run starts or resumes, on rank 0. Code that has changed gets an entry of its own."""
    files = _source_files(script)
    code = {
        "files": {name: _hash(file.content) for name, file in files.items()},
        "versions": _versions(),
        "shared": _hashes_of_shared_code(),
    }
    earlier = [entry for entry in records.read_code(out) if entry["after_step"] <= after_step]
    if after_step and earlier:
        changed = _what_changed(earlier[-1], code)
        if not changed:
            return
        listed = ", ".join(changed[:_MOST_LISTED])
        if len(changed) > _MOST_LISTED:
            listed += f" and {len(changed) - _MOST_LISTED} more"
        warn(
            f"the run resumes after step {after_step} with other code: {listed} changed. "
            f"{out / 'code'} keeps the copies"
        )

    _copy(files, out / "code" / f"after-step-{after_step}")
    new_entry = {
        "after_step": after_step,
        "script": _path_of(script).name,
        "commit": _git_commit(_path_of(script).parent),
        "ranks": dist.get_world_size(),
        "flags": redaction.of_settings(_flags_not_at_default(settings)),
        **code,
    }
    kept = [entry for entry in earlier if entry["after_step"] < after_step]
    disk.replace(out / "code.json", [json.dumps([*kept, new_entry], indent=1)])
