"""--keep-best: follow one evaluation metric, and point RUN/best at the checkpoint where it was best."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from plumbing import disk
from plumbing.console import say, warn
from plumbing.storage import checkpoints


def kept(out: Path) -> Path:
    """The checkpoint that pruning must spare, also if the run resumes without the flag. It may not exist."""
    return (out / "best").resolve()


class Best:
    """It has no state but the log and the checkpoints, so a resumed run picks as an unbroken one would."""

    def __init__(self, flag: str, out: Path) -> None:
        name, _, direction = flag.rpartition(":") if flag.endswith((":min", ":max")) else (flag, "", "")
        self._metric, self._out = "eval/" + name.removeprefix("eval/"), out
        self._lowest = direction == "min" if direction else name.endswith(("loss", "kl"))
        self._step, self._value, self._untrained = 0, 0.0, None

    def refusal(self, names: Collection[str]) -> str | None:
        """Why the metric cannot be followed, if it has not been seen and is not among evaluation's `names`."""
        if self._step or self._untrained is not None or self._metric in names:
            return None
        if not names:
            return "--keep-best needs held-out rows: give --eval-data, or --eval-fraction above 0"
        return f"--keep-best: evaluation reports no {self._metric}; its names are {', '.join(names)}"

    def _beats(self, value: float, other: float) -> bool:
        return value < other if self._lowest else value > other

    def offer(self, step: int, line: Mapping[str, Any]) -> bool:
        """Is this step the best so far? Of equals, the earliest is. Step 0 has no checkpoint."""
        value = line.get(self._metric)
        if step == 0:
            self._untrained = value
        if step == 0 or value is None or (self._step and not self._beats(value, self._value)):
            return False
        self._step, self._value = step, value
        return True

    def recall(self, lines: list[dict[str, Any]]) -> None:
        """Go through a resumed run's log. Only a step whose checkpoint is still there can be the best."""
        steps = {0, *map(checkpoints.step_of, checkpoints.saved(self._out / "checkpoints"))}
        self._step = 0
        for line in lines:
            if line["step"] in steps:
                self.offer(line["step"], line)

    def mark(self) -> None:
        """For rank 0, once the checkpoint is saved."""
        if not self._step:
            return
        target = f"checkpoints/step-{self._step}"
        with disk.atomically(self._out / "best") as link:
            link.symlink_to(target)
        record = {"metric": self._metric, "value": self._value, "step": self._step, "checkpoint": target}
        disk.replace(self._out / "best.json", [json.dumps(record) + "\n"])

    def report(self) -> None:
        if not self._step:
            return warn(f"--keep-best kept nothing: no evaluation after a step gave a finite {self._metric}")
        path, extreme = self._out / "checkpoints" / f"step-{self._step}", "lowest" if self._lowest else "highest"
        say(f"the best checkpoint is {path}, or {self._out / 'best'}: the {extreme} {self._metric}, {self._value:.4g}")
        if self._untrained is not None and self._beats(self._untrained, self._value):
            warn(f"{self._metric} was better before this run's first step, at {self._untrained:.4g}")
