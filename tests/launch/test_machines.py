"""What a machine with a GPU, or several machines, would meet."""

import os

import pytest
import torch
import torch.distributed as dist
from helpers import Ranks, assert_same_run, make_model, run, weights
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from plumbing import launch
from plumbing.console import UserError
from plumbing.launch import ending


def test_a_gpu_that_torch_cannot_use_is_refused_unless_it_is_hidden(monkeypatch):
    monkeypatch.setattr(launch.ranks.glob, "glob", lambda _: ["/dev/nvidia0"])
    assert launch.start(0).type == "cpu" and os.environ["CUDA_VISIBLE_DEVICES"] == ""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="has a GPU, and torch .* cannot use it"):
        launch.start(0)


def test_running_out_of_memory_keeps_torchs_sizes():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB free. If reserved but")
    assert ending.out_of_memory(error).endswith(
        "--batch-size. torch says: Tried to allocate 2 GiB. GPU 0 has 1 GiB free."
    )


class BetweenMachines(TorchDispatchMode):
    """Counts the bytes of FSDP's collectives whose group spans both machines."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d" and any(name in str(function) for name in ("_base_", "allreduce")):
            group = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
            tensors = [x for each in args for x in (each if isinstance(each, list) else [each]) if torch.is_tensor(x)]
            spans = len({rank // 2 for rank in dist.get_process_group_ranks(group)}) > 1
            self.count += spans * max(tensor.nbytes for tensor in tensors)
        return function(*args, **kwargs or {})


def on_two_machines(script, flags):
    with pytest.MonkeyPatch.context() as patch, BetweenMachines() as traffic:
        patch.setenv("LOCAL_WORLD_SIZE", "2")
        run(script, **flags)
    return traffic.count


def test_sharding_within_a_machine_gives_the_same_run_and_checkpoints_for_fewer_bytes(flags, tmp_path):
    def given(out, **changes):
        usual = dict(batch_size=16, micro_batch_tokens=20, max_steps=2, save_every=1, ppo_epochs=1)
        return flags("grpo", tmp_path / out, **usual | changes)

    four, counts = Ranks(tmp_path, 4), {}
    try:
        for way in ("all", "machine"):
            counts[way] = four.call(on_two_machines, "grpo", given(way, shard_over=way))[0]
        four.call(
            on_two_machines, "grpo", given("a", shard_over="machine", start_from=tmp_path / "all/checkpoints/step-1")
        )
    finally:
        four.close()
    run("grpo", **given("b", start_from=tmp_path / "machine/checkpoints/step-1"))
    assert_same_run(tmp_path / "all", tmp_path / "machine")
    for branch in "ab":
        torch.testing.assert_close(weights(tmp_path / branch), weights(tmp_path / "all"), rtol=0, atol=2e-4)
    assert 0 < counts["machine"] < counts["all"] / 10


def test_an_export_keeps_the_layers_that_transformers_does_not_load(flags, tmp_path):
    model, extra = make_model(tmp_path / "model", "qwen3_5_text"), {"mtp.fc.weight": torch.rand(3, 3)}
    save_file(load_file(f"{model}/model.safetensors") | extra, f"{model}/new", {"format": "pt"})
    os.replace(f"{model}/new", f"{model}/model.safetensors")
    exported = weights(run("sft", **flags("sft", tmp_path / "out", model=model, max_steps=1)))
    assert exported.keys() == load_file(f"{model}/model.safetensors").keys()
    assert exported["mtp.fc.weight"].equal(extra["mtp.fc.weight"])


def test_a_bf16_export_keeps_a_routers_bias_in_fp32(flags, tmp_path):
    sizes = dict(hidden_size=32, intermediate_size=32, moe_intermediate_size=16, num_hidden_layers=2, moe_num_experts=4)
    model = make_model(
        tmp_path / "model", "ernie4_5_moe", **sizes, num_attention_heads=4, num_key_value_heads=2, moe_k=2
    )
    exported = weights(run("sft", **flags("sft", tmp_path / "out", model=model, max_steps=1, export_dtype="bf16")))
    assert {x.dtype for name, x in exported.items() if "correction_bias" in name} == {torch.float32}
    assert exported["model.norm.weight"].dtype == torch.bfloat16


def test_a_host_too_small_for_the_export_is_named_before_training(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "sysconf", lambda name, own=os.sysconf: 1 if name == "SC_PHYS_PAGES" else own(name))
    run("sft", **flags("sft", tmp_path, max_steps=0))
    assert "can be exported on a larger machine" in capsys.readouterr().out
