"""sample.py's folder: who may write there, and the samples, pairs, table and plot that it ends with."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from plumbing import chat, folders, launch, plot, rollouts, sources
from plumbing.console import UserError, say, warn
from plumbing.contestants import Contestant

Summary = dict[str, dict[str, float | None]]  # by model, then by measure


def _refuse_changes(out: Path, stored: Mapping[str, Any], settings: Mapping[str, Any], ignored: Sequence[str]) -> None:
    settings = folders.flat(settings)
    if changes := folders.differences(stored, settings, {*ignored, *sources.respelt(stored, settings)}):
        listed = changes.get("script") or "; ".join(changes.values())
        raise UserError(f"{out} holds another run ({listed}): restore that, or choose another --out")


def check(out: Path, flags: Mapping[str, Any], may_change: Sequence[str]) -> None:
    """Before the prompts are tokenised: refuse what `claimed` would, as far as the flags can tell."""
    with launch.together(), contextlib.ExitStack() as held:
        if dist.get_rank() == 0:
            _refuse_changes(out, folders.peek(out, held), flags, may_change)


@contextlib.contextmanager
def claimed(out: Path, settings: Mapping[str, Any], may_change: Sequence[str]) -> Iterator[None]:
    """Hold the folder. One that was used with other settings is refused, and a finished one shows its table again."""
    settings = folders.flat(settings)
    with contextlib.ExitStack() as held:
        with launch.together():
            if dist.get_rank() == 0:
                _refuse_changes(out, folders.claim(out, held), settings, may_change)
                if not (out / "summary.json").exists():
                    folders.write_settings(out, settings)
        if launch.gather((out / "summary.json").exists())[0]:
            if dist.get_rank() == 0:
                say(
                    f"{table(json.loads((out / 'summary.json').read_text()))}\nthis run has already finished: see {out}"
                )
            raise SystemExit(0)
        yield


def table(summary: Summary) -> str:
    """A column a model."""

    def cell(measures: Mapping[str, float | None], name: str) -> str:
        value, error = measures.get(name), measures.get(f"{name}_se")
        return ("-" if value is None else f"{value:.4g}") + ("" if error is None else f" ± {round(error, 12):.2g}")

    names = {name: None for measures in summary.values() for name in measures if f"{name}_se" in measures}
    rows = [[name, *(cell(measures, name) for measures in summary.values())] for name in names]
    return plot.aligned([["", *summary], *rows])


def _line(model: str, sample: Mapping[str, Any]) -> dict[str, Any]:
    return {"model": model} | {name: value for name, value in sample.items() if not name.startswith("_")}


def _pair(record: Mapping[str, Any], best: Mapping[str, Any], worst: Mapping[str, Any]) -> dict[str, Any]:
    pair = {"prompt": best["prompt"]}
    for side, sample in (("chosen", best), ("rejected", worst)):
        pair[side] = chat.as_answer(best["prompt"], rollouts.answer(sample))
    return pair | {name: record[name] for name in ("tools", "chat_template_kwargs") if record.get(name)}


def _write_pairs(path: Path, entrants: Sequence[Contestant]) -> None:
    """Each prompt's best and worst sample, over all the models."""
    pairs, unfinished, count = [], 0, len(entrants[0].prompts)
    for row in range(count):
        samples = [sample for model in entrants for sample in model.samples[row] if sample["score"] is not None]
        if not samples:
            continue
        best = max(samples, key=lambda sample: (sample["score"], sample["finished"]))
        worst = min(samples, key=lambda sample: sample["score"])
        if best["score"] > worst["score"]:
            pairs.append(_pair(entrants[0].prompts.record(row), best, worst))
            unfinished += not best["finished"]
    folders.replace(path, folders.as_lines(pairs))
    if len(pairs) < count:
        say(f"{count - len(pairs):,} of {count:,} prompts give no pair, since their samples all score the same")
    if unfinished:
        warn(f"{unfinished:,} chosen samples did not end, and training would end them there: raise --max-new-tokens")


def _draw(path: Path, summary: Summary, sizes: Sequence[int]) -> None:
    figure = plot.new_figure(6.4, 4.2 + 0.2 * len(summary))
    axes, lines = figure.add_subplot(), []
    for measures in summary.values():
        kl, score, kl_error, score_error = (
            np.array([measures[f"best_of_{n}_{name}"] for n in sizes], float)
            for name in ("kl", "score", "kl_se", "score_se")
        )
        (line,) = axes.plot(kl[:1], score[:1], "o", markersize=9)
        axes.errorbar(kl, score, score_error, kl_error, ".:", color=line.get_color(), elinewidth=0.6)
        for n, point in zip(sizes[1:], zip(kl[1:], score[1:])):
            axes.annotate(str(n), point, (4, 4), textcoords="offset points", color=line.get_color(), size=8)
        lines.append(line)
    origin = "the reference" if "kl" in next(iter(summary.values())) else "the model itself"
    axes.set(xlabel=f"KL from {origin} (nats)", ylabel="score", title="Each model, and its best of n")
    axes.margins(0.05, 0.08)
    axes.grid(alpha=0.3)
    figure.legend(lines, list(summary), loc="outside lower center", frameon=False)
    figure.savefig(path, dpi=120)


def write(out: Path, entrants: Sequence[Contestant], summary: Summary, sizes: Sequence[int]) -> None:
    """`sizes` are those of best-of-n. summary.json is written last, and marks the run as finished."""
    with launch.together():
        if dist.get_rank() != 0:
            return
        lines = (
            _line(model.weights.model, sample) for model in entrants for group in model.samples for sample in group
        )
        folders.replace(out / "samples.jsonl", folders.as_lines(lines))
        if "score" in next(iter(summary.values())):
            _write_pairs(out / "pairs.jsonl", entrants)
            try:
                _draw(out / "summary.png", summary, sizes)
            except UserError as error:
                warn(f"there is no summary.png: {error}")
        else:
            say("with no --reward there are no scores, pairs or plot")
        folders.replace(out / "summary.json", [json.dumps(summary, indent=1) + "\n"])
        shutil.rmtree(out / "progress")
        say(f"{table(summary)}\nsaved the samples and their summary in {out}")
