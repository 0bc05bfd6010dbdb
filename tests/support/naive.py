"""A rollout made by hand, and its gradient from one sequence at a time."""

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, load_lm

import common
from plumbing import launch, models

WIDTH, GROUP, TEMPERATURE = 8, 3, 0.7


def load(script, llama, flags):
    """The script's models, with the policy moved away from the reference, and plain copies of both."""
    words = f"--model {llama} --data - --reward {ROOT}/examples/calculator.py:correct --micro-batch-tokens 20 {flags}"
    words += f" --max-new-tokens {WIDTH} --max-grad-norm 1e9 --temperature {TEMPERATURE}"
    args = launch.fill(launch.parse(script.Args, words.split()), missing_eos_penalty=1, kl_coef=0.05, lr=0)
    nets, plain = script.load_models(args, models.load_tokenizer(args.weights), 64, CPU), load_lm(llama)
    for ours, theirs in zip(nets.policy.lm.parameters(), plain.parameters()):
        theirs.data = ours.data.add_(0.05 * torch.randn_like(ours)).clone()
    return args, nets, plain, load_lm(llama).requires_grad_(False)


def distribution(lm, prompt, response):
    ids = torch.tensor([[*prompt, *response]])
    return (lm(ids).logits[0, len(prompt) - 1 : -1] / TEMPERATURE).log_softmax(1)


def make_episodes(plain, reference):
    """Two groups, with gaps. One episode has no score, and the log-probs of the rollout are off, so that clips act."""
    rng, episodes = np.random.default_rng(0), []
    for number, (size, score) in enumerate(zip([8, 3, 7, 1, 6, 5], [1.0, 0.0, 0.5, 2.0, None, -1.0])):
        prompt, response = np.arange(3) + number // GROUP, rng.integers(200, size=size)
        sampled = ~np.isin(np.arange(size), [2, 3] if size > 5 else []) & (score is not None)
        new, start = (distribution(lm, prompt, response) for lm in (plain, reference))
        picked = [each[range(size), response][sampled] for each in (new, start)]
        old = picked[0].detach() + torch.tensor(rng.uniform(-0.4, 0.4, sampled.sum()), dtype=torch.float32)
        kl = {"k3": (picked[1] - picked[0]).exp() - (picked[1] - picked[0]) - 1, "k1": torch.zeros(sampled.sum())}
        kl["full"] = (new.exp() * (new - start)).sum(1)[sampled]
        fields = dict(prompt=prompt, response=response, sampled=sampled, score=score, finished=size < 7)
        importance = torch.tensor(rng.uniform(0.5, 2, sampled.sum()), dtype=torch.float32)
        episodes.append(fields | dict(new=picked[0], start=picked[1], old=old, kl=kl, importance=importance))
    return episodes


def padded(episodes, name=None):
    rows = torch.zeros(len(episodes), WIDTH)
    for row, episode in zip(rows, episodes):
        row[np.flatnonzero(episode["sampled"])] = episode[name] if name else 1.0
    return rows


def rollout_fields(episodes, size):
    groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
    parts = [[tuple(e[name] for e in group) for name in ("response", "sampled")] for group in groups]
    return dict(
        examples=[common.Example(group[0]["prompt"], *part) for group, part in zip(groups, parts)],
        completions=[],
        mask=padded(episodes),
        logprobs=padded(episodes, "old"),
        reference_logprobs=padded(episodes, "start"),
        scores=torch.tensor([e["score"] or 0 for e in episodes]),
        finished=torch.tensor([float(e["finished"]) for e in episodes]),
        lines=[{"score": e["score"]} for e in episodes],
    )


def assert_same_gradients(step, nets, plain, loss):
    optimizer, seen = torch.optim.AdamW(nets.policy.parameters(), 0.0, fused=True), []
    optimizer.register_step_pre_hook(lambda *_: seen.extend(p.grad.clone() for p in nets.policy.lm.parameters()))
    assert step(optimizer)["loss"].item() == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    loss.backward()
    torch.testing.assert_close(seen, [p.grad for p in plain.parameters()], rtol=1e-3, atol=1e-5)
    assert max(gradient.abs().max() for gradient in seen) > 1e-3
