"""Metrics within a step: timing a phase, and the means of what is logged more than once."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Number = Tensor | float  # A tensor here has one element, and may be on the device.
Metrics = dict[str, Number]


@contextlib.contextmanager
def phase(name: str, metrics: Metrics | None = None) -> Iterator[None]:
    """Name a stretch of work in the profile. With `metrics`, wait for the device and record `time/NAME` in seconds."""
    started = time.perf_counter()
    with torch.profiler.record_function(name):
        yield
        if metrics is not None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            metrics[f"time/{name}"] = time.perf_counter() - started


def weighted_means(parts: Sequence[tuple[Mapping[str, Number], Number]]) -> dict[str, Any]:
    """Return each metric's mean over the parts that have it. A part is some metrics and their weight. Times add up.

    A mean is a tensor if any of its values or weights is, and otherwise a float.
    """
    totals: Metrics = {}
    weights: Metrics = {}
    for metrics, weight in parts:
        for name, value in metrics.items():
            totals[name] = totals.get(name, 0) + value * weight
            if name.startswith("time/"):
                weights[name] = 1
            else:
                weights[name] = weights.get(name, 0) + weight
    return {name: total / weights[name] for name, total in totals.items() if weights[name]}
