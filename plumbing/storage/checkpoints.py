"""Sharded checkpoints that appear whole or not at all, and load on any number of ranks.

`checkpoints/step-N/` holds torch.distributed.checkpoint files and `manifest.json`: the format version, the step and
a CRC-32 of every file. Keys are `weights/NAME`, `adam/NAME/KEY` for the first optimizer of whatever kind,
`optimizer-2/NAME/KEY` and so on for others, and `extra/NAME`. A frozen tensor comes from the starting model, unless
it has changed: then it is `frozen/NAME`. `values.pt` has the entries that are no tensors, and the optimizers' settings.
"""

import functools
import json
import shutil
import warnings
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from fastpath.paths import plain_path
from plumbing import disk, launch
from plumbing.console import UserError, say, warn
from plumbing.storage.state import State, as_bytes, local

FORMAT = 1
_VALUES, _SETTINGS = "values.pt", "optimizer settings"
_LARGEST_WEIGHT = 1e6  # far past what fp16 can hold


def _divided(state: State) -> tuple[dict[str, Tensor], dict[str, Any]]:
    entries = state.entries()
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    return tensors, {key: value for key, value in entries.items() if key not in tensors}


def check(state: State) -> None:
    """Before training: refuse what could not be saved."""
    as_bytes(_divided(state)[1] | {_SETTINGS: state.settings()})


def checksum(path: Path) -> int:
    """A file is read again only if it has changed."""
    return _checksum(path.resolve(), path.stat().st_ctime_ns, path.stat().st_size)


@functools.lru_cache(4096)
def _checksum(path: Path, *_: int) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def _checksums(folder: Path, first: int = 0, every: int = 1) -> dict[str, int]:
    files = sorted(path for path in folder.iterdir() if path.name != "manifest.json" and path.is_file())
    return {path.name: checksum(path) for path in files[first::every]}


def _shared_checksums(folder: Path) -> dict[str, int]:
    """The ranks share the reading."""
    parts = launch.on_every_rank(lambda: _checksums(folder, dist.get_rank(), dist.get_world_size()))
    return {name: value for part in parts for name, value in part.items()}


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((path for path in folder.glob("step-*") if path.name[5:].isdigit()), key=step_of)


def _is_sound(tensors: Mapping[str, Tensor]) -> bool:
    """The optimizers' state is finite, and no weight is so large that the model can only have diverged."""
    shards = {key: local(tensor) for key, tensor in tensors.items() if not key.startswith("extra/")}
    checks = (x.abs() < _LARGEST_WEIGHT if key.startswith("weights/") else x.isfinite() for key, x in shards.items())
    by_device: dict[torch.device, list[Tensor]] = {}  # --cpu-offload leaves some on the host
    for each in checks:
        by_device.setdefault(each.device, []).append(each.all())
    return all(launch.gather(all(bool(torch.stack(each).all()) for each in by_device.values())))


def save(folder: Path, step: int, state: State) -> None:
    (tensors, values), partial = _divided(state), folder / "partial"
    tensors |= {f"frozen/{name}": tensor for name, tensor in state.changed().items()}
    if not _is_sound(tensors):
        raise UserError(
            f"step {step}: the weights or the optimizer's state overflowed and were not saved; try a lower --lr"
        )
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
    launch.on_rank_zero(lambda: (partial / _VALUES).write_bytes(as_bytes(values | {_SETTINGS: state.settings()})))
    manifest = {"format": FORMAT, "step": step, "files": _shared_checksums(partial)}
    launch.on_rank_zero((partial / "manifest.json").write_text, json.dumps(manifest))
    launch.on_rank_zero(disk.publish, partial, folder / f"step-{step}")


def prune(folder: Path, keep: int, spare: Path) -> None:
    """For rank 0: remove all but the newest few, and `spare`."""
    for old in (path for path in saved(folder)[:-keep] if path.resolve() != spare.resolve()):
        shutil.rmtree(old.rename(folder / "partial"))  # renamed first, so that a kill leaves no half under a good name


def _manifest(path: Path) -> dict[str, int]:
    """Its files' checksums. It is empty if they cannot be read."""
    try:
        manifest = json.loads((path / "manifest.json").read_text())
        version, files = int(manifest["format"]), dict(manifest["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this version reads up to {FORMAT}: upgrade plain-rlhf")
    return files


def is_intact(path: Path, alone: bool = False) -> bool:
    """Every rank must call this, unless one does it `alone`."""
    files = _manifest(path) if alone else launch.on_rank_zero(_manifest, path)
    return bool(files) and files.items() <= (_checksums if alone else _shared_checksums)(path).items()


def _index(path: Path) -> dict[str, Any]:
    return dcp.FileSystemReader(path).read_metadata().state_dict_metadata


def shapes(path: Path) -> dict[str, torch.Size]:
    return {key: entry.size for key, entry in _index(path).items()}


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
    optimised = {f"weights/{start.split('/')[1]}" for start in _has_state(stored)}
    return {key: shape for key, shape in weights.items() if key in ours or key in optimised}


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


def _values(path: Path) -> dict[str, Any]:
    """Releases up to 992f7d2 wrote none."""
    places = {"cuda:0": str(launch.device())}  # rank 0 wrote them
    return torch.load(path / _VALUES, places, weights_only=True) if (path / _VALUES).exists() else {}


def _has_state(keys: Iterable[str]) -> set[str]:
    """The start of the keys of each weight that an optimizer has state for."""
    return {key.rpartition("/")[0] + "/" for key in keys if key.startswith(("adam/", "optimizer-"))}


def _check_optimizers(path: Path, state: State, keys: Collection[str], settings: Sequence[Mapping[str, Any]]) -> None:
    """Once ours have made their state."""
    kinds, ours = [each["kind"] for each in settings], [type(each).__name__ for each in state.optimizers]
    faults = [f"{', '.join(kinds)} there and {', '.join(ours)} here"] if kinds and kinds != ours else []
    faults += [f"{key} is only here" for key in state.entries() if _has_state([key]) and key not in keys]
    faults += [f"{key} is only there" for key in sorted(_has_state(keys) - {start for start, *_ in state.optimised()})]
    if faults:
        raise UserError(
            f"{path} was saved with other optimizers ({faults[0]}): "
            "restore them, or start a new run with the checkpoint as --model"
        )


def restore(path: Path, state: State, carried: Collection[str] | None = None) -> int:
    """From an intact checkpoint, whose step is returned. A branch takes only the `carried` of `state.extra`."""
    index, values = _index(path), _values(path)
    stored = {key: entry.size for key, entry in index.items()}
    settings, keys = values.pop(_SETTINGS, []), stored.keys() | values.keys()
    weights = {f"weights/{name}": parameter for name, parameter in state.trained().items()}
    _check_shapes(path, _weights(stored, weights), weights)
    needed = [*state.extra, *state.constants] if carried is None else carried
    if absent := [name for name in needed if f"extra/{name}" not in keys]:
        raise UserError(f"{path} was saved before the script's State had {absent[0]!r}: start again, in a new --out")
    frozen = {key: x for name, x in state.frozen().items() if (key := f"frozen/{name}") in stored}
    _check_shapes(path, {key: shape for key, shape in stored.items() if key.startswith("frozen/")}, frozen)
    state.make_optimizer_state(_has_state(keys))
    _check_optimizers(path, state, keys, settings)

    wanted = {key for key in keys if _has_state([key]) or key.startswith("extra/") and carried is None}
    wanted |= {*weights, *frozen, *(f"extra/{name}" for name in needed)}
    tensors = _divided(state)[0] | frozen
    for key in wanted & stored.keys() - weights.keys() - frozen.keys():
        ours, dtype = tensors.get(key), index[key].properties.dtype
        if ours is None or (ours.shape, ours.dtype) != (stored[key], dtype):  # it came later, or was replaced
            device = launch.device() if ours is None else ours.device
            values[key] = tensors[key] = torch.empty(stored[key], dtype=dtype, device=device)
    dcp.load({key: tensors[key] for key in sorted(wanted & stored.keys())}, checkpoint_id=path)
    for key in sorted(wanted & values.keys()):
        state.put(key, values[key])
    state.take_settings(settings, with_groups=carried is None)
    return step_of(path)


def load(folder: Path, state: State) -> int:
    """Restore the newest intact checkpoint and return its step, or 0 if none was ever saved."""
    paths = launch.on_rank_zero(saved, folder)
    if not paths:
        return 0
    path = next((path for path in reversed(paths) if is_intact(path)), None)
    if path is None:
        raise UserError(f"every checkpoint in {folder} is damaged: restore one, or remove that folder to start again")
    for damaged in paths[paths.index(path) + 1 :]:
        aside = damaged.with_name(f"damaged-{damaged.name}")
        warn(f"{damaged} is damaged, so the run goes on from {path.name}. It is kept as {aside.name}.")
        launch.on_rank_zero(disk.remove, aside)
        launch.on_rank_zero(damaged.rename, aside)
    say(f"resuming after step {step_of(path)}")
    return restore(path, state)
