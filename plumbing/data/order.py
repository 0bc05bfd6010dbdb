"""Decides which rows each step trains on. The seed and the step decide, so a checkpoint needs no data position."""

import functools
import math
from dataclasses import dataclass

import numpy as np


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclass(frozen=True)
class Order:
    """Goes through `size` rows in batches, in a new shuffle for each epoch."""

    size: int
    batch_size: int
    seed: int
    fill: bool = False  # fill an epoch's last batch from the next epoch; otherwise that batch is short

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def rows(self, step: int) -> np.ndarray:
        """Return the rows of a step's global batch. Steps count from 1."""
        if self.fill:
            rows = []
            for drawn_before in range((step - 1) * self.batch_size, step * self.batch_size):
                epoch, position = divmod(drawn_before, self.size)
                rows.append(_shuffled(self.size, self.seed, epoch)[position])
            return np.array(rows)
        epoch, batch = divmod(step - 1, self.steps_per_epoch)
        start = batch * self.batch_size
        return _shuffled(self.size, self.seed, epoch)[start : start + self.batch_size]


def in_turn(size: int, batch_size: int) -> list[np.ndarray]:
    """Return all the rows once, unshuffled, as global batches."""
    return [np.arange(start, min(start + batch_size, size)) for start in range(0, size, batch_size)]
