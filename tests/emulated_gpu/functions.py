"""What Python sees: `.device`, `.to` and `device=`, answered from the tag by a function mode."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only

from .device import HOST, device_of, first_device, in_pinned_memory, pin, resolve, setting, sync, tag, tensors_in


def _move(tensor: Tensor, device: torch.device, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    source = device_of(tensor)
    options.update(dtype=dtype or tensor.dtype, non_blocking=non_blocking)
    if tensor.is_meta or device.type == "meta":
        return tensor.to(device=HOST if device.type == "cuda" else device, **options)
    if device == source:
        return tensor.to(**options)
    options["copy"] = True
    with setting(requested=device), torch._C.DisableTorchFunction():
        moved = tensor.to(**options)
    if moved.grad_fn:  # autograd sees one device, and would leave the gradient where it is
        moved.grad_fn.register_hook(lambda grads, _: tree_map_only(Tensor, lambda grad: _move(grad, source), grads))
    return moved


def _to(tensor: Tensor, *args: Any, **options: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = (args[0].device if args[0].is_meta else device_of(args[0]), args[0].dtype, *args[1:])
    if args and isinstance(args[0], torch.dtype):
        args = (None, *args)
    options |= dict(zip(("device", "dtype", "non_blocking", "copy"), args))
    device = options.pop("device", None)
    return tensor.to(**options) if device is None else _move(tensor, resolve(device), **options)


def _numpy(func: Any, tensor: Tensor, *args: Any, **options: Any) -> Any:
    if not options.get("force"):
        raise TypeError(f"can't convert {device_of(tensor)} device type tensor to numpy. Use Tensor.cpu() first.")
    return func(_move(tensor, HOST), *args, **options)


def _read(func: Any, tensor: Tensor, *args: Any, **options: Any) -> Any:
    sync(func.__name__)
    return func(tensor, *args, **options)


def _one_hot(func: Any, tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Only the CPU's version reads the range of its input."""
    if num_classes < 0:
        return func(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)


_FOR_ANY_TENSOR: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.cpu: lambda tensor, **options: _move(tensor, HOST, **options),
    Tensor.cuda: lambda tensor, device="cuda", **options: _to(tensor, "cuda" if device is None else device, **options),
    Tensor.type_as: lambda tensor, other: _to(tensor, other),
    Tensor.pin_memory: lambda tensor: tensor if in_pinned_memory(tensor) else pin(tensor.clone()),
    Tensor.is_pinned: in_pinned_memory,
}
_FOR_DEVICE_TENSORS: dict[Any, Callable[..., Any]] = {
    Tensor.device.__get__: lambda _, tensor: device_of(tensor),  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: lambda *_: True,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda *_: False,  # type: ignore[attr-defined]
    Tensor.get_device: lambda _, tensor: device_of(tensor).index,
    Tensor.record_stream: lambda *_: None,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.tolist: _read,
    Tensor.__repr__: _read,
    Tensor.__deepcopy__: lambda func, tensor, memo: tag(func(tensor, memo), device_of(tensor)),
    torch.nn.functional.one_hot: _one_hot,
}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Functions(TorchFunctionMode):
    """Inside the call that it passes on, the mode is off, and torch's own code sees only a CPU."""

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func in _FOR_ANY_TENSOR:
            return _FOR_ANY_TENSOR[func](*args, **options)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **options)
        ambient, device = first_device(tensors_in(*args, *options.values())), options.get("device")
        if ambient != HOST and func in _FOR_DEVICE_TENSORS:
            return _FOR_DEVICE_TENSORS[func](func, *args, **options)
        if device is None and func in torch.utils._device._device_constructors():
            device = torch.utils._device.CURRENT_DEVICE  # of `with torch.device(...)`
        requested, pins = None if device is None else resolve(device), options.pop("pin_memory", False)
        if requested and requested.type == "cuda":
            options["device"] = HOST
        if func in _FROM_DATA and (requested or ambient).type != "meta":
            wants_grad = options.pop("requires_grad", False)
            result = _move(func(*args, **options), requested or (ambient if isinstance(args[0], Tensor) else HOST))
            result = result.requires_grad_() if wants_grad else result
        else:
            with setting(ambient=ambient, requested=requested):
                result = func(*args, **options)
        return pin(result) if pins else result


def seen_from_python() -> Any:
    """Turn the function mode back on, for Python code that torch calls: hooks, and custom operators."""
    is_on = any(isinstance(mode, Functions) for mode in _get_current_function_mode_stack())
    return contextlib.nullcontext() if is_on else Functions()
