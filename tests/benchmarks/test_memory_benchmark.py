"""The memory benchmark's counter, and that its stand-ins still fit the scripts."""

import pytest
import torch
import torch.distributed as dist

from benchmarks import memory as benchmark
from plumbing import launch

VOCABULARY, WIDTH, INNER = 128, 256, 512
PARAMETERS = 2 * VOCABULARY * WIDTH + 4 * WIDTH * WIDTH + 3 * WIDTH * INNER + 3 * WIDTH  # a Llama of one block


@pytest.fixture
def simulate(monkeypatch):
    monkeypatch.setitem(benchmark.MODELS, "tiny", ("llama", (VOCABULARY, WIDTH, INNER, 1, 4), {}))
    dist.destroy_process_group()
    yield lambda script, ranks, flags="", per_rank=2, response=4: benchmark.simulate(
        benchmark.Row(script, "tiny", ranks, flags, per_rank, prompt=4, response=response)
    )
    launch.start(0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_counter_follows_storage(device):
    live, earlier = benchmark.LiveBytes(), torch.zeros(1000, device=device)
    with live.counting():
        earlier.add_(1)
        a = torch.zeros(100, device=device)
        view = a.mul_(2)[:10]
        assert live.now == 400
        b = a.double()
        del a
        assert live.now == 1200  # the view keeps all of a
        del view
        assert (live.now, live.peak) == (800, 1200)
        b.untyped_storage().resize_(0)  # as FSDP does
        assert live.now == 0
        b.untyped_storage().resize_(1600)
        del b
        assert (live.now, live.peak) == (0, 1600)


def test_the_counter_sees_what_autograd_keeps():
    live, x = benchmark.LiveBytes(), torch.ones(100, requires_grad=True)
    with live.counting():
        loss = x.exp().sum()
        assert live.now == 400 + 4  # exp's result, and the loss
        loss.backward()
        del loss
        assert live.now == 400  # x.grad


@pytest.mark.parametrize("ranks", [1, 4])
def test_full_training_holds_16_bytes_a_parameter_over_the_ranks(simulate, ranks):
    weights, peak = simulate("sft", ranks)
    assert weights == pytest.approx(4 * PARAMETERS / ranks, rel=0.01)
    # Weight, gradient and Adam's two moments, plus at most a gathered bf16 weight and gradient and FSDP's fp32 buffers.
    assert 16 * PARAMETERS / ranks < peak < (16 / ranks + 8) * PARAMETERS


@pytest.mark.parametrize("script", ["reward", "dpo"])
def test_lora_on_one_rank_holds_one_bf16_copy(simulate, script):
    pytest.importorskip("peft")
    weights, peak = simulate(script, 1, "--lora-rank 1 --activation-checkpointing", per_rank=1)
    assert 1.9 * PARAMETERS < weights < peak < 3 * PARAMETERS


def test_training_the_top_layer_on_one_rank_never_gathers_all_the_frozen_ones(simulate, monkeypatch):
    monkeypatch.setitem(benchmark.MODELS, "tiny", ("llama", (VOCABULARY, WIDTH, INNER, 40, 4), {}))
    weights, peak = simulate("sft", 1, "--train-top-layers 1 --activation-checkpointing", per_rank=1)
    assert peak < 1.6 * weights


def test_ppo_counts_every_model(simulate):
    flags = "--reward tiny --critic separate"
    weights, peak = simulate("ppo", 4, flags, per_rank=1, response=12)
    headless = PARAMETERS - VOCABULARY * WIDTH
    assert weights == pytest.approx((4 + 2) * (PARAMETERS + headless) / 4, rel=0.01)  # two train, two are frozen
    assert peak > weights + 12 * (PARAMETERS + headless) / 4


def test_grpo_counts_the_policy_and_its_reference(simulate):
    weights, peak = simulate("grpo", 4, benchmark._GROUPS, per_rank=1)
    assert weights == pytest.approx((4 + 2) * PARAMETERS / 4, rel=0.01) and peak > weights + 12 * PARAMETERS / 4
