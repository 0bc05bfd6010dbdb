"""A run's log: metrics.jsonl, samples.jsonl, and their copies for the trackers.

A metric is first pending, and stays on the device. `Log.bring_to_host` moves all pending metrics into the step's line
in one transfer, and `Log.write_line` writes that line.
"""

import math
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import common
from plumbing import disk, launch, trackers
from plumbing.runs.metrics import Metrics, Number, weighted_means
from plumbing.storage import checkpoints, records

Line = dict[str, float | None]  # This is a line of metrics.jsonl, where a value that is not finite is None.


@dataclass(frozen=True)
class Status:
    """The ranks must agree on these. They travel with the metrics, so that agreeing costs no wait of its own."""

    signal: int = 0  # the number of a signal that asks the run to stop, or 0
    minutes_since_save: float = 0.0


def has_evaluation(line: Line) -> bool:
    return any(name.startswith("eval/") for name in line)


def _peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    units_in_a_gib = 2**30 if sys.platform == "darwin" else 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_in_a_gib


def _fetch(own: Sequence[float], tensors: Sequence[Tensor], device: torch.device) -> list[float]:
    """Return the largest of each of `own` over the ranks, and then the tensors' values, in one transfer to the host."""
    largest = common.to_device(np.array(own, np.float32), device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    scalars = [tensor.detach().to(device, torch.float32) for tensor in tensors]
    return torch.stack([*largest, *scalars]).tolist()


def _cut_after(out: Path, last_step: int) -> Line:
    """Remove what the logs hold of later steps. Return the last line that is left, which is empty if none is."""
    for path in (out / "metrics.jsonl", out / "samples.jsonl"):
        if path.exists():
            disk.replace(path, disk.as_lines(records.logged(path, last_step)))
    for path in out.glob("rollouts/step-*.jsonl"):
        if checkpoints.step_of(path.with_suffix("")) > last_step:
            path.unlink()
    lines = records.logged(out / "metrics.jsonl")
    return lines[-1] if lines else {}


class Log:
    """Every rank must call each method. Only rank 0 writes."""

    def __init__(self, out: Path, device: torch.device) -> None:
        self._out = out
        self._device = device
        self._writes = dist.get_rank() == 0
        self._trackers: trackers.Trackers | None = None
        self._last_stored_step: int | None = None  # the step of the last line that an earlier process wrote

        # These belong to the current step.
        self._pending: list[Metrics] = []
        self._pending_evaluation: list[tuple[Metrics, Number]] = []  # each with its weight
        self._line: dict[str, float] = {}
        self._samples: list[dict[str, Any]] = []

    def start_trackers(self, names: Sequence[str], settings: dict[str, Any]) -> None:
        if self._writes:
            self._trackers = trackers.Trackers(names, self._out, settings)

    def close_trackers(self, finished: bool) -> None:
        if self._trackers:
            self._trackers.close(finished)

    def clear(self) -> None:
        """Remove what an attempt that left no checkpoint has logged."""
        launch.on_rank_zero(_cut_after, self._out, -1)

    def rewind(self, step: int) -> Line:
        """Cut the logs back to a checkpoint's step. Return the last line, which is empty if there is none."""
        last_line = launch.on_rank_zero(_cut_after, self._out, step)
        self._last_stored_step = step
        return last_line

    def add(self, metrics: Mapping[str, Number]) -> None:
        """Add metrics to the step. Tensors are copied, since the script may go on to change them in place."""
        copies = dict(metrics)
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                copies[name] = value.detach().clone()
        self._pending.append(copies)

    def add_evaluation(self, metrics: Mapping[str, Number], weight: Number, source: str) -> None:
        """Add a held-out batch's metrics as eval/NAME, and also as eval/SOURCE/NAME if its source has a name."""
        named = {f"eval/{name}": value for name, value in metrics.items()}
        if source:
            named |= {f"eval/{source}/{name}": value for name, value in metrics.items()}
        self._pending_evaluation.append((named, weight))

    def add_samples(self, step: int, lines: Sequence[Mapping[str, Any]], columns: Mapping[str, Tensor]) -> None:
        numbers = {name: column.tolist() for name, column in columns.items()}
        for index, line in enumerate(lines):
            own_numbers = {name: column[index] for name, column in numbers.items()}
            self._samples.append({"step": step, **line, **own_numbers})

    @property
    def has_pending(self) -> bool:
        return bool(self._pending or self._pending_evaluation)

    def bring_to_host(self, own: Status) -> Status:
        """Move the means of the pending metrics into the line. Return the highest status of any rank."""
        means = weighted_means([(metrics, 1) for metrics in self._pending])
        means |= weighted_means(self._pending_evaluation)
        self._pending = []
        self._pending_evaluation = []

        tensors = {name: value for name, value in means.items() if isinstance(value, Tensor)}
        own_numbers = [_peak_gib(self._device), own.signal, own.minutes_since_save]
        peak_gib, signal, minutes_since_save, *values = _fetch(own_numbers, list(tensors.values()), self._device)
        means |= dict(zip(tensors, values))
        self._line |= {name: float(value) for name, value in means.items()}
        self._line["peak_memory_gib"] = peak_gib
        return Status(int(signal), minutes_since_save)

    def add_step_time(self, seconds: float) -> None:
        """Record how long the step's training took. Its metrics must be on the host already."""
        self._line["time/step"] = seconds
        if "tokens" in self._line:
            self._line["tokens_per_second"] = self._line["tokens"] / seconds

    def take_line(self) -> dict[str, float]:
        """Return the step's metrics that are on the host, and begin an empty line."""
        line = self._line
        self._line = {}
        return line

    def write_samples(self, step: int) -> None:
        if self._samples and self._writes:
            disk.append(self._out / "samples.jsonl", self._samples)
        if self._trackers:
            self._trackers.log_samples(step, self._samples)
        self._samples = []

    def write_line(self, step: int) -> Line:
        """Write the step's line, and return it. An evaluation that a stored step lacked joins that step's line."""
        line = {name: value if math.isfinite(value) else None for name, value in self.take_line().items()}
        if not self._writes:
            return line
        path = self._out / "metrics.jsonl"
        if step == self._last_stored_step:
            *earlier, last = records.logged(path)
            disk.replace(path, disk.as_lines([*earlier, last | line]))
        else:
            disk.append(path, [{"step": step, **line}])
        if self._trackers:
            self._trackers.log(step, line)
        return line
