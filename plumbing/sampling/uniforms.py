"""A rollout's random numbers: one for each position in each episode, made only as far as the episode goes.

A token is the inverse CDF of its position's number. So an episode does not depend on which others are sampled beside
it, or on which rank.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plumbing.sampling.engine import FINGERPRINT_SIZE, UniformSource


def _skip(rng: np.random.Generator, count: int) -> None:
    """Advance as `rng.random(count, np.float32)` would. PCG64 makes such numbers in pairs, and keeps the second."""
    if count and rng.bit_generator.state["has_uint32"]:
        rng.random(dtype=np.float32)
        count -= 1
    if count:
        rng.bit_generator.advance(count // 2)  # type: ignore[attr-defined]
        rng.random(count % 2, np.float32)


@dataclass(frozen=True)
class Uniforms:
    """Stands in for an array of random numbers, [episodes, width]."""

    starts: Sequence[tuple[np.random.Generator, int]]  # each episode's stream, and how far into it the episode begins
    width: int

    @staticmethod
    def take(rng: np.random.Generator, episodes: int, width: int) -> "Uniforms":
        """Stand in for `rng.random((episodes, width), np.float32)`, and leave `rng` as that call would."""
        stream = copy.deepcopy(rng)
        _skip(rng, episodes * width)
        return Uniforms([(stream, episode * width) for episode in range(episodes)], width)

    def __len__(self) -> int:
        return len(self.starts)

    def of(self, episodes: Sequence[int] | np.ndarray) -> "Uniforms":
        """Return the numbers of only these episodes."""
        return Uniforms([self.starts[episode] for episode in episodes], self.width)

    def first(self, episode: int, count: int) -> np.ndarray:
        """Return the episode's first `count` numbers, or all of them if it has fewer."""
        stream, start = self.starts[episode]
        state = stream.bit_generator.state
        _skip(stream, start)
        numbers = stream.random(min(count, self.width), np.float32)
        stream.bit_generator.state = state
        return numbers

    def fingerprint(self, episode: int) -> np.ndarray:
        """Return enough of the episode's numbers to seed something else that must differ from episode to episode."""
        return self.first(episode, FINGERPRINT_SIZE)

    def source(self, episode: int) -> UniformSource:
        """Return the episode's numbers as an engine takes them."""
        return functools.partial(self.first, episode)
