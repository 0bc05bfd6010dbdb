"""The scripts on real GPUs, against the CPU's results. These skip without one."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SCRIPTS, argv, assert_same_run, make_model, metrics, run

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
if os.environ["TESTS_CUDA_DEVICES"] != "all":
    ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = os.environ["TESTS_CUDA_DEVICES"]


@pytest.fixture(scope="module")
def on_gpus():
    count = 0
    if torch.backends.cuda.is_built():
        command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        count = int(subprocess.check_output(command, env=ENVIRONMENT))

    def launch(ranks, script, flags):
        if count < ranks:
            pytest.skip(f"needs {ranks} GPUs")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]
        subprocess.run([*torchrun, f"{script}.py", *argv(flags)], cwd=ROOT, env=ENVIRONMENT, check=True, timeout=900)
        return flags["out"]

    return launch


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "mistral", "gemma3_text"])
def test_a_gpu_with_bf16_takes_every_fast_path(family, flags, on_gpus, tmp_path, capfd):
    model = make_model(tmp_path / "model", family)
    out = on_gpus(1, "ppo", flags("ppo", tmp_path / "out", model=model, max_new_tokens=40))
    said = capfd.readouterr().out
    if "no native bf16" in said:
        pytest.skip("needs a GPU with bf16")
    assert "slower path" not in said and "(varlen_attn)" in said and "ragged KV cache in a CUDA graph" in said
    assert metrics(out)[1]["sampler_gap"] < 0.05


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("script", SCRIPTS)
def test_fp32_equals_the_cpu(script, ranks, flags, on_gpus, tmp_path):
    gpu = on_gpus(ranks, script, flags(script, tmp_path / "gpu", precision="fp32"))
    assert_same_run(gpu, run(script, **flags(script, tmp_path / "cpu")), 2e-3)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "levers",
    [
        {},
        dict(lora_rank=2),
        dict(cpu_offload=True, activation_checkpointing=True, critic="separate"),
        dict(compile=True),
    ],
    ids=str,
)
def test_bf16_ppo_starts_near_zero_kl_and_trains(levers, ranks, flags, on_gpus, tmp_path):
    lines = metrics(on_gpus(ranks, "ppo", flags("ppo", tmp_path, **levers)))
    assert abs(lines[1]["kl"]) < 0.1 and lines[1]["sampler_gap"] < 0.05 and lines[-1]["eval/kl"] != lines[0]["eval/kl"]
