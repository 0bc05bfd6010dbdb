"""Plot and compare runs from their metrics.jsonl: python -m plumbing.plot runs/a runs/b"""

import math
import sys
from pathlib import Path
from typing import Any

import tyro

from plumbing import disk
from plumbing.console import UserError, printable, say

_Curves = dict[str, dict[int, float]]  # metric -> step -> value
_USUAL = ("loss", "accuracy", "score", "kl", "grad_norm")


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


def _draw(runs: dict[str, _Curves], metrics: list[str], out: Path) -> None:
    rows = math.ceil(len(metrics) / 3)
    columns = math.ceil(len(metrics) / rows)
    figure = new_figure(max(4 * columns, 6), 2.8 * rows + 0.6)
    for index, metric in enumerate(metrics, 1):
        panel = figure.add_subplot(rows, columns, index, title=printable(metric), xlabel="step")
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
        panel.grid(alpha=0.3)
        for curves in runs.values():  # a run without this metric draws an empty line, and so keeps its colour
            curve = curves.get(metric, {})
            panel.plot(list(curve), list(curve.values()), linewidth=1.2, marker="." if len(curve) < 30 else "")
    figure.legend(panel.lines, list(runs), loc="outside lower center", ncols=columns, frameon=False)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=120, format=out.suffix[1:] or "png")
    except ValueError as error:
        raise UserError(f"--out {out}: {error}") from None


def _table(runs: dict[str, _Curves], metrics: list[str]) -> str:
    rows = [["last value", *runs], ["step", *(str(max(map(max, curves.values()))) for curves in runs.values())]]
    for metric in metrics:
        curves = [run.get(metric) for run in runs.values()]
        rows.append([metric, *(f"{curve[max(curve)]:.4g}" if curve else "-" for curve in curves)])
    return aligned(rows)


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _main(runs: list[Path], /, metrics: tuple[str, ...] = (), out: Path = Path("curves.png")) -> None:
    """Plot runs together, one panel a metric, and print their last values.

    Args:
        runs: Folders that hold a metrics.jsonl.
        metrics: Names to plot. By default loss, accuracy, score, kl, grad_norm and all that start with eval/.
        out: The picture: .png, .svg or .pdf.
    """
    if not runs:
        raise UserError("name at least one run's folder")
    curves = {printable(str(run)): _read(run) for run in runs}
    known = list(dict.fromkeys(name for run in curves.values() for name in run))
    if unknown := [name for name in metrics if name not in known]:
        raise UserError(f"no run has the metric {unknown[0]!r}; choose from {', '.join(known)}")
    usual = [name for name in _USUAL if name in known] + [name for name in known if name.startswith("eval/")]
    chosen = list(metrics) or usual or known
    _draw(curves, chosen, out)
    say(f"{_table(curves, chosen)}\nwrote {out}")


def cli() -> None:
    try:
        tyro.cli(_main)
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except OSError as error:
        sys.exit(printable(f"error: {error.filename or 'file error'}: {error.strerror or error}; check the path"))


if __name__ == "__main__":
    cli()
