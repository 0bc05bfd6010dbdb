"""Checkpoints as models, --keep-best and --start-from."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from faults import run_until
from helpers import (
    assert_same_line,
    assert_same_run,
    load_lm,
    make_model,
    make_pairs,
    metrics,
    read_rows,
    run,
    weights,
    write_rows,
)
from safetensors.torch import load_file

import sft
from plumbing import export, models, runs
from plumbing.console import UserError
from plumbing.runs.run import StepState
from plumbing.storage import model_names

LEVEL = dict(schedule="constant", warmup_ratio=0)
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def kept(out):
    return sorted(int(path.name[5:]) for path in (out / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        ("sft", {}),
        ("sft", dict(lora_rank=2, chat_template="chat.jinja", prompt_format="chat")),
        ("dpo", dict(model="gpt2", train_top_layers=1)),
        ("reward", dict(model="gpt2")),
        ("reward", dict(model="gpt2", lora_rank=2, lora_alpha=3)),
        ("ppo", dict(critic="separate", lora_rank=2)),
        ("ppo", dict(model="gpt2")),
    ],
)
@pytest.mark.quick_cases(0, 2, 4)
def test_an_exported_checkpoint_is_the_model_of_a_run_that_ended_there(script, changes, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_model("gpt2", "gpt2")
    Path("chat.jinja").write_text(TEMPLATE)
    run(script, **flags(script, "runs/long", save_every=2, **LEVEL | changes))
    short = tmp_path / run(script, **flags(script, "runs/short", max_steps=2, **LEVEL | changes))
    monkeypatch.chdir(tmp_path / "runs")  # the runs' relative paths no longer hold
    export.save_checkpoint(Path("long/checkpoints/step-2"), Path("exported"))
    torch.testing.assert_close(load_file("exported/model.safetensors"), weights(short), rtol=0, atol=1e-7)
    for path in {*(short / "model").iterdir()} - {short / "model/model.safetensors", short / "model/README.md"}:
        ours, theirs = Path("exported", path.name).read_text(), path.read_text()
        if path.name == "config.json" and script == "reward":
            line, ours, theirs = metrics("long")[2], json.loads(ours), json.loads(theirs)
            theirs["score_mean"] = (line["chosen_score"] + line["rejected_score"]) / 2
        assert ours == theirs, path.name
    card = Path("exported/README.md").read_text()
    assert (
        f"loss: {metrics('long')[2]['loss']:.4g} at step 2" in card
        and "step 3" not in card
        and "base_model" not in card
    )
    with pytest.raises(UserError, match="already there"):
        export.save_checkpoint(Path("long/checkpoints/step-3"), Path("exported"))


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.quick_cases(1)
def test_a_checkpoint_serves_wherever_its_model_does(lora_rank, flags, llama, two_ranks, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    policy = two_ranks.run(
        "sft",
        **flags(
            "sft", tmp_path / "sft", lora_rank=lora_rank, chat_template=tmp_path / "chat.jinja", prompt_format="chat"
        ),
    )
    for kind in ("model", "checkpoints/step-3"):
        out, shared = tmp_path / kind[:5], dict(model=policy / kind, lora_rank=lora_rank)
        reward = run("reward", **flags("reward", out / "reward", **shared))
        launch = two_ranks.run if lora_rank else run
        launch("ppo", **flags("ppo", out / "ppo", reward=reward / kind, critic="separate", max_steps=1, **shared))
        run("dpo", **flags("dpo", out / "dpo", chat_template=policy / kind, prompt_format="chat", max_steps=1))
        named = dict(model=out / "ppo" / kind.replace("3", "1"), reference=policy / kind, reward=reward / kind)
        run("sample", **named, data=flags("sft", None)["data"], max_new_tokens=6, out=out / "sample")
    for script in ("reward", "ppo", "dpo"):
        assert_same_run(tmp_path / "model" / script, tmp_path / "check" / script, 1e-5)
    for one, other in zip(*(read_rows(tmp_path / kind / "sample/samples.jsonl") for kind in ("model", "check"))):
        assert_same_line(one, other | {"model": one["model"]})
    if lora_rank:  # its adapter must not depend on a checkpoint, which peft cannot read
        assert model_names.resolve(str(tmp_path / "check/ppo/adapter")).base.name == str(tmp_path / "check/ppo/base")


def test_a_checkpoint_that_cannot_serve_says_why(flags, tmp_path):
    start = make_model(tmp_path / "start")
    policy, reward = (run(name, **flags(name, tmp_path / name, model=start, max_steps=1)) for name in ("sft", "reward"))
    step = "checkpoints/step-1"

    def refused(message, script="dpo", **changes):
        with pytest.raises(UserError, match=message):
            run(script, **flags(script, tmp_path / "out", **changes))

    refused("reward model's checkpoint", model=reward / step)
    refused("no trained score head", "ppo", reward=policy / step)
    refused("needs its run's args.json", model=shutil.copytree(policy / step, tmp_path / "moved"))
    next((reward / step).glob("*.distcp")).write_bytes(b"torn")
    refused("is damaged", "reward", model=reward / step)
    make_model(start, seed=5)
    refused("has changed since", model=policy / step)
    shutil.rmtree(start)
    refused("start has changed since, or is not there", model=policy / step)


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        ("sft", {}),
        ("reward", dict(lora_rank=2)),
        ("dpo", dict(batch_size=1)),  # the first run never meets most rows
        ("dpo", dict(batch_size=2, lora_rank=2)),  # and the second comes round to the first's again
        ("ppo", dict(critic="separate")),
        ("grpo", {}),
    ],
)
@pytest.mark.quick_cases(1, 3, 4)
def test_two_steps_and_a_branch_to_six_are_an_unbroken_six(script, changes, flags, two_ranks, tmp_path):
    def command(out, **more):
        return flags(script, tmp_path / out, **LEVEL | changes | {"max_steps": 6} | more)

    whole, first = run(script, **command("whole")), run(script, **command("first", max_steps=2))
    before = contents(first)
    for branch, tolerance in (
        (run(script, **command("one", start_from=first)), 0),
        (two_ranks.run(script, **command("two", start_from=first / "checkpoints/step-2")), 3e-4),
    ):
        torch.testing.assert_close(metrics(branch), metrics(whole)[3:], rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(weights(branch), weights(whole), rtol=0, atol=tolerance)
        assert (
            json.loads((branch / "args.json").read_text())["settings"]["started from"] == f"{first}/checkpoints/step-2"
        )
    assert contents(first) == before


def test_a_dpo_branch_on_new_pairs_keeps_the_first_reference(flags, llama, tmp_path):
    first = run("dpo", **flags("dpo", tmp_path / "first", loss="simpo", lr=1e-2))
    data = write_rows(tmp_path / "new.jsonl", make_pairs(4, seed=9))
    branch = run("dpo", **flags("dpo", tmp_path / "branch", data=data, start_from=first, max_steps=4))
    untrained = run("dpo", **flags("dpo", tmp_path / "untrained", data=data, max_steps=1))
    (line,), start = metrics(branch), metrics(untrained)[1]
    assert abs(line["chosen_reward"]) > 0.01
    assert line["chosen_reward"] == pytest.approx(0.1 * (line["chosen_logprob"] - start["chosen_logprob"]), abs=1e-4)


def test_a_branch_takes_its_own_flags_and_then_needs_no_source(flags, tmp_path, monkeypatch):
    first = run("ppo", **flags("ppo", tmp_path / "first", max_steps=2))
    changes = dict(start_from=first, max_steps=5, lr=1e-4, kl_coef=0.3, save_every=1, **LEVEL)
    whole = run("ppo", **flags("ppo", tmp_path / "whole", **changes))
    assert (metrics(whole)[0]["lr"], metrics(whole)[0]["kl_coef"]) == pytest.approx((1e-4, 0.3))
    fixed = run("ppo", **flags("ppo", tmp_path / "fixed", start_from=first, kl_target=None, kl_horizon=None))
    assert metrics(fixed)[0]["kl_coef"] == pytest.approx(0.05) != metrics(first)[2]["kl_coef"]

    out = shutil.copytree(whole, tmp_path / "out", ignore=shutil.ignore_patterns("model", "step-5"))
    shutil.rmtree(first)
    with pytest.raises(UserError, match="start_from was"):
        run("ppo", **flags("ppo", out, **changes | {"start_from": whole}))
    assert_same_run(whole, run("ppo", **flags("ppo", out, **changes)), 0)
    assert "step-2" in json.loads((out / "args.json").read_text())["settings"]["started from"]


def test_a_wrong_branch_is_refused_and_nothing_is_written(flags, judge, tmp_path, capsys):
    first = run("ppo", **flags("ppo", tmp_path / "first", max_steps=2))
    before = contents(first)
    for script, changes, message in [
        ("dpo", {}, "script was ppo, now dpo"),
        ("ppo", dict(lora_rank=2), "lora_rank was 0, now 2"),
        ("ppo", dict(model=first / "model"), "needs the --model that it started from"),
        ("ppo", dict(max_steps=2), "is at step 2"),
        ("ppo", dict(start_from=first / "model"), "neither a run's folder"),
        ("ppo", dict(start_from=tmp_path / "absent"), "neither a run's folder"),
        ("ppo", dict(out=first / "inside"), "outside that folder"),
        ("ppo", dict(out=first, start_from=None), f"max_steps was 2, now 3.*--start-from {first}"),
    ]:
        with pytest.raises(UserError, match=message):
            run(script, **flags(script, tmp_path / "out", start_from=first) | changes)
    assert not (tmp_path / "out").exists()
    with pytest.raises(UserError, match="critic was shared, now separate"):
        run("ppo", **flags("ppo", tmp_path / "out", start_from=first, critic="separate"))
    with pytest.raises(SystemExit):
        run("ppo", **flags("ppo", first, max_steps=2))
    assert "--start-from" in capsys.readouterr().out and contents(first) == before


def test_a_branch_passes_over_a_damaged_checkpoint_and_leaves_it(flags, tmp_path, capsys):
    first = run("sft", **flags("sft", tmp_path / "first", save_every=1))
    next((first / "checkpoints/step-3").glob("*.distcp")).write_bytes(b"torn")
    assert [line["step"] for line in metrics(run("sft", **flags("sft", tmp_path / "out", start_from=first)))] == [3]
    assert capsys.readouterr().out.count("step-3 is damaged") == 1 and kept(first) == [2, 3]
    with pytest.raises(UserError, match="step-3 is damaged: name another"):
        run("sft", **flags("sft", tmp_path / "named", start_from=first / "checkpoints/step-3", max_steps=4))
    assert "warning" not in capsys.readouterr().out


@pytest.mark.parametrize(("flag", "best"), [("eval/loss", 2), ("loss:max", 4)])
@pytest.mark.parametrize("stop", [None, 3, 5])
def test_the_best_checkpoint_outlives_newer_ones(flag, best, stop, flags, tmp_path, monkeypatch, capsys):
    losses, steps, end_step = [1.0, 3.0, 2.0, float("nan"), 5.0, 2.0, 4.0], [], runs.Run.end_step

    def scripted(self):
        if self._step_state is StepState.BETWEEN_STEPS:
            return
        self.log({"eval/loss": losses[step := self.step]})
        end_step(self)
        steps.append(step)
        if step == stop and steps.count(step) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(runs.Run, "end_step", scripted)
    monkeypatch.setattr(sft, "evaluate", lambda *_: None)
    command = flags("sft", tmp_path, max_steps=6, keep_best=flag, keep_checkpoints=1, save_every=3)
    if stop:
        with pytest.raises(KeyboardInterrupt):
            run("sft", **command)
    run("sft", **command)
    assert kept(tmp_path) == [best, 6] and (tmp_path / "best").resolve() == tmp_path / f"checkpoints/step-{best}"
    assert json.loads((tmp_path / "best.json").read_text())["value"] == losses[best]
    text = capsys.readouterr().out
    assert f"the best checkpoint is {tmp_path}/checkpoints/step-{best}" in text
    assert ("better before this run" in text) == (best == 2)


def test_the_best_is_a_model_on_two_ranks_too(flags, two_ranks, tmp_path):
    changes = dict(max_steps=5, eval_every=1, keep_checkpoints=1, keep_best="score", lr=1e-2, **LEVEL)
    out = two_ranks.run("ppo", **flags("ppo", tmp_path / "out", **changes))
    best = max(metrics(out)[1:], key=lambda line: line["eval/score"])["step"]
    short = two_ranks.run("ppo", **flags("ppo", tmp_path / "short", **changes | {"max_steps": best}))
    lm, _ = models.load_pretrained(str(out / "best"), False, torch.float32)
    torch.testing.assert_close(lm.state_dict(), load_lm(short / "model").state_dict(), rtol=0, atol=0)


def run_with_a_metric_on_rank_0(flags):
    def evaluate(_, run, *__):
        run.log_evaluation({"loss": losses.pop() if torch.distributed.get_rank() == 0 else 0.0})

    losses = [1.0, 2.0, 3.0, 4.0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sft, "evaluate", evaluate)
        return run("sft", **flags)


def test_rank_0_decides_the_best_where_a_forks_metric_differs_among_ranks(flags, two_ranks, tmp_path):
    settings = flags("sft", tmp_path, keep_best="loss", eval_every=1, save_every=1)
    assert two_ranks.call(run_with_a_metric_on_rank_0, settings) == [tmp_path] * 2
    assert (tmp_path / "best").resolve().name == "step-3"


def test_an_unknown_metric_is_refused_before_training(flags, tmp_path):
    for script, changes, message in [
        ("sft", dict(keep_best="accuracy"), "no eval/accuracy; its names are eval/loss"),
        ("dpo", dict(keep_best="accuracy", eval_data=None, eval_fraction=0), "needs held-out rows"),
    ]:
        with pytest.raises(UserError, match=message):
            run(script, **flags(script, tmp_path / "out", **changes))
    with pytest.raises(UserError, match="no eval/reward/typo"):
        run("ppo", **flags("ppo", tmp_path / "out", keep_best="reward/typo"))
    assert [line["step"] for line in metrics(tmp_path / "out")] == [0]
    first = run("ppo", **flags("ppo", tmp_path / "first", max_steps=1))
    with pytest.raises(UserError, match="no eval/score/2.*Step 2 is saved"):
        run("ppo", **flags("ppo", tmp_path / "out", keep_best="score/2", start_from=first, eval_every=1))
    assert kept(tmp_path / "out") == [2]


def test_a_branch_keeps_its_split_and_warns_of_getting_worse(flags, tmp_path, capsys):
    common = dict(eval_data=None, eval_fraction=0.3, data=write_rows(tmp_path / "pairs.jsonl", make_pairs(30)))
    common["start_from"] = run("sft", **flags("sft", tmp_path / "first", seed=4, **common, max_steps=2))
    with pytest.raises(UserError, match="add --split-seed 4"):
        run("sft", **flags("sft", tmp_path / "other", seed=5, **common))
    run("sft", **flags("sft", tmp_path / "same", seed=5, split_seed=4, keep_best="loss:max", **common))
    text = capsys.readouterr().out
    assert "--split-seed" not in text and "better before this run's first step" in text


def test_frozen_weights_and_a_template_that_changed_are_never_exported(flags, tmp_path, monkeypatch):
    start, template, save = make_model(tmp_path / "start"), tmp_path / "chat.jinja", export.save
    template.write_text(TEMPLATE)
    monkeypatch.setattr(export, "save", lambda *args: make_model(start, seed=5) and save(*args))
    with pytest.raises(UserError, match="has changed since this run began"):
        run(
            "sft",
            **flags("sft", tmp_path / "out", model=start, chat_template=template, prompt_format="chat", lora_rank=2),
        )
    make_model(start)
    template.write_text(TEMPLATE.replace("end", "fin"))
    with pytest.raises(UserError, match="needs the --chat-template"):
        export.save_checkpoint(tmp_path / "out/checkpoints/step-3", tmp_path / "exported")


def test_a_checkpoint_that_its_run_may_yet_remove_is_no_model_to_train_from(flags, tmp_path):
    run_until(1, "sft", flags("sft", tmp_path / "first"))
    with pytest.raises(UserError, match="has not finished.*plumbing.export"):
        run("sft", **flags("sft", tmp_path / "out", model=tmp_path / "first/checkpoints/step-1"))


def test_a_branch_follows_a_source_that_went_on_while_the_data_was_read(flags, tmp_path, monkeypatch):
    first, opened = run("sft", **flags("sft", tmp_path / "first", save_every=1)), runs.Run.open
    newest = (first / "checkpoints/step-3").rename(tmp_path / "not-yet")

    def later(*args):
        newest.rename(first / "checkpoints/step-3")
        shutil.rmtree(first / "checkpoints/step-2")
        return opened(*args)

    monkeypatch.setattr(runs.Run, "open", later)
    branch = run("sft", **flags("sft", tmp_path / "branch", start_from=first, max_steps=4))
    assert [line["step"] for line in metrics(branch)] == [4]


def test_a_branch_on_other_data_never_evaluates_on_a_prompt_that_was_trained_on(flags, tmp_path):
    def rows(name, numbers):
        return write_rows(tmp_path / name, [{"prompt": f"{n}:", "completion": "a" * (n + 1)} for n in numbers])

    def sft_run(name, **changes):
        return run("sft", **flags("sft", tmp_path / name, lr=0, **changes))

    first = sft_run("first", data=rows("a.jsonl", range(4)), eval_data=None, eval_fraction=0, max_steps=1)
    second = sft_run("second", data=rows("b.jsonl", range(4, 8)), start_from=first, max_steps=2)
    later = dict(data=rows("c.jsonl", range(8, 12)), start_from=second, max_steps=3)
    mixed = sft_run("mixed", eval_data=rows("d.jsonl", [0, 5, 20]), **later)
    clean = sft_run("clean", eval_data=rows("e.jsonl", [20]), **later)
    assert metrics(mixed)[-1]["eval/loss"] == metrics(clean)[-1]["eval/loss"]

    drawn = dict(data=rows("f.jsonl", range(8)), eval_data=None, eval_fraction=0.5, start_from=second, max_steps=3)
    with pytest.raises(UserError, match="trained on every held-out prompt"):
        sft_run("drawn", **drawn)
    (second / "trained_prompts.npy").unlink()
    with pytest.raises(UserError, match="kept no record of its prompts.*--eval-data"):
        sft_run("drawn", **drawn)
