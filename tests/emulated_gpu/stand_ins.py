"""`torch.cuda`, NCCL as gloo, and the few calls that neither mode sees."""

import collections
import contextlib
import functools
import os
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # before the stand-ins, since it keeps tables of torch.cuda's functions
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .device import (
    HOST,
    Done,
    device_count,
    device_of,
    first_device,
    nothing,
    resolve,
    setting,
    state,
    sync,
    tensors_in,
)
from .functions import seen_from_python
from .graphs import CUDAGraph


def _cuda_functions() -> dict[str, Any]:
    name, modes = "Emulated GPU", {"default": 0, "warn": 1, "error": 2}

    def properties(device: Any = None) -> Any:
        (major, minor), h100 = state.card.capability, {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
        return types.SimpleNamespace(
            name=name, major=major, minor=minor, total_memory=state.card.memory, multi_processor_count=132, **h100
        )

    return {
        "is_available": lambda: device_count() > 0,
        "is_initialized": lambda: device_count() > 0,
        "device_count": device_count,
        "current_device": lambda: state.index,
        "set_device": lambda device: setattr(state, "index", resolve(device).index),
        "device": lambda device: setting(index=resolve(device).index),
        "get_device_name": lambda device=None: name,
        "get_device_capability": lambda device=None: state.card.capability,
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or state.card.capability >= (8, 0),
        "stream": lambda stream: contextlib.nullcontext(),
        **dict.fromkeys(("current_stream", "default_stream"), lambda device=None: Done()),
        "synchronize": lambda device=None: sync("synchronize"),
        "get_sync_debug_mode": lambda: state.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(state, "sync_debug_mode", modes.get(mode, mode)),
        "CUDAGraph": CUDAGraph,
        "is_current_stream_capturing": lambda: state.capture is not None,
        "mem_get_info": lambda device=None: (state.card.memory - state.allocated - state.stale, state.card.memory),
        "memory_allocated": lambda device=None: state.allocated,
        "memory_reserved": lambda device=None: state.allocated + state.stale,
        "empty_cache": lambda: setattr(state, "stale", 0),
        "reset_peak_memory_stats": lambda device=None: setattr(state, "peak", state.allocated),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        **dict.fromkeys(("Stream", "Event"), Done),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: state.peak),
        **dict.fromkeys(("init", "manual_seed", "manual_seed_all"), nothing),
    }


def _replace_what_no_mode_sees(undo: contextlib.ExitStack) -> None:
    def replaces(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """Put a function in the place of `owner.name`. Its first argument is the original."""

        def replace(function: Callable[..., Any]) -> None:
            original = getattr(owner, name)
            wrapper = functools.wraps(original)(lambda *args, **options: function(original, *args, **options))
            undo.enter_context(mock.patch.object(owner, name, wrapper))

        return replace

    @replaces(torch.autograd, "_engine_run_backward")
    def run_backward(original: Any, outputs: Any, *args: Any, **options: Any) -> Any:
        with seen_from_python(), setting(ambient=first_device(tensors_in(outputs))):
            return original(outputs, *args, **options)

    @replaces(torch.UntypedStorage, "resize_")
    def resize(original: Any, storage: Any, size: int) -> Any:  # how FSDP frees and gathers
        if hasattr(storage, "allocation"):
            storage.allocation.resize(size)
        return original(storage, size)

    @replaces(Tensor, "_make_wrapper_subclass")
    def make_wrapper(original: Any, *args: Any, **options: Any) -> Any:
        is_cuda = torch.device(options.get("device") or HOST).type == "cuda"
        return original(*args, **options | ({"device": HOST} if is_cuda else {}))

    @replaces(torch._C, "_group_tensors_by_device_and_dtype")
    def group(_: Any, lists: Any, with_indices: bool = False) -> Any:  # for optimizers and gradient clipping
        groups = collections.defaultdict(list)
        for i, tensor in enumerate(lists[0]):
            groups[tensor.device, tensor.dtype].append(i)
        return {
            key: ([[each[i] for i in members if each] for each in lists], members if with_indices else [])
            for key, members in groups.items()
        }

    @replaces(dist.Work, "wait")
    def wait(original: Any, *args: Any, **options: Any) -> Any:  # gloo copies from a buffer of its own, unlike NCCL
        with torch._C._DisableTorchDispatch():
            return original(*args, **options)

    def with_gloo(original: Any, *args: Any, **options: Any) -> Any:
        args, options = tree_map_only(str, lambda word: "gloo" if "nccl" in word else word, (args, options))
        return original(*args, **options | {"device_id": None})

    replaces(dist, "init_process_group")(with_gloo)
    replaces(dist, "new_group")(with_gloo)


def put_in_place(undo: contextlib.ExitStack) -> None:
    # Checkpointing looks at a tensor once from inside a call and once from outside, and the two must agree.
    looks = {"default": lambda x: (x.shape, x.dtype, device_of(x))}
    functions = _cuda_functions()
    patches = [
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.object(torch.accelerator, "current_stream", functions["current_stream"]),
        mock.patch.object(torch.backends.cuda, "is_built", lambda: True),
        # bitsandbytes imports this one, and then runs its CPU kernels.
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", nothing, create=True),
        mock.patch.dict(torch.utils.checkpoint._allowed_determinism_checks_to_fns, looks),
        mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"),  # torch.compile then returns what it is given
    ]
    for patch in patches:
        undo.enter_context(patch)
    _replace_what_no_mode_sees(undo)
