"""--quantize, and a reward's adapter on the policy's base."""

import shutil

import bitsandbytes
import numpy as np
import peft
import pytest
import torch
import transformers
from faults import run_until
from helpers import CPU, assert_same_run, load_lm, make_model, metrics, read_rows, run, weights

import common
from plumbing import export, models, rewards
from plumbing.console import UserError
from plumbing.models import adapters, memory, quantize

SMALL = dict(lora_rank=2, quantize="4bit", lr=1e-2)


def logprobs(name, kind):
    args = models.ModelArgs(str(name), quantize=kind)
    policy = models.load_policy(models.describe(args), 64, frozen=True)
    memory.place_whole(policy, memory.MemoryArgs(), torch.float32, CPU)
    (batch,) = common.micro_batches([policy], [common.Example(np.arange(3), (np.arange(60, 80),))])
    return policy(batch)[0]


@pytest.mark.parametrize(("kind", "bits", "error"), [("4bit", 4.5, 0.12), ("8bit", 8.5, 0.01)])
@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(64, 48), lambda: transformers.Conv1D(48, 64)])
def test_a_quantised_layer_is_small_and_is_its_rounded_weight(kind, bits, error, make):
    wide = make()
    layer = quantize.Quantized(wide, kind, torch.float32, CPU)
    assert 8 * (layer.packed.nbytes + layer.scales.nbytes) == bits * wide.weight.numel()
    assert 0 < (layer.weight - wide.weight).norm() / wide.weight.norm() < error
    wide.weight.data, inputs = layer.weight, torch.randn(2, 5, 64, requires_grad=True)
    ours, theirs = ([y := each(inputs), *torch.autograd.grad(y.square().sum(), inputs)] for each in (layer, wide))
    torch.testing.assert_close(ours, theirs)


def test_four_bits_are_bitsandbytes_own_nf4():
    wide = torch.nn.Linear(64, 48)
    theirs = bitsandbytes.functional.dequantize_nf4(*bitsandbytes.functional.quantize_nf4(wide.weight.data))
    torch.testing.assert_close(quantize.Quantized(wide, "4bit", torch.float32, CPU).weight, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("script", ["sft", "reward", "dpo", "ppo", "grpo"])
@pytest.mark.quick_cases(3)
def test_a_quantised_run_learns_and_resumes_on_two_ranks(script, flags, two_ranks, tmp_path):
    one = run(script, **flags(script, tmp_path / "one", **SMALL))
    assert metrics(one)[-1]["grad_norm"] > 0 and metrics(one)[-1]["eval/loss"] != metrics(one)[0]["eval/loss"]
    levers = dict(activation_checkpointing=True, cpu_offload=True)
    assert two_ranks.call(run_until, 2, script, flags(script, tmp_path / "two", **SMALL, **levers)) == [143, 143]
    assert_same_run(one, run(script, **flags(script, tmp_path / "two", **SMALL)), 1e-3)


@pytest.mark.parametrize(("family", "kind"), [("llama", "4bit"), ("gpt2", "8bit")])
@pytest.mark.quick_cases(0)
def test_every_export_keeps_what_was_learnt_even_when_quantised_again(family, kind, flags, tmp_path):
    def train(model, name, **changes):
        settings = SMALL | dict(model=model, quantize=kind, lr=2e-3) | changes
        return run("sft", **flags("sft", tmp_path / name, **settings))

    first = train(start := make_model(tmp_path / "start", family), "first")
    assert metrics(first)[-1]["eval/loss"] < metrics(first)[0]["eval/loss"]
    second = train(first / "adapter", "second")
    export.save_checkpoint(second / "checkpoints/step-3", tmp_path / "exported")
    for out, others in ((first, []), (second, [tmp_path / "exported"])):
        plain = train(out / "model", f"{out.name}-plain", max_steps=0, lora_rank=0, quantize=None)
        assert metrics(plain)[0]["eval/loss"] == pytest.approx(metrics(out)[-1]["eval/loss"], abs=1e-5)
        learnt = logprobs(out / "model", None)
        assert (learnt - logprobs(start, kind)).abs().max() > 0.01
        for name in (out / "model", out / "adapter", out / "checkpoints/step-3", *others):
            for again in (None, kind):
                torch.testing.assert_close(logprobs(name, again), learnt, atol=1e-4, rtol=0)


def test_bf16_compute_and_the_sampler_take_quantised_weights(flags, llama, tmp_path):
    line = metrics(run("ppo", **flags("ppo", tmp_path / "ppo", precision="bf16", max_steps=1, **SMALL)))[1]
    assert line["kl"] == 0 and line["sampler_gap"] < 0.05 and line["grad_norm"] > 0
    rounded = run("sft", **flags("sft", tmp_path / "rounded", max_steps=0, **SMALL)) / "model"
    options = dict(data=flags("sft", None)["data"], max_new_tokens=8)
    outs = [run("sample", model=llama, out=tmp_path / "a", quantize="4bit", **options)]
    outs += [
        run("sample", model=model, out=tmp_path / name, **options) for name, model in (("b", rounded), ("c", llama))
    ]
    small, same, wide = ([line["completion"] for line in read_rows(out / "samples.jsonl")] for out in outs)
    assert small == same != wide


def test_quantising_needs_lora_and_cannot_start_in_mid_run(flags, tmp_path):
    with pytest.raises(UserError, match="--quantize needs --lora-rank"):
        run("sft", **flags("sft", tmp_path / "out", quantize="8bit"))
    run_until(1, "sft", flags("sft", tmp_path / "out", lora_rank=2))
    with pytest.raises(UserError, match="quantize was None, now 8bit"):
        run("sft", **flags("sft", tmp_path / "out", lora_rank=2, quantize="8bit"))


@pytest.mark.parametrize(
    ("script", "changes"),
    [("ppo", SMALL), ("ppo", dict(critic="separate")), ("grpo", dict(lora_rank=2, from_adapter=True))],
    ids=str,
)
@pytest.mark.quick_cases(0)
def test_a_rewards_adapter_shares_the_base_and_scores_the_same(
    script, changes, flags, llama, two_ranks, tmp_path, monkeypatch, capsys
):
    trained = SMALL | dict(model=llama, quantize=changes.get("quantize"))
    changes = changes | dict(reward=run("reward", **flags("reward", tmp_path / "reward", **trained)) / "adapter")
    if changes.pop("from_adapter", False):
        changes["model"] = run("sft", **flags("sft", tmp_path / "sft", **trained)) / "adapter"
    with monkeypatch.context() as patch:
        patch.setattr(rewards.loading, "with_model", None)
        shared = run(script, **flags(script, tmp_path / "shared", **changes))
    assert "shares the policy's base" in capsys.readouterr().out
    assert_same_run(shared, two_ranks.run(script, **flags(script, tmp_path / "two", **changes)), 2e-3)
    monkeypatch.setattr(rewards.shared_base, "load_if_shared", lambda *_: None)
    assert_same_run(shared, run(script, **flags(script, tmp_path / "apart", **changes)), 2e-3)


def test_an_overlay_survives_a_graph_that_was_compiled_for_another_model():
    host, other = (torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(2))
    overlay = adapters.Overlay(host, [{"0": (torch.ones(1, 4), torch.ones(4, 1))}], torch.float32, CPU)
    call, inputs = torch.compile(lambda model, x: model(x), backend="eager"), torch.ones(4)
    call(other, inputs)
    bare = call(host, inputs)
    with overlay():
        torch.testing.assert_close(call(host, inputs), bare + 4)


def test_an_adapter_on_the_hub_loads_as_a_folder_does_and_on_the_host(flags, tmp_path, monkeypatch):
    out = run("sft", **flags("sft", tmp_path / "out", lora_rank=2, lr=1e-2))
    cached = tmp_path / "hub/models--lab--tuned"
    shutil.copytree(out / "adapter", cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for module in (peft.peft_model, peft.utils.save_and_load):
        monkeypatch.setattr(module, "infer_device", lambda: "cuda")  # peft's default where there is a GPU
    again = run("sft", **flags("sft", tmp_path / "again", model="lab/tuned", max_steps=0))
    torch.testing.assert_close(weights(again), weights(out))
    assert not torch.equal(
        *(load_lm(x).model.layers[0].mlp.up_proj.weight for x in (again / "model", flags("sft", None)["model"]))
    )
