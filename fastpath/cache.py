"""The KV cache: one flat buffer of keys and one of values for each attention call, [slots, heads, size]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpath import attention, recurrent
from fastpath.attention import Layer
from fastpath.schedule import Move
from fastpath.segments import Segments
from fastpath.transfer import indices_to_device


@dataclass(frozen=True)
class Step:
    """One token for each row of a batch. The tensors are [rows]."""

    tokens: Tensor
    positions: Tensor
    running: Tensor  # a row that is not reads one key
    states: Tensor  # where each row's recurrent state lies
    bounds: Tensor  # each row's first slot, in rising order, and then the end of the last
    width: int | None  # if all rows have this much room, and are read together under a mask. Else varlen_attn reads.
    longest: int  # no position is this or more


@dataclass(frozen=True)
class Piece:
    """Tokens to compute, for a row whose first `cached` are there."""

    start: int
    cached: int
    ids: np.ndarray
    state: int = 0


def _zeros(count: int, like: Tensor) -> Tensor:
    """numpy's zeros cost no time or memory until they are written, and most of a large cache never is."""
    if like.device.type != "cpu":
        return like.new_zeros(count, *like.shape[1:])
    return torch.from_numpy(np.zeros((count, *like.shape[1:]), f"i{like.itemsize}")).view(like.dtype)


class Slots:
    def __init__(self, count: int, device: torch.device, states: int = 0) -> None:
        self._count, self._device = count, device
        self.states = recurrent.StateCache(states, device) if states else None
        self.buffers: list[tuple[Tensor, Tensor]] = []  # by call, since a family may run one module several times

    def move(self, moves: Sequence[Move]) -> None:
        """All are read before any is written, so they may overlap."""
        if moves:
            sources = np.concatenate([np.arange(source, source + count) for source, _, count in moves])
            targets = np.concatenate([np.arange(target, target + count) for _, target, count in moves])
            index = indices_to_device({"sources": sources, "targets": targets}, self._device)
            for buffer in (buffer for pair in self.buffers for buffer in pair):
                buffer.index_copy_(0, index["targets"], buffer.index_select(0, index["sources"]))

    def forward(self, lm: Any, step: Step | None, pieces: Sequence[Piece] = ()) -> Tensor:
        """One pass over the step's tokens, then the pieces'. A row may be in both. Returns [tokens, hidden]."""
        self._calls, self._step, self._segments = 0, step, None
        parts = []  # each the tokens, their positions and their slots
        if step is not None:
            parts.append((step.tokens, step.positions, step.bounds[:-1] + step.positions))
            self._prepare(step)
        if pieces:
            positions = [np.arange(piece.cached, piece.cached + len(piece.ids)) for piece in pieces]
            keys = [piece.start + np.arange(piece.cached + len(piece.ids)) for piece in pieces]
            arrays = {
                "ids": np.concatenate([piece.ids for piece in pieces]),
                "positions": np.concatenate(positions),
                "slots": np.concatenate([slots[piece.cached :] for piece, slots in zip(pieces, keys)]),
            }
            index = indices_to_device(arrays, self._device)
            parts.append((index["ids"], index["positions"], index["slots"]))
            self._segments = Segments.over([len(piece.ids) for piece in pieces], keys, self._device)
        if self.states:
            starts = np.cumsum([0, *(len(piece.ids) for piece in pieces)]).tolist()
            spans = [recurrent.Span(start, len(piece.ids), piece.state) for start, piece in zip(starts, pieces)]
            self.states.prepare(step.states if step else None, step.running if step else None, spans)
        ids, places, self._targets = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts))
        return attention.trunk(lm, ids[None], places[None], self)

    def _prepare(self, step: Step) -> None:
        """What every layer's attention needs."""
        used = step.positions * step.running + 1
        if step.width is None:
            queries = torch.arange(len(step.bounds), dtype=torch.int32, device=self._device)
            self._bounds = (queries, step.bounds.int(), used.int())
        else:
            self._behind = used[:, None, None] - 1 - torch.arange(min(step.longest, step.width), device=self._device)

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
            self.buffers.append((_zeros(self._count, k), _zeros(self._count, v)))
        keys, values = self.buffers[self._calls]
        self._calls += 1
        keys.index_copy_(0, self._targets, k)
        values.index_copy_(0, self._targets, v)
        rows, outputs = 0 if self._step is None else len(self._step.tokens), []
        if self._step is not None:
            outputs.append(self._attend_step(self._step, layer, q[:rows], keys, values))
        if self._segments is not None:
            outputs.append(self._segments.attend(layer, q[rows:], keys, values))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_step(self, step: Step, layer: Layer, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if step.width is None:
            return layer.varlen_step(q, keys, values, self._bounds, step.longest)
        behind = self._behind  # [rows, 1, columns]
        allowed = (behind >= 0) & (behind < layer.window) if layer.window else behind >= 0
        by_row = (x[: len(q) * step.width].unflatten(0, (-1, step.width)) for x in (keys, values))
        keys, values = (x[:, : behind.shape[2]] for x in by_row)
        return layer.dense(q[:, None], keys, values, allowed)[:, 0]


@torch.library.custom_op("plain_rlhf::cached_attention", mutates_args=())
def _attend_opaquely(q: Tensor, k: Tensor, v: Tensor, kernel: str, scale: float | None, window: int | None) -> Tensor:
    """The compiler sees no cache, so one whole graph serves every block, prefill and decoding, and any cache size."""
    return attention.current_layout.get().attend(Layer(kernel, scale, window), q, k, v).contiguous()


_attend_opaquely.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
