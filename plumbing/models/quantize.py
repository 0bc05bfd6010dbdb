"""--quantize: the blocks' frozen linear layers in 4 or 8 bits, by bitsandbytes.

A weight is dequantised for each product, so training, sampling and the export all see the same numbers.
An adapter that was merged into a weight is taken out again and kept exact: rounding would wipe out most of it.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fastpath.paths import blocks
from plumbing import launch
from plumbing.console import UserError, say_once, warn_once

_MARK = "quantization.json"  # in an adapter's folder: it was trained on a base rounded like this
FACTORS = "low_rank.tensors"  # in a merged model's folder: the part of each weight that came from adapters
_BLOCK = 64


def import_bitsandbytes() -> Any:
    try:
        import bitsandbytes.functional
    except ImportError:
        raise UserError("--quantize needs bitsandbytes: pip install bitsandbytes") from None
    return bitsandbytes.functional


class _Product(torch.autograd.Function):
    """The dequantised weight is not kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: "Quantized") -> Tensor:
        ctx.layer = layer
        return F.linear(inputs, layer.widened().to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.layer.widened().to(grad.dtype), None


class Quantized(nn.Module):
    """It holds buffers, which FSDP leaves alone: each rank has them whole, and gathers nothing."""

    packed: Tensor
    scales: Tensor
    bias: Tensor | None
    down: Tensor | None
    up: Tensor

    def __init__(self, layer: Any, kind: str, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._kind, self._dtype, self._is_transposed = kind, dtype, isinstance(layer, transformers.Conv1D)
        weight = layer.weight.data.to(device, torch.float32)
        weight = weight.T if self._is_transposed else weight
        down, up = (None if x is None else x.to(device) for x in getattr(layer, "low_rank", (None, None)))
        weight = (weight if down is None or up is None else weight - up @ down).contiguous()
        self._shape, library = weight.shape, import_bitsandbytes()
        if kind == "4bit":
            packed, state = library.quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            packed, scales, _ = library.int8_vectorwise_quant(weight.half())
        self.register_buffer("packed", packed)
        self.register_buffer("scales", scales)
        for name, value in (("bias", layer.bias), ("down", down), ("up", up)):
            self.register_buffer(name, None if value is None else value.data.to(device, dtype))

    def widened(self) -> Tensor:
        """The dequantised weight, [outputs, inputs], without the adapters' part."""
        if self._kind == "8bit":
            weight = torch.empty_like(self.packed, dtype=self._dtype)  # with `out`, no fp32 copy is ever written
            return torch.mul(self.packed, self.scales[:, None] / 127, out=weight)
        library = import_bitsandbytes()
        state = library.QuantState(self.scales, self._shape, blocksize=_BLOCK, quant_type="nf4", dtype=self._dtype)
        return library.dequantize_4bit(self.packed, state).view(self._shape)

    @property
    def weight(self) -> Tensor:
        """As the original layer had it. Some families read a layer's weight, and do not call the layer."""
        weight = self.widened() if self.down is None else self.widened() + self.up @ self.down
        return weight.T if self._is_transposed else weight

    @torch.compiler.disable
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs, self)
        outputs = outputs if self.down is None else outputs + F.linear(F.linear(inputs, self.down), self.up)
        return outputs if self.bias is None else outputs + self.bias


def _layers(lm: Any) -> Iterator[tuple[str, Any]]:
    """Not routers, which are small, and whose choices rounding would change."""
    inside = set(blocks(lm).modules())
    for name, layer in lm.named_modules():
        is_linear = type(layer) in (nn.Linear, transformers.Conv1D) or type(layer).__name__ == "FalconLinear"
        if is_linear and layer in inside and {"gate", "router"}.isdisjoint(name.split(".")):
            yield name, layer


def mark(lm: Any, kind: str | None, name: str) -> None:
    """On the host, before adapters are added. `apply` does the work, as each block goes to its device."""
    if not kind:
        return
    import_bitsandbytes()
    for _, layer in _layers(lm):
        layer.quantize_as = kind
    share = sum(layer.weight.numel() for _, layer in _layers(lm)) / sum(p.numel() for p in blocks(lm).parameters())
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


def round_weights(lm: Any, kind: str | None) -> None:
    """Give an unquantised model the weights that a quantised run computes with."""
    for _, layer in _layers(lm) if kind else ():
        layer.weight.data = Quantized(layer, str(kind), torch.float32, launch.device()).weight.cpu().contiguous()


def note_merge(layer: Any, down: Tensor, up: Tensor) -> None:
    """`up @ down`, [outputs, inputs], has been added to the layer's weight."""
    earlier_down, earlier_up = getattr(layer, "low_rank", (down[:0], up[:, :0]))
    layer.low_rank = (torch.cat([earlier_down, down.float()]), torch.cat([earlier_up, up.float()], 1))


def save_factors(lm: Any, folder: Path) -> None:
    noted = [(name, layer.low_rank) for name, layer in blocks(lm).named_modules() if hasattr(layer, "low_rank")]
    if noted:
        save_file({f"{name}:{i}": x.contiguous() for name, pair in noted for i, x in enumerate(pair)}, folder / FACTORS)


def load_factors(lm: Any, file: Path | None) -> None:
    tensors = load_file(file) if file else {}
    for name in {key.partition(":")[0] for key in tensors}:
        note_merge(blocks(lm).get_submodule(name), tensors[f"{name}:0"], tensors[f"{name}:1"])


def save_kind(kind: str | None, folder: Path) -> None:
    if kind:
        (folder / _MARK).write_text(json.dumps({"quantize": kind}))


def kind_of(folder: Path) -> str | None:
    return json.loads((folder / _MARK).read_text())["quantize"] if (folder / _MARK).is_file() else None
