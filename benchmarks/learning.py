"""What the four scripts learn: the experiments of docs/results.md. Each resumes, and prints its table.

    python -m benchmarks.learning frontier --seeds 0 1
    python -m benchmarks.learning trl --seeds 0 1 2
    python -m benchmarks.learning accuracy --data pairs.jsonl

`frontier` and `trl` start from the models and pairs that `make demo` leaves.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure

from benchmarks.speed import interpreter, table
from examples import demo
from plumbing import data, launch
from plumbing.chat import tokenizers
from plumbing.console import UserError
from plumbing.data import longer_wins

_PROMPTS = demo.TEXTS / "train_prompts.jsonl"
_BETAS, _KL_TARGETS = (0.1, 0.5, 2.5), (0.5, 1.5, 4.5)
_STEPS, _EPISODES, _LAST = 15, 16, 5
# The same settings under each side's names. TRL's PPO does not clip gradients, and its critic is always separate.
_OUR_PPO = (
    f"--max-steps {_STEPS} --batch-size {_EPISODES} --lr 5e-5 --ppo-epochs 2 --temperature 1 --kl-coef 0.2 "
    f"--max-new-tokens {demo.NEW_TOKENS} --critic separate --max-grad-norm 1e9 --eval-fraction 0"
)
_TRL_PPO = {"learning_rate": 5e-5, "num_ppo_epochs": 2, "temperature": 1.0, "kl_coef": 0.2}


@dataclass(frozen=True)
class Args:
    experiment: tyro.conf.Positional[Literal["frontier", "trl", "accuracy"]]
    """Reward against KL for DPO and PPO; PPO's curve beside TRL 1.12's; or held-out preference accuracy."""
    seeds: tuple[int, ...] = (0,)
    demo: Path = Path("runs/demo")
    """The demo's folder."""
    out: Path = Path("runs/learning")
    """For the runs and the plots."""
    data: str | None = None
    """accuracy: the training pairs."""
    eval_data: str | None = None
    """accuracy: the held-out pairs. By default, a fifth of --data."""
    model: str = "distilbert/distilgpt2"
    """accuracy: the starting model."""
    max_length: int = 256
    """accuracy: as in the scripts."""


def _train(script: str, out: Path, *flags: object) -> list[dict[str, float]]:
    """Run a script to its end, and return its metrics."""
    if not (out / "model").exists():
        if subprocess.run([sys.executable, demo.ROOT / f"{script}.py", "--out", out, *map(str, flags)]).returncode:
            raise UserError(f"{script}.py failed: see above")
        shutil.rmtree(out / "checkpoints")
    return _lines(out / "metrics.jsonl")


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _spread(values: Sequence[float] | np.ndarray) -> str:
    return f"{np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def _held_out(args: Args, model: Path, seed: int, path: Path, device: torch.device) -> tuple[float, float, float]:
    """KL from SFT, the classifier's mean probability and distinct bigrams, on the demo's held-out prompts."""
    if not path.exists():
        fresh = demo.held_out_samples(model, args.demo / "sft/model", seed, device)
        path.write_text("".join(json.dumps(asdict(sample)) + "\n" for sample in fresh))
    samples = [demo.Sample(**line) for line in _lines(path)]
    measures = demo.measure(samples)
    return measures["kl"], float(np.mean([sample.positive for sample in samples])), measures["distinct_bigrams"]


def _frontier(args: Args, device: torch.device) -> str:
    sft = args.demo / "sft/model"
    settings: dict[tuple[str, str], list[object]] = {("SFT", ""): []}
    for beta in _BETAS:
        settings["DPO", f"beta {beta}"] = ["--data", args.demo / "pairs.jsonl", "--beta", beta]
    for target in _KL_TARGETS:  # so short a run needs a quick controller, which starts near where it will end
        flags: list[object] = ["--data", _PROMPTS, "--reward", args.demo / "reward/model", "--max-steps", _STEPS]
        settings["PPO", f"target {target}"] = [*flags, "--kl-target", target, "--kl-horizon", 32]
        settings["PPO", f"target {target}"] += ["--kl-coef", round(0.4 / target, 2)]

    def point(method: str, setting: str, seed: int) -> tuple[float, float, float]:
        script, out = method.lower(), args.out / "-".join([method.lower(), *setting.split(), "seed", str(seed)])
        if method != "SFT":
            flags = [*demo.FLAGS[script].split(), *settings[method, setting], "--eval-fraction", 0, "--seed", seed]
            _train(script, out, "--model", sft, *flags)
        model = sft if method == "SFT" else out / "model"
        return _held_out(args, model, seed, args.out / f"{out.name}.jsonl", device)

    points = {key: np.array([point(*key, seed) for seed in args.seeds]) for key in settings}  # each [seeds, 3]
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for method, colour, offset in (("SFT", "gray", (0, 0)), ("PPO", "C0", (6, -12)), ("DPO", "C1", (-22, 9))):
        mine = {setting: each for (name, setting), each in points.items() if name == method}
        axes.plot(*np.array([each.mean(0)[:2] for each in mine.values()]).T, "o-", color=colour, label=method)
        for setting, each in mine.items():
            axes.plot(*each[:, :2].T, "x", color=colour, alpha=0.6)
            axes.annotate(setting, tuple(each.mean(0)[:2]), offset, textcoords="offset points", color=colour, size=8)
    axes.set(xlabel="KL from SFT (nats)", ylabel="Mean P(positive)", title="Held-out prompts; a cross is one seed")
    axes.margins(0.14, 0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(args.out / "frontier.png", dpi=110)
    rows = [[" ".join(key).strip(), *map(_spread, each.T)] for key, each in points.items()]
    return table(["Run", "KL from SFT (nats)", "Mean P(positive)", "Distinct bigrams"], rows)


def _curves(args: Args, seed: int) -> dict[str, list[tuple[float, float]]]:
    """Each side's score, with the missing-EOS penalty in it, and KL at every step."""
    models = ["--model", args.demo.resolve() / "sft/model", "--reward", args.demo.resolve() / "reward/model"]
    flags = [*models, "--data", _PROMPTS, *_OUR_PPO.split(), "--seed", seed]
    ours = [line for line in _train("ppo", args.out / f"ours-seed-{seed}", *flags) if line["step"]]
    path = args.out.resolve() / f"trl-seed-{seed}.jsonl"
    if not path.exists() or len(_lines(path)) < _STEPS:
        flags = [*models, "--prompts", _PROMPTS, "--out", path, "--steps", _STEPS, "--seed", seed]
        flags += ["--batch-size", _EPISODES, "--micro", _EPISODES]
        flags += ["--config", json.dumps(_TRL_PPO | {"response_length": demo.NEW_TOKENS})]
        subprocess.run([interpreter("1.12"), "-m", "benchmarks.speed_trl", *map(str, flags)], cwd=demo.ROOT, check=True)
    return {
        "plain-rlhf": [(line["score"] - (1 - line["eos_rate"]), line["kl"]) for line in ours],
        "TRL 1.12": [(line["score"], line["kl"]) for line in _lines(path)],
    }


def _beside_trl(args: Args) -> str:
    runs = [_curves(args, seed) for seed in args.seeds]
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    score_axes, kl_axes, both_axes = figure.subplots(1, 3)
    rows, steps = [], np.arange(1, _STEPS + 1)
    for side in runs[0]:
        scores, kls = np.array([run[side] for run in runs]).transpose(2, 0, 1)  # each [seeds, steps]
        for axes, values in ((score_axes, scores), (kl_axes, kls)):
            axes.plot(steps, values.mean(0), label=side)
            axes.fill_between(steps, values.min(0), values.max(0), alpha=0.2)
        both_axes.plot(kls.mean(0), scores.mean(0), "o", alpha=0.7)
        last = [values[:, -_LAST:].mean(1) for values in (scores, kls, scores - _TRL_PPO["kl_coef"] * kls)]
        rows.append([side, *map(_spread, last)])
    score_axes.set(xlabel="Rollout", ylabel="Score", xticks=steps[4::5])
    kl_axes.set(xlabel="Rollout", ylabel="KL (nats)", xticks=steps[4::5])
    both_axes.set(xlabel="KL (nats)", ylabel="Score")
    score_axes.legend(loc="lower right")
    figure.savefig(args.out / "ppo-beside-trl.png", dpi=100)
    return table([f"Last {_LAST} rollouts", "Score", "KL (nats)", "Score less the KL penalty"], rows)


def _accuracy(args: Args) -> str:
    if args.data is None:
        raise UserError("the accuracy experiment needs --data")
    held_out = (args.eval_data,) if args.eval_data else ()
    inputs = data.DataArgs((args.data,), held_out, eval_fraction=0.2, max_length=args.max_length)
    flags: list[object] = ["--model", args.model, "--data", args.data, "--max-length", args.max_length]
    flags += ["--eval-data", args.eval_data] if args.eval_data else ["--eval-fraction", 0.2]
    rows = []
    for seed in args.seeds:
        _, pairs = data.load(inputs, tokenizers.load(args.model), args.max_length, seed, answers=2)
        shares = []
        for script, lr in (("reward", 5e-5), ("dpo", 2e-5)):
            out = args.out / f"{script}-{Path(args.data).name}-seed-{seed}"
            metrics = _train(script, out, *flags, "--batch-size", 16, "--lr", lr, "--eval-every", 0, "--seed", seed)
            shares.append(metrics[-1]["eval/accuracy"])
        cells = [f"{p:.1%} ± {100 * (p * (1 - p) / len(pairs)) ** 0.5:.1f}" for p in (*shares, longer_wins(pairs))]
        rows.append([Path(args.data).name, str(seed), str(len(pairs)), *cells])
    return table(["Data", "Seed", "Held-out pairs", "Reward model", "DPO", "The longer answer"], rows)


def main(args: Args) -> None:
    device = launch.start(0)
    if args.experiment != "accuracy" and not (args.demo / "reward/model").exists():
        raise UserError(f"{args.demo} holds no finished demo: run `make demo` first")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.experiment == "frontier":
        print(_frontier(args, device))
    else:
        print(_beside_trl(args) if args.experiment == "trl" else _accuracy(args))


if __name__ == "__main__":
    with launch.clean_exit():
        main(tyro.cli(Args, description=__doc__))
