"""How much of a GRPO step's work is needed: tokens and calls through a tiny Llama, which no machine changes.

python -m benchmarks.rollouts
"""

import asyncio
import collections
import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import tyro

from benchmarks import speed, speed_ours
from benchmarks.driving import drive
from benchmarks.speed_plain import config_of, make_random_model
from fastpath import decoding
from plumbing import launch
from plumbing.console import UserError

_GROUP = 8
_WAIT = 4.0  # seconds
_TURN = 12  # tokens


@dataclass(frozen=True)
class Args:
    prompts: int = 16
    prompt_tokens: int = 500
    mean_reply: int = 250
    """In tokens. Lengths are log-normal."""
    max_new_tokens: int = 2048
    """And the length of the longest reply."""
    cache_tokens: int = 40_000
    """In the small cache."""
    out: Path = Path("runs/rollouts")
    """For the model."""


def long_tailed(count: int, longest: int, mean: float | None = None) -> np.ndarray:
    """Evenly spaced quantiles of a log-normal distribution, the last of them `longest`."""
    normal = np.array([statistics.NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
    choices = [np.ceil(longest * np.exp(spread * (normal - normal[-1]))) for spread in np.arange(0.01, 3, 0.01)]
    return (choices[99] if mean is None else min(choices, key=lambda each: abs(each.mean() - mean))).astype(int)


def half_equal(completion_ids: Sequence[Sequence[int]], number: Sequence[int]) -> list[float]:
    """A reward that cannot tell the responses to every other prompt apart."""
    return [ids[0] * (prompt % 2) for ids, prompt in zip(completion_ids, number)]


async def slow_once(messages: Sequence[Any], number: int) -> str:
    await asyncio.sleep(_WAIT * (len(messages) // 2 == 1 + number % 6))
    return "done"


def one_step(args: Args, lengths: Sequence[int], turns: int = 1, flags: Sequence[str] = ()) -> collections.Counter[str]:
    """Counts for one step at --kl-coef 0, in which each episode's turns have one of `lengths`."""
    if not (args.out / "tokenizer.json").exists():
        make_random_model(args.out, tiny=True)
    usual = [*speed_ours.fixed_flags("grpo"), *speed_ours.episode_flags(max(lengths), turns)]
    usual += f"--kl-coef 0 --missing-eos-penalty 0 --micro-batch-tokens 8192 --group-size {_GROUP}".split()
    flags = [*usual, "--model", str(args.out), "--reward", f"{__file__}:half_equal", *flags]
    ids = np.random.default_rng(0).integers(2, 1000, (args.prompts, args.prompt_tokens)).tolist()
    rows = [dict(prompt=p, answers=[], targets=[], record={"prompt": "w2", "number": n}) for n, p in enumerate(ids)]
    counts, draw = collections.Counter[str](), decoding._draw_from

    def count_tokens(_: Any, inputs: Any) -> None:
        counts["with gradients" if torch.is_grad_enabled() else "without"] += inputs[0].numel()

    def counted_draw(*inputs: Any) -> Any:
        counts["decode steps"] += 1
        return draw(*inputs)

    def ready(placed: Sequence[Any], _: Any) -> None:
        placed[0].lm.get_input_embeddings().register_forward_pre_hook(count_tokens)
        counts.clear()

    with speed_ours.scripted(lambda _: lengths, turns), mock.patch.object(decoding, "_draw_from", counted_draw):
        (metrics,) = drive("grpo", flags, [rows], ready)
    counts.update({"tokens": int(metrics["tokens"]), "milliseconds": round(1000 * metrics["time/step"])})
    return counts


def counts(args: Args) -> dict[str, float]:
    episodes, config = args.prompts * _GROUP, config_of("Llama-3.2-1B", tiny=True)
    lengths = np.random.default_rng(0).permutation(long_tailed(episodes, args.max_new_tokens, args.mean_reply)).tolist()
    gib = args.cache_tokens * 4 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim / 2**30
    one_turn = functools.partial(one_step, args, lengths, 1)
    roomy, crowded, turns = one_turn(), one_turn(["--cache-gib", str(gib)]), one_step(args, [_TURN] * episodes, 20)
    return {
        "Times that a token is computed without gradients": roomy["without"] / roomy["tokens"],
        "Share of the tokens that get a backward pass, when half the groups have equal scores": (
            roomy["with gradients"] / roomy["tokens"]
        ),
        f"Decode steps with a cache for {args.cache_tokens:,} tokens, over those with room for all": (
            crowded["decode steps"] / roomy["decode steps"]
        ),
        "Times that a token is computed without gradients, in episodes of 20 turns": turns["without"] / turns["tokens"],
    }


def main(args: Args) -> None:
    if launch.start(0).type != "cpu":
        raise UserError("a CUDA graph's replays cannot be counted here: set CUDA_VISIBLE_DEVICES=''")
    lines = [[work, f"{count:.2f}"] for work, count in counts(args).items()]
    waiting = one_step(args, [_TURN] * args.prompts * _GROUP, 6, ["--environment", f"{__file__}:slow_once"])
    work = f"Six turns, in which each episode waits {_WAIT:g} s for a tool once, at a turn of its own"
    print("\n" + speed.table(["Work", "Result"], [*lines, [work, f"{waiting['milliseconds'] / 1000:.1f} s"]]))


if __name__ == "__main__":
    with launch.clean_exit():
        main(tyro.cli(Args, description=__doc__))
