"""The KV cache: one flat buffer of keys and one of values for each attention call, [slots, heads, size]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastpath import attention, recurrent
from fastpath.attention import Layer
from fastpath.segments import Segments
from fastpath.transfer import indices_to_device
from plumbing.sampling.scheduler import Move
from plumbing.sampling.state_cache import StateCache


@dataclass(frozen=True)
class DecodeBatch:
    """One token for each request of a decode step. The tensors are [rows]."""

    tokens: Tensor
    positions: Tensor
    running: Tensor  # 1 or 0. A row that is not running reads one key.
    states: Tensor  # the number of each row's recurrent state
    bounds: Tensor  # each row's first slot, in rising order, and then the end of the last
    width: int | None  # the slots of every row, which are then read under a mask. With None, flash attention reads.
    max_length: int  # every position is below this


@dataclass(frozen=True)
class Prefill:
    """Tokens to compute for a request, whose first `cached` tokens are in the cache from slot `start` on."""

    start: int
    cached: int
    ids: np.ndarray
    state: int = 0


class _Inputs(NamedTuple):
    ids: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go


def _zeros(count: int, like: Tensor) -> Tensor:
    """numpy's zeros cost no time or memory until they are written, and most of a large cache never is."""
    if like.device.type != "cpu":
        return like.new_zeros(count, *like.shape[1:])
    return torch.from_numpy(np.zeros((count, *like.shape[1:]), f"i{like.itemsize}")).view(like.dtype)


class KVCache:
    """It is also the layout that the model's attention and recurrent layers follow while it samples."""

    def __init__(self, slots: int, device: torch.device, states: int = 0) -> None:
        self._slots = slots
        self._device = device
        self.states = StateCache(states, device) if states else None
        self.buffers: list[tuple[Tensor, Tensor]] = []  # by call, since a family may run one module several times

    def move(self, moves: Sequence[Move]) -> None:
        """All are read before any is written, so they may overlap."""
        if not moves:
            return
        sources = np.concatenate([move.source + np.arange(move.size) for move in moves])
        targets = np.concatenate([move.target + np.arange(move.size) for move in moves])
        index = indices_to_device({"sources": sources, "targets": targets}, self._device)
        for keys_and_values in self.buffers:
            for buffer in keys_and_values:
                buffer.index_copy_(0, index["targets"], buffer.index_select(0, index["sources"]))

    def forward(self, lm: PreTrainedModel, batch: DecodeBatch | None, prefills: Sequence[Prefill] = ()) -> Tensor:
        """Run the batch's tokens and then the prefills', and return [tokens, hidden]. A request may be in both."""
        self._calls = 0
        self._batch = batch
        self._segments: Segments | None = None
        parts = []
        if batch is not None:
            parts.append(self._prepare_decoding(batch))
        if prefills:
            parts.append(self._prepare_prefills(prefills))
        if self.states:
            starts = np.cumsum([0, *(len(each.ids) for each in prefills)]).tolist()
            spans = [recurrent.Span(start, len(each.ids), each.state) for start, each in zip(starts, prefills)]
            self.states.prepare(batch.states if batch else None, batch.running if batch else None, spans)
        inputs = parts[0] if len(parts) == 1 else _Inputs(*map(torch.cat, zip(*parts)))
        self._targets = inputs.slots
        return attention.trunk(lm, inputs.ids[None], inputs.positions[None], self)

    def _prepare_decoding(self, batch: DecodeBatch) -> _Inputs:
        """Work out once what every layer's attention needs."""
        num_keys = batch.positions * batch.running + 1
        if batch.width is None:
            query_bounds = torch.arange(len(batch.bounds), dtype=torch.int32, device=self._device)
            self._bounds = (query_bounds, batch.bounds.int(), num_keys.int())
        else:
            columns = torch.arange(min(batch.max_length, batch.width), device=self._device)
            self._distances = num_keys[:, None, None] - 1 - columns  # [rows, 1, columns] from each query back to a key
        return _Inputs(batch.tokens, batch.positions, batch.bounds[:-1] + batch.positions)

    def _prepare_prefills(self, prefills: Sequence[Prefill]) -> _Inputs:
        key_slots = [each.start + np.arange(each.cached + len(each.ids)) for each in prefills]
        self._segments = Segments.over([len(each.ids) for each in prefills], key_slots, self._device)
        arrays = {
            "ids": np.concatenate([each.ids for each in prefills]),
            "positions": np.concatenate([each.cached + np.arange(len(each.ids)) for each in prefills]),
            "slots": np.concatenate([slots[each.cached :] for each, slots in zip(prefills, key_slots)]),
        }
        return _Inputs(**indices_to_device(arrays, self._device))

    def mix(self, mixer: recurrent.Mixer, hidden: Tensor) -> Tensor:
        assert self.states
        return self.states.mix(mixer, hidden)

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and layer.eager is None:
            return _attend_opaquely(q, k, v, layer.kernel, layer.scale, layer.window)
        return self._store_and_attend(layer, q, k, v)

    @torch.compiler.disable
    def _store_and_attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._calls == len(self.buffers):
            self.buffers.append((_zeros(self._slots, k), _zeros(self._slots, v)))
        keys, values = self.buffers[self._calls]
        self._calls += 1
        keys.index_copy_(0, self._targets, k)
        values.index_copy_(0, self._targets, v)
        decoded = 0 if self._batch is None else len(self._batch.tokens)
        outputs = []
        if self._batch is not None:
            outputs.append(self._attend_in_decoding(self._batch, layer, q[:decoded], keys, values))
        if self._segments is not None:
            outputs.append(self._segments.attend(layer, q[decoded:], keys, values))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_in_decoding(self, batch: DecodeBatch, layer: Layer, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if batch.width is None:
            return layer.varlen_step(q, keys, values, self._bounds, batch.max_length)
        allowed = self._distances >= 0
        if layer.window:
            allowed &= self._distances < layer.window
        columns = allowed.shape[2]
        keys = keys[: len(q) * batch.width].unflatten(0, (-1, batch.width))[:, :columns]
        values = values[: len(q) * batch.width].unflatten(0, (-1, batch.width))[:, :columns]
        return layer.dense(q[:, None], keys, values, allowed)[:, 0]


@torch.library.custom_op("plain_rlhf::cached_attention", mutates_args=())
def _attend_opaquely(q: Tensor, k: Tensor, v: Tensor, kernel: str, scale: float | None, window: int | None) -> Tensor:
    """The compiler sees no cache, so one whole graph serves every block, prefill and decoding, and any cache size."""
    return attention.current_layout.get().attend(Layer(kernel, scale, window), q, k, v).contiguous()


_attend_opaquely.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))


def measure(lm: PreTrainedModel, device: torch.device) -> tuple[int, int]:
    """Return the numbers that a token leaves in the cache, and the bytes of a request's recurrent state."""
    cache = KVCache(1, device, states=1)
    cache.forward(lm, None, [Prefill(start=0, cached=0, ids=np.array([0]))])
    assert cache.states
    state_bytes = sum(tensor[0].nbytes for state in cache.states.buffers for tensor in state.values())
    return sum(keys.numel() + values.numel() for keys, values in cache.buffers), state_bytes
