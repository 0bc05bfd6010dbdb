"""--quantize: the blocks' frozen linear layers in 4 or 8 bits, by bitsandbytes.

A weight is dequantised for each product, so training, sampling and the export all see the same numbers.
An adapter that was merged into a weight is taken out again and kept exact: rounding would wipe out most of it.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastpath.paths import blocks
from plumbing import launch
from plumbing.console import UserError, say_once, warn_once

_MARK = "quantization.json"  # in an adapter's folder: it was trained on a base rounded like this
FACTORS = "low_rank.tensors"  # in a merged model's folder: the part of each weight that came from adapters
_BLOCK = 64


class _LowRank(NamedTuple):
    """Merged adapters have added `up @ down` to a layer's weight. The layer keeps this as its `low_rank`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


def import_bitsandbytes() -> ModuleType:
    try:
        import bitsandbytes.functional
    except ImportError:
        raise UserError("--quantize needs bitsandbytes: pip install bitsandbytes") from None
    return bitsandbytes.functional


class _Product(torch.autograd.Function):
    """This multiplies by a quantised weight. The backward pass dequantises it again, so that no copy is kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: "Quantized") -> Tensor:
        ctx.layer = layer
        return F.linear(inputs, layer.dequantized().to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.layer.dequantized().to(grad.dtype), None


class Quantized(nn.Module):
    """This frozen linear layer holds its weight in buffers. FSDP leaves those alone, so each rank has them whole."""

    packed: Tensor
    scales: Tensor
    bias: Tensor | None
    down: Tensor | None
    up: Tensor

    def __init__(
        self, layer: nn.Linear | transformers.Conv1D, kind: str, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self._kind = kind
        self._dtype = dtype
        self._is_transposed = isinstance(layer, transformers.Conv1D)
        weight = layer.weight.data.to(device, torch.float32)
        if self._is_transposed:
            weight = weight.T
        down = up = None
        if low_rank := getattr(layer, "low_rank", None):
            down, up = (factor.to(device) for factor in low_rank)
            weight = weight - up @ down
        weight = weight.contiguous()
        self._shape = weight.shape
        library = import_bitsandbytes()
        if kind == "4bit":
            packed, state = library.quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            packed, scales, _ = library.int8_vectorwise_quant(weight.half())
        self.register_buffer("packed", packed)
        self.register_buffer("scales", scales)
        for name, value in (("bias", layer.bias), ("down", down), ("up", up)):
            self.register_buffer(name, None if value is None else value.data.to(device, dtype))

    def dequantized(self) -> Tensor:
        """Return the dequantised weight, [outputs, inputs], without the adapters' part."""
        if self._kind == "8bit":
            weight = torch.empty_like(self.packed, dtype=self._dtype)  # with `out`, no fp32 copy is ever written
            return torch.mul(self.packed, self.scales[:, None] / 127, out=weight)
        library = import_bitsandbytes()
        state = library.QuantState(self.scales, self._shape, blocksize=_BLOCK, quant_type="nf4", dtype=self._dtype)
        return library.dequantize_4bit(self.packed, state).view(self._shape)

    @property
    def weight(self) -> Tensor:
        """Return the weight in the original layer's shape, for families that read it and do not call the layer."""
        weight = self.dequantized()
        if self.down is not None:
            weight = weight + self.up @ self.down
        return weight.T if self._is_transposed else weight

    @torch.compiler.disable
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs, self)
        if self.down is not None:
            outputs = outputs + F.linear(F.linear(inputs, self.down), self.up)
        if self.bias is not None:
            outputs = outputs + self.bias
        return outputs


def _layers(lm: PreTrainedModel) -> Iterator[tuple[str, nn.Linear | transformers.Conv1D]]:
    """Yield the blocks' linear layers, except routers: those are small, and rounding would change their choices."""
    inside = set(blocks(lm).modules())
    for name, layer in lm.named_modules():
        is_linear = type(layer) in (nn.Linear, transformers.Conv1D) or type(layer).__name__ == "FalconLinear"
        if is_linear and layer in inside and {"gate", "router"}.isdisjoint(name.split(".")):
            yield name, layer


def mark(lm: PreTrainedModel, kind: str | None, name: str) -> None:
    """Mark the layers to quantise, before adapters are added. `apply` replaces them as each block is placed."""
    if not kind:
        return
    import_bitsandbytes()
    for _, layer in _layers(lm):
        layer.quantize_as = kind
    quantized_weights = sum(layer.weight.numel() for _, layer in _layers(lm))
    share = quantized_weights / sum(weight.numel() for weight in blocks(lm).parameters())
    if share < 0.9:
        warn_once(f"--quantize reaches {share:.0%} of the blocks of {name}: not the rest, such as fused experts")
    else:
        say_once(f"the linear layers in the blocks of {name} are held in {kind}")


def apply(module: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Replace the marked layers, one at a time, so that the device never holds two at full size."""
    for parent in list(module.modules()):
        for name, layer in parent.named_children():
            if hasattr(layer, "quantize_as"):
                setattr(parent, name, Quantized(layer, str(layer.quantize_as), dtype, device))


def round_weights(lm: PreTrainedModel, kind: str | None) -> None:
    """Give an unquantised model the weights that a quantised run computes with."""
    if not kind:
        return
    for _, layer in _layers(lm):
        layer.weight.data = Quantized(layer, kind, torch.float32, launch.device()).weight.cpu().contiguous()


def note_merge(layer: nn.Module, down: Tensor, up: Tensor) -> None:
    """Record on the layer that `up @ down`, [outputs, inputs], has been added to its weight."""
    earlier = getattr(layer, "low_rank", _LowRank(down[:0], up[:, :0]))
    all_down = torch.cat([earlier.down, down.float()])
    all_up = torch.cat([earlier.up, up.float()], 1)
    layer.low_rank = _LowRank(all_down, all_up)  # type: ignore[assignment]


def save_factors(lm: PreTrainedModel, folder: Path) -> None:
    """Save what merged adapters have added to the weights, so that a later --quantize can keep that part exact."""
    tensors = {}
    for name, layer in blocks(lm).named_modules():
        if low_rank := getattr(layer, "low_rank", None):
            tensors[f"{name}:0"] = low_rank.down.contiguous()
            tensors[f"{name}:1"] = low_rank.up.contiguous()
    if tensors:
        save_file(tensors, folder / FACTORS)


def load_factors(lm: PreTrainedModel, file: Path | None) -> None:
    """Record on the model's layers the merges that `save_factors` wrote to the file."""
    tensors = load_file(file) if file else {}
    for name in {key.partition(":")[0] for key in tensors}:
        note_merge(blocks(lm).get_submodule(name), tensors[f"{name}:0"], tensors[f"{name}:1"])


def save_kind(kind: str | None, folder: Path) -> None:
    """Record in an adapter's folder how its base was quantised, if it was."""
    if kind:
        (folder / _MARK).write_text(json.dumps({"quantize": kind}))


def kind_of(folder: Path) -> str | None:
    """Return how the base of the adapter in this folder was quantised, or None if it was not."""
    file = folder / _MARK
    if not file.is_file():
        return None
    return json.loads(file.read_text())["quantize"]
