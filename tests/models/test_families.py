"""Checkpoints as they are published: vision towers, state-space layers, experts, RoPE scaling, odd files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from exactness import assert_matches_own_forward, load
from helpers import EOS, FAMILIES, assert_same_run, load_lm, make_model, make_tokenizer, metrics, run, weights
from safetensors.torch import load_file, save_file

import common
from plumbing import models
from plumbing.console import UserError
from plumbing.models import families
from plumbing.storage import checkpoints
from plumbing.storage.model_names import ModelSource

TEXT = FAMILIES["qwen3"] | dict(vocab_size=260, eos_token_id=EOS, pad_token_id=0, initializer_range=0.1)
TOWER = dict(
    hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
)  # larger than the text's
LINEAR = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
MULTIMODAL = {
    "gemma3": (TEXT, TOWER | dict(image_size=16, patch_size=8), dict(mm_tokens_per_image=4)),
    "gemma4": (
        TEXT | dict(vocab_size_per_layer_input=260, hidden_size_per_layer_input=8, global_head_dim=8),
        TOWER | dict(num_key_value_heads=2, head_dim=32, patch_size=4, position_embedding_size=8),
        {},
    ),
    "qwen3_5": (
        TEXT | LINEAR | dict(layer_types=["linear_attention", "full_attention"]),
        dict(depth=2, hidden_size=64, intermediate_size=256, num_heads=2, out_hidden_size=32, patch_size=4),
        {},
    ),
    "mistral3": (TEXT | dict(model_type="mistral"), TOWER | dict(head_dim=32, image_size=16, patch_size=8), {}),
}


def make_multimodal(folder, family):
    text, vision, others = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(family, text_config=dict(text), vision_config=dict(vision), **others)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 16}')
    return folder


@pytest.mark.parametrize("family", MULTIMODAL)
@pytest.mark.parametrize("changes", [dict(weight_decay=0.1), dict(lora_rank=2)], ids=str)
@pytest.mark.quick_cases(0, 3, 5, 6)
def test_the_text_part_trains_and_the_export_is_the_whole_source(family, changes, flags, tmp_path):
    start = make_multimodal(tmp_path / "start/model", family)
    out = run("sft", **flags("sft", tmp_path / "out", model=start, **changes))
    before, after = weights(tmp_path / "start"), weights(out)
    assert before.keys() == after.keys() and (out / "model/preprocessor_config.json").read_text() == '{"size": 16}'
    moved = [name for name in before if not torch.equal(before[name], after[name])]
    assert moved and all("language_model" in name or "lm_head" in name for name in moved)
    classes = [json.loads((folder / "config.json").read_text())["architectures"] for folder in (start, out / "model")]
    assert classes[0] == classes[1]
    for name in ("model", "adapter")[: 1 + ("lora_rank" in changes)]:
        again = run("sft", **flags("sft", tmp_path / name, model=out / name, max_steps=0))
        assert metrics(again)[0]["eval/loss"] == pytest.approx(metrics(out)[-1]["eval/loss"], abs=1e-5)


@pytest.mark.parametrize("family", MULTIMODAL)
@pytest.mark.quick_cases(0)
def test_a_multimodal_checkpoint_is_a_reward_model_and_a_policy(family, flags, two_ranks, tmp_path):
    start = make_multimodal(tmp_path / "start", family)
    reward = run("reward", **flags("reward", tmp_path / "reward", model=start, max_steps=1))
    changes = dict(model=start, reward=reward / "model", max_steps=1, max_new_tokens=4, ppo_epochs=1)
    line = metrics(two_ranks.run("ppo", **flags("ppo", tmp_path / "ppo", **changes)))[1]
    assert line["grad_norm"] > 0 and line["sampler_gap"] < 1e-3


def test_a_family_with_no_trunk_of_its_own_is_refused_as_a_reward_model(tmp_path):
    transformers.Llama4Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="no llama4 without its LM head"):
        models.load_pretrained(str(tmp_path), True, torch.float32)


def test_a_damaged_base_is_named_and_not_its_adapter(flags, tmp_path):
    base = make_model(tmp_path / "base")
    out = run("sft", **flags("sft", tmp_path / "out", model=base, lora_rank=2, max_steps=0))
    Path(base, "model.safetensors").write_bytes(b"torn")
    with pytest.raises(UserError, match=f"cannot load the model {base};"):
        models.load_pretrained(str(out / "adapter"), False, torch.float32)


def test_qwen_loads_alike_under_the_names_of_its_text_class_and_of_the_whole(flags, tmp_path, capsys):
    start, small = make_multimodal(tmp_path / "start", "qwen3_5"), dict(lora_rank=2, quantize="8bit", max_steps=1)
    sft = run("sft", **flags("sft", tmp_path / "sft", model=start, **small))
    names = (sft / "model", sft / "adapter", sft / "checkpoints/step-1")
    trunks = [
        models.load_weights(models.resolve(str(name)), True, torch.float32, num_labels=1).lm.model for name in names
    ]
    for trunk in trunks[1:]:
        torch.testing.assert_close(trunk.state_dict(), trunks[0].state_dict())
    reward = run("reward", **flags("reward", tmp_path / "reward", model=sft / "model", **small))
    changes = dict(model=sft / "model", reward=reward / "adapter", max_new_tokens=3, ppo_epochs=1)
    shared = run("ppo", **flags("ppo", tmp_path / "shared", **changes | small))
    assert "shares the policy's base" in capsys.readouterr().out
    apart = run("ppo", **flags("ppo", tmp_path / "apart", **changes | small | dict(reward=reward / "model")))
    assert metrics(shared)[1]["score"] == pytest.approx(metrics(apart)[1]["score"], abs=1e-4)


def test_a_checkpoint_that_holds_an_untrained_tower_still_resumes(flags, tmp_path, monkeypatch):
    settings = flags("sft", tmp_path / "first", model=make_multimodal(tmp_path / "start", "gemma3"), save_every=1)
    with monkeypatch.context() as patch:
        patch.setattr(families, "freeze_all_but_text", lambda _: None)
        step = run("sft", **settings) / "checkpoints/step-2"
    assert any("vision_tower" in key for key in checkpoints.shapes(step))
    branch = run("sft", **settings | dict(out=tmp_path / "branch", start_from=step))
    torch.testing.assert_close(weights(branch), weights(tmp_path / "first"))


HYBRID = dict(mamba_d_ssm=32, mamba_n_heads=4, mamba_d_head=8, mamba_d_state=4, mamba_chunk_size=8)


@pytest.mark.parametrize(
    ("family", "config", "with_adapter", "without"),
    [
        ("mamba", {}, "mixer.in_proj", "mixer.out_proj"),
        ("falcon_h1", FAMILIES["qwen3"] | HYBRID, "self_attn.q_proj", "mamba.out_proj"),
        ("qwen3_moe", {}, "self_attn.q_proj", "mlp.experts.gate_up_proj"),
        ("llama4_text", {}, "self_attn.q_proj", "feed_forward.router"),
        ("phimoe", {}, "self_attn.q_proj", "mlp.router"),
    ],
)
def test_lora_says_which_layers_it_reaches(family, config, with_adapter, without, flags, tmp_path, capsys):
    out = run("sft", **flags("sft", tmp_path / "out", model=make_model(tmp_path / "lm", family, **config), lora_rank=2))
    said = capsys.readouterr().out.splitlines()
    assert any(line.startswith("LoRA adapters are on") and with_adapter in line for line in said)
    assert any(line.startswith("warning: these get no adapter") and without in line for line in said)
    saved = load_file(out / "adapter/adapter_model.safetensors")
    assert all(tensor.any() for tensor in saved.values())  # lora_B starts at 0, so each has had a gradient


def edit(folder, name, **changes):
    path = Path(folder, name)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("odd", [dict(length_penalty=2.0), dict(temperature=0.6, top_p=0.9)])
def test_generation_settings_that_transformers_would_not_save_are_kept(odd, flags, tmp_path):
    edit(
        start := make_model(tmp_path / "start"),
        "generation_config.json",
        repetition_penalty=1.1,
        pad_token_id=-1,
        **odd,
    )
    out = run("sft", **flags("sft", tmp_path / "out", model=start, max_steps=1))
    saved = json.loads((out / "model/generation_config.json").read_text())
    assert saved["repetition_penalty"] == 1.1 and EOS in saved["eos_token_id"] and saved.items() >= odd.items()
    assert "pad_token_id" not in saved
    assert load_lm(out / "model").generation_config.to_dict().items() >= odd.items()


def test_what_would_stop_the_export_stops_the_start(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaConfig, "save_pretrained", lambda *_, **__: int("x"))
    with pytest.raises(UserError, match="could not be exported after training"):
        run("sft", **flags("sft", tmp_path))
    assert not (tmp_path / "metrics.jsonl").exists()


ORIGINAL = dict(factor=4.0, original_max_position_embeddings=8)
SCALINGS = {
    "linear": (8, dict(factor=4.0)),
    "dynamic": (8, dict(factor=4.0)),
    "yarn": (8, ORIGINAL),
    "llama3": (32, ORIGINAL | dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "longrope": (32, ORIGINAL | dict(short_factor=[1.0] * 4, long_factor=[3.0] * 4)),
}


@pytest.mark.parametrize("kind", SCALINGS)
def test_scaled_rope_gives_the_scaled_length_and_each_sequence_its_own_result(kind, tmp_path):
    stated, rope = SCALINGS[kind]
    rope = rope | dict(rope_type=kind, rope_theta=100.0)
    folder = make_model(tmp_path, max_position_embeddings=stated, rope_parameters=rope)
    assert models.fit_length(models.resolve(folder), models.ModelArgs(folder), 100) == 32
    examples = [
        common.Example(np.arange(2), (np.arange(n), np.arange(n + 3))) for n in (2, 9, 25)
    ]  # rising, for dynamic
    policy = load(folder, 32)
    assert_matches_own_forward(policy, load_lm(folder), examples=examples, max_tokens=500)
    assert policy.packed == (kind not in ("dynamic", "longrope")) and load(folder, 8).packed


def test_fp8_is_dequantised_and_other_quantised_checkpoints_are_refused_by_name(flags, tmp_path, monkeypatch):
    start, expected = make_model(tmp_path / "start/model"), weights(tmp_path / "start")
    stored = dict(expected)
    for name in (name for name in expected if name.endswith("proj.weight")):
        stored[name] = (expected[name] * 64).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([size // 16 for size in stored[name].shape], 1 / 64)
        expected[name] = stored[name].float() / 64
    save_file(stored, Path(start, "model.safetensors"), {"format": "pt"})
    edit(start, "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    out = run("sft", **flags("sft", tmp_path / "out", model=start, max_steps=0))
    torch.testing.assert_close(weights(out), expected)
    assert "quantization_config" not in (out / "model/config.json").read_text()
    families.dequantize_on_load(config := models.load_config(models.resolve(start)), start)
    assert config.quantization_config["dequantize"]  # on a CPU transformers would do it unasked
    edit(start, "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(UserError, match="quantised with gptq"):
        run("sft", **flags("sft", tmp_path / "gptq", model=start))


class Routed(torch.nn.Module):
    """A module for each expert, which runs only if it gets a token. Most get none."""

    def __init__(self, config):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(32, 32, bias=False) for _ in range(32))

    def forward(self, hidden):
        choices, outputs = hidden.argmax(-1), torch.zeros_like(hidden)
        for number in choices.unique().tolist():
            outputs[choices == number] = self.experts[number](hidden[choices == number])
        return outputs


def run_routed(folder, flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.models.llama.modeling_llama, "LlamaMLP", Routed)
        return run("sft", **flags | dict(model=folder if folder.exists() else make_model(folder)))


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.quick_cases(0)
def test_two_ranks_equal_one_where_an_expert_gets_no_token(lora_rank, flags, two_ranks, tmp_path):
    one, two = (flags("sft", tmp_path / name, lora_rank=lora_rank, batch_size=2) for name in ("one", "two"))
    run_routed(tmp_path / "lm", one)
    assert two_ranks.call(run_routed, tmp_path / "lm", two) == [two["out"]] * 2
    assert_same_run(one["out"], two["out"])


def test_putting_the_text_part_back_makes_no_second_copy_of_it_in_fp32(tmp_path, monkeypatch):
    start = make_multimodal(tmp_path / "start", "qwen3_5")
    source = transformers.AutoModelForImageTextToText.from_pretrained(start, dtype=torch.bfloat16)
    source.save_pretrained(tmp_path / "start")
    text, loaded, load = models.load_pretrained(str(start), False, torch.float32)[0], [], ModelSource.load

    def noted(*args, **options):
        result = load(*args, **options)
        loaded.extend({weight.dtype for weight in result.parameters()} if hasattr(result, "parameters") else [])
        return result

    monkeypatch.setattr(ModelSource, "load", noted)
    whole = families.as_its_source(text, models.resolve(str(start)), False)
    assert loaded == [torch.bfloat16]
    assert whole.lm_head.weight.data_ptr() == text.lm_head.weight.data_ptr()
    torch.testing.assert_close(whole.state_dict(), source.float().state_dict(), rtol=0, atol=0)
