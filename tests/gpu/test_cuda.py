"""The scripts on GPUs, against the CPU's results. `make gpu-check` runs this file."""

import pytest
import torch
from helpers import SCRIPTS, assert_same_run, make_model, metrics, read_rows, run

TOOL = "def tool(completion):\n    return '[ok]'\n"
thorough = pytest.mark.thorough


def all_but_first_thorough(*values):
    return [values[0], *(pytest.param(value, marks=thorough) for value in values[1:])]


def assert_fastest_for_the_card(said, capability):
    flash = " with flash attention" * (capability >= (8, 0))
    assert f": packed batches{flash}\n" in said and f"samples with our engine{flash}, in a CUDA graph" in said


@pytest.mark.parametrize("family", all_but_first_thorough("llama", "gpt2", "qwen3", "mistral", "gemma3_text"))
def test_a_gpu_takes_every_fast_path_that_it_can(family, flags, gpus, tmp_path):
    changes = dict(model=make_model(tmp_path / "model", family), max_new_tokens=24, max_steps=1)
    assert_fastest_for_the_card(gpus.run(1, "ppo", flags("ppo", tmp_path / "out", **changes)), gpus.capability())
    assert metrics(tmp_path / "out")[1]["sampler_gap"] < 0.05


@thorough
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("script", [*SCRIPTS, "grpo"])
def test_fp32_equals_the_cpu(script, ranks, flags, gpus, tmp_path):
    gpus.run(ranks, script, flags(script, tmp_path / "gpu", precision="fp32", micro_batch_tokens=30))
    assert_same_run(tmp_path / "gpu", run(script, **flags(script, tmp_path / "cpu")), 2e-3)


@thorough
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(lora_rank=2),
        dict(lora_rank=2, quantize="8bit"),
        dict(cpu_offload=True, activation_checkpointing=True, critic="separate"),
        dict(compile=True),  # the emulated GPU runs it uncompiled
    ],
    ids=str,
)
def test_ppo_starts_near_zero_kl_and_trains(options, ranks, flags, gpus, tmp_path):
    gpus.run(ranks, "ppo", flags("ppo", tmp_path, lr=1e-2, max_steps=2, **options))
    lines = metrics(tmp_path)
    assert abs(lines[1]["kl"]) < 0.1 and lines[-1]["eval/kl"] != lines[0]["eval/kl"]
    assert all(line["sampler_gap"] < 0.05 for line in lines[1:])


@pytest.mark.parametrize("ranks", all_but_first_thorough(2, 1))
def test_grpo_takes_turns_with_a_tool(ranks, flags, gpus, tmp_path):
    (tmp_path / "my.py").write_text(TOOL)
    turns = dict(environment=f"{tmp_path}/my.py:tool", stop=list("abcdefghijklmnopqrstuvwxyz"), max_turns=3)
    changes = turns | dict(max_new_tokens=24, max_steps=1, ppo_epochs=1, lora_rank=2)
    said = gpus.run(ranks, "grpo", flags("grpo", tmp_path / "out", **changes), ["does not fit --max-new-tokens"])
    assert_fastest_for_the_card(said, gpus.capability(ranks))
    line = metrics(tmp_path / "out")[1]
    assert line["turns"] > 1 and line["sampler_gap"] < 0.05 and line["grad_norm"] > 0


@thorough
@pytest.mark.parametrize("ranks", [1, 2])
def test_sample_py_equals_the_cpu(ranks, flags, llama, deep_llama, judge, gpus, tmp_path):
    given = dict(model=[llama, deep_llama], reference=llama, reward=judge, data=flags("sft", None)["data"])
    given |= dict(samples=2, max_new_tokens=12, precision="fp32")
    gpus.run(ranks, "sample", given | dict(out=tmp_path / "gpu"), ["chosen samples did not end"])
    ours, theirs = (
        read_rows(out / "samples.jsonl") for out in (tmp_path / "gpu", run("sample", **given, out=tmp_path / "cpu"))
    )
    assert [line["completion"] for line in ours] == [line["completion"] for line in theirs]
    torch.testing.assert_close([line["kl"] for line in ours], [line["kl"] for line in theirs], atol=2e-3, rtol=0)


@thorough
def test_a_mixture_of_experts_has_a_graph_only_where_it_copies_no_expert(flags, gpus, tmp_path):
    changes = dict(model=make_model(tmp_path / "model", "qwen3_moe"), max_steps=1)
    has_grouped_kernel = gpus.capability()[0] in (9, 10)
    expected = [] if has_grouped_kernel else ["no CUDA graph"]
    said = gpus.run(1, "grpo", flags("grpo", tmp_path / "out", **changes), expected)
    assert ("in a CUDA graph" in said) == has_grouped_kernel


@thorough
def test_llama_4_trains_with_the_shared_critic(flags, gpus, tmp_path):
    changes = dict(model=make_model(tmp_path / "model", "llama4_text", **LLAMA_4), max_steps=1, precision="fp32")
    said = gpus.run(1, "ppo", flags("ppo", tmp_path / "gpu", **changes), ["takes a slower path"])
    assert "fast path" in said and metrics(tmp_path / "gpu")[1]["value_loss"] > 0
    assert_same_run(tmp_path / "gpu", run("ppo", **flags("ppo", tmp_path / "cpu", **changes)), 2e-3)


LLAMA_4 = dict(hidden_size=32, intermediate_size=16, intermediate_size_mlp=32, num_hidden_layers=2, head_dim=8)
LLAMA_4 |= dict(num_attention_heads=4, num_key_value_heads=2, num_local_experts=2)
