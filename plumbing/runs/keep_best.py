"""--keep-best: a function of the log and the checkpoints, so a resumed run picks as an unbroken one would."""

import json
from pathlib import Path
from typing import Any

from plumbing import disk
from plumbing.console import say, warn
from plumbing.storage import checkpoints, records


def _ranked(flag: str, lines: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """The metric, and the lines that have a value of it: the best first, and of equals the earliest."""
    name, _, direction = flag.rpartition(":") if flag.endswith((":min", ":max")) else (flag, "", "")
    metric, is_lowest = (
        "eval/" + name.removeprefix("eval/"),
        direction == "min" if direction else name.endswith(("loss", "kl")),
    )
    measured = [line for line in lines if line.get(metric) is not None]
    return metric, sorted(measured, key=lambda line: line[metric] if is_lowest else -line[metric])


def refusal(flag: str, out: Path) -> str | None:
    """After an evaluation: why the metric cannot be followed."""
    lines = records.logged(out / "metrics.jsonl")
    metric, names = _ranked(flag, [])[0], {name: None for line in lines for name in line if name.startswith("eval/")}
    return None if metric in names else f"--keep-best: evaluation reports no {metric}; its names are {', '.join(names)}"


def best(flag: str, out: Path, unsaved: int | None = None) -> dict[str, Any] | None:
    """Among the steps that have a checkpoint, and one that is `unsaved` as yet."""
    steps = {unsaved, *map(checkpoints.step_of, checkpoints.saved(out / "checkpoints"))}
    metric, lines = _ranked(flag, [line for line in records.logged(out / "metrics.jsonl") if line["step"] in steps])
    found = [{"metric": metric, "value": line[metric], "step": line["step"]} for line in lines[:1]]
    return found[0] | {"checkpoint": f"checkpoints/step-{found[0]['step']}"} if found else None


def mark(flag: str | None, out: Path) -> None:
    if flag and (found := best(flag, out)):
        with disk.atomically(out / "best") as link:
            link.symlink_to(found["checkpoint"])
        disk.replace(out / "best.json", [json.dumps(found) + "\n"])


def report(flag: str, out: Path, before: list[dict[str, Any]]) -> None:
    """`before` is the line of the step that the run began from, if there is one."""
    if not (found := best(flag, out)):
        return warn(f"--keep-best kept nothing: no evaluation after a step gave a finite {flag}")
    metric, own = found["metric"], {found["metric"]: found["value"]}
    say(f"the best checkpoint is {out / found['checkpoint']}, or {out / 'best'}: {metric} {found['value']:.4g}")
    if (first := _ranked(flag, [own, *before])[1][0]) is not own:
        warn(f"{metric} was better before this run's first step, at {first[metric]:.4g}")
