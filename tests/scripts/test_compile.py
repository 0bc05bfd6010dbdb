"""--compile and --profile."""

import json

import pytest
import torch
from emulated_gpu import flash
from helpers import assert_same_run, make_model, read_rows, run, run_in_full
from torch._dynamo.utils import counters

from fastpath import head
from plumbing.models import probe


def run_compiled(script, flags, varlen=True, runner=run):
    """Traced as usual, but run with no C++ compiler. Returns each graph's operators, and the graph breaks."""
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append({getattr(node.target, "__name__", node.target) for node in graph.graph.nodes})
        numbers = [x for x in inputs if isinstance(x, torch.Tensor) and x.dtype == torch.float64]
        assert not numbers, "a float that the compiler made dynamic would be a host tensor inside a CUDA graph"
        return graph.forward

    torch._dynamo.reset()
    counters.clear()
    head.compiled.cache_clear()
    with pytest.MonkeyPatch.context() as patch, flash.on_the_host():
        patch.setattr(probe, "_has_varlen", lambda _: varlen)
        patch.setattr(probe, "_varlen_obstacle", lambda *_: None)
        patch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend, **options))
        with torch._dynamo.config.patch(fake_tensor_cache_enabled=False):  # with dynamic shapes that cache is slower
            runner(script, **flags, compile=True)
    head.compiled.cache_clear()
    return graphs, list(counters["graph_break"])


@pytest.mark.parametrize(("script", "family", "ranks"), [("ppo", "llama", 1), ("ppo", "gpt2", 2), ("dpo", "llama", 1)])
@pytest.mark.thorough
def test_compiled_runs_are_the_same_with_few_graphs(script, family, ranks, flags, two_ranks, tmp_path):
    changes = dict(
        model=make_model(tmp_path / "model", family), max_steps=6, activation_checkpointing=script == "dpo" or None
    )
    settings = flags(script, tmp_path / "compiled", **changes)
    graphs, breaks = run_compiled(script, settings) if ranks == 1 else two_ranks.call(run_compiled, script, settings)[0]
    assert len(graphs) <= 20 and not breaks
    assert {"cross_entropy", "_varlen_attn"} <= set().union(*graphs)  # the head, and the blocks with their attention
    assert_same_run(tmp_path / "compiled", run(script, **flags(script, tmp_path / "eager", **changes)), 1e-3)


def test_compiled_adapters_pass_the_start_up_check_and_give_the_same_run(flags, deep_llama, tmp_path, capsys):
    changes = dict(model=deep_llama, lora_rank=2, max_steps=2)
    graphs, breaks = run_compiled("grpo", flags("grpo", tmp_path / "compiled", **changes), runner=run_in_full)
    assert len(graphs) <= 20 and not breaks and "slower path" not in capsys.readouterr().out
    assert_same_run(tmp_path / "compiled", run("grpo", **flags("grpo", tmp_path / "eager", **changes)), 1e-3)


@pytest.mark.thorough
def test_without_varlen_attn_a_block_compiles_around_its_attention(flags, tmp_path):
    graphs, _ = run_compiled("ppo", flags("ppo", tmp_path / "compiled", max_steps=6), varlen=False)
    assert 0 < len(graphs) <= 40
    assert_same_run(tmp_path / "compiled", run("ppo", **flags("ppo", tmp_path / "eager", max_steps=6)), 1e-3)


@pytest.mark.parametrize(
    ("script", "phases"),
    [("sft", {"Optimizer.step#AdamW.step"}), ("ppo", {"sample", "reward", "logprobs", "update"})],
)
def test_the_profile_names_a_few_steps_and_their_phases(script, phases, flags, tmp_path):
    out = run(script, **flags(script, tmp_path, max_steps=5, profile=True))
    events = json.loads((out / "profile.json").read_text())["traceEvents"]
    names = {event["name"] for event in events if event.get("cat") == "user_annotation"}
    assert phases <= names and {name for name in names if name.startswith("step ")} == {"step 2", "step 3", "step 4"}
    assert {"tokens_per_second", "peak_memory_gib"} <= read_rows(out / "metrics.jsonl")[1].keys()
