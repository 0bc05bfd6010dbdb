"""How much of a GRPO step's work is needed: tokens and calls through tiny models, which no machine changes.

python -m benchmarks.rollouts
"""

import collections
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import tyro

from benchmarks import speed_ours
from benchmarks.driving import drive
from benchmarks.jobs import config_of, make_random_model, table
from plumbing import launch
from plumbing.console import UserError
from plumbing.sampling import own_engine

_GROUP = 8
_KINDS = {"llama-tiny": "Attention", "hybrid-tiny": "Recurrent layers"}
_TURN = 12  # tokens


@dataclass(frozen=True)
class Args:
    prompts: int = 16
    prompt_tokens: int = 500
    mean_reply: int = 250  # In tokens. Lengths are log-normal.
    max_new_tokens: int = 2048  # And the length of the longest reply.
    cache_tokens: int = 40_000  # In the small cache.
    out: Path = Path("runs/rollouts")  # For the models.


def long_tailed(count: int, longest: int, mean: float) -> np.ndarray:
    """Evenly spaced quantiles of a log-normal distribution, the last of them `longest`."""
    normal = np.array([statistics.NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
    choices = [np.ceil(longest * np.exp(spread * (normal - normal[-1]))) for spread in np.arange(0.01, 3, 0.01)]
    return min(choices, key=lambda each: abs(each.mean() - mean)).astype(int)


def half_equal(completion_ids: Sequence[Sequence[int]], number: Sequence[int]) -> list[float]:
    """A reward that cannot tell the responses to every other prompt apart."""
    return [ids[0] * (prompt % 2) for ids, prompt in zip(completion_ids, number)]


def _step(
    args: Args, shape: str, lengths: Sequence[int], turns: int, flags: Sequence[str] = ()
) -> collections.Counter[str]:
    """Counts for one step at --kl-coef 0, in which each episode's turns have one of `lengths`."""
    make_random_model(args.out / shape, False, shape)
    usual = speed_ours.episode_flags(max(lengths), turns)
    usual += f"--kl-coef 0 --missing-eos-penalty 0 --micro-batch-tokens 8192 --group-size {_GROUP}".split()
    usual.append("--skip-zero-advantage")
    flags = [*usual, "--model", str(args.out / shape), "--reward", f"{__file__}:half_equal", *flags]
    ids = np.random.default_rng(0).integers(2, 1000, (args.prompts, args.prompt_tokens)).tolist()
    rows = [dict(prompt=p, answers=[], targets=[], record={"prompt": "w2", "number": n}) for n, p in enumerate(ids)]
    counts = collections.Counter[str]()
    draw = own_engine._draw_from

    def count_tokens(_: Any, inputs: Any) -> None:
        counts["with gradients" if torch.is_grad_enabled() else "without"] += inputs[0].numel()

    def counted_draw(*inputs: Any) -> Any:
        counts["decode steps"] += 1
        return draw(*inputs)

    def ready(placed: Sequence[Any], _: Any) -> None:
        placed[0].lm.get_input_embeddings().register_forward_pre_hook(count_tokens)
        counts.clear()

    with speed_ours.scripted(lambda _: lengths, turns), mock.patch.object(own_engine, "_draw_from", counted_draw):
        (metrics,) = drive("grpo", flags, [rows], ready)
    counts["tokens"] = int(metrics["tokens"])
    return counts


def counts(args: Args) -> dict[str, float]:
    episodes = args.prompts * _GROUP
    config = config_of("llama-tiny", tiny=False)
    lengths = np.random.default_rng(0).permutation(long_tailed(episodes, args.max_new_tokens, args.mean_reply)).tolist()
    gib = args.cache_tokens * 4 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim / 2**30
    steps = {shape: (_step(args, shape, lengths, 1), _step(args, shape, [_TURN] * episodes, 10)) for shape in _KINDS}
    roomy = steps["llama-tiny"][0]
    crowded = _step(args, "llama-tiny", lengths, 1, ["--cache-gib", str(gib)])
    found = {}
    for shape, (one, ten) in steps.items():
        found[f"{_KINDS[shape]}: passes of a token to sample"] = one["without"] / one["tokens"]
        found[f"{_KINDS[shape]}: the same in ten turns"] = ten["without"] / ten["tokens"]
        found[f"{_KINDS[shape]}: passes to train, with half the groups equal"] = one["with gradients"] / one["tokens"]
    return found | {
        "Decode steps with the small cache, over those with room": crowded["decode steps"] / roomy["decode steps"]
    }


def main(args: Args) -> None:
    if launch.start(0).type != "cpu":
        raise UserError("a CUDA graph's replays cannot be counted here: set CUDA_VISIBLE_DEVICES=''")
    print("\n" + table(["Work", "Result"], [[work, f"{count:.2f}"] for work, count in counts(args).items()]))


if __name__ == "__main__":
    with launch.clean_exit():
        main(tyro.cli(Args, description=__doc__))
