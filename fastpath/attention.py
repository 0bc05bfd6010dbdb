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
from typing import Any, Protocol

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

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
    eager: Callable[..., Any] | None = None  # the family's own function, which knows its soft cap or sinks

    def varlen(self, q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor, longest: int) -> Tensor:
        """Causal attention within each segment, with the diagonal at the bottom right."""
        sides = (self.window - 1 if self.window else -1, 0)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out: Any = varlen_attn(
            q, k, v, q_bounds, k_bounds, longest, longest, scale=self.scale, window_size=sides, **_GROUPED_HEADS
        )
        return out

    def varlen_step(self, q: Tensor, k: Tensor, v: Tensor, bounds: tuple[Tensor, ...], longest: int) -> Tensor:
        """One query a segment. `bounds` are the queries', the keys', and how many of a segment's keys count."""
        q_bounds, k_bounds, used = bounds
        # Only with no window does the kernel split a long row's keys among the GPU's cores.
        left, right = (self.window - 1, 0) if self.window and self.window < longest else (-1, -1)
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
        """All have a leading [rows]. `allowed` is [rows, queries, keys]; None is causal, from the top left."""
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
        options = {"is_causal": mask is None, "scale": self.scale, "enable_gqa": k.shape[1] < heads}
        return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2)  # type: ignore[arg-type]


class Layout(Protocol):
    """Which keys each query sees: a micro-batch's segments, or the KV cache."""

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...

    def mix(self, mixer: Any, hidden: Tensor) -> Tensor: ...  # see recurrent.py


current_layout: contextvars.ContextVar[Any] = contextvars.ContextVar("layout", default=None)


@contextlib.contextmanager
def _within(layout: Layout | None) -> Iterator[None]:
    before = current_layout.set(layout)
    try:
        yield
    finally:
        current_layout.reset(before)


def same_layout_again() -> tuple[Any, Any]:
    """For `checkpoint`'s `context_fn`. A recurrent layer gets no mask, so it finds its layout only here."""
    return contextlib.nullcontext(), _within(current_layout.get())


@dataclass(frozen=True)
class _Mask:
    layout: Layout
    window: int | None

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Gemma 4 cuts its mask down to the queries that need logits, which for us are all."""
        if any(each.start or each.stop is not None for each in index):
            raise NotImplementedError("it takes a part of the attention mask")
        return self


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, queries, keys] booleans as the 4D mask that transformers uses as given."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)[:, None]


def _make_mask(own: str, *args: Any, **options: Any) -> Any:
    if (layout := current_layout.get()) is None:
        return transformers.AttentionMaskInterface()[own](*args, **options)
    if options.get("use_vmap"):
        raise NotImplementedError("it adds a pattern of its own to the causal mask")
    return _Mask(layout, options.get("local_size"))


def _attend(kernel: str, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> Any:
    own = sys.modules[type(module).__module__].eager_attention_forward if kernel == "eager" else _SDPA
    if not isinstance(attention_mask, _Mask):
        if current_layout.get() is not None:
            raise NotImplementedError("it builds an attention mask of its own")
        return own(module, q, k, v, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise NotImplementedError("it adds a bias to the attention scores")
    eager = functools.partial(own, module, **options) if kernel == "eager" else None
    size = v.shape[-1]
    if eager is None and size < q.shape[-1]:  # the fused kernels want one size, and latent attention has two
        v = F.pad(v, (0, q.shape[-1] - size))
    layer = Layer(kernel, options.get("scaling"), attention_mask.window, eager)
    out = attention_mask.layout.attend(layer, *(x.squeeze(0).transpose(0, 1) for x in (q, k, v)))
    return (out if out.shape[-1] == size else out[..., :size]).contiguous()[None], None


_SDPA = transformers.AttentionInterface()["sdpa"]
for _kernel in KERNELS:
    transformers.AttentionInterface.register(_PREFIX + _kernel, functools.partial(_attend, _kernel))
    _own = "eager" if _kernel == "eager" else "sdpa"
    transformers.AttentionMaskInterface.register(_PREFIX + _kernel, functools.partial(_make_mask, _own))


def _implementation(lm: Any) -> str:
    return lm.config.get_text_config()._attn_implementation  # transformers has a public setter, but no getter


def own_kernel(lm: Any) -> str:
    """What transformers chose for the model: `eager` where SDPA cannot compute its attention."""
    return _implementation(lm).removeprefix(_PREFIX).replace("varlen", "sdpa")


def use_kernel(lm: Any, kernel: str | None) -> None:
    """One of KERNELS, or None for the model's own attention alone."""
    if kernel and own_kernel(lm) not in KERNELS:
        raise NotImplementedError(f"its config asks for {own_kernel(lm)}")
    wanted = _PREFIX + kernel if kernel else own_kernel(lm)
    if _implementation(lm) != wanted:
        lm.set_attn_implementation(wanted)
    if _implementation(lm) != wanted:
        raise NotImplementedError("it does not use transformers' attention interface")


def trunk_of(lm: Any) -> Any:
    return getattr(lm, "model", lm) if lm.base_model is lm else lm.base_model  # Llama 4 misnames its own


def trunk(lm: Any, input_ids: Tensor, position_ids: Tensor, layout: Layout, **options: Any) -> Tensor:
    """The ids and positions are [1, tokens]. Returns [tokens, hidden]."""
    # Given no mask, transformers would read the positions on the host to look for packed sequences.
    inputs = {"position_ids": position_ids, "attention_mask": torch.ones_like(input_ids, dtype=torch.bool)}
    with _within(layout):
        return trunk_of(lm)(input_ids=input_ids, **inputs, **{"use_cache": False} | options)[0].squeeze(0)
