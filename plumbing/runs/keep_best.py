"""--keep-best: a function of the log and the checkpoints, so a resumed run picks as an unbroken one would."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from plumbing import disk
from plumbing.console import say, warn
from plumbing.storage import checkpoints, records
from plumbing.storage.model_names import Checkpoint


def _metric(flag: str) -> tuple[str, int]:
    """Its name, and the sign under which lower is better."""
    name = flag.removesuffix(":min").removesuffix(":max")
    return "eval/" + name.removeprefix("eval/"), 1 if flag.endswith((":min", "loss", "kl")) else -1


def _best(flag: str, run: Path, steps: Collection[int]) -> dict[str, Any]:
    """Of equals, the earliest. It is empty if none of these steps has a value."""
    metric, sign = _metric(flag)
    lines = [x for x in records.logged(run / "metrics.jsonl") if x["step"] in steps and x.get(metric) is not None]
    if not lines:
        return {}
    value, step = min((sign * line[metric], line["step"]) for line in lines)
    return {"metric": metric, "value": sign * value, "step": step, "checkpoint": f"checkpoints/step-{step}"}


def _saved(out: Path) -> list[int]:
    return list(map(checkpoints.step_of, checkpoints.saved(out / "checkpoints")))


def judge(flag: str, out: Path, step: int) -> tuple[str | None, bool]:
    """After a step's evaluation: any reason why the metric cannot be followed, and whether this step is the best."""
    names = {name: None for line in records.logged(out / "metrics.jsonl") for name in line if name.startswith("eval/")}
    if (metric := _metric(flag)[0]) not in names:
        return f"--keep-best: evaluation reports no {metric}; its names are {', '.join(names)}", False
    return None, _best(flag, out, [*_saved(out), step]).get("step") == step


def mark(flag: str | None, out: Path) -> None:
    if flag and (found := _best(flag, out, _saved(out))):
        with disk.atomically(out / "best") as link:
            link.symlink_to(found["checkpoint"])
        disk.replace(out / "best.json", [json.dumps(found) + "\n"])


def report(flag: str, out: Path, source: Checkpoint | None) -> None:
    if not (found := _best(flag, out, _saved(out))):
        return warn(f"--keep-best kept nothing: no evaluation after a step gave a finite {flag}")
    metric, sign = _metric(flag)
    before = _best(flag, source.run, [source.step]) if source else _best(flag, out, [0])
    say(f"the best checkpoint is {out / found['checkpoint']}, or {out / 'best'}: {metric} {found['value']:.4g}")
    if before and sign * before["value"] < sign * found["value"]:
        warn(f"{metric} was better before this run's first step, at {before['value']:.4g}")
