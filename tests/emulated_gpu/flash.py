"""The flash kernel under `varlen_attn`, with those of its refusals that send a model down another path."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .device import Card, setting, state, tensors_in


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(f"FlashAttention: {message}")


def _check(query: Tensor, key: Tensor, value: Tensor, cum_seq_q: Any, cum_seq_k: Any, **options: Any) -> None:
    if cum_seq_q is None or options["dropout_p"] or tensors_in(options.get("block_table"), options.get("alibi_slopes")):
        raise NotImplementedError("the emulated flash kernel takes segments, with no dropout, pages or ALiBi")
    size = query.shape[-1]
    _require(state.card.capability >= (8, 0), "only supports Ampere GPUs or newer")
    _require(query.dtype.itemsize == 2 or state.card.flash_in_fp32, "only supports fp16 and bf16 data type")
    _require(size <= 256 and size % 8 == 0, f"the head size must be a multiple of 8 and at most 256, not {size}")
    _require(key.shape == value.shape and key.shape[2] == size, "query, key and value must have one head size")
    # For a decode step the kernel can reshape the queries by the batch's size, and ignore their offsets.
    _require(options["max_q"] > 1 or len(query) == len(cum_seq_q) - 1, "with max_q 1, each segment needs one query")


def _scores(query: Tensor, key: Tensor, **options: Any) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each segment's queries, its keys, and its masked scores in fp32: [key heads, group, queries, keys]."""
    query_bounds, key_bounds = options["cum_seq_q"].tolist(), options["cum_seq_k"].tolist()
    left, right, used = map(options.get, ("window_size_left", "window_size_right", "seqused_k"))
    right = 0 if options["is_causal"] else right
    for i in range(len(query_bounds) - 1):
        rows = slice(query_bounds[i], query_bounds[i + 1])
        keys = slice(key_bounds[i], key_bounds[i + 1] if used is None else key_bounds[i] + int(used[i]))
        height, width = rows.stop - rows.start, keys.stop - keys.start
        _require(0 <= rows.start <= rows.stop <= len(query), f"segment {i} lies outside the queries")
        _require(0 <= keys.start <= keys.stop <= min(key_bounds[i + 1], len(key)), f"segment {i} overruns its keys")
        _require(height <= options["max_q"], f"max_q is {options['max_q']}, and segment {i} has {height} queries")
        _require(width <= options["max_k"], f"max_k is {options['max_k']}, and segment {i} has {width} keys")
        seen = torch.ones(height, width, dtype=torch.bool)  # the diagonal ends at the bottom right
        seen = seen if right is None or right < 0 else seen.tril(width - height + right)
        seen = seen if left is None or left < 0 else seen.triu(width - height - left)
        scores = torch.einsum("qhgd,khd->hgqk", _grouped(query[rows], key), key[keys].float()) * _scale(query, options)
        yield rows, keys, scores.where(seen, -torch.inf)


def _scale(query: Tensor, options: dict[str, Any]) -> float:
    return query.shape[2] ** -0.5 if options.get("scale") is None else options["scale"]


def _grouped(like_query: Tensor, key: Tensor) -> Tensor:
    return like_query.float().unflatten(1, (key.shape[1], -1))


def _softmax(scores: Tensor) -> Tensor:
    return scores.softmax(3).masked_fill(scores.isneginf(), 0)  # a query that sees no key gives 0


def forward(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """What lies in no segment is NaN, since the real kernel leaves it unwritten."""
    _check(query, key, value, **options)
    out, logsumexp = torch.full_like(query, torch.nan), torch.full((query.shape[1], len(query)), torch.nan)
    for rows, keys, scores in _scores(query, key, **options):
        out[rows] = torch.einsum("hgqk,khd->qhgd", _softmax(scores), value[keys].float()).flatten(1, 2)
        logsumexp[:, rows] = scores.logsumexp(3).flatten(0, 1)
    return out, logsumexp, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def backward(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    _check(query, key, value, **options)
    grad_query, grad_key, grad_value = (torch.full_like(x, torch.nan) for x in (query, key, value))
    for rows, keys, scores in _scores(query, key, **options):
        weights, upstream = _softmax(scores), _grouped(grad_out[rows], key)
        weighted = weights * torch.einsum("qhgd,khd->hgqk", upstream, value[keys].float())
        grad_scores = (weighted - weights * weighted.sum(3, keepdim=True)) * _scale(query, options)
        grad_query[rows] = torch.einsum("hgqk,khd->qhgd", grad_scores, key[keys].float()).flatten(1, 2)
        grad_key[keys] = torch.einsum("hgqk,qhgd->khd", grad_scores, _grouped(query[rows], key))
        grad_value[keys] = torch.einsum("hgqk,qhgd->khd", weights, upstream)
    return grad_query, grad_key, grad_value


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """The kernel alone, for plain CPU tensors. The compiler can trace that, which it cannot do under the modes."""

    def by_position(function: Any, op: Any) -> Any:
        names = [argument.name for argument in op.default._schema.arguments]
        return lambda *args, **options: function(**dict(zip(names, args)), **options)

    with torch.library._scoped_library("aten", "IMPL") as library, setting(card=Card(flash_in_fp32=True)):
        for name, function in (("_flash_attention_forward", forward), ("_flash_attention_backward", backward)):
            library.impl(name, by_position(function, getattr(torch.ops.aten, name)), "CPU")
        yield
