"""Plot and compare runs from their metrics.jsonl: python -m plumbing.plot runs/a runs/b"""

import csv
import json
import math
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import tyro

from plumbing import disk, redaction
from plumbing.console import UserError, printable, say, warn
from plumbing.storage import records

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Curves = dict[str, dict[int, float]]  # one run's values, by metric and then by step
_Groups = dict[str, list[_Curves]]  # the runs that share each line of a plot, by its label
_Axis = Literal["step", "tokens", "time", "kl"]
_USUAL_METRICS = ("loss", "accuracy", "score", "kl", "grad_norm")
_AXIS_LABELS = {"step": "step", "tokens": "tokens", "time": "seconds of training", "kl": "KL (nats)"}
# Up to 08c9a8b, a run did not list the flags that leave its result as it is.
_MAY_CHANGE_IN_OLD_RUNS = {
    *("out", "save_every", "save_minutes", "keep_checkpoints", "eval_every", "keep_best", "track", "profile"),
    *("export_dtype", "save_rollouts", "log_kl", "reward_timeout", "trust_remote_code", "micro_batch_tokens"),
    *("activation_checkpointing", "cpu_offload", "compile", "cache_gib", "max_environments", "sampler_ranks"),
}


# Reading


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


def _last_step(run: _Curves) -> int:
    return max(max(curve) for curve in run.values())


@dataclass(frozen=True)
class _Summary:
    """This is one metric of a group of runs, at the steps that all of them have."""

    steps: list[int]
    mean: np.ndarray
    std: np.ndarray  # This is the standard deviation over the seeds, and NaN if there is only one.
    seeds: int


def _summary(runs: list[_Curves], metric: str) -> _Summary:
    curves = [run[metric] for run in runs if metric in run]
    if not curves:
        return _Summary([], np.zeros(0), np.zeros(0), seeds=0)
    steps = [step for step in curves[0] if all(step in curve for curve in curves)]
    values = np.array([[curve[step] for step in steps] for curve in curves], float)  # [seeds, steps]
    std = values.std(0, ddof=1) if len(curves) > 1 else np.full(len(steps), np.nan)
    return _Summary(steps, values.mean(0), std, seeds=len(curves))


# Grouping


def _settings_that_count(run: Path) -> dict[str, Any]:
    """Return a run's settings and code, but for what leaves its result as it is, and for what its seed decides."""
    folder = run.parent if run.is_file() else run
    settings = records.read_settings(folder)
    if settings is None:
        raise UserError(f"--group needs each run's flags, and {folder} has no args.json")
    ignored = set(json.loads((folder / "args.json").read_text()).get("may_change", _MAY_CHANGE_IN_OLD_RUNS))
    ignored -= {records.ROWS, "data", "eval_data", "map"}
    seed_decides_split = not settings.get("eval_data") and settings.get("split_seed") is None
    if records.ROWS in settings or seed_decides_split:
        ignored |= {"training data", "held-out data"}
    if versions_of_code := records.read_code(folder):
        code = versions_of_code[-1]
        settings["file"] = code["script"]
        settings["code"] = f"{zlib.crc32(repr(code['files']).encode()):08x}"
    return {name: value for name, value in settings.items() if name not in ignored}


def _label(settings: dict[str, Any], distinguishing: list[str]) -> str:
    """Name a group by its values of the settings that set the groups apart."""
    if not distinguishing:
        return "all runs"
    shown = redaction.of_settings({name: settings[name] for name in distinguishing if settings.get(name) is not None})
    return printable(", ".join(f"{name}={value}" for name, value in shown.items())) or "the rest"


def _group_by_settings(runs: dict[Path, _Curves]) -> _Groups:
    """Join the runs that differ only in their seed."""
    settings = {run: _settings_that_count(run) for run in runs}
    # A setting that one run lacks counts as None there, and so as a difference.
    all_none = dict.fromkeys(name for own in settings.values() for name in own if not name.startswith(records.ID))

    def differences(one: Path, other: Path) -> dict[str, str]:
        return records.differences(all_none | settings[one], all_none | settings[other], ignored=["seed"])

    members: dict[Path, list[Path]] = {}  # by each group's first run
    for run in runs:
        first = next((first for first in members if not differences(first, run)), run)
        members.setdefault(first, []).append(run)
    very_first = next(iter(members))
    distinguishing = sorted({name for first in members for name in differences(very_first, first)})

    groups: _Groups = {}
    for first, paths in members.items():
        listed = ", ".join(map(str, paths))
        if len({settings[path].get("seed") for path in paths}) < len(paths):
            raise UserError(f"{listed} are one group, and some have the same seed: name one run for each seed")
        if len({_last_step(runs[path]) for path in paths}) > 1:
            warn(f"{listed} end at different steps, so their group stops at the last that all have")
        label = _label(settings[first], distinguishing)
        if label in groups:
            label += f" ({len(groups) + 1})"
        groups[label] = [runs[path] for path in paths]
    return groups


# Drawing


def new_figure(width: float, height: float) -> "Figure":
    """Return an empty figure of this many inches, or say how to install matplotlib."""
    try:
        from matplotlib import rcParams
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("plotting needs matplotlib: run `pip install matplotlib`") from None
    rcParams["text.parse_math"] = False  # A dollar sign in a name is a dollar sign.
    return Figure(figsize=(width, height), layout="constrained")


def _positions(runs: list[_Curves], metric: str, steps: list[int], axis: _Axis) -> list[float]:
    """Return where these steps of a metric lie on the x axis, as a mean over the runs."""
    if axis == "step" or not steps:
        return list(steps)
    kl_name = "eval/kl" if metric.startswith("eval/") else "kl"
    name = {"tokens": "tokens", "time": "time/step", "kl": kl_name}[axis]
    summary = _summary(runs, name)
    if not summary.steps:
        raise UserError(f"--x {axis} needs the metric {name} in every run; in GRPO, --log-kl gives `kl`")
    if axis == "kl":
        kl_at = dict(zip(summary.steps, summary.mean))
        return [kl_at.get(step, math.nan) for step in steps]
    # Tokens and time add up, from 0 before the first step.
    return np.interp(steps, [summary.steps[0] - 1, *summary.steps], [0, *summary.mean.cumsum()]).tolist()


def _line_style(number: int, points: int) -> dict[str, Any]:
    """Lines take ten colours, then the same in other dashes, and then the same with other markers."""
    marker = ""
    if points < 30 or number >= 40:
        marker = ".xs^+dv*"[number // 40 % 8]
    dashes = ("-", "--", ":", "-.")[number // 10 % 4]
    return {"color": f"C{number % 10}", "linestyle": dashes, "marker": marker, "markevery": max(1, points // 30)}


def _draw(groups: _Groups, metrics: list[str], axis: _Axis, out: Path) -> None:
    rows = math.ceil(len(metrics) / 3)
    columns = math.ceil(len(metrics) / rows)
    width = max(4 * columns, 6)
    longest_label = max(len(label) for label in groups)
    labels_that_fit = int(10 * width / (8 + longest_label))  # An inch holds about ten characters.
    legend_columns = max(1, min(columns, labels_that_fit))
    legend_rows = math.ceil(len(groups) / legend_columns)
    figure = new_figure(width, 2.8 * rows + 0.35 + 0.25 * legend_rows)

    for index, metric in enumerate(metrics, 1):
        panel = figure.add_subplot(rows, columns, index, title=printable(metric), xlabel=_AXIS_LABELS[axis])
        panel.locator_params(axis="x", integer=axis == "step", min_n_ticks=1)
        panel.grid(alpha=0.3)
        for number, runs in enumerate(groups.values()):  # A group without this metric draws an empty line.
            curve = _summary(runs, metric)
            positions = _positions(runs, metric, curve.steps, axis)
            style = _line_style(number, len(curve.steps))
            panel.plot(positions, curve.mean, linewidth=1.2, **style)
            low = curve.mean - curve.std
            high = curve.mean + curve.std
            panel.fill_between(positions, low, high, color=style["color"], alpha=0.2, linewidth=0)
    figure.legend(
        panel.lines, list(groups), loc="outside lower center", ncols=legend_columns, frameon=False, handlelength=3
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=120, format=out.suffix[1:] or "png")
    except ValueError as error:
        raise UserError(f"--out {out}: {error}") from None


# Tables


def aligned(rows: list[list[str]]) -> str:
    """Lay out a table as text, with its columns aligned."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)) for row in rows]
    return "\n".join(line.rstrip() for line in lines)


def _last_value(curve: _Summary) -> str:
    if not curve.steps:
        return "-"
    if curve.seeds == 1:
        return f"{curve.mean[-1]:.4g}"
    return f"{curve.mean[-1]:.4g} ± {curve.std[-1]:.2g}"


def _table(groups: _Groups, metrics: list[str]) -> str:
    last_steps = [min(_last_step(run) for run in runs) for runs in groups.values()]
    rows = [["last value", *groups], ["step", *map(str, last_steps)]]
    for metric in metrics:
        rows.append([metric, *(_last_value(_summary(runs, metric)) for runs in groups.values())])
    return aligned(rows)


def _write_csv(groups: _Groups, metrics: list[str], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["group", "metric", "step", "mean", "deviation", "seeds"])
        for label, runs in groups.items():
            for metric in metrics:
                curve = _summary(runs, metric)
                if curve.steps:
                    std = curve.std[-1] if curve.seeds > 1 else ""
                    table.writerow([label, printable(metric), curve.steps[-1], curve.mean[-1], std, curve.seeds])


def _main(
    runs: list[Path],
    /,
    metrics: tuple[str, ...] = (),
    out: Path = Path("curves.png"),
    group: bool = False,
    x: _Axis = "step",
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
    groups = _group_by_settings(curves) if group else {printable(str(run)): [own] for run, own in curves.items()}
    known = list(dict.fromkeys(name for run in curves.values() for name in run))
    if unknown := [name for name in metrics if name not in known]:
        raise UserError(f"no run has the metric {unknown[0]!r}; choose from {', '.join(known)}")
    usual = [name for name in _USUAL_METRICS if name in known]
    usual += [name for name in known if name.startswith("eval/")]
    chosen = list(metrics) or usual or known

    _draw(groups, chosen, x, out)
    written = str(out)
    if group:
        _write_csv(groups, known, out.with_suffix(".csv"))
        written += f" and {out.with_suffix('.csv')}"
    say(f"{_table(groups, chosen)}\nwrote {written}")


def cli() -> None:
    try:
        tyro.cli(_main)
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except OSError as error:
        sys.exit(printable(f"error: {error.filename or 'file error'}: {error.strerror or error}; check the path"))


if __name__ == "__main__":
    cli()
