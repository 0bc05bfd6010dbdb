"""The sampler alone, with no environment or reward: one turn for each prompt."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

import common
from fastpath.decoding import Draws, HasEnded
from plumbing.models import probe, sampling


def sample_once(
    policy: common.Policy,
    prompts: Sequence[np.ndarray],
    uniforms: Tensor,
    temperature: float,
    stop_ids: Sequence[int],
    cache_gib: float | None,
    prefill_tokens: int,
    compile: bool = False,
    limits: Sequence[int] | None = None,
    has_ended: HasEnded | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, their log-probs and the entropy at each, all shaped as `uniforms`, with zeros after a turn's end."""
    probe.check_sampler(policy, compile)
    most = np.array([uniforms.shape[1]] * len(prompts) if limits is None else limits, int)
    draws, lengths = (
        Draws(uniforms.cpu().numpy(), temperature, stop_ids),
        np.array([*map(len, prompts)], int),
    )
    outputs = np.zeros((3, *uniforms.shape), np.float32)  # fp32 holds any token id exactly
    with sampling.sampler(policy, draws, lengths, most, cache_gib, prefill_tokens, compile) as sampler:
        for number in np.flatnonzero(most).tolist():
            sampler.add(number, prompts[number], most[number])
            sampler.extend(number, [], has_ended=has_ended)
        while sampler.has_work:
            for number, turn in sampler.step().items():
                outputs[:, number, : turn.shape[1]] = turn
                sampler.release(number)
    tokens, logprobs, entropy = common.to_device(outputs, uniforms.device)
    return tokens.long(), logprobs, entropy
