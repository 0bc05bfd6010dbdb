"""The card, what it is doing, and the tag that says which tensors are on it."""

import collections
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")
FOLDER = os.path.dirname(os.path.abspath(__file__))


@dataclass(frozen=True)
class Card:
    capability: tuple[int, ...] = (9, 0)
    gib: float = 80
    count: int = 2
    can_be_hidden: bool = True  # by CUDA_VISIBLE_DEVICES
    flash_in_fp32: bool = False  # no real kernel takes it, but a test in fp32 can be exact

    @staticmethod
    def from_environment() -> "Card":
        capability = tuple(map(int, os.environ.get("EMULATED_CAPABILITY", "9.0").split(".")))
        return Card(capability, float(os.environ.get("EMULATED_GIB", "80")), int(os.environ.get("EMULATED_GPUS", "2")))

    @property
    def memory(self) -> int:
        return int(self.gib * 2**30)


def nothing(*_: Any, **__: Any) -> None:
    pass


class Done:
    """A stream or an event. Work is done as soon as it is asked for, so there is never any to wait for."""

    __init__ = record = wait = wait_stream = wait_event = nothing

    def record_event(self, event: Any = None) -> Any:
        return event or Done()

    def is_capturing(self) -> bool:
        return state.capture is not None

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        sync("synchronize")


@dataclass
class State:
    card: Card = Card()
    session: object = field(default_factory=object)  # what an earlier one left behind takes no memory in this
    index: int = 0  # the current device's
    requested: torch.device | None = None  # by the running call's `device=`
    ambient: torch.device = HOST  # where the running call's inputs are, and so where its C++ code makes temporaries
    capture: Any = None
    sync_debug_mode: int = 0
    allocated: int = 0
    peak: int = 0
    stale: int = 0  # bytes in the pools of graphs that are gone. Only `empty_cache` gives them back.
    syncs: collections.Counter[str] = field(default_factory=collections.Counter)  # by "file:line function cause"
    launches: collections.Counter[str] = field(default_factory=collections.Counter)  # by operator, without replays'
    graphs: list[int] = field(default_factory=list)  # the number of operators in each that was recorded
    replays: int = 0


state = State()


@contextlib.contextmanager
def setting(**values: Any) -> Iterator[None]:
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


class _Allocation:
    """The tag on a device's storage. It lives as long as the storage does."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.size, self.moves, self._state = device, 0, 0, state
        self._session = state.session

    def resize(self, size: int) -> None:
        size = -(-size // 512) * 512  # the caching allocator's smallest block
        if state.allocated + size - self.size > state.card.memory:
            sizes = f"Tried to allocate {size} bytes, with {state.allocated} of {state.card.memory} in use."
            raise torch.OutOfMemoryError(f"CUDA out of memory. {sizes}")
        state.allocated += size - self.size
        state.peak, self.moves, self.size = max(state.peak, state.allocated), self.moves + (size != self.size), size

    def __del__(self) -> None:
        if self._session is self._state.session:
            self._state.allocated -= self.size


def storage_of(tensor: Any) -> Any:
    """That of the local tensor, for a wrapper such as DTensor. None where there is none, as in a sparse tensor."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided and tensor.is_cpu else None


def device_of(tensor: Tensor) -> torch.device:
    allocation = getattr(storage_of(tensor), "allocation", None)
    return allocation.device if allocation else HOST


def tag(tensor: Tensor, device: torch.device) -> Tensor:
    if (storage := storage_of(tensor)) is not None:
        storage.allocation = getattr(storage, "allocation", None) or _Allocation(device)
        storage.allocation.resize(storage.nbytes())
    return tensor


def in_pinned_memory(tensor: Tensor) -> bool:
    return getattr(storage_of(tensor), "pinned", False)


def pin(tensor: Tensor) -> Tensor:
    if device_of(tensor) != HOST:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    storage_of(tensor).pinned = True
    return tensor


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        found += [value] if isinstance(value, Tensor) else tensors_in(*value) if isinstance(value, list | tuple) else []
    return found


def first_device(tensors: Sequence[Tensor]) -> torch.device:
    return next((place for place in map(device_of, tensors) if place != HOST), HOST)


def resolve(device: Any) -> torch.device:
    """Any spelling of a device, as one that compares equal to a tensor's."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else device
    if (device.index or 0) >= device_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal: {device}, with {device_count()} visible")
    return torch.device("cuda", state.index if device.index is None else device.index)


def device_count() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if state.card.can_be_hidden else None
    return state.card.count if visible is None else min(state.card.count, len(re.findall(r"\d+", visible)))


def sync(cause: str) -> None:
    """The host waits for the device."""
    message = f"called a synchronizing CUDA operation ({cause})"
    if state.sync_debug_mode == 2:
        raise RuntimeError(message)
    if state.capture:
        state.capture.is_broken = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((FOLDER, torch.__path__[0], contextlib.__file__)):
        frame = frame.f_back
    file = frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)
    state.syncs[f"{file}:{frame.f_lineno} {frame.f_code.co_name} {cause}"] += 1
    if state.sync_debug_mode == 1:
        warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)
