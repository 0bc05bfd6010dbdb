"""Our sampler and vLLM on the same work: groups of replies of set lengths, to prompts of random ids.

python -m benchmarks.two_samplers
"""

import statistics
from typing import Any

import numpy as np
import tyro
from torch.distributed.fsdp import fully_shard

from benchmarks import speed
from benchmarks.driving import Rows
from benchmarks.rollouts import long_tailed
from benchmarks.speed_ours import scripted
from benchmarks.speed_plain import now
from plumbing import launch, models
from plumbing.models import memory
from plumbing.rollouts import generating
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.rollouts.uniforms import Uniforms


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts: int = 8,
    group_size: int = 8,
    prompt_tokens: int = 128,
    longest: int = 192,
    repeats: int = 3,
    cache_gib: float = 2,
) -> None:
    """The policy is one that trains, so each of vLLM's rollouts includes sending it the weights."""
    device, weights, limits, rng = (
        launch.start(0),
        models.ModelArgs(model),
        memory.MemoryArgs(),
        np.random.default_rng(0),
    )
    tokenizer = models.load_tokenizer(weights)
    policy = models.load_policy(weights, tokenizer, prompt_tokens + longest)
    for module in memory.units(policy, limits, weights.dtype, device):
        fully_shard(module, **memory.fsdp_options(limits, weights.dtype, device))
    ids = rng.integers(100, 1000, (prompts, prompt_tokens)).tolist()
    rows = Rows([dict(prompt=each, answers=[], targets=[], record={"prompt": ""}) for each in ids])
    lengths = rng.permutation(long_tailed(prompts * group_size, longest)).tolist()
    names: Any = ("own", "vllm")
    seconds: dict[EpisodeArgs, list[float]] = {EpisodeArgs(sampler=name, cache_gib=cache_gib): [] for name in names}
    for episode in [*seconds] * (repeats + 1):
        started, uniforms = now(), Uniforms.take(rng, len(lengths), longest)
        given: Any = (policy, tokenizer, [], rows, np.arange(prompts), uniforms, 1.0, None, episode)
        with scripted(lambda _: lengths, turns=1):
            episodes = generating.generate(*given)
        seconds[episode].append(now() - started)
        print(f"{episode.sampler}: {sum(line['length'] for line in episodes.lines)} tokens of {sum(lengths)}")
    lines = [
        [episode.sampler, f"{first:.1f}", f"{statistics.median(later):.1f} ({min(later):.1f} to {max(later):.1f})"]
        for episode, (first, *later) in seconds.items()
    ]
    print(speed.table(["Sampler", "First rollout, with start-up (s)", "A later one (s)"], lines))


if __name__ == "__main__":
    with launch.clean_exit():
        tyro.cli(main)
