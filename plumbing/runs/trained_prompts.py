"""The hashes of the prompts that a run and its ancestors train on, so that no branch evaluates on one of them."""

from pathlib import Path

import numpy as np

from plumbing import disk

_FILE = "trained_prompts.npy"


def are_recorded(run: Path) -> bool:
    """Releases up to dfa566d kept no such record."""
    return (run / _FILE).exists()


def read(run: Path | None) -> np.ndarray:
    """Return the hashes that a run recorded. There are none if there is no run, or if it kept no record."""
    if run is None or not are_recorded(run):
        return np.zeros(0, np.int64)
    return np.load(run / _FILE)


def write(run: Path, hashes: np.ndarray) -> None:
    with disk.atomically(run / _FILE) as partial, partial.open("wb") as file:
        np.save(file, hashes)
