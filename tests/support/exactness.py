"""A policy's log-probs, gradients and samples beside the model's own forward on one sequence alone."""

import numpy as np
import torch
from helpers import EOS, batches_of, own_logprobs

import common
from benchmarks.one_turn import sample_once
from plumbing import launch, models
from plumbing.models import memory
from plumbing.rollouts import texts
from plumbing.sampling import check


def random_examples(rng, count, continuations=2, longest=24):
    def ids():
        return np.where(rng.random(n := rng.integers(1, longest)) < 0.2, EOS, rng.integers(256, size=n))

    return [common.Example(ids(), tuple(ids() for _ in range(continuations))) for _ in range(count)]


def load(folder, max_length=64, precision="fp32", **kwargs):
    args = models.ModelArgs(folder, precision=precision)
    policy = models.load_policy(models.describe(args), max_length, **{"frozen": precision == "bf16"} | kwargs)
    return placed(policy, args.dtype, max_length)


def placed(policy, dtype=torch.float32, max_length=64):
    memory.place_whole(policy, memory.MemoryArgs(), dtype, launch.device())
    print(check.choose_engine(policy, max_length, policy.lm.name_or_path, compile=False))
    return policy


def assert_matches_own_forward(policy, lm, temperature=0.7, examples=None, max_tokens=150):
    examples = examples or random_examples(np.random.default_rng(0), 5)
    sequences = [(e.prompt, c) for e in examples for c in e.continuations]
    own = [own_logprobs(lm, *sequence, temperature) for sequence in sequences]
    weights = torch.cat([torch.full_like(logprobs, i - 4.5) for i, logprobs in enumerate(own)])
    (weights @ torch.cat(own)).backward()
    for batch in batches_of(policy, examples, max_tokens, temperature):
        logprobs, tokens = policy(batch).logprobs.cpu(), batch.tokens.cpu()
        torch.testing.assert_close(logprobs, torch.cat(own)[tokens], atol=1e-5, rtol=1e-5)
        (weights[tokens] @ logprobs).backward()
    ours, theirs = (torch.cat([p.grad.flatten().cpu() for p in model.parameters()]) for model in (policy.lm, lm))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def assert_samples_are_own(policy, lm):
    prompts = [e.prompt for e in random_examples(np.random.default_rng(1), 5)]
    prompts.append(prompts[-1])
    uniforms, stops = torch.rand(6, 28, generator=torch.Generator().manual_seed(0)), list(range(30))
    sampled = sample_once(policy, prompts, uniforms.to(launch.device()), 1.3, stops, 1.0, 40)
    tokens, logprobs, entropy = (each.cpu() for each in sampled)
    for i, prompt in enumerate(prompts):
        response = texts.until_stop(tokens[i].numpy(), stops)
        n, ids = len(response), torch.tensor([*prompt, *response])
        probs = (lm(ids[None]).logits[0, len(prompt) - 1 : -1] / 1.3).softmax(1).detach()
        assert (probs.cumsum(1) <= uniforms[i, :n, None]).sum(1).tolist() == response.tolist()
        torch.testing.assert_close(logprobs[i, :n], probs[range(n), response].log(), atol=1e-4, rtol=0)
        torch.testing.assert_close(entropy[i, :n], -(probs * probs.log()).sum(1), atol=1e-4, rtol=0)
