"""sample.py's folder: who may write there, and the samples, pairs, table and plot that it ends with."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plumbing import disk, launch, plot, rewards
from plumbing.chat import messages
from plumbing.compare.contestants import Contestant
from plumbing.console import UserError, say, warn
from plumbing.data.columns import template_options
from plumbing.flags import dashed
from plumbing.launch import user_code
from plumbing.rollouts import turns
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.storage import out_folder, records
from plumbing.storage.settings import Settings

Summary = dict[str, dict[str, float | None]]  # by model, then by measure
_Pair = tuple[dict[str, Any], dict[str, Any]]  # the chosen sample and the rejected one
_REWARD_CODE, _ENVIRONMENT_CODE = ("the code of the reward functions", "the code of the environment")


def add_code_versions(settings: Settings, judges: Sequence[rewards.Reward], episode: EpisodeArgs) -> None:
    """Scores can be made again, so that a reward's mistake does not cost the samples."""
    early = [judge.name for judge in judges if judge.is_early and judge.name != episode.environment]
    named = filter(None, [episode.environment, *episode.tools, *early])
    settings[_ENVIRONMENT_CODE] = " ".join(map(user_code.version, named))
    settings.note({_REWARD_CODE: rewards.code_version(judges)})


@contextlib.contextmanager
def claimed(out: Path, settings: Settings) -> Iterator[None]:
    """Hold the folder. One that was used with other settings is refused, and a finished one shows its table again."""
    stored = launch.on_rank_zero(records.read_settings, out) or {}
    with contextlib.ExitStack() as held:
        if out_folder.hold(out, settings, "summary.json", held):
            for name in ("solved_by", "solved_at", _REWARD_CODE):
                if stored.get(name, settings[name]) != settings[name]:
                    what = dashed(name) if name.isidentifier() else name
                    raise UserError(f"{out} was finished before {what} changed: choose another --out, or remove it")
            summary = json.loads(launch.on_rank_zero((out / "summary.json").read_text))
            say(f"{table(summary)}\nthis run has already finished: see {out}")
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
        pair[side] = messages.renderable(messages.as_answer(best["prompt"], turns.answer(sample)))
        if gaps := turns.inline_places(sample.get("messages", [])):
            pair[f"{side}_gaps"] = gaps
    options = template_options({**record, "tools": best.get("tools", record.get("tools"))})
    given = {"tools": options.pop("tools", None), "chat_template_kwargs": options}
    return pair | {name: value for name, value in given.items() if value}


def _write_pairs(path: Path, entrants: Sequence[Contestant], picks: Sequence[_Pair | None]) -> None:
    pairs = {row: pick for row, pick in enumerate(picks) if pick}
    disk.replace(path, disk.as_lines(_pair(entrants[0].prompts.record(row), *pair) for row, pair in pairs.items()))
    if left := len(picks) - len(pairs):
        say(f"{left:,} of {len(picks):,} prompts give no pair, for lack of two finished samples with different scores")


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


def write(
    out: Path, entrants: Sequence[Contestant], summary: Summary, sizes: Sequence[int], pairs: Sequence[_Pair | None]
) -> None:
    """For rank 0. `sizes` are those of best-of-n, and `pairs` has one for each prompt."""
    lines = (_line(model.weights.model, sample) for model in entrants for group in model.samples for sample in group)
    disk.replace(out / "samples.jsonl", disk.as_lines(lines))
    if "score" in next(iter(summary.values())):
        _write_pairs(out / "pairs.jsonl", entrants, pairs)
        try:
            _draw(out / "summary.png", summary, sizes)
        except UserError as error:
            warn(f"there is no summary.png: {error}")
    else:
        say("with no --reward there are no scores, pairs or plot")
    disk.replace(out / "summary.json", [json.dumps(summary, indent=1) + "\n"])  # which marks the run as finished
    disk.remove(out / "progress")
    say(f"{table(summary)}\nsaved the samples and their summary in {out}")
