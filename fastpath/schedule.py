"""Which episodes the engine decodes next, and where in the cache each one lies. It is all numbers on the host."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Move = tuple[int, int, int]  # from this slot, to that one, so many tokens
# A ragged cache takes new rows only up to this share. So it is packed again once for each eighth that is freed.
FILL = 7 / 8


@dataclass(frozen=True)
class Capacity:
    slots: int  # tokens in the cache: at least `longest`
    places: int  # rows in a decode step
    longest: int  # tokens that a row can reach, its prompt included
    spare: int = 64  # a row is given at least this much room to grow into
    states: int = 0  # rows that it can hold, if each has a recurrent state


@dataclass(eq=False)
class Row:
    """An episode. Its tokens are the truth, and what the cache holds of them can always be computed again."""

    number: int
    prompt: bytes  # equal for the rows of a group
    tokens: np.ndarray  # the prompt first, and as long as the episode may become
    measures: np.ndarray  # [2, tokens] each drawn token's log-prob, and the entropy that it was drawn from
    prompt_length: int
    turn_start: int
    length: int
    uniforms: np.ndarray  # for the places after the prompt, as far as they have been asked for
    turn_end: int  # the most that `length` reaches in this turn
    has_ended: Callable[[np.ndarray, np.ndarray], bool] | None = None
    is_paused: bool = False  # between two turns
    start: int = 0  # its first slot in the cache
    room: int = 0  # how many slots it has there
    cached: int = 0  # how many of them hold keys and values. A recurrent state has read just those tokens.
    state: int = 0  # where that lies


class Schedule:
    """In a `ragged` cache a row has a room of its own size. Otherwise all have one `width`, the running rows first."""

    def __init__(self, rows: Mapping[int, Row], capacity: Capacity, ragged: bool, steps: int) -> None:
        """`rows` has the oldest first. A plan lasts for `steps` decode steps."""
        self._rows, self._capacity, self._ragged, self._steps = rows, capacity, ragged, steps
        self.width = 0

    def _is_short(self, row: Row) -> bool:
        return not row.is_paused and row.room < min(row.length + self._steps, len(row.tokens))

    def _wanted(self, row: Row) -> int:
        return min(row.length + max(self._capacity.spare, self._steps, row.length // 4), len(row.tokens))

    def _that_fit(self, rows: list[Row], slots: float) -> list[Row]:
        """From the first on, and at least that one."""
        rooms = np.array([self._wanted(row) for row in rows])
        totals = rooms.cumsum() if self._ragged else np.maximum.accumulate(rooms) * np.arange(1, len(rows) + 1)
        return rows[: max(1, (totals <= slots).sum())][: self._capacity.states or None]

    def plan(self) -> tuple[list[Row], list[Move]]:
        """The rows to decode, in the order of their addresses, and the copies to make first, all at once."""
        slots, places, rows = self._capacity.slots, self._capacity.places, self._rows.values()
        going = [row for row in rows if row.room and not row.is_paused]
        paused = [row for row in rows if row.room and row.is_paused]
        waiting = [row for row in rows if not row.room and not row.is_paused][: max(places - len(going), 0)]
        if waiting:  # paused rows give way only once they are the majority, since they will soon need their keys
            ahead = going if len(paused) > len(going) else going + paused
            going = going + self._that_fit(ahead + waiting, slots * FILL if self._ragged else slots)[len(ahead) :]
        held = going + paused
        if any(map(self._is_short, going)):
            kept = self._that_fit(held, slots)
            for evicted in held[len(kept) :]:  # the paused first, and then the youngest
                evicted.room = evicted.cached = 0
            held = kept
        running = held[: min(len(going), places)]
        moves, free = [], iter(set(range(self._capacity.states)) - {row.state for row in held if row.room})
        for row in (row for row in held if not row.room):
            row.state = next(free, 0)
        for row, start, room in list(self._ragged_rooms(held) if self._ragged else self._even_rooms(held, running)):
            moves += [(row.start, start, row.cached)] if row.cached and start != row.start else []
            row.start, row.room = start, room
        return sorted(running, key=lambda row: row.start), moves

    def _ragged_rooms(self, held: Sequence[Row]) -> Iterator[tuple[Row, int, int]]:
        """A row that needs more room goes after the last one. When that would pass the end, all are packed again."""
        moving = [row for row in held if self._is_short(row)]
        top = max((row.start + row.room for row in held if not self._is_short(row)), default=0)
        if top + sum(map(self._wanted, moving)) > self._capacity.slots:
            moving, top = list(held), 0
        for row in moving:
            yield row, top, self._wanted(row)
            top += self._wanted(row)

    def _even_rooms(self, held: Sequence[Row], running: Sequence[Row]) -> Iterator[tuple[Row, int, int]]:
        needed = max(min(row.length + self._steps, len(row.tokens)) for row in running)
        if needed > self.width or len(held) * self.width > self._capacity.slots:
            self.width = max(map(self._wanted, held))
        width, boundary = self.width, len(running) * self.width
        for rows, starts in (
            (running, range(0, boundary, width)),
            (held[len(running) :], range(boundary, self._capacity.slots - width + 1, width)),
        ):
            staying = {row.start: row for row in rows if row.room == width and row.start in starts}
            free = (start for start in starts if start not in staying)
            yield from ((row, next(free), width) for row in rows if staying.get(row.start) is not row)
