"""Families that mix attention with convolutions or a recurrent state, on the fast path."""

import contextlib
import itertools
import sys
import types

import numpy as np
import pytest
import torch
from exactness import assert_matches_own_forward, assert_samples_are_own, load
from gpus import heard, on_exact_gpu
from helpers import HYBRIDS, assert_same_run, load_lm, make_model, metrics, run, watch
from own_code import STOP, write
from transformers.models.lfm2 import modeling_lfm2
from transformers.models.qwen3_5 import modeling_qwen3_5

import common
from benchmarks.one_turn import sample_once
from fastpath import attention, recurrent
from fastpath.paths import Paths
from plumbing.models import probe
from plumbing.sampling import Workload, cache_size, check, kv_cache, own_engine


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("family", HYBRIDS)
def test_gradients_and_samples_are_the_models_own(family, on_gpu, tmp_path, capsys):
    rng, folder = np.random.default_rng(0), make_model(tmp_path, family)
    lengths = [(20, 9, 1, 70), (20, 3, 0, 2), (1, 1), (1, 2, 2), (7, 1, 1), (9, 50)]
    examples = [
        common.Example(rng.integers(256, size=p), tuple(rng.integers(256, size=n) for n in c)) for p, *c in lengths
    ]
    with on_exact_gpu() if on_gpu else contextlib.nullcontext():
        policy, lm = load(folder), load_lm(folder)
        assert policy.packed and policy.own_cache and policy.paths.state_bytes and policy.paths.graph == on_gpu
        assert_matches_own_forward(policy, lm, examples=examples, max_tokens=1000)
        assert_samples_are_own(policy, lm)
    assert ("without their kernels: pip install causal-conv1d" in capsys.readouterr().out) == on_gpu


def with_turns(flags, folder, family, out, **changes):
    file = write(
        folder, "def tool(completion): return '[ok]'\ndef score(completions): return list(map(len, completions))"
    )
    given = dict(environment=f"{file}:tool", reward=f"{file}:score", stop=STOP, max_new_tokens=40, max_steps=2)
    model = folder / "model" if (folder / "model").exists() else make_model(folder / "model", family)
    return flags("grpo", folder / out, model=model, batch_size=8, group_size=4, ppo_epochs=1, **given | changes)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
@pytest.mark.quick_cases(0)
def test_a_run_is_the_plain_paths_with_evictions_lora_checkpointing_and_two_ranks(family, flags, two_ranks, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "choose_paths", lambda *_: "")
        patch.setattr(check, "choose_engine", lambda policy, *_: policy.take(Paths(sampler="padded")) or "")
        plain = run("grpo", **with_turns(flags, tmp_path, family, "plain", lora_rank=2))
    tight = dict(lora_rank=2, activation_checkpointing=True, cache_gib=4e-5)
    assert_same_run(plain, two_ranks.run("grpo", **with_turns(flags, tmp_path, family, "fast", **tight)))
    assert metrics(plain)[1]["turns"] > 2 and metrics(plain)[1]["grad_norm"] > 0


@pytest.mark.parametrize("cadence", [1, 8])
def test_each_token_goes_through_the_model_once_to_sample_and_once_to_train(cadence, flags, tmp_path, monkeypatch):
    given = with_turns(flags, tmp_path, "qwen3_5_text", "out", max_steps=1, eval_data=None, eval_fraction=0)
    monkeypatch.setattr(own_engine, "steps_between_checks", lambda _: cadence)
    passes, choose = watch(monkeypatch, attention, "trunk"), check.choose_engine
    monkeypatch.setattr(check, "choose_engine", lambda *given: (choose(*given), passes.clear())[0])  # the last check
    line = metrics(run("grpo", **given))[1]
    sampled = sum(ids.numel() for _, ids, _, layout, _ in passes if isinstance(layout, kv_cache.KVCache))
    trained = sum(ids.numel() for _, ids, _, _, hidden in passes if hidden.requires_grad)
    assert 0.9 < sampled / line["tokens"] <= 1.05 and 0.5 < trained / line["tokens"] <= 1


def run_on_the_gpu(flags):
    with on_exact_gpu():
        return heard("grpo", flags | {"precision": "fp32"})


@pytest.mark.thorough
def test_a_run_in_a_graph_is_the_cpus(flags, tmp_path):
    said = run_on_the_gpu(with_turns(flags, tmp_path, "qwen3_5_text", "gpu", stop=None))
    assert "in a CUDA graph" in said and not torch.cuda.is_available()
    assert_same_run(tmp_path / "gpu", run("grpo", **with_turns(flags, tmp_path, "qwen3_5_text", "cpu", stop=None)))


def with_packed_rows(reference):
    """A stand-in for flash-linear-attention's kernel, with the arguments that it documents."""

    def kernel(*inputs, g, beta, initial_state, cu_seqlens=None, **options):
        if cu_seqlens is None:
            return reference(*inputs, g=g, beta=beta, initial_state=initial_state, **options)
        bounds, results = cu_seqlens.tolist(), []
        assert len(g) == 1 and bounds[-1] == g.shape[1]
        assert initial_state is None or len(initial_state) == len(bounds) - 1
        for number, (start, end) in enumerate(itertools.pairwise(bounds)):
            *own, own_g, own_beta = (x[:, start:end] for x in (*inputs, g, beta))
            before = None if initial_state is None else initial_state[number : number + 1]
            results.append(reference(*own, g=own_g, beta=own_beta, initial_state=before, **options))
        outputs, states = zip(*results)
        return torch.cat(outputs, 1), torch.cat(states)

    return kernel


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
@pytest.mark.quick_cases(0)
def test_a_kernel_that_takes_packed_rows_is_called_twice_to_train_and_once_to_read_prompts(
    family, tmp_path, monkeypatch
):
    kernel = with_packed_rows(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    monkeypatch.setitem(sys.modules, "fla", types.ModuleType("fla"))
    rng, folder = np.random.default_rng(0), make_model(tmp_path, family)
    lengths = [(20, 9, 1, 70), (9, 3, 0, 2), (1, 1), (1, 2, 2), (7, 1, 1), (9, 50)]
    examples = [
        common.Example(rng.integers(256, size=p), tuple(rng.integers(256, size=n) for n in c)) for p, *c in lengths
    ]
    with on_exact_gpu():
        policy, lm = load(folder), load_lm(folder)
        assert policy.paths.packed_mixers and policy.paths.graph
        calls = watch(monkeypatch, recurrent.Mixer, "__call__")
        assert_matches_own_forward(policy, lm, examples=examples, max_tokens=1000)
        assert len(calls) == 2
        calls.clear()
        prompts = [rng.integers(256, size=length) for length in range(2, 12)]
        sample_once(policy, prompts, torch.zeros(10, 2, device="cuda"), 1.0, [], 1.0, 1000)
        assert [cache.is_recording_past(0) for _, _, cache, *_ in calls].count(True) == 1
        assert_samples_are_own(policy, lm)


def test_a_decode_step_takes_the_convolutions_kernel_for_one_token(tmp_path, monkeypatch):
    policy = load(make_model(tmp_path, "lfm2"))
    calls = []
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        kernel = getattr(modeling_lfm2, name)
        monkeypatch.setattr(modeling_lfm2, name, lambda *x, n=name, k=kernel, **y: calls.append(n) or k(*x, **y))
    sample_once(policy, [np.arange(5)], torch.zeros(1, 3), 1.0, [], 1.0, 1000)
    assert calls == ["causal_conv1d_fn"] + 3 * ["causal_conv1d_update"]


def test_a_kernel_package_that_cannot_be_imported_is_named_with_its_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "causal_conv1d.py").write_text("raise ImportError('undefined symbol: _ZN3c104cuda')")
    monkeypatch.syspath_prepend(tmp_path)
    probe._warn_of_missing_kernels(load_lm(make_model(tmp_path / "model", "lfm2")), "it")
    said = capsys.readouterr().out
    assert "importing causal_conv1d fails" in said and "undefined symbol" in said and "pip install" not in said


def test_large_states_leave_their_rows_slots_to_grow_into(monkeypatch):
    """A 9B hybrid's sizes. Had the states taken the memory, each row would have 64 tokens to grow into."""
    monkeypatch.setattr(cache_size, "costs", lambda _: (2**15, 90 * 2**20))
    policy = types.SimpleNamespace(paths=Paths(sampler="ragged"))
    capacity = cache_size.capacity(policy, Workload(np.full(512, 300), np.full(512, 4096)), 20 * 2**30)
    assert 300 + 2048 <= capacity.slots / capacity.batch_size < 300 + 2100
