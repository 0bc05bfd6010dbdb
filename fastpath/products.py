"""Matrix products on a CPU, where torch's default library is slow on AMD's. On any other device, this is `F.linear`."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D

_FEW_ROWS = 64
_SMALL = 2**16  # weights. Below this, choosing costs more than it saves.


def _is_worth_it(weight: Tensor) -> bool:
    """Is this a large fp32 weight on a CPU, outside compiled code? Only then can we beat `F.linear`."""
    is_plain = weight.device.type == "cpu" and weight.dtype == torch.float32 and not torch.compiler.is_compiling()
    return is_plain and weight.numel() >= _SMALL


def takes_onednn(weight: Tensor) -> bool:
    return _is_worth_it(weight) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute a linear layer with oneDNN's private operator.

    The public way, `to_mkldnn`, would copy the inputs, the outputs, and a weight that is a transposed view.
    """
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _onednn(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_rows, needs_weight, needs_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_weight = None
        if needs_weight:  # its gradient is laid out in memory as it is
            grad_weight = _onednn(grad.T, rows.T) if weight.is_contiguous() else _onednn(rows.T, grad.T).T
        grad_rows = _onednn(grad, weight.T) if needs_rows else None
        grad_bias = grad.sum(0) if needs_bias else None
        return grad_rows, grad_weight, grad_bias


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` in the quickest way for this device and these sizes."""
    if not (_is_worth_it(weight) and inputs.numel()):
        return F.linear(inputs, weight, bias)
    if takes_onednn(weight) and not torch.is_grad_enabled():
        return _onednn(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if takes_onednn(weight):
        return _OneDnnLinear.apply(rows.contiguous(), weight, bias).view(*inputs.shape[:-1], -1)
    parts = math.gcd(len(weight), torch.get_num_threads())
    if parts == 1 or len(rows) > _FEW_ROWS or torch.is_grad_enabled() or not weight.is_contiguous():
        return F.linear(inputs, weight, bias)
    shares = torch.bmm(rows.expand(parts, -1, -1), weight.unflatten(0, (parts, -1)).mT)  # a share for each core
    outputs = shares.transpose(0, 1).reshape(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


def _forward(layer: nn.Linear | Conv1D, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def use_in(model: nn.Module) -> None:
    """Make the model's large plain linear layers compute with `linear`."""
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and _is_worth_it(layer.get_parameter("weight")):
            layer.forward = functools.partial(_forward, layer)
