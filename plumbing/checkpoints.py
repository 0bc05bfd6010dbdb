"""Sharded checkpoints that appear whole or not at all, and load on any number of ranks.

`checkpoints/step-N/` holds torch.distributed.checkpoint files and `manifest.json`: the format version, the step and
a CRC-32 of every file. Keys are `weights/NAME`, `adam/NAME/{step,exp_avg,exp_avg_sq}` and `extra/NAME`.
Frozen weights are not stored: they come from the starting model.
"""

import json
import os
import shutil
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from plumbing import launch
from plumbing.console import UserError, warn

FORMAT = 1


@dataclass(frozen=True)
class State:
    """All that training changes. Loading writes into these objects."""

    models: Mapping[str, nn.Module]
    optimizer: torch.optim.Optimizer
    extra: Mapping[str, Tensor] = field(default_factory=dict)  # the same on every rank


def sync(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _trained(state: State) -> dict[str, nn.Parameter]:
    named = nn.ModuleDict(state.models).named_parameters()
    return {name: parameter for name, parameter in named if parameter.requires_grad}


def _tensors(state: State) -> dict[str, Tensor]:
    tensors = {f"extra/{name}": tensor for name, tensor in state.extra.items()}
    for name, parameter in _trained(state).items():
        tensors[f"weights/{name}"] = parameter.detach()
        tensors |= {f"adam/{name}/{key}": value for key, value in state.optimizer.state.get(parameter, {}).items()}
    return tensors


def _checksums(folder: Path) -> dict[str, int]:
    """Of the files that hold tensors. The ranks share the reading."""
    sums = {}
    with launch.together():
        paths = sorted(path for path in folder.iterdir() if path.name != "manifest.json")
        for path in paths[dist.get_rank() :: dist.get_world_size()]:
            sums[path.name] = 0
            with path.open("rb") as file:
                while block := file.read(2**22):
                    sums[path.name] = zlib.crc32(block, sums[path.name])
    return {name: value for part in launch.gather(sums) for name, value in part.items()}


def _saved(folder: Path) -> list[Path]:
    """Oldest first."""
    paths = [path for path in folder.glob("step-*") if path.name[5:].isdigit()]
    return sorted(paths, key=lambda path: int(path.name[5:]))


def _all_finite(tensors: Mapping[str, Tensor]) -> bool:
    shards = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors.values()]
    return all(launch.gather(all(bool(shard.isfinite().all()) for shard in shards)))


def save(folder: Path, step: int, state: State, keep: int) -> None:
    tensors, partial = _tensors(state), folder / "partial"
    if not _all_finite(tensors):
        raise UserError(f"step {step}: the weights or Adam's state overflowed and were not saved; try a lower --lr")
    with launch.together():
        if dist.get_rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(tensors, checkpoint_id=partial)
    except dcp.CheckpointException as error:
        shutil.rmtree(partial, ignore_errors=True)
        cause = next(iter(error.failures.values()))[0]
        raise UserError(
            f"cannot save step {step} in {folder}; is the disk full? Earlier checkpoints are intact: "
            f"free some space and run the same command again ({cause})"
        ) from None
    manifest = {"format": FORMAT, "step": step, "files": _checksums(partial)}
    with launch.together():
        if dist.get_rank() == 0:
            (partial / "manifest.json").write_text(json.dumps(manifest))
            sync(partial / "manifest.json")
            partial.rename(folder / f"step-{step}")
            sync(folder)
            for old in _saved(folder)[:-keep]:
                shutil.rmtree(old.rename(partial))  # renamed first, so that a kill leaves no half under a good name


def _is_intact(path: Path) -> bool:
    try:
        manifest = json.loads((path / "manifest.json").read_text())
        version, files = int(manifest["format"]), manifest["files"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this version reads up to {FORMAT}: upgrade plain-rlhf")
    sums = _checksums(path)
    return all(sums.get(name) == value for name, value in files.items())


def load(folder: Path, state: State) -> int:
    """Restore the newest intact checkpoint and return its step, or 0 if none was ever saved."""
    saved = launch.gather(_saved(folder))[0]
    if not saved:
        return 0
    path = next((path for path in reversed(saved) if _is_intact(path)), None)
    if path is None:
        raise UserError(f"every checkpoint in {folder} is damaged: restore one, or remove that folder to start again")
    with launch.together():
        for damaged in saved[saved.index(path) + 1 :] if dist.get_rank() == 0 else []:
            aside = damaged.with_name(f"damaged-{damaged.name}")
            warn(f"{damaged} is damaged, so the run goes on from {path.name}. It is kept as {aside.name}.")
            shutil.rmtree(aside, ignore_errors=True)
            damaged.rename(aside)
    stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    for name, parameter in _trained(state).items():
        if f"adam/{name}/step" in stored:  # Adam makes its state at a weight's first gradient
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
    dcp.load(_tensors(state), checkpoint_id=path)
    return int(path.name[5:])
