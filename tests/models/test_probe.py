"""The start-up check: it keeps what is right at any precision, and finds each planted fault and says so."""

import contextlib
import dataclasses
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from emulated_gpu.graphs import CUDAGraph
from exactness import assert_matches_own_forward, assert_samples_are_own, load, placed
from gpus import heard, on_emulated, on_exact_gpu, warnings_in
from helpers import assert_same_run, load_lm, make_model, metrics, run, run_in_full

from fastpath import attention, segments
from fastpath.head import Head
from fastpath.paths import Paths
from plumbing import models
from plumbing.console import UserError
from plumbing.models import adapters, trials
from plumbing.rollouts import collecting
from plumbing.sampling import kv_cache, own_engine, scheduler

FAST = Paths("varlen", "chunks", "ragged", graph=True)


def chosen(policy):
    """A model that is packed on a GPU must also have its norms and rotations fused."""
    assert policy.paths.fused_norms == policy.paths.fused_rotations == policy.packed
    return dataclasses.replace(policy.paths, cache_width=None, fused_norms=False, fused_rotations=False)


def around(owner, name, wrapper):
    """A fault: `wrapper` gets the right function, then its arguments."""
    right = getattr(owner, name)
    return lambda: mock.patch.object(owner, name, lambda *args, **options: wrapper(right, *args, **options))


def unsupported(*_, **__):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


def one_segment(right, layer, q, k, v, q_bounds, k_bounds, longest):
    return right(layer, q, k, v, q_bounds[[0, -1]], k_bounds[[0, -1]], len(k))


def no_gradient_to_keys(right, layer, q, k, *rest):
    return right(layer, q, k.detach(), *rest)


def wider_window(right, layer, *rest):
    return right(dataclasses.replace(layer, window=layer.window and layer.window + 1), *rest)


def one_key_short(right, layer, q, k, v, bounds, longest):
    return right(layer, q, k, v, (*bounds[:2], (bounds[2] - 1).clamp(min=1)), longest)


def position_behind(right, self, lm, step, *rest):
    return right(self, lm, step and dataclasses.replace(step, positions=(step.positions - 1).clamp(min=0)), *rest)


def reads_on_the_host(right, self, lm, step, *rest):
    if step:
        int(step.tokens[0])
    return right(self, lm, step, *rest)


def moves_nothing(right, self):
    return right(self)[0], []


def keeps_what_it_evicts(right, self):
    before = {number: row.cached for number, row in self._requests.items()}
    plan = right(self)
    for row in self._requests.values():
        row.stale = getattr(row, "stale", 0) or (0 if row.slots else before[row.number])
        row.cached, row.stale = (row.stale, 0) if row.slots and row.stale else (row.cached, row.stale)
    return plan


def forgets_earlier_turns(right, queries, keys, device):
    return right(queries, [places[-count:] for count, places in zip(queries, keys)], device)


NO_VARLEN = "no flash attention", Paths("sdpa", "chunks", "even", graph=True)
NO_RAGGED = "no sampling by our engine with flash", dataclasses.replace(FAST, sampler="even")
NO_CACHE = "no sampling by our engine, ", Paths("varlen", "chunks", "padded")
NO_GRAPH = "no CUDA graph", dataclasses.replace(FAST, graph=False)
NO_HEAD = "no logits in chunks", Paths(sampler="padded")
FAULTS = {
    "kernel raises": (around(attention.Layer, "varlen", unsupported), *NO_VARLEN),
    "segments run together": (around(attention.Layer, "varlen", one_segment), *NO_VARLEN),
    "backward pass": (around(attention.Layer, "varlen", no_gradient_to_keys), *NO_VARLEN),
    "window off by one": (around(attention.Layer, "varlen", wider_window), *NO_VARLEN),
    "all kernels": (
        around(segments.Segments, "attend", lambda right, *args: right(*args).roll(1, 1)),
        "no packed batches",
        Paths("rows", "chunks", "padded"),
    ),
    "head's logits": (around(Head, "logits", lambda right, *args: right(*args) * 1.1), *NO_HEAD),
    "cache length": (around(attention.Layer, "varlen_step", one_key_short), *NO_RAGGED),
    "decoding window": (around(attention.Layer, "varlen_step", wider_window), *NO_RAGGED),
    "positions": (around(kv_cache.KVCache, "forward", position_behind), *NO_CACHE),
    "moved rows": (around(scheduler.Scheduler, "plan", moves_nothing), *NO_CACHE),
    "evicted rows": (around(scheduler.Scheduler, "plan", keeps_what_it_evicts), *NO_CACHE),
    "extended rows": (around(segments.Segments, "over", forgets_earlier_turns), *NO_CACHE),
    "draw": (around(own_engine, "_draw_from", lambda right, *args: right(*args[:2], 1 - args[2], args[3])), *NO_CACHE),
    "replay does nothing": (around(CUDAGraph, "replay", lambda *_: None), *NO_GRAPH),
    "host read in a graph": (around(kv_cache.KVCache, "forward", reads_on_the_host), *NO_GRAPH),
}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("mistral"), "mistral")


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_left_off_with_its_reason(name, precision, windowed, capsys):
    fault, warning, wanted = FAULTS[name]
    with on_exact_gpu(), fault():
        policy = load(windowed, precision=precision)
        assert chosen(policy) == wanted
        if precision == "fp32":  # what is left is right
            assert_matches_own_forward(policy, load_lm(windowed))
            assert_samples_are_own(policy, load_lm(windowed))
    lines = capsys.readouterr().out.splitlines()
    warnings, (line, last) = warnings_in("\n".join(lines)), [each for each in lines if not each.startswith("warning")]
    assert all(each.startswith("warning: ") and ", because " in each for each in warnings)
    assert any(warning in each for each in warnings)
    assert line.startswith("fast path" if policy.packed else "plain path") and ("engine" in last) == policy.own_cache


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("gain", [1, 30, 1000])
def test_a_right_model_keeps_the_fast_path_however_confident(gain, precision, tmp_path, capsys):
    lm = load_lm(make_model(tmp_path, "gpt2"))
    lm.transformer.ln_f.weight.data *= gain
    lm.save_pretrained(tmp_path)
    with on_exact_gpu():
        assert chosen(load(str(tmp_path), precision=precision)) == FAST
        name = torch.cuda.get_device_name()
    assert capsys.readouterr().out == (
        f"fast path for {tmp_path}, on {name} in {precision}: packed batches with flash attention\n"
        f"{tmp_path} samples with our engine with flash attention, in a CUDA graph\n"
    )


def test_it_runs_once_for_each_distinct_model(flags, llama, tmp_path, capsys):
    reward = run_in_full("reward", **flags("reward", tmp_path / "reward", max_steps=1)) / "model"
    capsys.readouterr()
    run_in_full("ppo", **flags("ppo", tmp_path / "ppo", reward=reward, critic="separate", max_steps=0))
    lines = [line for line in capsys.readouterr().out.splitlines() if " path for " in line]
    assert [line.partition(", on the CPU in fp32: ")[0] for line in lines] == [
        f"fast path for {name}" for name in (llama, reward)
    ]


def test_a_gpu_without_bf16_computes_in_fp32_and_says_so(llama, capsys):
    with on_emulated(capability=(7, 5)):
        assert (
            models.ModelArgs(llama).dtype == torch.float32 and load(llama, precision="auto").paths.attention == "sdpa"
        )
    said = capsys.readouterr().out
    assert "warning: this GPU has no native bf16" in said and "flash attention, because it needs bf16" in said


def test_a_model_that_cannot_compute_in_bf16_is_refused_whatever_the_errors_words(llama):
    with mock.patch.object(trials.TrunkTrial, "_run", side_effect=RuntimeError("expected scalar type Float")):
        with pytest.raises(UserError, match="add --precision fp32"):
            load(llama, precision="bf16")
        with pytest.raises(RuntimeError, match="scalar type"):
            load(llama)


def test_running_out_of_memory_is_not_taken_for_a_reason_to_go_slower(llama):
    with (
        mock.patch.object(trials, "check_head", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        load(llama)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["segments run together", "window off by one", "cache length"])
def test_a_planted_fault_shows_under_quantising_too(name, windowed):
    (fault, _, wanted), args = FAULTS[name], models.ModelArgs(windowed, lora_rank=2, quantize="8bit")
    with on_exact_gpu(), fault():
        assert chosen(placed(models.load_policy(models.describe(args), 64))) == wanted


def half_merged(right, layer):
    with mock.patch.dict(layer.scaling, default=layer.scaling["default"] / 2):
        return right(layer)


def run_with_a_late_fault(name, flags):
    """On the last rank alone."""
    fault = around(adapters, "merged_copy", half_merged) if name == "merging" else FAULTS[name][0]
    with on_exact_gpu(), fault() if dist.get_rank() == dist.get_world_size() - 1 else contextlib.nullcontext():
        return heard("grpo", flags)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "ranks", "words"),
    [
        ("segments run together", 1, "no flash attention"),
        ("backward pass", 2, "no flash attention"),
        ("cache length", 1, "no sampling by our engine with flash"),
        ("cache length", 2, "no sampling by our engine with flash"),
        ("merging", 1, "no sampling by our engine, "),
    ],
)
def test_a_fault_that_shows_only_as_the_model_will_run_is_left_off(name, ranks, words, flags, two_ranks, tmp_path):
    changes = dict(lora_rank=2, precision="fp32", max_steps=1)
    given = (name, flags("grpo", tmp_path / "gpu", **changes))
    said = run_with_a_late_fault(*given) if ranks == 1 else two_ranks.call(run_with_a_late_fault, *given)[0]
    assert any(words in line for line in warnings_in(said))
    assert_same_run(tmp_path / "gpu", run("grpo", **flags("grpo", tmp_path / "cpu", **changes)))


def test_a_compiler_that_computes_something_else_is_refused(flags, tmp_path, monkeypatch):
    is_eager = []

    @contextlib.contextmanager
    def uncompiled():
        is_eager.append(True)
        yield
        is_eager.pop()

    monkeypatch.setattr(trials, "uncompiled", uncompiled)
    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda *a, **k: f(*a, **k) + (0 if is_eager else 0.1))
    with pytest.raises(UserError, match="leave out --compile"):
        run_in_full("sft", **flags("sft", tmp_path, compile=True))


@pytest.mark.parametrize(("script", "epochs"), [("ppo", 1), ("grpo", 1), ("grpo", 2)])
def test_a_sampler_that_drifts_gives_a_warning_and_one_far_out_stops_the_run(script, epochs, flags, tmp_path, capsys):
    flags = functools.partial(flags, ppo_epochs=epochs)

    def drifting(right, *args):
        rollout = right(*args)
        rollout.sampler_logprobs -= [0, 0, 0.01, 1][args[4].step]
        return rollout

    with (
        around(collecting, "collect", drifting)(),
        pytest.raises(UserError, match="step 3: sampler_gap is 1 .*Step 2 is saved"),
    ):
        run(script, **flags(script, tmp_path))
    assert [line[:36] for line in warnings_in(capsys.readouterr().out)] == ["warning: step 2: sampler_gap is 0.01"]
    assert len(metrics(run(script, **flags(script, tmp_path)))) == 4


def test_sdpa_stays_off_cudnn():
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def run_with_a_fault_on_rank_1(script, flags):
    with FAULTS["all kernels"][0]() if dist.get_rank() else contextlib.nullcontext():
        return run_in_full(script, **flags)


def test_ranks_that_choose_differently_do_not_hang(flags, two_ranks, tmp_path):
    two_ranks.call(run_with_a_fault_on_rank_1, "ppo", flags("ppo", tmp_path / "two", max_steps=1))
    assert_same_run(tmp_path / "two", run_in_full("ppo", **flags("ppo", tmp_path / "one", max_steps=1)))
