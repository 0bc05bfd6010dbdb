"""A GRPO step of a random model of Qwen3.5's kind, on the fast path and on the plain one: its tokens and its time.

python -m benchmarks.recurrent
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import transformers
import tyro

from benchmarks import rollouts, speed
from benchmarks.speed_plain import make_random_model
from fastpath import recurrent
from plumbing import launch


@dataclass(frozen=True)
class Args:
    width: int = 768
    """With 12 layers, 768 gives about 100M weights."""
    layers: int = 12
    prompts: int = 2
    """Each has 8 replies."""
    prompt_tokens: int = 200
    longest_reply: int = 160
    """Lengths are log-normal. With ten turns, each has 6 tokens."""
    micro_batch_tokens: int = 2048
    out: Path = Path("runs/recurrent")
    """For the model."""


def all_differ(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    return [sum(ids) for ids in completion_ids]


def main(args: Args) -> None:
    launch.start(0)
    heads, folder = max(1, args.width // 128), args.out / f"{args.width}-{args.layers}"
    sizes = dict(hidden_size=args.width, intermediate_size=3 * args.width, num_hidden_layers=args.layers, head_dim=128)
    sizes |= dict(num_attention_heads=heads, num_key_value_heads=1, vocab_size=4096, eos_token_id=0)
    sizes |= dict(linear_num_key_heads=heads, linear_num_value_heads=heads, max_position_embeddings=4096)
    make_random_model(folder, False, transformers.AutoConfig.for_model("qwen3_5_text", **sizes))
    given, episodes = rollouts.Args(args.prompts, args.prompt_tokens, out=folder), 8 * args.prompts
    flags = ["--reward", f"{__file__}:all_differ", "--micro-batch-tokens", str(args.micro_batch_tokens)]
    replies, lines = np.random.default_rng(0).permutation(rollouts.long_tailed(episodes, args.longest_reply)), []
    for turns, lengths in ((1, replies.tolist()), (10, [6] * episodes)):
        for path in ("plain", "fast"):
            with mock.patch.object(recurrent, "mixers", lambda _: []) if path == "plain" else contextlib.nullcontext():
                counts = rollouts.one_step(given, lengths, turns, flags)
            shares = [f"{counts[name] / counts['tokens']:.2f}" for name in ("without", "with gradients")]
            lines.append([str(turns), path, *shares, f"{counts['milliseconds'] / 1000:.1f}"])
    print(
        "\n" + speed.table(["Turns", "Path", "Sampling, for each token", "Training, for each token", "Seconds"], lines)
    )


if __name__ == "__main__":
    with launch.clean_exit():
        main(tyro.cli(Args, description=__doc__))
