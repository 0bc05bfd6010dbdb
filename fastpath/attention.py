"""Run a transformers trunk on one row of tokens, with a layout of ours in place of its attention mask.

The layout travels as the mask, not as a keyword. Some families drop keywords on the way to attention, and some
state their sliding window only when they ask for a mask. A call with no layout, such as `generate`, runs as before.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import PreTrainedModel

KERNELS = ("varlen", "sdpa", "eager")
_PREFIX = "segments-"
# torch 2.11 takes grouped heads without being asked, and has no keyword to ask with.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


@dataclass(frozen=True)
class Layer:
    """One layer's attention. Queries, keys and values are [tokens, heads, size]; keys may have fewer heads."""

    kernel: str
    scale: float | None
    window: int | None  # how many keys a query sees, its own included
    eager: Callable[..., tuple[Tensor, Tensor | None]] | None = None  # the family's own, with its soft cap or sinks

    def varlen(self, q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, longest: int) -> Tensor:
        """Compute causal attention within each segment, with the diagonal at the bottom right."""
        sides = (self.window - 1 if self.window else -1, 0)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        output = varlen_attn(
            q, k, v, q_bounds, k_bounds, longest, longest, scale=self.scale, window_size=sides, **_GROUPED_HEADS
        )
        return cast(Tensor, output)

    def varlen_step(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[Tensor, ...], longest: int) -> Tensor:
        """Compute a decode step's attention, in which each segment has one query.

        `bounds` holds the queries' bounds, the keys' bounds, and how many of each segment's keys are in use.
        """
        q_bounds, k_bounds, used = bounds
        # Only with no window does the kernel split a long row's keys among the GPU's cores.
        left = right = -1
        if self.window and self.window < longest:
            left = self.window - 1
            right = 0
        # This is the operator under varlen_attn, which in torch 2.11 does not pass on `seqused_k`.
        output, *_ = torch.ops.aten._flash_attention_forward(
            q,
            k,
            v,
            cum_seq_q=q_bounds,
            cum_seq_k=k_bounds,
            max_q=1,
            max_k=longest,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=self.scale,
            window_size_left=left,
            window_size_right=right,
            seqused_k=used,
        )
        return output

    def dense(self, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor | None) -> Tensor:
        """Compute attention under a mask, for inputs that have a leading dimension of rows.

        `allowed` is [rows, queries, keys]. None means causal, with the diagonal at the top left.
        """
        rows, queries, heads, size = q.shape
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = None if allowed is None else additive_mask(allowed, q.dtype)
        if self.eager is not None:
            return self.eager(q, k, v, mask)[0]
        if queries == 1 and mask is not None:  # heads that share keys pose as queries, so the keys are read once
            out = F.scaled_dot_product_attention(q.reshape(rows, k.shape[1], -1, size), k, v, mask, scale=self.scale)
            return out.reshape(rows, 1, heads, -1)
        if q.device.type != "cpu":  # CUDA's memory-efficient kernel takes no grouped heads
            k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=self.scale, enable_gqa=k.shape[1] < heads
        )
        return out.transpose(1, 2)


class Layout(Protocol):
    """A layout decides which earlier tokens each token sees. A micro-batch's segments are one, and so is a KV cache."""

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Return an attention layer's output: [tokens, heads, size]."""

    def mix(self, mixer: Any, hidden: Tensor) -> Tensor:
        """Return a recurrent layer's output: [tokens, hidden]. `mixer` is a `Mixer` of recurrent.py, a later file."""


# This holds the `Layout` of the forward pass that is running, or None during a plain call.
current_layout: contextvars.ContextVar[Any] = contextvars.ContextVar("layout", default=None)


@contextlib.contextmanager
def _within(layout: Layout | None) -> Iterator[None]:
    before = current_layout.set(layout)
    try:
        yield
    finally:
        current_layout.reset(before)


def same_layout_again() -> tuple[contextlib.AbstractContextManager, contextlib.AbstractContextManager]:
    """Serve as `checkpoint`'s `context_fn`, so that a block is recomputed under the layout of its forward pass.

    A recurrent layer gets no mask, so it has no other way to find its layout.
    """
    return contextlib.nullcontext(), _within(current_layout.get())


@dataclass(frozen=True)
class _Mask:
    """This carries a layout through the model, in the place of an attention mask."""

    layout: Layout
    window: int | None

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Gemma 4 cuts its mask down to the queries that need logits, which for us are all."""
        if any(each.start or each.stop is not None for each in index):
            raise NotImplementedError("it takes a part of the attention mask")
        return self


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn [rows, queries, keys] booleans into the 4D mask that transformers uses as given."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)[:, None]


def _make_mask(fallback: str, *args: Any, **options: Any) -> _Mask | Tensor | None:
    """Return the current layout as a mask. With no layout, return the mask of transformers' `fallback` attention."""
    layout = current_layout.get()
    if layout is None:
        return transformers.AttentionMaskInterface()[fallback](*args, **options)
    if options.get("use_vmap"):
        raise NotImplementedError("it adds a pattern of its own to the causal mask")
    return _Mask(layout, options.get("local_size"))


def _attend(
    kernel: str,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: _Mask | Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Serve as transformers' attention function, and hand the work to the layout that the mask carries."""
    fallback = _SDPA
    if kernel == "eager":
        fallback = sys.modules[type(module).__module__].eager_attention_forward
    if not isinstance(attention_mask, _Mask):
        if current_layout.get() is not None:
            raise NotImplementedError("it builds an attention mask of its own")
        return fallback(module, q, k, v, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise NotImplementedError("it adds a bias to the attention scores")
    eager = functools.partial(fallback, module, **options) if kernel == "eager" else None
    size = v.shape[-1]
    if eager is None and size < q.shape[-1]:  # the fused kernels want one size, and latent attention has two
        v = F.pad(v, (0, q.shape[-1] - size))
    layer = Layer(kernel, options.get("scaling"), attention_mask.window, eager)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))  # [tokens, heads, size]
    out = attention_mask.layout.attend(layer, q, k, v)
    if out.shape[-1] != size:
        out = out[..., :size]
    return out.contiguous()[None], None


_SDPA = transformers.AttentionInterface()["sdpa"]
for _kernel in KERNELS:
    transformers.AttentionInterface.register(_PREFIX + _kernel, functools.partial(_attend, _kernel))
    _fallback = "eager" if _kernel == "eager" else "sdpa"
    transformers.AttentionMaskInterface.register(_PREFIX + _kernel, functools.partial(_make_mask, _fallback))


def _implementation(lm: PreTrainedModel) -> str:
    return lm.config.get_text_config()._attn_implementation  # transformers has a public setter, but no getter


def own_kernel(lm: PreTrainedModel) -> str:
    """Return the kernel that transformers chose for the model. It is `eager` where SDPA cannot do the work."""
    return _implementation(lm).removeprefix(_PREFIX).replace("varlen", "sdpa")


def use_kernel(lm: PreTrainedModel, kernel: str | None) -> None:
    """Make the model's attention follow layouts with one of KERNELS. None restores the model's own attention."""
    if kernel and own_kernel(lm) not in KERNELS:
        raise NotImplementedError(f"its config asks for {own_kernel(lm)}")
    wanted = _PREFIX + kernel if kernel else own_kernel(lm)
    if _implementation(lm) != wanted:
        lm.set_attn_implementation(wanted)
    if _implementation(lm) != wanted:
        raise NotImplementedError("it does not use transformers' attention interface")


def trunk_of(lm: PreTrainedModel) -> PreTrainedModel:
    """Return the model without its head."""
    if lm.base_model is lm:  # Llama 4 misnames its trunk
        return getattr(lm, "model", lm)
    return lm.base_model


def trunk(lm: PreTrainedModel, input_ids: Tensor, position_ids: Tensor, layout: Layout, **options: Any) -> Tensor:
    """Run the trunk under a layout, on ids and positions that are [1, tokens], and return [tokens, hidden]."""
    # Given no mask, transformers would read the positions on the host to look for packed sequences.
    mask = torch.ones_like(input_ids, dtype=torch.bool)
    options = {"use_cache": False} | options
    with _within(layout):
        outputs = trunk_of(lm)(input_ids=input_ids, position_ids=position_ids, attention_mask=mask, **options)
    return outputs[0].squeeze(0)
