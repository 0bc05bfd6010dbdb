"""A rollout's random numbers: one for each place in each episode, made only as far as the episode goes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def _skip(rng: np.random.Generator, count: int) -> None:
    """As `rng.random(count, np.float32)` would. PCG64 makes two such numbers at a time, and keeps the second."""
    if count and rng.bit_generator.state["has_uint32"]:
        rng.random(dtype=np.float32)
        count -= 1
    if count:
        rng.bit_generator.advance(count // 2)  # type: ignore[attr-defined]
        rng.random(count % 2, np.float32)


@dataclass(frozen=True)
class Uniforms:
    """Stands in for an array of [episodes, width]."""

    starts: Sequence[tuple[np.random.Generator, int]]  # each row's stream, and how far into that it begins
    width: int

    @staticmethod
    def take(rng: np.random.Generator, episodes: int, width: int) -> "Uniforms":
        """`rng.random((episodes, width), np.float32)`, which leaves `rng` as that would."""
        stream = copy.deepcopy(rng)
        _skip(rng, episodes * width)
        return Uniforms([(stream, episode * width) for episode in range(episodes)], width)

    def __len__(self) -> int:
        return len(self.starts)

    def of(self, episodes: Sequence[int] | np.ndarray) -> "Uniforms":
        return Uniforms([self.starts[episode] for episode in episodes], self.width)

    def __getitem__(self, index: tuple[int, slice]) -> np.ndarray:
        """`[episode, :count]`"""
        (stream, start), count = self.starts[index[0]], min(index[1].stop, self.width)
        state = stream.bit_generator.state
        _skip(stream, start)
        numbers = stream.random(count, np.float32)
        stream.bit_generator.state = state
        return numbers


class Rows:
    """A sampler's uniforms, which gain a row with each sequence that it is given."""

    def __init__(self) -> None:
        self._rows: list[Uniforms] = []

    def add(self, row: Uniforms) -> int:
        self._rows.append(row)
        return len(self._rows) - 1

    def __getitem__(self, index: tuple[int, slice]) -> np.ndarray:
        return self._rows[index[0]][0, index[1]]
