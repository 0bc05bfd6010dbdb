"""The rollout engine: add episodes, take a step, hear whose turns ended, and extend or release those.

A decode step reads nothing on the host and keeps its addresses, so a graph can replay it. A token's random number
follows from its place in its episode, so nothing that the schedule does changes an episode.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpath import dealing, graphs
from fastpath.cache import Piece, Slots, Step
from fastpath.drawing import draw, most_likely, truncated
from fastpath.head import Head, compiled
from fastpath.paths import Paths
from fastpath.schedule import FILL, Capacity, Row, Schedule
from fastpath.transfer import to_device

HasEnded = Callable[[np.ndarray, np.ndarray], bool]  # asked every few tokens, of what came before a turn and the turn
_SMALLEST_GRAPH = 4  # rows. A smaller one would be no quicker.
_FIELDS = ("start", "position", "token", "running", "last_position", "column", "state")


@dataclass(frozen=True)
class Draws:
    """How tokens are chosen."""

    uniforms: Any  # on the host. `uniforms[episode, :count]` has a number for each of its first places.
    temperature: float  # 0 is greedy
    stop_ids: Sequence[int]
    top_k: int | None = None
    top_p: float | None = None


def _draw_from(
    head: Head, hidden: Tensor, uniforms: Tensor, greedy: bool, top_k: int | None, top_p: float | None
) -> Tensor:
    return (most_likely if greedy else draw)(truncated(head.logits(hidden), top_k, top_p), uniforms)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def steps_between_checks(device: torch.device) -> int:
    """Looking for finished rows is a host read, which empties a GPU's queue."""
    return 1 if device.type == "cpu" else 8


class Engine:
    runs_beside_tools = True

    def __init__(self, lm: Any, paths: Paths, draws: Draws, capacity: Capacity, prefill_tokens: int, compile: bool):
        self._lm, self._paths, self._draws, self._device = lm, paths, draws, lm.get_input_embeddings().weight.device
        self._head = Head.of(lm, draws.temperature or 1.0)
        self._draw_from = compiled(_draw_from) if compile else _draw_from
        self._stops = to_device(np.array(draws.stop_ids, np.int64), self._device)
        self._rows: dict[int, Row] = {}
        self.steps = 0
        self.is_trial = False  # of the start-up check
        self.start_afresh(capacity, prefill_tokens)

    def start_afresh(self, capacity: Capacity, prefill_tokens: int) -> None:
        """With an empty cache. The episodes stay, and are computed again."""
        self.capacity, self.places, self.prefill_tokens = capacity, capacity.places, prefill_tokens
        steps = steps_between_checks(self._device)
        self._schedule = Schedule(self._rows, capacity, self._paths.sampler == "ragged", steps)
        # An empty place has a slot to write to.
        self._cache = Slots(capacity.slots + capacity.places, self._device, capacity.states)
        self._graphs: dict[tuple[int, int], Any] = {}
        self._batch = torch.zeros(len(_FIELDS), capacity.places + 1, dtype=torch.long, device=self._device)
        self._uniforms = torch.zeros(capacity.places, steps, device=self._device)
        self._drawn = torch.zeros(3, capacity.places, steps, device=self._device)
        for row in self._rows.values():
            row.room = row.cached = 0

    def close(self) -> None:
        """Give back the cache, the graphs and the head's weights now, whoever still holds the engine."""
        del self._cache, self._graphs, self._head

    @property
    def has_work(self) -> bool:
        return not all(row.is_paused for row in self._rows.values())

    def add(self, number: int, prompt: np.ndarray, limit: int) -> None:
        """An episode with that row of the uniforms, and at most `limit` tokens after its prompt."""
        tokens, length = np.zeros(len(prompt) + limit, np.int32), len(prompt)
        tokens[:length], measures = prompt, np.zeros((2, len(tokens)), np.float32)
        self._rows[number] = Row(
            number, tokens[:length].tobytes(), tokens, measures, length, length, length, np.zeros(0), len(tokens)
        )

    def extend(
        self, number: int, ids: Sequence[int], most: int | None = None, has_ended: HasEnded | None = None
    ) -> None:
        """Open a turn of at `most` so many tokens. `ids` are all that follows the prompt. Their cache stays."""
        row = self._rows[number]
        following = row.tokens[row.prompt_length : row.prompt_length + len(ids)]
        differing = np.flatnonzero(following != ids)
        following[:] = ids
        row.turn_start = row.length = row.prompt_length + len(ids)
        kept = min(row.cached, row.length - 1, *(row.prompt_length + differing[:1]).tolist())
        row.cached = 0 if self.capacity.states and kept < row.cached else kept  # a state cannot go back
        row.turn_end = min(len(row.tokens), row.length + (most or len(row.tokens)))
        row.is_paused, row.has_ended = False, has_ended

    def release(self, number: int) -> None:
        del self._rows[number]

    def step(self) -> dict[int, np.ndarray]:
        """Decode a few tokens. Returns the turns that ended: tokens, log-probs and entropies, [3, length].

        Their episodes pause, until they are extended or released. A turn may run a little past `has_ended`.
        """
        rows, moves = self._schedule.plan()
        steps = min(self._drawn.shape[2], max(row.turn_end - row.length for row in rows))
        if self._cache.states:
            steps = 1 if any(row.has_ended for row in rows) else steps  # so that no state runs past a stop string
            self._cache.states.clear([row.state for row in rows if not row.cached])
        self._cache.move(moves)
        pieces, size = self._catch_up(rows), self._send(rows)
        # A graph freezes this number.
        longest = self.capacity.longest if self._paths.graph else max(row.length for row in rows) + steps - 1
        decode, shape = functools.partial(self._decode, size, longest), (size, self._schedule.width)
        for _ in range(steps):
            if pieces or not self._paths.graph:
                decode(pieces)
                pieces = []
            elif shape in self._graphs:
                self._graphs[shape].replay()
            else:
                earlier = next(iter(self._graphs.values()), None)
                self._graphs[shape] = graphs.run_and_record(decode, earlier, self.is_trial)
        self.steps += steps
        return self._take(rows, self._drawn[:, : len(rows), :steps].cpu().numpy())  # the one host read

    def _in_passes(self, rows: Sequence[Row], ends: Sequence[int]) -> list[list[Piece]]:
        """What each row lacks of its first `end` tokens, packed as in training. From now on it counts as cached."""
        pieces = []
        for row, end in zip(rows, ends):
            if row.cached < end:
                pieces.append(Piece(row.start, row.cached, row.tokens[row.cached : end], row.state))
                row.cached = end
        groups = dealing.even_groups([len(piece.ids) for piece in pieces], self.prefill_tokens, 1) if pieces else []
        return [[pieces[i] for i in group] for group in groups]

    def _catch_up(self, rows: Sequence[Row]) -> list[Piece]:
        """Compute all but each row's last token. Returns the last pass's pieces, which can go along with a step."""
        if new := [row for row in rows if row.cached < row.prompt_length - 1]:
            # A prompt is computed once, and copied for as long as any row holds it.
            holders = {row.prompt: row for row in self._rows.values() if row.cached >= row.prompt_length - 1}
            holders = {} if self._cache.states else holders  # whose states have gone on
            firsts = [row for row in new if holders.setdefault(row.prompt, row) is row]
            for pieces in self._in_passes(firsts, [row.prompt_length - 1 for row in firsts]):
                self._cache.forward(self._lm, None, pieces)
            copies = [row for row in new if holders[row.prompt] is not row]
            self._cache.move([(holders[row.prompt].start, row.start, row.prompt_length - 1) for row in copies])
            if self._cache.states:
                self._cache.states.copy([holders[row.prompt].state for row in copies], [row.state for row in copies])
            for row in copies:
                row.cached = row.prompt_length - 1
        *earlier, last = self._in_passes(rows, [row.length - 1 for row in rows]) or [[]]
        for pieces in earlier:
            self._cache.forward(self._lm, None, pieces)
        return last

    def _send(self, rows: Sequence[Row]) -> int:
        """Put the rows in the first places. Returns the batch's size, which for graphs is one of a few."""
        size, slots = len(rows), self.capacity.slots
        if self._paths.graph:
            size = self.places
            while size > _SMALLEST_GRAPH and (size + 1) // 2 >= len(rows):
                size = (size + 1) // 2
            size = min(size, slots // self._schedule.width) if self._schedule.width else size
        batch = np.zeros((size + 1, len(_FIELDS)), np.int64)
        batch[len(rows) :, 0] = slots + np.arange(size + 1 - len(rows))
        uniforms = np.zeros((size, self._uniforms.shape[1]), np.float32)
        for place, row in enumerate(rows):
            batch[place] = row.start, row.length - 1, row.tokens[row.length - 1], 1, row.turn_end - 1, 0, row.state
            first = row.length - row.prompt_length
            last = min(first + uniforms.shape[1], len(row.tokens) - row.prompt_length)
            if last > len(row.uniforms):
                row.uniforms = np.asarray(self._draws.uniforms[row.number, : 2 * last + 64])
            uniforms[place, : last - first] = row.uniforms[first:last]
        self._uniforms[:size] = to_device(uniforms, self._device)
        self._batch[:, : size + 1] = to_device(batch.T, self._device)
        return size

    def _decode(self, size: int, longest: int, pieces: Sequence[Piece] = ()) -> None:
        _, positions, tokens, running, last_positions, column, states = self._batch[:, :size]
        step = Step(
            tokens, positions, running, states, self._batch[0, : size + 1], self._schedule.width or None, longest
        )
        hidden = self._cache.forward(self._lm, step, pieces)[:size]
        uniforms = self._uniforms[:size].gather(1, column[:, None])[:, 0]
        draws = self._draws
        drawn = self._draw_from(self._head, hidden, uniforms, draws.temperature == 0, draws.top_k, draws.top_p)
        self._drawn[:, :size].index_copy_(2, column[:1], drawn[:, :, None])
        column += 1
        positions += (
            running  # a finished row stays at its last token, whose keys count for nothing until it is extended
        )
        tokens.copy_(drawn[0])
        running *= (tokens[:, None] != self._stops).all(1) & (positions < last_positions)

    def _take(self, rows: Sequence[Row], drawn: np.ndarray) -> dict[int, np.ndarray]:
        is_stop, turns = np.isin(drawn[0], self._draws.stop_ids), {}
        counts = np.where(is_stop.any(1), is_stop.argmax(1) + 1, drawn.shape[2]).tolist()
        for place, row in enumerate(rows):
            count = min(counts[place], row.turn_end - row.length)
            new = slice(row.length, row.length + count)
            row.tokens[new], row.measures[:, new] = drawn[0, place, :count], drawn[1:, place, :count]
            row.length, row.cached, turn = new.stop, new.stop - 1, slice(row.turn_start, new.stop)
            is_over = is_stop[place, count - 1] or row.length == row.turn_end
            if is_over or (row.has_ended and row.has_ended(row.tokens[: turn.start], row.tokens[turn])):
                row.is_paused, turns[row.number] = True, np.vstack([row.tokens[turn], row.measures[:, turn]])
        return turns


def capacity_for_all(rooms: np.ndarray, ragged: bool) -> Capacity:
    """For episodes that can reach these numbers of tokens, with none left waiting."""
    longest = int(rooms.max(initial=1))
    return Capacity(int(rooms.sum() / FILL) + 1 if ragged else longest * len(rooms), len(rooms), longest)


def cache_sizes(lm: Any, device: torch.device) -> tuple[int, int]:
    """The numbers that a token leaves in the cache, and the bytes of a row's state. A config does not always say."""
    cache = Slots(1, device, states=1)
    cache.forward(lm, None, [Piece(0, 0, np.array([0]))])
    states = [buffer[0].nbytes for each in (cache.states.buffers if cache.states else ()) for buffer in each.values()]
    return sum(keys.numel() + values.numel() for keys, values in cache.buffers), sum(states)
