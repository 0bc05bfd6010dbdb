"""Attention by segments: memory linear in a micro-batch's length, and no work between examples.

Each continuation is a segment of queries. Its keys are its prompt's, gathered by an index, and then its own.
The first continuation follows its prompt in the row, so those two are one segment:

    queries   How are you fine . | bad .             | Hi hello .
    keys      How are you fine . | How are you bad . | Hi hello .
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastpath import bin_packing, recurrent
from fastpath.attention import Layer
from fastpath.transfer import indices_to_device, to_device

_TILE_QUERIES = 256
_KEPT_KEYS = 1024  # a tile with more keys is computed again in the backward pass, since its mask would be kept


class Segments:
    def __init__(self, examples: Sequence[Sequence[int]], device: torch.device) -> None:
        """Each example is the length of its prompt, then those of its continuations."""
        queries: list[int] = []
        keys: list[np.ndarray] = []  # each segment's, as places in the row
        self._examples, self._device, at = examples, device, 0
        for prompt, *continuations in examples:
            first, *others = [length for length in continuations if length] or [0]
            shared = np.arange(at, at + prompt)
            queries += [prompt + first, *others]
            keys.append(np.arange(at, at + prompt + first))
            at += prompt + first
            for length in others:
                keys.append(np.concatenate([shared, np.arange(at, at + length)]))
                at += length
        self._branches: dict[int | None, recurrent.Branches] = {}
        self._lay_out(queries, keys, sum(map(len, keys)) > at, device)

    @classmethod
    def over(cls, queries: list[int], keys: list[np.ndarray], device: torch.device) -> "Segments":
        """For keys that lie anywhere, as in a cache: how many queries each segment has, and its keys' places."""
        segments = cls.__new__(cls)
        segments._lay_out(queries, keys, True, device)
        return segments

    def _lay_out(self, queries: list[int], keys: list[np.ndarray], gathers: bool, device: torch.device) -> None:
        self._queries, self._keys = queries, [len(each) for each in keys]
        self._longest = max(self._keys)
        bounds = np.array([np.cumsum([0, *self._queries]), np.cumsum([0, *self._keys])])
        self._bounds = [to_device(each.astype(np.int32), device) for each in bounds]
        self._index = to_device(np.concatenate(keys), device) if gathers else None

        # For tiles. Short segments share a call, whose overhead is larger on a GPU.
        self._runs = bin_packing.in_order(self._keys, 128 if device.type == "cpu" else _KEPT_KEYS)
        # Each query's first and last key, among the gathered ones.
        self._first = np.repeat(bounds[1, :-1], queries)
        self._last = np.arange(sum(queries)) + np.repeat(bounds[1, 1:] - bounds[0, 1:], queries)
        self._on_device = indices_to_device({"first": self._first, "last": self._last}, device)

    def mix(self, mixer: recurrent.Mixer, hidden: Tensor) -> Tensor:
        if mixer.gap not in self._branches:  # models that share a batch may differ in it
            self._branches[mixer.gap] = recurrent.Branches(self._examples, mixer.gap, self._device)
        return self._branches[mixer.gap].mix(mixer, hidden)

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._index is not None:
            k, v = k.index_select(0, self._index), v.index_select(0, self._index)
        if layer.kernel == "varlen":
            return layer.varlen(q, k, v, self._bounds[0], self._bounds[1], self._longest)
        return self._in_tiles(layer, q, k, v)

    @torch.compiler.disable  # the number of calls changes with every batch
    def _in_tiles(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Where varlen_attn cannot run. It splits rather than slices, as a slice's gradient is as large as the row."""
        query_sizes, key_sizes = ([sum(sizes[run]) for run in self._runs] for sizes in (self._queries, self._keys))
        outputs, query_start, key_start = [], 0, 0
        for run, *qkv in zip(self._runs, q.split(query_sizes), k.split(key_sizes), v.split(key_sizes)):
            queries, keys = len(qkv[0]), len(qkv[1])
            is_triangle = run.stop - run.start == 1 and keys <= min(2 * queries, layer.window or keys)
            if is_triangle and layer.kernel != "eager":
                outputs.append(_triangle(layer, *qkv))
            else:
                outputs += self._masked(layer, query_start, key_start, *qkv)
            query_start += queries
            key_start += keys
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _masked(self, layer: Layer, start: int, key_start: int, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """A few queries at a time, against just the keys that any of them sees."""
        window, outputs = layer.window or self._longest, []
        for queries in q.split(_TILE_QUERIES):
            stop = start + len(queries)
            low, high = max(self._first[start], self._last[start] - window + 1), self._last[stop - 1] + 1
            first, last = (self._on_device[name][start:stop, None] - int(low) for name in ("first", "last"))
            seen = slice(low - key_start, high - key_start)
            inputs = (layer, queries, k[seen], v[seen], first.maximum(last - window + 1), last)
            if high - low > _KEPT_KEYS:
                outputs.append(checkpoint(_tile, *inputs, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(_tile(*inputs))
            start = stop
        return outputs


def _triangle(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One segment, with no mask. SDPA puts the diagonal at the top left, so zeros stand in for a prompt's queries."""
    if prompt := len(k) - len(q):
        return _triangle(layer, F.pad(q, (0, 0, 0, 0, prompt, 0)), k, v)[prompt:]
    return layer.dense(q[None], k[None], v[None], None).squeeze(0)


def _tile(layer: Layer, q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor) -> Tensor:
    columns = torch.arange(len(k), device=k.device)
    allowed = (first <= columns) & (columns <= last)
    return layer.dense(q[None], k[None], v[None], allowed[None]).squeeze(0)
