"""Which rows each step trains on. The seed and the step decide, so a checkpoint needs no data position."""

import functools
import math
from dataclasses import dataclass

import numpy as np


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclass(frozen=True)
class Order:
    size: int
    batch_size: int
    seed: int
    fill: bool = False  # fill an epoch's last batch from the next epoch; otherwise it is short

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def rows(self, step: int) -> np.ndarray:
        """The global batch of a step, counting from 1."""
        if self.fill:
            places = (divmod(i, self.size) for i in range((step - 1) * self.batch_size, step * self.batch_size))
            return np.array([_shuffled(self.size, self.seed, epoch)[i] for epoch, i in places])
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        return _shuffled(self.size, self.seed, epoch)[batch * self.batch_size : (batch + 1) * self.batch_size]


def in_turn(size: int, batch_size: int) -> list[np.ndarray]:
    """All rows once, unshuffled, as global batches."""
    return [np.arange(start, min(start + batch_size, size)) for start in range(0, size, batch_size)]
