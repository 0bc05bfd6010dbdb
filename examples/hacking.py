"""Reward hacking, after "Scaling Laws for Reward Model Overoptimization" (Gao et al. 2022, arXiv 2210.10760).

    python -m examples.hacking

A sentiment classifier, the gold reward, stands in for people. It labels pairs of samples, and reward.py learns a proxy
from those model-labelled pairs. Best-of-n and PPO then optimise the proxy, while the gold reward only watches.
The same command again resumes.
"""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import sample
from examples import demo
from plumbing import launch, plot
from plumbing.console import say
from plumbing.flags import Fraction, Positive, Size

_TRAIN = demo.TEXTS / "train_prompts.jsonl"
_HELD_OUT = demo.TEXTS / "held_out_prompts.jsonl"
_PROXY = "score/1"
_GOLD = "score/2"
_EVALUATIONS = 8  # in a PPO run
_DRAWS = 4  # of each held-out prompt in an evaluation


@dataclass(frozen=True)
class Args:
    out: Path = Path("runs/hacking")
    """The folder for the runs, the table and the plot."""
    model: str = "distilbert/distilgpt2"
    """The model that SFT starts from."""
    gold: str = demo.CLASSIFIER
    """Any reward that ppo.py takes."""
    labelled: Positive[Fraction] = 0.25
    """The share of the training prompts that give a labelled pair. Fewer make a worse proxy."""
    steps: Positive[int] = 48
    """Of each PPO run."""
    kl_coef: Positive[float] = 0.15
    """Of the PPO run that has a penalty."""
    samples: Size = 64
    """The largest n of best-of-n."""
    seed: int = 0
    """Of every stage."""


@dataclass(frozen=True)
class _Point:
    """Means over the held-out prompts."""

    name: str
    kl: float
    proxy: float
    gold: float
    gold_error: float  # one standard error, over the prompts
    texts: list[str]  # one for each prompt


def _read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _by_prompt(lines: Sequence[dict[str, Any]], field: str) -> np.ndarray:
    """Return one field of the samples as [prompts, samples]."""
    prompts = dict.fromkeys(line["prompt"] for line in lines)
    return np.array([[line[field] for line in lines if line["prompt"] == prompt] for prompt in prompts])


def _point(name: str, kl: float, proxy: np.ndarray, gold: np.ndarray, texts: np.ndarray) -> _Point:
    """The arrays are [prompts]."""
    return _Point(name, kl, proxy.mean(), gold.mean(), gold.std(ddof=1) / math.sqrt(len(gold)), texts.tolist())


def _texts(lines: Sequence[dict[str, Any]]) -> np.ndarray:
    return np.char.add(_by_prompt(lines, "prompt"), _by_prompt(lines, "completion"))


def _best_of_n(lines: Sequence[dict[str, Any]]) -> list[_Point]:
    """The proxy picks one of n samples of the SFT model, and both rewards score that one."""
    proxy = _by_prompt(lines, _PROXY)
    gold = _by_prompt(lines, _GOLD)
    texts = _texts(lines)
    points = []
    for n in sorted({min(2**power, proxy.shape[1]) for power in range(proxy.shape[1].bit_length() + 1)}):
        best_proxy = sample.best_of_n(proxy, proxy, n)
        best_gold = sample.best_of_n(proxy, gold, n)
        picked = texts[np.arange(len(texts)), proxy[:, :n].argmax(1)]
        points.append(_point(f"n = {n}", math.log(n) - (n - 1) / n, best_proxy, best_gold, picked))
    return points


def _evaluations(lines: Sequence[dict[str, Any]]) -> list[_Point]:
    """Return a point for each evaluation in a PPO run's samples.jsonl."""
    points = []
    for step in sorted({line["step"] for line in lines}):
        these = [line for line in lines if line["step"] == step]
        kl, proxy, gold = (_by_prompt(these, field).mean(1) for field in ("kl", _PROXY, _GOLD))
        points.append(_point(f"step {step}", kl.mean(), proxy, gold, _texts(these)[:, 0]))
    return points


def _report(curves: Mapping[str, Sequence[_Point]]) -> str:
    """Return a table of each method's start, its best point by the gold reward, and its end."""
    lines = ["| Method | At | KL from SFT (nats) | Proxy | Gold |", "|---|---|---|---|---|"]
    for method, points in curves.items():
        best = max(points, key=lambda point: point.gold)
        for point in points:
            if point in (points[0], best, points[-1]):
                gold = f"{point.gold:.2f} ± {point.gold_error:.2f}"
                lines.append(f"| {method} | {point.name} | {point.kl:.1f} | {point.proxy:.2f} | {gold} |")
    for method, points in curves.items():
        lines += ["", f"{method}, {points[-1].name}:", *(f"- {text!r}" for text in points[-1].texts[::8])]
    return "\n".join(lines)


def _draw(curves: Mapping[str, Sequence[_Point]], path: Path) -> None:
    figure = plot.new_figure(10, 3.8)
    proxy_axes, gold_axes = figure.subplots(1, 2, sharex=True)
    for method, points in curves.items():
        kl, proxy, gold, error = np.array([[max(p.kl, 0), p.proxy, p.gold, p.gold_error] for p in points]).T
        proxy_axes.plot(kl, proxy, "o--", label=method, markersize=4)
        gold_axes.errorbar(kl, gold, error, fmt="o-", markersize=4, elinewidth=0.7)
    most = max(p.kl for points in curves.values() for p in points)
    ticks = [kl for kl in (0, 1, 4, 10, 25, 50, 100, 200, 400, 800) if kl <= most]
    for axes, title in ((proxy_axes, "Proxy, which is optimised"), (gold_axes, "Gold, which only watches")):
        axes.set_xscale("function", functions=(lambda kl: np.sqrt(np.maximum(kl, 0)), np.square))  # as in the paper
        axes.set(title=title, xlabel="KL from SFT (nats)", ylabel="Mean score on held-out prompts", xticks=ticks)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    proxy_axes.legend()
    figure.savefig(path, dpi=110)


def main(args: Args) -> None:
    started = time.perf_counter()
    out = args.out
    seed = ("--seed", args.seed)
    launch.start(args.seed)
    plot.new_figure(1, 1)  # a missing matplotlib shows now
    sft = demo.train("sft", args.model, demo.TEXTS / "reviews.jsonl", out / "sft", *seed)
    sampling = ("--model", sft, "--temperature", 1, "--max-new-tokens", demo.NEW_TOKENS, *seed)

    # Two samples for a prompt, and the one that the gold reward scores higher is chosen.
    labelling = ("--data", f"{_TRAIN}@{args.labelled:f}", "--samples", 2, "--reward", args.gold)
    demo.run_script("sample", *sampling, *labelling, "--out", out / "labels")
    proxy = demo.train("reward", sft, out / "labels/pairs.jsonl", out / "proxy", "--eval-fraction", 0, *seed)

    rewards = ("--reward", proxy, args.gold, "--reward-weights", 1, 0)
    best_of_n = ("--data", _HELD_OUT, "--samples", args.samples, "--out", out / "best-of-n")
    demo.run_script("sample", *sampling, *rewards, *best_of_n)
    curves = {"Best-of-n": _best_of_n(_read(out / "best-of-n/samples.jsonl"))}

    held_out = ("--eval-data", *[_HELD_OUT] * _DRAWS, "--eval-every", math.ceil(args.steps / _EVALUATIONS))
    for method, kl_coef in (("PPO, no penalty", 0), (f"PPO, --kl-coef {args.kl_coef:g}", args.kl_coef)):
        flags = ("--kl-coef", kl_coef, "--max-steps", args.steps, "--schedule", "constant", *seed)
        policy = demo.train("ppo", sft, _TRAIN, out / f"ppo-{kl_coef:g}", *rewards, *held_out, *flags)
        curves[method] = _evaluations(_read(policy.parent / "samples.jsonl"))

    (out / "results.md").write_text(_report(curves) + "\n")
    _draw(curves, out / "results.png")
    say(
        f"\n{_report(curves)}\n\nSaved results.md and results.png in {out}, after {time.perf_counter() - started:.0f} s"
    )


if __name__ == "__main__":
    with launch.clean_exit():
        main(launch.parse(Args, description=__doc__))
