"""What a release stored still opens, and the same flags still give its numbers. tests/stored/record.py made both."""

import hashlib
import importlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, argv, assert_same_line, metrics, read_rows, weights, write_rows

from plumbing import disk, export, launch, models, plot
from plumbing.console import UserError

STORED = ROOT / "tests/stored"
NUMBERS = json.loads((STORED / "numbers.json").read_text())
RUNS = {"cb98424": "sft dpo ppo grpo", "992f7d2": "sft reward grpo", "08c9a8b": "sft reward dpo ppo grpo"}
each_run = pytest.mark.parametrize(("commit", "name"), [(c, name) for c in RUNS for name in RUNS[c].split()])


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    shutil.unpack_archive(STORED / "inputs.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def stored(commit, name):
    """A run's folder, and the command that made it."""
    shutil.unpack_archive(STORED / f"{commit}.tar.xz", filter="data")
    script, words = json.loads(Path("runs/commands.json").read_text())[name]
    return Path("runs", name), [script, *words, *["--save-every", "2"] * (script != "sample")]


def unfinished(run):
    """Takes the run back to its last checkpoint. Returns a copy of it as it was."""
    whole = shutil.copytree(run, run.with_name("whole"), symlinks=True)
    for folder in ("model", "adapter", "base"):
        shutil.rmtree(run / folder, ignore_errors=True)
    return whole


def run(script, *words):
    module = importlib.import_module(script)
    module.main(launch.parse(module.Args, list(map(str, words))))


def assert_as_released(out, released):
    """Later versions may add metrics and fields, and must keep those that there were."""
    for ours, theirs in zip(metrics(out), metrics(released), strict=True):
        torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, rtol=2e-4, atol=2e-4)
    torch.testing.assert_close(weights(out), weights(released), rtol=0, atol=2e-4)
    if (released / "samples.jsonl").exists():
        for ours, theirs in zip(*(read_rows(each / "samples.jsonl") for each in (out, released)), strict=True):
            assert_same_line(ours, theirs)


@pytest.mark.parametrize("name", NUMBERS)
def test_the_same_flags_give_the_same_numbers(name):
    run(*NUMBERS[name]["command"].split(), "--out", "out")
    summary = Path("out/summary.json")
    lines = json.loads(summary.read_text()).values() if summary.exists() else metrics("out")
    for ours, theirs in zip(lines, NUMBERS[name]["results"], strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=2e-4, abs=2e-4)


@each_run
def test_a_stored_run_resumes_to_the_same_result(commit, name, capsys):
    out, command = stored(commit, name)
    whole = unfinished(out)
    run(*command, "--out", out)
    assert "resuming after step 2" in capsys.readouterr().out
    assert_as_released(out, whole)


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_a_stored_run_and_its_branch_resume_by_the_same_command_a_second_time(name, capsys):
    out, command = stored("08c9a8b", name)
    whole = unfinished(out)
    for folder, more in ((out, []), (Path("branch"), ["--start-from", whole / "checkpoints/step-2"])):
        for _ in range(2):
            run(*command, *more, "--out", folder)
            torch.testing.assert_close(weights(folder), weights(whole), rtol=0, atol=2e-4)
            shutil.rmtree(folder / "model")
    said = capsys.readouterr().out
    assert said.count("resuming after step 3") == 2 and said.count("keeps its defaults: --max-length 1024") == 4


def test_a_stored_run_keeps_the_tokens_that_its_template_gave_it():
    """The stored run's template gains a token for calls, which its release would not have added."""
    out, command = stored("08c9a8b", "sft")
    whole = unfinished(out)
    template = Path("chatml.jinja")
    template.write_text(
        template.read_text().replace("{{ m.content }}", "{{ m.content }}{{ '<|call|>' if m.tool_calls }}")
    )
    settings = json.loads((out / "args.json").read_text())
    settings["settings"]["hash of the chat template's file"] = hashlib.sha256(template.read_bytes()).hexdigest()[:12]
    (out / "args.json").write_text(json.dumps(settings))
    run(*command, "--out", out)
    assert_as_released(out, whole)
    run(*command, "--max-steps", 0, "--out", "new")
    for model, has_it in ((out / "model", False), (out / "checkpoints/step-3", False), ("new/model", True)):
        assert ("<|call|>" in models.stored_tokenizer(models.resolve(str(model))).get_vocab()) == has_it


def restate(out, removed=(), **changes):
    """Gives a run of today's the settings that an earlier release would have stored."""
    record = json.loads((out / "args.json").read_text())
    record["settings"] = {name: x for name, x in record["settings"].items() if name not in removed} | changes
    (out / "args.json").write_text(json.dumps(record))
    shutil.rmtree(out / "model")


def test_a_run_that_was_given_no_all_template_tokens_resumes_without_that_flag(flags):
    command = ["sft", *argv(flags("sft", "out", max_steps=1))]
    run(*command)
    restate(Path("out"), all_template_tokens=False)
    run(*command)
    assert json.loads(Path("out/args.json").read_text())["settings"]["all_template_tokens"] is False


def test_a_stored_run_whose_answers_repeat_their_prompts_resumes_and_a_branch_must_choose(flags, capsys):
    rows = [{"prompt": f"Tell me of number {n}:", "completion": f"Tell me of number {n}: it is"} for n in range(4)]
    given = dict(data=write_rows("repeats.jsonl", rows), eval_data=None, eval_fraction=0, max_steps=1)
    command = ["sft", *argv(flags("sft", "out", **given))]
    run(*command, "--repeated-prompt", "keep")
    restate(Path("out"), removed=["repeated_prompt"])
    for _ in range(2):
        run(*command)
        shutil.rmtree("out/model")
    said = capsys.readouterr().out
    assert said.count("resuming after step 1") == 2 and "keeps its defaults" not in said
    with pytest.raises(UserError, match="--repeated-prompt keep"):
        run(*command, "--start-from", "out", "--out", "branch", "--max-steps", 2)


def test_a_stored_folder_with_no_work_in_it_starts_anew_with_todays_defaults():
    out, command = stored("08c9a8b", "grpo")
    for path in set(out.iterdir()) - {out / "args.json"}:
        disk.remove(path)
    run(*command, "--max-steps", 0, "--max-new-tokens", 2, "--out", out)
    settings = json.loads((out / "args.json").read_text())["settings"]
    assert settings["temperature"] == 1 and "old defaults" not in settings


@each_run
def test_a_stored_checkpoint_is_a_model_and_a_start_for_a_branch(commit, name):
    out, command = stored(commit, name)
    export.save_checkpoint(out / "checkpoints/step-2", Path("exported/model"))
    assert Path("exported/model/config.json").exists()
    torch.testing.assert_close(weights(Path("exported")), weights(out), rtol=0, atol=1e-2)  # a step apart
    run(*command, "--start-from", out, "--out", "branch")
    torch.testing.assert_close(weights(Path("branch")), weights(out), rtol=0, atol=2e-4)


@pytest.mark.parametrize("commit", RUNS)
@pytest.mark.quick_cases(0)
def test_stored_runs_are_plotted(commit):
    stored(commit, "sft")
    plot._main([Path("runs", name) for name in RUNS[commit].split()], out=Path("plot.png"), group=True)
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_whose_rows_now_give_other_tokens_goes_on_as_a_branch():
    out, command = stored("992f7d2", "traces")
    unfinished(out)
    with pytest.raises(UserError, match="training data was .*--start-from runs/traces"):
        run(*command, "--out", out)
    run(*command, "--start-from", out, "--out", "branch")
    assert metrics("branch")[-1]["step"] == 3


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ppo", "--kl-estimator full", "kl_estimator was k1, now full"),
        ("ppo", "--stop .", r"stop was \[\], now"),
        ("grpo", "--loss-average response", "loss_average was token, now response"),
        ("dpo", "--quantize 8bit", "quantize was None, now 8bit"),
        ("grpo", "--importance-cap 2", r"importance_cap was None, now 2.0\): to resume it, add --importance-cap None,"),
        ("sft", "--balance-experts", "balance_experts was False, now True"),
    ],
)
def test_a_flag_that_a_stored_run_lacks_counts_as_what_that_run_did(name, change, message):
    out, command = stored("cb98424", name)
    assert message.split()[0] not in json.loads((out / "args.json").read_text())["settings"]
    with pytest.raises(UserError, match=message):
        run(*command, *change.split(), "--out", out)


@pytest.mark.parametrize(("failed", "stage"), [("tool", "samples"), ("score", "scores")])
def test_a_stored_comparison_resumes_to_the_same_result(failed, stage, capsys):
    out, command = stored("992f7d2", f"sample-{failed}")
    run(*command, "--out", out)
    assert re.search(f"resuming: {stage} of .* with 4 of 7 prompts done", capsys.readouterr().out)
    whole = Path("runs/sample")
    for ours, theirs in zip(read_rows(out / "samples.jsonl"), read_rows(whole / "samples.jsonl"), strict=True):
        assert_same_line(ours, theirs)
    ours, theirs = (json.loads((each / "summary.json").read_text()) for each in (out, whole))
    for model in theirs:  # these scores are not 0 or 1, so they have no pass@k
        assert_same_line(ours[model], {name: x for name, x in theirs[model].items() if "pass@" not in name})


@pytest.mark.parametrize("commit", ["992f7d2", "08c9a8b"])
def test_a_finished_comparison_shows_its_table_again(commit, capsys):
    out, command = stored(commit, "sample")
    with pytest.raises(SystemExit, match="0"):
        run(*command, "--out", out)
    assert re.search("win_rate.*already finished", capsys.readouterr().out, re.DOTALL)
