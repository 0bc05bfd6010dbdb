"""An export that others can use: its source's files, its precision and permissions, and its card."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from helpers import make_model, make_pairs, metrics, run, weights, write_rows

from plumbing import export, redaction
from plumbing.export import card
from plumbing.storage import model_names


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


@pytest.fixture
def old_model(tmp_path):
    """Its files are spelt as transformers 4 wrote them."""
    folder = Path(make_model(tmp_path / "old", dtype=torch.bfloat16))
    config = {key: x for key, x in read(folder, "config.json").items() if key not in ("rope_parameters", "dtype")}
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_theta": 500.0, "torch_dtype": "bfloat16", "own": [1]})
    )
    tokens = {"eos_token": "<eos>", "pad_token": "<eos>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["<eos>"]} | tokens
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text(json.dumps(tokens))
    (folder / "tokenizer.json").write_text(json.dumps(read(folder, "tokenizer.json")))
    return folder


@pytest.mark.parametrize("script", ["sft", "reward"])
def test_an_export_keeps_its_sources_spelling(script, old_model, flags, tmp_path, capsys):
    out = run(script, **flags(script, tmp_path / "out", model=old_model, max_steps=1)) / "model"
    config, source = read(out, "config.json"), read(old_model, "config.json")
    changed = {key for key in config | source if config.get(key) != source.get(key)} - {"use_cache"}
    head = {"architectures", "id2label", "label2id", "pad_token_id", "score_mean", "vocab_size"}
    assert changed == {"dtype", "torch_dtype"} | (head if script == "reward" else set())
    assert config["torch_dtype"] == "float32" and "older transformers" not in capsys.readouterr().out
    assert transformers.AutoConfig.from_pretrained(out).rope_parameters["rope_theta"] == 500
    pad = "<|reward_pad|>" if script == "reward" else "<eos>"
    assert (
        read(out, "tokenizer_config.json").items()
        >= (read(old_model, "tokenizer_config.json") | {"pad_token": pad}).items()
    )
    assert not read(out, "tokenizer_config.json").keys() & {"backend", "extra_special_tokens"}
    assert ((out / "tokenizer.json").read_bytes() == (old_model / "tokenizer.json").read_bytes()) == (script == "sft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (
        tokenizer.pad_token == pad
        and tokenizer.pad_token_id == len(tokenizer) - 1
        and "Human" in tokenizer.chat_template
    )


def test_an_adapter_keeps_a_tokenizer_whose_class_only_the_config_implied(flags, tmp_path, capsys):
    start = Path(make_model(tmp_path / "start", "gpt2"))
    vocabulary = read(start, "tokenizer.json")["model"]["vocab"]
    (start / "vocab.json").write_text(
        json.dumps({k: v for k, v in vocabulary.items() if v < 256} | {"<|endoftext|>": 256})
    )
    (start / "merges.txt").write_text("#version: 0.2\n")
    (start / "tokenizer_config.json").write_text("{}")
    (start / "tokenizer.json").unlink()
    out = run("sft", **flags("sft", tmp_path / "out", model=start, lora_rank=2, max_steps=1)) / "adapter"
    assert "older transformers" not in capsys.readouterr().out and (out / "vocab.json").exists()
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<|endoftext|>"


def test_bf16_is_the_rounded_model_and_files_have_the_usual_permissions(old_model, flags, tmp_path):
    mask = os.umask(0o027)
    try:
        out = run("sft", **flags("sft", tmp_path / "out", model=old_model, lr=1e-4, export_dtype="bf16"))
    finally:
        os.umask(mask)
    assert {path.stat().st_mode & 0o777 for path in (out / "model").iterdir()} == {0o640}
    export.save_checkpoint(out / "checkpoints/step-3", tmp_path / "whole/model")
    assert all(x.equal(weights(tmp_path / "whole")[name].bfloat16()) for name, x in weights(out).items())
    assert transformers.AutoModelForCausalLM.from_pretrained(out / "model").dtype == torch.bfloat16


def test_the_card_names_the_first_base_and_its_licence_and_nothing_of_the_users(flags, llama, tmp_path):
    snapshot = shutil.copytree(llama, tmp_path / "first")
    (snapshot / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: org/base\n---\n")
    given = dict(
        data=write_rows(tmp_path / "<img src=x>.jsonl", make_pairs(4)), system_prompt="s3cr3t", prompt_format="chat"
    )
    first = run("sft", **flags("sft", tmp_path / "sft", model=snapshot, **given))
    out = run("dpo", **flags("dpo", tmp_path / "dpo", model=first / "model", lora_rank=2, **given))
    text = (out / "model/README.md").read_text()
    assert text.replace("transformers", "peft", 1) == (out / "adapter/README.md").read_text()
    stated = huggingface_hub.metadata_load(out / "model/README.md")
    assert (stated["base_model"], stated["license"]) == ("org/base", "apache-2.0")
    assert "DPO" in text and f"eval/loss: {metrics(out)[-1]['eval/loss']:.4g} at step 3" in text
    assert not any(private in text for private in ("s3cr3t", str(tmp_path.parent), "<img"))
    on_hub = model_names.ModelSource("org/tuned@abc", "org/tuned", "abc", snapshot)
    assert card._origin(on_hub) == {"base_model": "org/tuned", "license": "apache-2.0"}


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("judge_api_key", "abc", "REMOVED"),
        ("max_turn_tokens", 8, 8),
        ("api_keys", ["abc"], ["REMOVED"]),
        ("header", ["Authorization=Token abc"], ["Authorization=REMOVED"]),
        ("judge", "https://ann:pw@example.org/v1?sig=abc", "https://example.org/v1"),
        ("template_kwargs", ["api_key=abc", "hf_" + "a" * 30], ["api_key=REMOVED", "REMOVED"]),
    ],
)
def test_what_others_see_of_a_flag(name, value, shown):
    assert redaction.of_settings({name: value}) == {name: shown}
