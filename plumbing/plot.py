"""Plot and compare runs from their metrics.jsonl: python -m plumbing.plot runs/a runs/b"""

import csv
import itertools
import json
import math
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from plumbing import disk, redaction
from plumbing.console import UserError, printable, say, warn
from plumbing.storage import records

_Curves = dict[str, dict[int, float]]  # metric -> step -> value
_USUAL = ("loss", "accuracy", "score", "kl", "grad_norm")
_AXES = {"step": "step", "tokens": "tokens", "time": "seconds of training", "kl": "KL (nats)"}
# Up to 08c9a8b, a run did not list the flags that leave its result as it is.
_MAY_CHANGE = {"out", "save_every", "save_minutes", "keep_checkpoints", "eval_every", "keep_best", "track", "profile"}
_MAY_CHANGE |= {"export_dtype", "save_rollouts", "log_kl", "reward_timeout", "trust_remote_code", "micro_batch_tokens"}
_MAY_CHANGE |= {"activation_checkpointing", "cpu_offload", "compile", "cache_gib", "max_environments", "sampler_ranks"}


def _read(run: Path) -> _Curves:
    path = run if run.is_file() else run / "metrics.jsonl"
    curves: _Curves = {}
    for number, row in disk.read_lines(path):
        try:
            step = int(row.pop("step"))
        except (ValueError, TypeError, KeyError):
            raise UserError(f'{path}, line {number}: not a JSON object with a "step"; fix or remove it') from None
        for name, value in row.items():
            if isinstance(value, int | float | None):
                curves.setdefault(name, {})[step] = math.nan if value is None else value
    if not curves:
        raise UserError(f"{path}: holds no metrics yet; wait for the run's first step")
    return curves


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib import rcParams
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("plotting needs matplotlib: run `pip install matplotlib`") from None
    rcParams["text.parse_math"] = False  # a dollar sign in a name is a dollar sign
    return Figure(figsize=(width, height), layout="constrained")


@dataclass(frozen=True)
class _Summary:
    """One metric of a group of runs, at the steps that all of them have."""

    steps: list[int]
    mean: np.ndarray
    deviation: np.ndarray  # over seeds, and NaN for one
    seeds: int


def _summary(runs: list[_Curves], metric: str) -> _Summary:
    curves = [run[metric] for run in runs if metric in run]
    steps = [step for step in (curves or [{}])[0] if all(step in curve for curve in curves)]
    values = np.array([[curve[step] for step in steps] for curve in curves or [{}]], float)
    deviation = values.std(0, ddof=1) if len(curves) > 1 else np.full(len(steps), np.nan)
    return _Summary(steps, values.mean(0), deviation, len(curves))


def _positions(runs: list[_Curves], metric: str, steps: list[int], x: str) -> list[float]:
    """Of these steps on the x axis, as a mean over the runs."""
    if x == "step" or not steps:
        return [*steps]
    name = {"tokens": "tokens", "time": "time/step"}.get(x) or ("eval/kl" if metric.startswith("eval/") else "kl")
    if not (summary := _summary(runs, name)).steps:
        raise UserError(f"--x {x} needs the metric {name} in every run; in GRPO, --log-kl gives `kl`")
    if x == "kl":
        return [dict(zip(summary.steps, summary.mean)).get(step, math.nan) for step in steps]
    return np.interp(steps, [summary.steps[0] - 1, *summary.steps], [0, *summary.mean.cumsum()]).tolist()


def _what_counts(run: Path) -> dict[str, Any]:
    """A run's settings and code, without what leaves its result as it is, and without what its seed decides."""
    folder = run.parent if run.is_file() else run
    if (stored := records.read_settings(folder)) is None:
        raise UserError(f"--group needs each run's flags, and {folder} has no args.json")
    idle = set(json.loads((folder / "args.json").read_text()).get("may_change", _MAY_CHANGE))
    idle -= {records.ROWS, "data", "eval_data", "map"}
    if records.ROWS in stored or not (stored.get("eval_data") or stored.get("split_seed") is not None):
        idle |= {"training data", "held-out data"}
    code = (records.read_code(folder) or [{}])[-1]
    stored |= {"file": code["script"], "code": f"{zlib.crc32(repr(code['files']).encode()):08x}"} if code else {}
    return {name: value for name, value in stored.items() if name not in idle}


def _groups(runs: dict[Path, _Curves]) -> dict[str, list[_Curves]]:
    """Those that differ only in seed, each group under the settings that set it apart."""
    settings, members = {run: _what_counts(run) for run in runs}, dict[Path, list[tuple[Path, Any]]]()
    blank = dict.fromkeys(name for own in settings.values() for name in own if not name.startswith(records.ID))

    def differing(one: Path, other: Path) -> dict[str, str]:
        return records.differences(blank | settings[one], blank | settings[other], ["seed"])

    for run in runs:
        first = next((first for first in members if not differing(first, run)), run)
        members.setdefault(first, []).append((run, settings[run].get("seed")))
    names = sorted({name for first in members for name in differing(next(iter(members)), first)})
    groups: dict[str, list[_Curves]] = {}
    for first, own in members.items():
        shown = redaction.of_settings({x: settings[first][x] for x in names if settings[first].get(x) is not None})
        label = printable(", ".join(f"{name}={x}" for name, x in shown.items())) or "the rest"
        label = (label if names else "all runs") + f" ({len(groups) + 1})" * (label in groups)
        paths, seeds = zip(*own)
        groups[label], listed = [runs[path] for path in paths], ", ".join(map(str, paths))
        if len(set(seeds)) < len(seeds):
            raise UserError(f"{listed} are one group, and some have the same seed: name one run for each seed")
        if len({max(map(max, run.values())) for run in groups[label]}) > 1:
            warn(f"{listed} end at different steps, so their group stops at the last that all have")
    return groups


def _draw(groups: dict[str, list[_Curves]], metrics: list[str], x: str, out: Path) -> None:
    rows = math.ceil(len(metrics) / 3)
    columns = math.ceil(len(metrics) / rows)
    width = max(4 * columns, 6)
    abreast = max(1, min(columns, int(10 * width / (8 + max(map(len, groups))))))
    figure = new_figure(width, 2.8 * rows + 0.35 + 0.25 * math.ceil(len(groups) / abreast))
    for index, metric in enumerate(metrics, 1):
        panel = figure.add_subplot(rows, columns, index, title=printable(metric), xlabel=_AXES[x])
        panel.locator_params(axis="x", integer=x == "step", min_n_ticks=1)
        panel.grid(alpha=0.3)
        for number, runs in enumerate(groups.values()):  # one without this metric draws an empty line
            curve = _summary(runs, metric)
            places, style = _positions(runs, metric, curve.steps, x), _style(number, len(curve.steps))
            panel.plot(places, curve.mean, linewidth=1.2, **style)
            low, high = curve.mean - curve.deviation, curve.mean + curve.deviation
            panel.fill_between(places, low, high, color=style["color"], alpha=0.2, linewidth=0)
    figure.legend(panel.lines, list(groups), loc="outside lower center", ncols=abreast, frameon=False, handlelength=3)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=120, format=out.suffix[1:] or "png")
    except ValueError as error:
        raise UserError(f"--out {out}: {error}") from None


def _style(number: int, points: int) -> dict[str, Any]:
    """Ten colours, then the same in other dashes, and then with other markers."""
    marker = ".xs^+dv*"[number // 40 % 8] if points < 30 or number >= 40 else ""
    dashes = ("-", "--", ":", "-.")[number // 10 % 4]
    return {"color": f"C{number % 10}", "linestyle": dashes, "marker": marker, "markevery": max(1, points // 30)}


def _table(groups: dict[str, list[_Curves]], metrics: list[str]) -> str:
    def cell(curve: _Summary) -> str:
        return f"{curve.mean[-1]:.4g}" + f" ± {curve.deviation[-1]:.2g}" * (curve.seeds > 1) if curve.steps else "-"

    ends = [min(max(map(max, run.values())) for run in runs) for runs in groups.values()]
    rows = [[metric, *(cell(_summary(runs, metric)) for runs in groups.values())] for metric in metrics]
    return aligned([["last value", *groups], ["step", *map(str, ends)], *rows])


def _write_csv(groups: dict[str, list[_Curves]], metrics: list[str], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["group", "metric", "step", "mean", "deviation", "seeds"])
        for (label, runs), metric in itertools.product(groups.items(), metrics):
            if (curve := _summary(runs, metric)).steps:
                deviation = curve.deviation[-1] if curve.seeds > 1 else ""
                table.writerow([label, printable(metric), curve.steps[-1], curve.mean[-1], deviation, curve.seeds])


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _main(
    runs: list[Path],
    /,
    metrics: tuple[str, ...] = (),
    out: Path = Path("curves.png"),
    group: bool = False,
    x: Literal["step", "tokens", "time", "kl"] = "step",
) -> None:
    """Plot runs together, one panel a metric, and print their last values.

    Args:
        runs: Folders that hold a metrics.jsonl.
        metrics: Names to plot. By default loss, accuracy, score, kl, grad_norm and all that start with eval/.
        out: The picture: .png, .svg or .pdf.
        group: Draw the mean and deviation of runs that differ only in seed, and write a .csv beside the picture.
        x: The x axis. Tokens and time add up over the training steps.
    """
    if not runs:
        raise UserError("name at least one run's folder")
    curves = {run: _read(run) for run in runs}
    groups = _groups(curves) if group else {printable(str(run)): [own] for run, own in curves.items()}
    known = list(dict.fromkeys(name for run in curves.values() for name in run))
    if unknown := [name for name in metrics if name not in known]:
        raise UserError(f"no run has the metric {unknown[0]!r}; choose from {', '.join(known)}")
    usual = [name for name in _USUAL if name in known] + [name for name in known if name.startswith("eval/")]
    chosen = list(metrics) or usual or known
    _draw(groups, chosen, x, out)
    if group:
        _write_csv(groups, known, out.with_suffix(".csv"))
    say(f"{_table(groups, chosen)}\nwrote {out}" + f" and {out.with_suffix('.csv')}" * group)


def cli() -> None:
    try:
        tyro.cli(_main)
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except OSError as error:
        sys.exit(printable(f"error: {error.filename or 'file error'}: {error.strerror or error}; check the path"))


if __name__ == "__main__":
    cli()
