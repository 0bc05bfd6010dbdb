"""A folder is never overwritten, and resumes only with the settings that it had."""

import dataclasses
import fcntl
import json
import os
import shutil

import pytest
from faults import run_until
from helpers import make_model, make_pairs, run, write_rows

from plumbing.console import UserError
from plumbing.flags import MayChange, PerRank, Place
from plumbing.storage.settings import Settings


def test_other_arguments_data_or_weights_are_refused_with_the_difference(flags, tmp_path):
    data, model = write_rows(tmp_path / "d.jsonl", make_pairs(7)), make_model(tmp_path / "start")
    run_until(1, "sft", settings := flags("sft", tmp_path / "out", data=data, model=model))
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    with pytest.raises(UserError, match="lr was 0.001, now 0.5"):
        run("sft", **settings | dict(lr=0.5))
    with pytest.raises(UserError, match="script was sft, now dpo"):
        run("dpo", **settings)
    write_rows(data, make_pairs(8))
    make_model(model, seed=5)
    with pytest.raises(UserError, match="model .* has changed"):
        run("sft", **settings)
    assert before == {path: path.read_bytes() for path in before}


def test_finished_foreign_busy_and_newer_folders_are_left_alone(flags, tmp_path, capsys):
    out = run("sft", **flags("sft", tmp_path / "done"))
    written = (out / "model/model.safetensors").stat().st_mtime_ns
    with pytest.raises(SystemExit, match="0"):
        run("sft", **flags("sft", out))
    assert "already finished" in capsys.readouterr().out
    assert (out / "model/model.safetensors").stat().st_mtime_ns == written
    with (out / ".lock").open() as lock, pytest.raises(UserError, match="another live run"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("sft", **flags("sft", out))
    (out / "args.json").write_text(json.dumps({"plain_rlhf_format": 99, "settings": {}}))
    with pytest.raises(UserError, match="format 99"):
        run("sft", **flags("sft", out))
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/args.json").write_text('{"lr": 1}')
    with pytest.raises(UserError, match="not a run of ours"):
        run("sft", **flags("sft", tmp_path / "theirs"))
    assert os.listdir(tmp_path / "theirs") == ["args.json"]


def test_a_folder_may_have_any_name(flags, tmp_path):
    assert (run("sft", **flags("sft", tmp_path / "checkpoints/step-1", max_steps=0)) / "model").exists()


def test_a_resume_goes_by_content_and_not_by_spelling(flags, llama, tmp_path, monkeypatch, capsys):
    labelled = make_model(tmp_path / "labelled", classifier=True, num_labels=2, pad_token_id=255)
    settings = flags("ppo", tmp_path / "out", reward=f"{labelled}:1")
    run_until(1, "ppo", settings)
    monkeypatch.chdir(tmp_path)
    run_until(2, "ppo", settings | dict(model=f"{shutil.copytree(llama, 'moved')}/", reward="./labelled/:1"))
    assert "resuming after step 1" in capsys.readouterr().out
    with pytest.raises(UserError, match="reward was"):
        run("ppo", **settings | dict(reward="labelled:0"))
    make_model(labelled, classifier=True, num_labels=2, pad_token_id=255, seed=4)
    with pytest.raises(UserError, match="reward .*labelled:1.* has changed|reward was"):
        run("ppo", **settings)


def test_a_scripts_rules_say_which_of_its_own_flags_may_differ(tmp_path, monkeypatch):
    @dataclasses.dataclass
    class Args:
        rate: float = 1.0
        verbose: MayChange[bool] = False
        room: PerRank[int] = 1
        file: Place[str] = "my.py:f"
        layers: list = dataclasses.field(default_factory=list)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").touch()
    changed = Args(2.0, True, 2, "./my.py:f", [1])
    assert list(Settings("new", changed).changes_from(Settings("new", Args()))) == ["rate", "layers"]
    assert list(Settings("old", changed).changes_from({"script": "old"})) == ["rate", "layers"]
    assert Settings("old", Args()).changes_from({"script": "old"}) == Settings("new", changed).changes_from({}) == {}
    assert list(Settings("new", Args(file="other/my.py:f")).changes_from(Settings("new", Args()))) == ["file"]


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_flags_for_memory_and_logging_may_change_at_a_resume(script, flags, tmp_path, capsys):
    run_until(1, script, settings := flags(script, tmp_path, max_steps=2))
    run(script, **settings, cache_gib=0.5, log_kl=script == "grpo" or None)
    assert "resuming after step 1" in capsys.readouterr().out
