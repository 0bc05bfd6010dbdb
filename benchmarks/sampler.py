"""Our sampler beside `generate`, on prompts and replies of uneven length, with the same number of tokens in each reply.

python -m benchmarks.sampler --data pairs.jsonl
"""

import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro

from benchmarks import speed
from benchmarks.one_turn import sample_once
from benchmarks.rollouts import long_tailed
from benchmarks.speed_plain import generate, load, now
from plumbing import launch, models
from plumbing.models import memory
from plumbing.models.sampling import until_stop
from plumbing.rollouts.environments import EpisodeArgs

_STOP = 0  # sampling by inverse CDF, a uniform of 0 draws the first token: that is how a reply's length is set


@dataclass(frozen=True)
class Args:
    data: str | None = None
    """Prompts, cut to 256 tokens. By default, made-up ones."""
    models: tuple[str, ...] = speed.Args.models
    batch_size: int = speed.Args.batch_size
    new_tokens: int = 96
    """The longest reply. Lengths are spread evenly up to this."""
    long_tail: bool = False
    """Log-normal lengths instead, as in RL: a few replies are several times as long as most."""
    repeats: int = 3
    compile: bool = False
    cache_gib: float | None = EpisodeArgs.cache_gib
    """The size of our cache. `generate` has no such limit."""
    out: Path = speed.Args.out


def _compare(args: Args, name: str, device: torch.device) -> list[str]:
    job, _ = speed.make_job(speed.Args(args.data, out=args.out, batch_size=args.batch_size), name, "ppo")
    prompts = [np.array(row["prompt"]) for row in job.batches[0]]
    weights, limits = models.ModelArgs(job.model), memory.MemoryArgs()
    policy = models.load_policy(weights, models.load_tokenizer(weights), 256 + args.new_tokens, frozen=True)
    list(memory.units(policy, limits, weights.dtype, device))  # moves it to the device
    lm = load(job.model, dtype=weights.dtype).to(device)

    rng = np.random.default_rng(0)
    uniforms = rng.uniform(0.3, 1, (len(prompts), args.new_tokens)).astype(np.float32)
    ends = rng.permutation(np.linspace(args.new_tokens - 1, 0, len(prompts), endpoint=False).astype(int))
    ends = rng.permutation(long_tailed(len(prompts), args.new_tokens) - 1) if args.long_tail else ends
    uniforms[np.arange(len(prompts)), ends] = 0

    def ours(count: int) -> list[int]:
        draws = torch.tensor(uniforms[:count], device=device)
        options = (args.cache_gib, limits.micro_batch_tokens, args.compile)
        tokens = sample_once(policy, prompts[:count], draws, 1.0, [_STOP], *options)[0]
        return [len(until_stop(row, [_STOP])) for row in tokens.cpu().numpy()]

    warm = len(prompts) if args.compile or device.type == "cuda" else 1
    generate(lm, [prompt.tolist() for prompt in prompts[:warm]], ours(warm))
    our_times, their_times = [], []
    for _ in range(args.repeats):
        started = now()
        lengths = ours(len(prompts))
        between = now()
        generate(lm, [prompt.tolist() for prompt in prompts], lengths)
        our_times.append(between - started)
        their_times.append(now() - between)
    spans = [f"{min(each)} to {max(each)}, {sum(each)} in all" for each in ([len(p) for p in prompts], lengths)]
    seconds = [f"{statistics.median(times):.2f}" for times in (our_times, their_times)]
    return [Path(name).name, speed.ratio(our_times, their_times), *seconds, *spans]


def main(args: Args) -> None:
    device = launch.start(0)
    args.out.mkdir(parents=True, exist_ok=True)
    lines = [_compare(args, name, device) for name in args.models]
    header = ["model", "times `generate` (range)", "our seconds", "its seconds", "prompt tokens", "reply tokens"]
    print("\n" + speed.table(header, lines))


if __name__ == "__main__":
    with launch.clean_exit():
        main(tyro.cli(Args, description=__doc__))
