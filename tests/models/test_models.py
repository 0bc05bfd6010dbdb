"""Packed log-probs, values, gradients and samples against each model's own forward on one sequence alone."""

import numpy as np
import pytest
import torch
import transformers
from exactness import assert_matches_own_forward, assert_samples_are_own, load, random_examples
from helpers import (
    CPU,
    FAMILIES,
    batches_of,
    load_classifier,
    load_lm,
    make_model,
    metrics,
    run_in_full,
)
from torch.utils._python_dispatch import TorchDispatchMode

import common
from benchmarks.one_turn import sample_once
from fastpath import head
from fastpath.paths import Paths, WithPaths, blocks
from plumbing import models
from plumbing.console import UserError
from plumbing.models import memory
from plumbing.sampling import own_engine

PLAIN = {"bloom", "mpt", "mamba"}


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_gradients_and_samples_are_the_models_own(family, tmp_path, capsys):
    folder = make_model(tmp_path, family, generation=dict(do_sample=True, top_k=1, repetition_penalty=5.0))
    policy, lm = load(folder), load_lm(folder)
    assert policy.packed == policy.own_cache == (family not in PLAIN)
    assert ("plain path" if family in PLAIN else "fast path") in capsys.readouterr().out
    assert_matches_own_forward(policy, lm)
    assert_samples_are_own(policy, lm)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick_cases(0, 5, 8, 9, 14)
def test_every_family_trains_and_samples_in_bf16(family, flags, tmp_path):
    changes = dict(model=make_model(tmp_path / "model", family), max_steps=1, ppo_epochs=1, minibatches=1)
    step = metrics(run_in_full("ppo", **flags("ppo", tmp_path / "out", precision="bf16", **changes)))[1]
    assert step["kl"] == 0 and step["sampler_gap"] < 0.05 and 0 < step["grad_norm"] < float("inf")


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_a_fork_can_differentiate_whole_logits(family, tmp_path):
    folder, ids = make_model(tmp_path, family), torch.arange(9)[None]
    policy, lm = load(folder), load_lm(folder)
    head.Head.of(policy.lm, 0.5).logits(policy.lm.base_model(ids)[0][0]).square().mean().backward()
    (lm(ids).logits / 0.5).square().mean().backward()
    torch.testing.assert_close([p.grad for p in policy.lm.parameters()], [p.grad for p in lm.parameters()])


@pytest.mark.parametrize("family", ["gemma2", "mistral"])
def test_a_window_that_is_never_reached_keeps_the_fast_path(family, tmp_path):
    folder = make_model(tmp_path, family, sliding_window=64)
    policy = load(folder)
    assert policy.packed
    assert_matches_own_forward(policy, load_lm(folder))


def test_a_logit_transform_that_we_have_never_heard_of_is_found(tmp_path, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def capped(self, *args, **kwargs):
        output = forward(self, *args, **kwargs)
        output.logits = 30 * torch.tanh(output.logits / 30)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", capped)
    folder = make_model(tmp_path, initializer_range=0.02)
    policy = load(folder)
    assert not policy.direct_head
    assert_matches_own_forward(policy, load_lm(folder))


@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_the_head_in_many_chunks_gives_the_same(family, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_CHUNK", 257 * 7)
    folder = make_model(tmp_path, family)
    assert_matches_own_forward(load(folder), load_lm(folder))


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_scores_and_values_are_those_of_a_sequence_alone(family, tmp_path):
    folder = make_model(tmp_path, family, classifier=True, num_labels=1)
    scorer, lm = models.load_scorer(models.describe(models.ModelArgs(folder)), 64), load_classifier(folder)
    examples = random_examples(np.random.default_rng(0), 4)
    (batch,) = batches_of(scorer, examples)
    scores, values = scorer(batch)
    sequences = [(examples[i].prompt, each) for i in batch.examples for each in examples[i].continuations]
    for number, (prompt, continuation) in enumerate(sequences):
        ids = torch.tensor([[*prompt, *continuation]])
        torch.testing.assert_close(scores[number], lm(ids).logits[0, 0], atol=1e-5, rtol=0)
        own = lm.score(lm.base_model(ids)[0])[0, len(prompt) - 1 : -1, 0]
        torch.testing.assert_close(values[batch.sequences == number], own, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(30))
def test_the_packer_gives_each_target_once_within_the_budget(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    ranks, budget, packed, sides = rng.integers(1, 5), rng.integers(1, 200), bool(seed % 3), rng.integers(1, 4)
    examples = [
        common.Example(e.prompt, e.continuations, tuple(rng.random(len(c)) < 0.7 for c in e.continuations))
        for e in random_examples(rng, rng.integers(1, 20), sides)
    ]
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: int(ranks))
    model, found, counts = WithPaths(None), {}, set()
    model.paths, model.micro_batch_tokens = Paths("sdpa" if packed else "rows"), budget
    for rank in range(ranks):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        batches = list(common.micro_batches([model], examples))
        counts.add(len(batches))
        for batch in batches:
            assert sum(map(sum, batch.lengths)) <= budget or len(batch.examples) == 1
            ids, positions = batch.input_ids.flatten(), batch.position_ids.flatten()
            owners, ends = batch.examples[batch.sequences // sides], positions[batch.ends[batch.sequences]]
            facts = torch.stack([owners, batch.labels, ids[batch.sources], positions[batch.sources], ends], 1)
            assert found.keys().isdisjoint(batch.tokens.tolist())
            found |= dict(zip(batch.tokens.tolist(), facts.tolist()))
    wanted = []
    for number, e in enumerate(examples):
        for whole, targets in zip((np.concatenate([e.prompt, each]) for each in e.continuations), e.targets):
            places = len(e.prompt) + np.flatnonzero(targets)
            wanted += [[number, whole[at], whole[at - 1], at - 1, len(whole) - 1] for at in places]
    assert found == dict(enumerate(wanted)) and len(counts) == 1


def test_token_frequencies_match_the_tempered_softmax(tmp_path):
    folder = make_model(tmp_path, initializer_range=0.3, generation=dict(do_sample=True, top_k=1))
    prompt, uniforms = np.array([5, 6, 7]), torch.rand(4000, 1, generator=torch.Generator().manual_seed(0))
    tokens, _, _ = sample_once(load(folder), [prompt] * 4000, uniforms, 0.7, [], 1.0, 1000)
    expected = (load_lm(folder)(torch.tensor(prompt)[None]).logits[0, -1] / 0.7).softmax(0)
    assert expected.max() < 0.8
    assert (torch.bincount(tokens[:, 0], minlength=257) / 4000 - expected).abs().max() < 0.025


def test_a_small_cache_samples_the_same_in_smaller_batches(deep_llama, monkeypatch):
    policy, prompts = load(deep_llama), [e.prompt for e in random_examples(np.random.default_rng(0), 9)]
    uniforms = torch.rand(9, 6, generator=torch.Generator().manual_seed(0))
    together = sample_once(policy, prompts, uniforms, 1.0, [], 1.0, 1000)
    sizes, own = [], own_engine._draw_from
    monkeypatch.setattr(own_engine, "_draw_from", lambda *args: sizes.append(len(args[2])) or own(*args))
    torch.testing.assert_close(sample_once(policy, prompts, uniforms, 1.0, [], 4e-5, 10), together)
    assert max(sizes) < 5 and sum(sizes) == 9 * 6


def test_no_tensor_holds_every_positions_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_CHUNK", 150_000 * 8)
    policy = load(make_model(tmp_path, vocab_size=150_000, hidden_size=8, num_attention_heads=2), 300)
    largest, requests = [0], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            largest[0] = max(largest[0], result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    policy.lm.base_model.register_forward_hook(lambda _, inputs, output: requests.append(list(output.keys())))
    (batch,) = batches_of(policy, [common.Example(np.arange(200), (np.arange(40),))] * 2)
    with Watch():
        policy(batch)[0].sum().backward()
    assert largest == [150_000 * 8] and requests == [["last_hidden_state"]]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_is_off_and_checkpointing_really_recomputes(deep_llama, checkpointing):
    policy = load(deep_llama)
    memory.wrap_blocks(policy, memory.MemoryArgs(activation_checkpointing=checkpointing))
    assert not list(memory.move_for_sharding(policy, memory.MemoryArgs(), torch.float32, CPU))
    (batch,) = batches_of(policy, random_examples(np.random.default_rng(0), 2))
    assert torch.equal(policy(batch)[0], policy(batch)[0])
    calls = []
    blocks(policy)[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    policy(batch)[0].sum().backward()
    assert len(calls) == 1 + checkpointing


def test_models_that_cannot_work_are_refused_by_name(tmp_path, flags, judge):
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    bert = make_model(tmp_path / "bert", "bert", **FAMILIES["gpt_neox"])
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote/config.json").write_text('{"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}')
    (tmp_path / "remote/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    headless = make_model(tmp_path / "headless", "gpt_neox", classifier=True)
    reasons = {
        tmp_path / "t5": r"encoder-decoder model \(t5\)",
        bert: r"\(bert\) lets a token see later ones",
        tmp_path / "remote": "--trust-remote-code",
        tmp_path / "absent": "cannot load the model .*absent",
        headless: "has no weights for",
    }
    for model, reason in reasons.items():
        with pytest.raises(UserError, match=reason):
            run_in_full("sft", **flags("sft", tmp_path / "out", model=model))
    assert not (tmp_path / "ran").exists()
