"""What operators see, below autograd: each call is checked as CUDA would check it, and passes the tag on."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import flash
from .device import HOST, device_of, first_device, state, storage_of, sync, tag, tensors_in
from .functions import seen_from_python

aten = torch.ops.aten
_CUDA_KERNELS: dict[Any, Callable[..., Any]] = {
    aten._flash_attention_forward.default: flash.forward,
    aten._flash_attention_backward.default: flash.backward,
    aten.histc.default: lambda self, **options: self.double().histc(**options).to(self.dtype),  # it takes integers
}
_INDEXING = (aten.index, aten._unsafe_index, aten.index_put, aten.index_put_, aten._index_put_impl_)


@functools.cache
def _is_made_of_others(op: Any) -> bool:
    """A composite operator, or a `custom_op` in Python. Those that it calls are the ones to check and to record."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = op.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    return is_composite or op.name() in torch._library.custom_ops.OPDEFS


def _check_copy(source: Tensor, target: torch.device, non_blocking: bool) -> None:
    if (device_of(source) == HOST) != (target == HOST) and not non_blocking:
        sync("copy to the host" if target == HOST else "copy to the device")


def _check_devices(op: Any, named: dict[str, Any], device: torch.device) -> None:
    """A host tensor may be an index, or a lone number that is only read."""
    for argument in op._schema.arguments:
        value = named.get(argument.name)
        is_index = op.overloadpacket in _INDEXING and argument.name == "indices"
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        for tensor in tensors_in(value):
            is_number = tensor is value and tensor.dim() == 0 and not is_written
            if device_of(tensor) != device and not (device_of(tensor) == HOST and (is_index or is_number)):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but found at least two devices, {device} and "
                    f"{device_of(tensor)}! (when checking argument {argument.name} of {op})"
                )


def _waits(op: Any, named: dict[str, Any]) -> bool:
    """Does CUDA's kernel read a value on the host, or send one from there?

    The rules for masks and grouped products are those of torch's TensorAdvancedIndexingUtils.h and GroupedMMUtils.h.
    """
    if op.overloadpacket in _INDEXING:
        indices, values = tensors_in(named["indices"]), tensors_in(named.get("values"))
        has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
        if has_mask and len(indices) == 1 and values and device_of(values[0]) == HOST and not named.get("accumulate"):
            return device_of(indices[0]) == HOST  # it becomes masked_fill_
        return has_mask or HOST in map(device_of, indices + values)
    if op.overloadpacket is aten._grouped_mm:  # elsewhere it is a loop over the offsets
        return not (state.card.capability[0] in (9, 10) and named["self"].dtype == torch.bfloat16)
    reads = torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
    return reads and named.get("output_size") is None


def _check(op: Any, named: dict[str, Any], device: torch.device) -> None:
    non_blocking = named.get("non_blocking", False)
    if op is aten._to_copy.default:
        _check_copy(named["self"], state.requested or device, non_blocking)
    elif op.overloadpacket in (aten.copy_, aten._foreach_copy_):
        for target, source in zip(tensors_in(named["self"]), tensors_in(named["src"])):
            _check_copy(source, device_of(target), non_blocking)
    elif device != HOST:
        _check_devices(op, named, device)
        if _waits(op, named):
            sync(op.overloadpacket.__name__.replace("_local_scalar_dense", "item"))


def launch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _CUDA_KERNELS[op](**_by_name(op, args, kwargs)) if op in _CUDA_KERNELS else op(*args, **kwargs)


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | kwargs


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the wrapper that would hide this mode is slow

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out a shape
            with torch._C.DisableTorchFunction():
                return op(*args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in kinds):
            return NotImplemented  # the wrapper comes back with its local tensors
        if _is_made_of_others(op):
            with self, contextlib.nullcontext() if op.namespace == "aten" else seen_from_python():
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in(*args, *kwargs.values())
        source = first_device(inputs)
        target = state.requested or (source if inputs else state.ambient)
        if "cuda" not in (source.type, target.type) or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        _check(op, _by_name(op, args, kwargs), source)
        state.launches[op.overloadpacket.__name__] += 1
        result = state.capture.record(op, args, kwargs) if state.capture else launch(op, args, kwargs)
        on_host = [storage_of(tensor) for tensor in inputs if device_of(tensor) == HOST]
        for tensor in tensors_in(result) if target.type == "cuda" else []:
            if storage_of(tensor) not in on_host:
                tag(tensor, target)
        return result
