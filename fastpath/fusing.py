"""Fewer kernel launches for RMSNorm and for rotary embeddings, which transformers writes out one operator at a time.

No family is named here. A module gets a shorter formula if its own gives the same numbers on a small random input.
The shorter formula runs only under a layout of ours, so a plain call is still the model's own forward pass, which the
start-up check compares with.
"""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastpath import attention

_ROTATION = "apply_rotary_pos_emb"  # what transformers calls the function in each family's file


def _set_forward(module: nn.Module, shorter: Callable[..., Any] | None) -> None:
    """Use `shorter` whenever the module runs under a layout. None restores the module's own forward."""
    if shorter is None:
        vars(module).pop("forward", None)
    else:
        module.forward = functools.partial(_forward, module, shorter)


def _forward(module: nn.Module, shorter: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if attention.current_layout.get() is None:
        return type(module).forward(module, *args, **options)
    return shorter(module, *args, **options)


def _random(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def _epsilon(norm: nn.Module) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _rms_norm(norm: nn.Module, hidden: Tensor) -> Tensor:
    """Scale the normalised input by the weight, as Llama does."""
    weight = norm.get_parameter("weight")
    if weight.dtype != hidden.dtype:  # the fused kernel takes one type
        return type(norm).forward(norm, hidden)
    return F.rms_norm(hidden, weight.shape, weight, _epsilon(norm))


def _zero_centred_rms_norm(norm: nn.Module, hidden: Tensor) -> Tensor:
    """Scale the normalised input by 1 + weight, as Gemma does. In bf16, that sum would round a small weight away."""
    weight = norm.get_parameter("weight")
    normalised = F.rms_norm(hidden, weight.shape, None, _epsilon(norm))
    return torch.addcmul(normalised, normalised, weight).to(hidden.dtype)


@torch.no_grad()
def _norm_formula(module: nn.Module) -> Callable[[nn.Module, Tensor], Tensor] | None:
    """Return the shorter formula that computes what the module does, or None if it is no such RMSNorm."""
    parameters = dict(module.named_parameters())
    if parameters.keys() != {"weight"} or parameters["weight"].dim() != 1 or _epsilon(module) is None:
        return None
    if len(inspect.signature(type(module).forward).parameters) != 2:  # a gated norm takes a second input
        return None
    width = len(parameters["weight"])
    twin = copy.copy(module)  # the real weight may be sharded, or all ones
    twin._parameters = {"weight": nn.Parameter(_random(width, seed=0))}
    hidden = _random(1, 2, width, seed=1) * torch.tensor([[1.0], [1e-3]])  # the small row shows the epsilon
    own = type(module).forward(twin, hidden)
    for formula in (_rms_norm, _zero_centred_rms_norm):
        if torch.allclose(formula(twin, hidden), own, rtol=1e-4, atol=1e-6):
            return formula
    return None


def fuse_norms(lm: nn.Module, is_on: bool) -> None:
    """Switch every RMSNorm of the model to torch's fused kernel, or back."""
    for module in lm.modules():
        if formula := _norm_formula(module):
            _set_forward(module, formula if is_on else None)


def _rotated(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int) -> Tensor:
    """Rotate each pair of features that lie half a head apart, in three kernels. A `sign` of -1 rotates back."""
    first, second = x.chunk(2, -1)
    rotated = x * cos
    rotated_first, rotated_second = rotated.chunk(2, -1)
    rotated_first.addcmul_(second, first_sin, value=-sign)
    rotated_second.addcmul_(first, second_sin, value=sign)
    return rotated


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation. Autograd would take a dozen kernels to find that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, -1)
        return _rotated(x, cos, first_sin, second_sin, sign=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, -1)
        return _rotated(grad, cos, second_sin, first_sin, sign=-1), None, None


def _rotate_heads(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate as many of each head's features as `cos` covers, and leave the rest as they are."""
    width = cos.shape[-1]
    if width == x.shape[-1]:
        return _Rotation.apply(x, cos, sin).to(x.dtype)
    rotary, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([_rotate_heads(rotary, cos, sin), rest], -1)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    """Stand in for transformers' `apply_rotary_pos_emb`."""
    q = q.movedim(unsqueeze_dim, -2)  # [rows, tokens, heads, size], as they lie in memory
    k = k.movedim(unsqueeze_dim, -2)
    cos = cos.unsqueeze(-2)
    sin = sin.unsqueeze(-2)
    if torch.is_grad_enabled():
        q = _rotate_heads(q, cos, sin)
        k = _rotate_heads(k, cos, sin)
    else:  # in a decode step the tensors are small, and one copy costs less than three more launches
        both = _rotate_heads(torch.cat([q, k], -2), cos, sin)
        q, k = both.split([q.shape[-2], k.shape[-2]], -2)
    return q.movedim(-2, unsqueeze_dim), k.movedim(-2, unsqueeze_dim)


def _is_the_usual_rotation(own: Callable[..., tuple[Tensor, Tensor]]) -> bool:
    """Does a family's own `apply_rotary_pos_emb` give the same numbers as `_rotate`?"""
    q = _random(1, 2, 3, 8, seed=0)
    k = _random(1, 1, 3, 8, seed=1)
    cos, sin = _random(2, 1, 3, 8, seed=2)
    try:
        pairs = zip(own(q, k, cos, sin), _rotate(q, k, cos, sin))
        return all(torch.allclose(theirs, ours, atol=1e-6) for theirs, ours in pairs)
    except (TypeError, ValueError, RuntimeError):  # it takes other arguments, or other shapes
        return False


@functools.cache
def _with_our_rotation(own_forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return a copy of a class's forward that calls `_rotate`, or None if the class does not rotate in that way.

    Only the copy looks the function's name up afresh, so transformers itself stays as it is for every other model.
    """
    forward = inspect.unwrap(own_forward)
    if not isinstance(forward, types.FunctionType) or _ROTATION not in forward.__code__.co_names:
        return None
    if not _is_the_usual_rotation(forward.__globals__[_ROTATION]):
        return None
    names = forward.__globals__ | {_ROTATION: _rotate}
    twin = types.FunctionType(forward.__code__, names, argdefs=forward.__defaults__, closure=forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def fuse_rotations(lm: nn.Module, is_on: bool) -> None:
    """Switch every attention layer of the model to the shorter rotation, or back."""
    for module in lm.modules():
        if forward := _with_our_rotation(type(module).forward):
            _set_forward(module, forward if is_on else None)
