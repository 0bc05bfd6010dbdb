"""Sharded checkpoints that appear whole or not at all, and load on any number of ranks.

`checkpoints/step-N/` holds torch.distributed.checkpoint files and `manifest.json`: the format version, the step and
a CRC-32 of every file. Keys are `weights/NAME`, `adam/NAME/{step,exp_avg,exp_avg_sq}` and `extra/NAME`.
Frozen weights are not stored: they come from the starting model.
"""

import functools
import json
import shutil
import warnings
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fastpath.paths import plain_path
from plumbing import disk, launch
from plumbing.console import UserError, warn
from plumbing.disk import sync as sync

FORMAT = 1
_INTERIM = "interim"  # an empty file in a checkpoint that was saved by the clock
_LARGEST_WEIGHT = 1e6  # far past what fp16 can hold


@dataclass(frozen=True)
class State:
    """All that training changes. Loading writes into these objects."""

    models: Mapping[str, nn.Module]
    optimizer: torch.optim.Optimizer
    extra: Mapping[str, Tensor] = field(default_factory=dict)  # the same on every rank, as are the next
    constants: Mapping[str, Tensor] = field(default_factory=dict)  # computed once by each new run, a branch too


def _trained(state: State) -> dict[str, nn.Parameter]:
    named = nn.ModuleDict(state.models).named_parameters()
    return {name: parameter for name, parameter in named if parameter.requires_grad}


def _tensors(state: State) -> dict[str, Tensor]:
    tensors = {f"extra/{name}": tensor for name, tensor in {**state.extra, **state.constants}.items()}
    for name, parameter in _trained(state).items():
        tensors[f"weights/{name}"] = parameter.detach()
        tensors |= {f"adam/{name}/{key}": value for key, value in state.optimizer.state.get(parameter, {}).items()}
    return tensors


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name != "manifest.json" and path.is_file())


def _checksums(folder: Path) -> dict[str, int]:
    """Of the files that hold tensors. The ranks share the reading."""
    sums = {}
    with launch.together():
        sums = {path.name: _checksum(path) for path in _files(folder)[dist.get_rank() :: dist.get_world_size()]}
    return {name: value for part in launch.gather(sums) for name, value in part.items()}


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("step-*") if path.name[5:].isdigit()), key=step_of)


def _is_sound(tensors: Mapping[str, Tensor]) -> bool:
    """All is finite, and no weight is so large that the model can only have diverged."""
    shards = {key: tensor.to_local() if isinstance(tensor, DTensor) else tensor for key, tensor in tensors.items()}
    checks = (x.abs() < _LARGEST_WEIGHT if key.startswith("weights/") else x.isfinite() for key, x in shards.items())
    by_device: dict[torch.device, list[Tensor]] = {}  # --cpu-offload leaves some on the host
    for each in checks:
        by_device.setdefault(each.device, []).append(each.all())
    return all(launch.gather(all(bool(torch.stack(each).all()) for each in by_device.values())))


def save(folder: Path, step: int, state: State, keep: int, spare: Path | None = None, interim: bool = False) -> None:
    """An `interim` checkpoint takes the place of no other, and lasts only until the next."""
    tensors, partial = _tensors(state), folder / "partial"
    if not _is_sound(tensors):
        raise UserError(f"step {step}: the weights or Adam's state overflowed and were not saved; try a lower --lr")
    launch.on_rank_zero(disk.remove, partial)
    launch.on_rank_zero(partial.mkdir, parents=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(tensors, checkpoint_id=partial)
    except dcp.CheckpointException as error:
        disk.remove(partial)
        cause = next(iter(error.failures.values()))[0]
        raise UserError(
            f"cannot save step {step} in {folder}; is the disk full? Earlier checkpoints are intact: "
            f"free some space and run the same command again ({cause})"
        ) from None
    manifest = {"format": FORMAT, "step": step, "files": _checksums(partial)}
    if interim:
        launch.on_rank_zero((partial / _INTERIM).touch)
    launch.on_rank_zero((partial / "manifest.json").write_text, json.dumps(manifest))
    launch.on_rank_zero(disk.publish, partial, folder / f"step-{step}")
    launch.on_rank_zero(prune, folder, keep, spare)


def prune(folder: Path, keep: int, spare: Path | None) -> None:
    """For rank 0: remove all but the newest few, and `spare`."""
    paths = saved(folder)
    lasting = [path for path in paths if not (path / _INTERIM).exists()]
    for old in paths[:-1]:
        if old not in lasting[-keep:] and old.resolve() != spare:
            # Renamed first, so that a kill leaves no half under a good name.
            shutil.rmtree(old.rename(folder / "partial"))


def _is_intact(path: Path, checksums: Callable[[Path], dict[str, int]] = _checksums) -> bool:
    try:
        manifest = json.loads((path / "manifest.json").read_text())
        version, files = int(manifest["format"]), manifest["files"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this version reads up to {FORMAT}: upgrade plain-rlhf")
    sums = checksums(path)
    return all(sums.get(name) == value for name, value in files.items())


@functools.cache
def remembered_checksum(path: Path, changed: int) -> int:
    return _checksum(path)


def is_intact_alone(path: Path) -> bool:
    """With no other rank's help. A file is read again only if it has changed."""
    return _is_intact(path, lambda _: {f.name: remembered_checksum(f, f.stat().st_ctime_ns) for f in _files(path)})


def shapes(path: Path) -> dict[str, torch.Size]:
    stored: Any = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    return {key: entry.size for key, entry in stored.items()}


def _check_shapes(path: Path, stored: Mapping[str, torch.Size], ours: Mapping[str, Tensor]) -> None:
    for key in sorted(stored.keys() | ours.keys()):
        there, here = stored.get(key), ours[key].shape if key in ours else None
        if there != here:
            words = ["absent" if shape is None else str(list(shape)) for shape in (there, here)]
            raise UserError(
                f"{path} is of another shape: {key} is {words[0]} there and {words[1]} here. "
                "Use the model, and the flags that add or freeze weights, that its run had."
            )


def _weights(stored: Mapping[str, torch.Size], ours: Collection[str]) -> dict[str, torch.Size]:
    """Less those that we do not train and that never had a gradient: a vision tower's, in an earlier version's runs."""
    weights = {key: shape for key, shape in stored.items() if key.startswith("weights/")}
    return {
        key: x for key, x in weights.items() if key in ours or f"adam/{key.removeprefix('weights/')}/step" in stored
    }


def read_weights(path: Path, model: str, lm: nn.Module, only: str = "") -> None:
    """Put one model's trained weights, or those whose names start with `only`, in a whole `lm`. One rank is enough."""
    prefix = f"weights/{model}.lm."
    spellings = {plain_path(key): key for key in shapes(path)}
    named = {spellings.get(plain_path(prefix + name), ""): weight.detach() for name, weight in lm.named_parameters()}
    stored = {key: shape for key, shape in _weights(shapes(path), named).items() if key.startswith(prefix + only)}
    ours = {key: weight for key, weight in named.items() if key in stored}
    if not stored:
        raise UserError(f"{path} holds no weights of a model called {model}")
    _check_shapes(path, stored, ours)
    with warnings.catch_warnings(action="ignore"):
        dcp.load(ours, checkpoint_id=path, no_dist=True)


def restore(path: Path, state: State) -> None:
    """From one intact checkpoint, which is left as it is."""
    stored = shapes(path)
    weights = {f"weights/{name}": parameter for name, parameter in _trained(state).items()}
    _check_shapes(path, _weights(stored, weights), weights)
    if absent := [name for name in (*state.extra, *state.constants) if f"extra/{name}" not in stored]:
        raise UserError(f"{path} was saved before the script's State had {absent[0]!r}: start again, in a new --out")
    for name, parameter in _trained(state).items():
        if f"adam/{name}/step" in stored:  # Adam makes its state at a weight's first gradient
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
    dcp.load(_tensors(state), checkpoint_id=path)


def load(folder: Path, state: State) -> int:
    """Restore the newest intact checkpoint and return its step, or 0 if none was ever saved."""
    paths = launch.on_rank_zero(saved, folder)
    if not paths:
        return 0
    path = next((path for path in reversed(paths) if _is_intact(path)), None)
    if path is None:
        raise UserError(f"every checkpoint in {folder} is damaged: restore one, or remove that folder to start again")
    for damaged in paths[paths.index(path) + 1 :]:
        aside = damaged.with_name(f"damaged-{damaged.name}")
        warn(f"{damaged} is damaged, so the run goes on from {path.name}. It is kept as {aside.name}.")
        launch.on_rank_zero(disk.remove, aside)
        launch.on_rank_zero(damaged.rename, aside)
    restore(path, state)
    return step_of(path)
