"""Mixtures of experts: the balancing loss, adapters on fused experts, and routers' biases."""

import peft
import pytest
import torch
from gpus import heard, on_exact_gpu
from helpers import assert_same_run, load_lm, make_model, make_tokenizer, metrics, run, watch, weights, write_rows
from safetensors.torch import load_file, save_file

from plumbing import models
from plumbing.console import UserError
from plumbing.models import probe

TEXTS = ["abc", "a longer text", "middling"]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", router_aux_loss_coef=0.5)


def own_grad_norm(folder, coefficient):
    """Of transformers' own losses, on the whole batch in one pass."""
    lm = load_lm(folder)
    inputs = make_tokenizer()([text + "<eos>" for text in TEXTS], padding=True, return_tensors="pt")
    lm.router_aux_loss_coef = coefficient
    labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    lm(inputs["input_ids"], inputs["attention_mask"], labels=labels, output_router_logits=True).loss.backward()
    return float(torch.nn.utils.get_total_norm([x.grad for x in lm.parameters()]))


def test_the_balancing_loss_is_transformers_own_over_the_global_batch(mixture, flags, two_ranks, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])

    def grad_norm(name, runner=run, **changes):
        given = flags("sft", tmp_path / name, model=mixture, data=data, batch_size=3, max_steps=1, **changes)
        return metrics(runner("sft", **given))[1]["grad_norm"]

    wanted, without = own_grad_norm(mixture, 0.5), own_grad_norm(mixture, 0)
    assert abs(wanted / without - 1) > 1e-2
    assert grad_norm("off", no_balance_experts=True) == pytest.approx(without, rel=1e-4)
    split = dict(micro_batch_tokens=1, activation_checkpointing=True)  # one rank's last batch is empty
    assert grad_norm("two", two_ranks.run, **split) == pytest.approx(wanted, rel=1e-4)
    monkeypatch.setattr(probe, "_unknown_window", lambda *_: "a test says so")
    assert grad_norm("padded") == pytest.approx(wanted, rel=1e-4)


def test_a_family_to_which_transformers_gives_no_balancing_loss_gets_none(flags, tmp_path):
    given = dict(model=make_model(tmp_path / "model", "llama4_text", router_aux_loss_coef=0.5), max_steps=1)
    off = run("sft", **flags("sft", tmp_path / "off", no_balance_experts=True, **given))
    assert_same_run(off, run("sft", **flags("sft", tmp_path / "on", **given)), 0)


def test_adapters_on_fused_experts_train_alike_on_two_ranks_and_reach_every_export(mixture, flags, two_ranks, tmp_path):
    changes = dict(model=mixture, lora_rank=2, lora_experts=True, max_steps=2, ppo_epochs=1, lr=1e-2)
    out = run("grpo", **flags("grpo", tmp_path / "one", **changes))
    assert metrics(out)[1]["kl"] == pytest.approx(0, abs=1e-4) and metrics(out)[2]["sampler_gap"] < 1e-4
    assert_same_run(
        out, two_ranks.run("grpo", **flags("grpo", tmp_path / "two", activation_checkpointing=True, **changes)), 1e-3
    )
    exported, start = load_lm(out / "model"), load_lm(mixture)
    fused = [name for name, x in exported.named_parameters() if x.dim() == 3]
    assert len(fused) == 4 and not any(exported.get_parameter(name).equal(start.get_parameter(name)) for name in fused)
    ids = torch.arange(9)[None]
    others = [models.load_pretrained(str(out / x), False, torch.float32)[0] for x in ("adapter", "checkpoints/step-2")]
    for other in (*others, peft.PeftModel.from_pretrained(start, out / "adapter")):
        torch.testing.assert_close(other(input_ids=ids).logits, exported(ids).logits, atol=1e-4, rtol=0)


def test_a_flag_for_experts_is_refused_without_them(flags, tmp_path):
    with pytest.raises(UserError, match="--lora-experts does nothing"):
        run("sft", **flags("sft", tmp_path, lora_rank=2, lora_experts=True))


@pytest.mark.thorough
def test_a_gpu_samples_from_a_merged_copy_of_the_experts(mixture, flags, tmp_path, monkeypatch):
    changes = dict(model=mixture, lora_rank=2, lora_experts=True, max_steps=2, ppo_epochs=1, lr=1e-2, precision="fp32")
    copies = watch(monkeypatch, models.adapters, "merged_copy")
    with on_exact_gpu():
        assert "samples with our engine" in heard("grpo", flags("grpo", tmp_path / "gpu", **changes))
    assert any(hasattr(layer, "parameter_name") for layer, _ in copies)
    assert_same_run(tmp_path / "gpu", run("grpo", **flags("grpo", tmp_path / "cpu", **changes)), 1e-3)


def test_a_routers_bias_is_exact_in_bf16_training_and_in_a_bf16_export(flags, tmp_path, monkeypatch):
    sizes = dict(hidden_size=32, intermediate_size=32, moe_intermediate_size=16, num_hidden_layers=2, moe_num_experts=4)
    make_model(tmp_path / "model", "ernie4_5_moe", **sizes, num_attention_heads=4, num_key_value_heads=2, moe_k=2)
    stored = load_file(file := tmp_path / "model/model.safetensors")
    (name,) = (name for name in stored if "correction_bias" in name)
    stored[name] = 8 + torch.arange(4)[None] / 1000  # bf16 would make them equal
    save_file(stored, file, {"format": "pt"})
    seen = []

    def note(module, _):
        seen.extend(x.clone() for x in [getattr(module, "e_score_correction_bias", None)] if x is not None)

    changes = dict(model=tmp_path / "model", max_steps=1, precision="bf16", export_dtype="bf16")
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        exported = weights(run("sft", **flags("sft", tmp_path / "out", **changes)))
    assert seen and all(x.equal(stored[name]) for x in [*seen, exported[name]])
    assert exported["model.norm.weight"].dtype == torch.bfloat16
