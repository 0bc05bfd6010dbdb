"""Each script's first loss and gradient against a naive loop over unbatched transformers forwards."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import (
    EOS,
    argv,
    load_classifier,
    load_lm,
    make_model,
    make_pairs,
    make_tokenizer,
    metrics,
    own_logprobs,
    run,
    weights,
    write_rows,
)

import sft
from plumbing import launch, models
from plumbing.data.order import Order

TOKENIZER = make_tokenizer()


def side(row, name):
    return TOKENIZER.encode(row["prompt"]), TOKENIZER.encode(row[name]) + [EOS]


def assert_first_step(out, model, loss):
    loss.backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
    first = metrics(out)[1]
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_sft_takes_the_step_of_a_naive_loop(flags, llama, tmp_path):
    out = run("sft", **flags("sft", tmp_path, batch_size=7, max_steps=1, micro_batch_tokens=50, weight_decay=0.1))
    lm = load_lm(llama)
    assert_first_step(out, lm, -torch.cat([own_logprobs(lm, *side(row, "chosen")) for row in make_pairs(7)]).mean())
    torch.nn.utils.clip_grad_norm_(lm.parameters(), 1.0)
    torch.optim.AdamW(lm.parameters(), 1e-3, weight_decay=0.1).step()
    torch.testing.assert_close(weights(out), {k: p.data for k, p in lm.named_parameters()}, atol=5e-5, rtol=0)


def test_reward_loss_uses_each_pairs_margin(flags, judge, tmp_path):
    rows = [row | margin for row, margin in zip(make_pairs(3), ({"margin": 0.2}, {}, {"margin": 2}))]
    out = run("reward", **flags("reward", tmp_path / "out", data=write_rows(tmp_path / "d.jsonl", rows), max_steps=1))
    model = load_classifier(judge)
    scores = [
        [model(torch.tensor([sum(side(row, s), [])])).logits[0, 0] for s in ("chosen", "rejected")] for row in rows
    ]
    assert_first_step(out, model, sum(torch.log1p((r - c + m).exp()) for (c, r), m in zip(scores, (0.2, 0, 2))) / 3)
    assert metrics(out)[1]["accuracy"] == pytest.approx(np.mean([bool(c > r) for c, r in scores]))


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "hinge", "simpo"])
def test_dpo_losses_and_gradients_are_the_papers(loss, flags, llama, tmp_path, capsys):
    smoothing = 0.1 if loss in ("sigmoid", "simpo") else 0
    changes = dict(loss=loss, beta=0.3, label_smoothing=smoothing, nll_coef=0.2, batch_size=7, schedule="constant")
    before = run("dpo", **flags("dpo", tmp_path / "one", max_steps=1, **changes))
    second = metrics(run("dpo", **flags("dpo", tmp_path / "two", max_steps=2, **changes)))[2]
    assert "slower path" not in capsys.readouterr().out  # the start-up check would hide a fault in packing
    policy, reference, total = load_lm(before / "model"), load_lm(llama).requires_grad_(False), 0
    for row in make_pairs(7):
        (c, r), (c0, r0) = (
            [own_logprobs(lm, *side(row, s)) for s in ("chosen", "rejected")] for lm in (policy, reference)
        )
        h = 0.3 * ((c - c0).sum() - (r - r0).sum()) if loss != "simpo" else 0.3 * (c.mean() - r.mean()) - 0.5
        by_name = {"ipo": ((c - c0).mean() - (r - r0).mean() - 1 / 0.6) ** 2, "hinge": (1 - h).clamp(min=0)}
        total += (by_name.get(loss, 0.9 * F.softplus(-h) + 0.1 * F.softplus(h)) - 0.2 * c.mean()) / 7
    total.backward()
    norm = torch.cat([p.grad.flatten() for p in policy.parameters()]).norm()
    assert (second["loss"], second["grad_norm"]) == pytest.approx((total.item(), norm.item()), rel=2e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("script", ["reward", "dpo"])
def test_pair_losses_start_at_ln_2_with_ties_wrong_and_then_fall(script, lora_rank, flags, llama, tmp_path):
    data = write_rows(tmp_path / "one.jsonl", make_pairs(1))
    constant = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    torch.nn.init.zeros_(constant.score.weight)
    for part in (constant, make_tokenizer()):
        part.save_pretrained(tmp_path / "constant")
    model = tmp_path / "constant" if script == "reward" else llama
    changes = dict(model=model, data=data, eval_data=None, max_steps=6, lora_rank=lora_rank)
    lines = metrics(run(script, **flags(script, tmp_path / "out", **changes)))
    assert lines[1]["loss"] == pytest.approx(math.log(2)) and lines[1]["accuracy"] == 0
    assert lines[6]["loss"] < 0.68 and lines[6]["accuracy"] == 1


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_new_reward_head_is_the_papers_normal_and_depends_only_on_the_seed(lora_rank, flags, two_ranks, tmp_path):
    model = make_model(tmp_path / "wide", hidden_size=256)

    def head(launcher, name, seed):
        out = launcher("reward", **flags("reward", tmp_path / name, model=model, lr=0, seed=seed, lora_rank=lora_rank))
        return load_classifier(out / "model").score.weight

    first = head(run, "one", 0)
    assert first.std().item() == pytest.approx(257**-0.5, rel=0.15)
    assert torch.equal(first, head(two_ranks.run, "two", 0)) and not torch.equal(first, head(run, "other", 1))


def test_a_critic_made_from_the_policy_starts_at_zero(llama):
    assert not models.load_scorer(models.describe(models.ModelArgs(llama)), 64).lm.score.weight.any()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("linear", [1, 2, 2, 1.5, 1, 0.5]), ("cosine", [1, 2, 2, 1.7071, 1, 0.2929]), ("constant", [1, 2, 2, 2, 2, 2])],
)
def test_schedules(schedule, rates, flags):
    args = launch.parse(sft.Args, argv(flags("sft", "out", lr=2, warmup_ratio=0.34, schedule=schedule)))
    assert [sft.learning_rate(args, step, 6) for step in range(1, 7)] == pytest.approx(rates, abs=1e-4)


def test_every_row_counts_once_an_epoch(flags, llama, tmp_path):
    for order, sizes in ((Order(7, 4, 0), [4, 3, 4, 3]), (Order(7, 4, 0, fill=True), [4, 4, 4, 4])):
        batches = [order.rows(step) for step in range(1, 5)]
        first, second = np.concatenate(batches)[:14].reshape(2, 7).tolist()
        assert (
            list(map(len, batches)) == sizes and sorted(first) == sorted(second) == list(range(7)) and first != second
        )
    lines = metrics(run("sft", **flags("sft", tmp_path, max_steps=None, lr=0)))
    assert sum(line["tokens"] for line in lines[1:]) == sum(len(sum(side(r, "chosen"), [])) for r in make_pairs(7))
    assert lines[0]["eval/loss"] == lines[2]["eval/loss"]


def test_training_the_top_layer_leaves_the_rest(flags, deep_llama, tmp_path):
    trained = weights(run("sft", **flags("sft", tmp_path, model=deep_llama, train_top_layers=1)))
    changed = {name: not torch.equal(trained[name], p) for name, p in load_lm(deep_llama).named_parameters()}
    assert changed == {name: ".layers.1." in name for name in changed}


@pytest.mark.parametrize("script", ["sft", "reward", "dpo"])
def test_an_evaluation_in_several_batches_is_the_next_steps_measure_of_the_same_rows(script, flags, overlap, tmp_path):
    rows = [row | {"margin": n / 4} for n, row in enumerate(make_pairs(7))]
    data = write_rows(tmp_path / "d.jsonl", rows if script == "reward" else make_pairs(7))
    changes = dict(data=data, eval_data=data, schedule="constant")
    first = run(script, **flags(script, tmp_path / "first", batch_size=3, max_steps=1, **changes))
    second = run(script, **flags(script, tmp_path / "second", batch_size=7, max_steps=2, start_from=first, **changes))
    evaluated, trained = metrics(first)[-1], metrics(second)[-1]
    names = [name for name in trained if f"eval/{name}" in evaluated]
    assert "loss" in names and [evaluated[f"eval/{n}"] for n in names] == pytest.approx(
        [trained[n] for n in names], abs=1e-4
    )
