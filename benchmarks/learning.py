"""Does our PPO learn as TRL 1.12's does? Both start from the models that `make demo` leaves, with the same settings.

python -m benchmarks.learning --seeds 0 1 2
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import transformers
import tyro

from benchmarks.jobs import Job, table
from benchmarks.speed import Bench
from examples import demo
from plumbing.storage.records import logged

_PROMPTS = demo.TEXTS / "train_prompts.jsonl"
_STEPS, _EPISODES, _LAST, _LR, _KL_COEF = 15, 16, 5, 5e-5, 0.2
# TRL's PPO does not clip gradients, and its critic is always separate.
_OURS = (
    f"--max-steps {_STEPS} --batch-size {_EPISODES} --lr {_LR} --ppo-epochs 2 --temperature 1 --kl-coef {_KL_COEF} "
    f"--max-new-tokens {demo.NEW_TOKENS} --critic separate --max-grad-norm 1e9 --eval-fraction 0"
)
_THEIRS = dict(temperature=1.0, kl_coef=_KL_COEF, stop_token="eos", missing_eos_penalty=1.0, lr_scheduler_type="linear")


def _ours(model: str, reward: str, seed: int, out: Path) -> list[tuple[float, float]]:
    """Each step's score, with the missing-EOS penalty in it as TRL's has, and its KL."""
    flags = ["--model", model, "--reward", reward, "--data", _PROMPTS, *_OURS.split(), "--seed", seed, "--out", out]
    subprocess.run([sys.executable, demo.ROOT / "ppo.py", *map(str, flags)], check=True)
    return [(x["score"] - (1 - x["eos_rate"]), x["kl"]) for x in logged(out / "metrics.jsonl") if x["step"]]


def _theirs(model: str, reward: str, seed: int, bench: Bench) -> list[tuple[float, float]]:
    texts = [json.loads(line)["prompt"] for line in _PROMPTS.read_text().splitlines()]
    prompts = transformers.AutoTokenizer.from_pretrained(model)(texts)["input_ids"]
    rows = [{"prompt": prompts[i % len(prompts)]} for i in range(_STEPS * _EPISODES)]
    batches, options = [rows[i::_STEPS] for i in range(_STEPS)], [json.dumps(_THEIRS | {"seed": seed})]
    job = Job("learning", model, reward, batches, micro=_EPISODES, options=options, new_tokens=demo.NEW_TOKENS, lr=_LR)
    result = bench.measure("trl-1.12", job) or sys.exit(1)
    return [(line["objective/scores"], line["objective/kl"]) for line in result["logs"] if "objective/kl" in line]


def main(
    seeds: tuple[int, ...] = (0, 1, 2), start: Path = Path("runs/demo"), out: Path = Path("runs/learning")
) -> None:
    """Print the mean and the range over the seeds. `start` is the demo's folder."""
    if not (start / "reward/model").exists():
        sys.exit(f"error: {start} holds no finished demo: run `make demo` first")
    (model, reward), bench, lines = (str(start.resolve() / x / "model") for x in ("sft", "reward")), Bench(out), []
    curves = {"plain-rlhf": [_ours(model, reward, seed, out / f"seed-{seed}") for seed in seeds]}
    curves["TRL 1.12"] = [_theirs(model, reward, seed, bench) for seed in seeds]
    for side, own in curves.items():
        scores, kls = np.array(own).transpose(2, 0, 1)  # each [seeds, steps]
        columns = [scores[:, 0], *(x[:, -_LAST:].mean(1) for x in (scores, kls, scores - _KL_COEF * kls))]
        lines.append([side, *(f"{x.mean():.1f} ({x.min():.1f} to {x.max():.1f})" for x in columns)])
    print(table(["", "First score", f"Score, last {_LAST} rollouts", "KL (nats)", "Score less the KL penalty"], lines))


if __name__ == "__main__":
    tyro.cli(main)
