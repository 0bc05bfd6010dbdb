"""An export that others can use: its source's files, its precision and permissions, and its card."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from helpers import make_model, make_pairs, metrics, run, weights, write_rows
from safetensors.torch import load_file

from plumbing import export
from plumbing.export import card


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


def test_bf16_says_what_it_rounds_away_and_files_have_the_usual_permissions(old_model, flags, tmp_path, capsys):
    mask = os.umask(0o027)
    try:
        out = run("sft", **flags("sft", tmp_path / "out", model=old_model, lr=1e-4, export_dtype="bf16"))
    finally:
        os.umask(mask)
    assert {path.stat().st_mode & 0o777 for path in (out / "model").iterdir()} == {0o640}
    export.save_checkpoint(out / "checkpoints/step-3", tmp_path / "whole/model")
    start, whole, rounded = (
        torch.cat([x[name].float().flatten() for name in weights(out)])
        for x in (load_file(old_model / "model.safetensors"), weights(tmp_path / "whole"), weights(out))
    )
    undone, error = (rounded == start)[whole != start].float().mean(), (rounded - whole).norm() / (whole - start).norm()
    assert 0.1 < undone < 0.9 and rounded.equal(whole.bfloat16().float())
    assert re.search(f"rounds {undone:.0%} of the changed .* {error:.0%} of the update", capsys.readouterr().out)
    assert transformers.AutoModelForCausalLM.from_pretrained(out / "model").dtype == torch.bfloat16


def test_the_card_has_the_run_and_no_markup_secret_or_path_of_the_users(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "s3cr3t-value")
    data = write_rows(tmp_path / "<img src=x>.jsonl", make_pairs(4))
    prompt = "Use s3cr3t-value\n```\n# Big\n<script>"
    out = run(
        "dpo",
        **flags("dpo", tmp_path / "out", data=data, system_prompt=prompt, prompt_format="chat", lora_rank=2, beta=0.25),
    )
    text = (out / "model/README.md").read_text()
    assert text.replace("transformers", "peft", 1) == (out / "adapter/README.md").read_text()
    assert not any(private in text for private in ("s3cr3t", str(tmp_path.parent), "base_model"))
    wanted = [
        "DPO",
        "python dpo.py",
        "--beta 0.25",
        "data: .../<img",
        f"eval/loss: {metrics(out)[-1]['eval/loss']:.4g} at step 3",
    ]
    assert all(words in text for words in [*wanted, "torch 2."]) and "--loss" not in text
    outside = [line for line in text.partition("\n---\n")[2].splitlines() if line and not line.startswith("    ")]
    assert len(outside) == 7 and all(re.fullmatch(r"##? [\w -]+", line) for line in outside)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("judge_api_key", "abc", "REMOVED"),
        ("max_turn_tokens", 8, "8"),
        ("model", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M"),
        (
            "reward",
            ["/home/ann/my work/r.py:f", "examples/r.py:f", "~/r.py:f"],
            ".../r.py:f examples/r.py:f .../r.py:f",
        ),
        ("data", ["/Users/ann", "../../home/ann/d.jsonl"], "'~' .../d.jsonl"),
        ("api_keys", ["abc"], "REMOVED"),
        ("header", ["Authorization=Token abc"], "Authorization=REMOVED"),
        ("files", ["a,/srv/ann/b", "x:/mnt/home/ann/c"], "a,.../b x:.../c"),
        ("judge", "https://ann:pw@example.org/v1?sig=abc", "https://example.org/v1"),
        (
            "template_kwargs",
            ["api_key=abc", "file=/scratch/ann/x", "hf_" + "a" * 30],
            "api_key=REMOVED file=.../x REMOVED",
        ),
    ],
)
def test_what_a_card_shows_of_a_flag(name, value, shown):
    assert " ".join(card._words(name, value)[1:]) == shown
