"""The result does not depend on ranks, micro-batches or memory levers."""

import pytest
import torch
from helpers import SCRIPTS, assert_same_run, make_model, metrics, run, weights

VARIANTS = [(script, {}) for script in SCRIPTS] + [("ppo", dict(critic="separate", ppo_epochs=2))]
VARIANTS += [(script, dict(lora_rank=2)) for script in SCRIPTS] + [("dpo", dict(train_top_layers=1))]


@pytest.mark.parametrize(("script", "changes"), VARIANTS, ids=str)
@pytest.mark.quick_cases(0, 4, 6, 7)
def test_two_ranks_and_any_micro_batch_equal_one_process(script, changes, flags, deep_llama, two_ranks, tmp_path):
    changes = changes | dict(model=deep_llama)
    one = run(script, **flags(script, tmp_path / "one", **changes))
    assert metrics(one)[-1]["grad_norm"] > 0 and metrics(one)[-1]["eval/loss"] != metrics(one)[0]["eval/loss"]
    assert_same_run(one, run(script, **flags(script, tmp_path / "small", micro_batch_tokens=1, **changes)))
    assert_same_run(one, two_ranks.run(script, **flags(script, tmp_path / "two", **changes)))
    levers = dict(micro_batch_tokens=40, activation_checkpointing=True, cpu_offload=True)
    assert_same_run(one, two_ranks.run(script, **flags(script, tmp_path / "levers", **levers, **changes)))


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.quick_cases(2, 3)
def test_a_rank_with_no_rows_keeps_in_step_on_the_plain_path(script, flags, two_ranks, tmp_path):
    changes = dict(model=make_model(tmp_path / "model", "bloom"), batch_size=1)
    one = run(script, **flags(script, tmp_path / "one", **changes))
    assert_same_run(one, two_ranks.run(script, **flags(script, tmp_path / "two", **changes)))


def test_ranks_stop_together_on_approximate_kl(flags, two_ranks, tmp_path):
    changes = dict(stop_kl=1e-7, minibatches=4)  # one episode a minibatch, so one rank's own KL is always 0
    one = run("ppo", **flags("ppo", tmp_path / "one", **changes))
    assert [row["updates"] for row in metrics(one)[1:]] == [1, 1, 1]
    assert_same_run(one, two_ranks.run("ppo", **flags("ppo", tmp_path / "two", **changes)))


@pytest.mark.parametrize("changes", [{}, dict(lora_rank=2), dict(train_top_layers=1, critic="separate")], ids=str)
@pytest.mark.quick_cases(1)
def test_bf16_compute_starts_at_zero_kl_and_logs_the_samplers_gap(changes, flags, two_ranks, tmp_path):
    changes = changes | dict(model=make_model(tmp_path / "model", dtype=torch.bfloat16), precision="bf16", max_steps=1)
    for name, runner in (("one", run), ("two", two_ranks.run)):
        first = metrics(runner("ppo", **flags("ppo", tmp_path / name, **changes)))[1]
        assert first["kl"] == 0 and 0 <= first["sampler_gap"] < 0.05 and first["grad_norm"] > 0


def test_tiny_updates_to_a_bf16_checkpoint_are_not_rounded_away(flags, tmp_path):
    start = make_model(tmp_path / "start/model", dtype=torch.bfloat16)
    out = run("sft", **flags("sft", tmp_path / "out", model=start, precision="bf16", lr=1e-6, max_steps=1))
    name = "model.layers.0.mlp.up_proj.weight"
    change = (weights(out)[name] - weights(tmp_path / "start")[name].float()).abs()
    assert change.median() == pytest.approx(1e-6, rel=0.05)
