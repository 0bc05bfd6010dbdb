"""Stale results, lost work, and flags that do nothing."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from faults import run_until
from helpers import LIGHT, ROOT, argv, assert_same_run, make_model, metrics, run, write_rows
from own_code import STOP, write
from safetensors.torch import load_file, save_file

from plumbing import export, launch
from plumbing.console import UserError
from plumbing.runs import keep_best
from plumbing.storage import checkpoints, out_folder


@pytest.mark.parametrize(
    ("script", "changes", "idle"),
    [
        ("ppo", dict(kl_coef=0), ["kl_target", "kl_horizon"]),
        ("ppo", dict(kl_target=None), ["kl_horizon"]),
        ("dpo", dict(simpo_gamma=1), ["simpo_gamma"]),
        ("sft", dict(lora_alpha=4), ["lora_alpha"]),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused_and_a_stored_run_goes_on_without_it(
    script, changes, idle, flags, tmp_path
):
    given = flags(script, tmp_path, max_steps=2, **changes)
    with pytest.raises(UserError, match="does nothing"):
        run(script, **given)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("plumbing.flags.refuse_idle", lambda *_: None)
        run_until(1, script, given)
    with pytest.raises(UserError, match="does nothing"):
        run(script, **given)
    assert len(metrics(run(script, **given | dict.fromkeys(idle)))) == 3


@pytest.mark.parametrize("place", [(checkpoints, "save"), (checkpoints, "prune"), (keep_best, "mark"), "reward"])
def test_a_stop_between_the_last_evaluation_and_its_save_leaves_the_right_best(place, flags, tmp_path):
    code = """
    def score(completions, trainer_state):
        assert len(completions) > 1 or trainer_state.global_step < 2 or "STOP" not in os.environ
        return [trainer_state.global_step + len(text) / 99 for text in completions]
    """
    changes = LIGHT | dict(reward=f"{write(tmp_path, code)}:score", keep_best="score", eval_every=1, keep_checkpoints=1)
    given, out = flags("ppo", tmp_path / "out", **changes), tmp_path / "out"
    with pytest.MonkeyPatch.context() as patch, pytest.raises((KeyboardInterrupt, UserError)):
        right = getattr(*place) if place != "reward" else patch.setenv("STOP", "")

        def killed(*args):
            if (out / "metrics.jsonl").exists() and len(metrics(out)) == 4:
                raise KeyboardInterrupt
            return right(*args)

        if right:
            patch.setattr(*place, killed)
        run("ppo", **given)
    whole = run("ppo", **given | dict(out=tmp_path / "whole"))
    assert_same_run(run("ppo", **given), whole, 0)
    assert (out / "best").resolve().name == "step-3" and (out / "best.json").read_text() == (
        whole / "best.json"
    ).read_text()


def edit(folder, what):
    if what == "weight":
        tensors = load_file(folder / "model.safetensors")
        tensors["model.norm.weight"][5] *= -1
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    elif what == "config":
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | {"rms_norm_eps": 0.1})
        )
    else:
        (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")


@pytest.mark.parametrize("what", ["weight", "config", "template"])
def test_any_change_to_the_starting_model_is_refused(what, flags, tmp_path, monkeypatch):
    base = Path(make_model(tmp_path / "base", vocab_size=20000))  # so large that a few blocks of it say little
    given, kept = (
        flags("sft", tmp_path / "out", model=base, lora_rank=2, max_steps=1, prompt_format="raw"),
        shutil.copytree(base, tmp_path / "kept"),
    )
    with monkeypatch.context() as patch, pytest.raises(UserError, match="has changed since this run began"):
        patch.setattr(export, "save", lambda *given, save=export.save: (edit(base, what), save(*given)))
        run("sft", **given)
    with pytest.raises(UserError, match="holds another run .model .* has changed"):
        run("sft", **given)
    with pytest.raises(UserError, match="has changed since"):
        export.save_checkpoint(tmp_path / "out/checkpoints/step-1", tmp_path / "exported")
    shutil.rmtree(base)
    kept.rename(base)
    assert (run("sft", **given) / "model").exists()


def test_files_of_one_name_in_two_folders_stay_apart_and_helpers_of_one_name_are_refused(flags, tmp_path):
    code = """
    import multiprocessing, my_helper

    def one(_):
        return my_helper.VALUE

    def score(completions):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(one, completions)
    """

    def score(out, *helpers):
        for value, helper in zip("12", helpers):
            (folder := tmp_path / out / value).mkdir(parents=True)
            (folder / f"{helper}.py").write_text(f"VALUE = {value}")
            rewards.append(f"{write(folder, code.replace('my_helper', helper))}:score")
        return metrics(run("ppo", **flags("ppo", tmp_path / out / "out", reward=rewards[-2:], max_steps=0)))[0]

    rewards = []
    line = score("apart", "my_helper", "my_other")
    assert (line["eval/score/1"], line["eval/score/2"]) == (1, 2)
    with pytest.raises(UserError, match="shares the module name my_helper .*rename"):
        score("alike", "my_helper", "my_helper")


def test_the_users_file_may_move_but_its_code_may_not_leave_the_folder(flags, tmp_path, monkeypatch):
    code = """
    def tool():
        Path(__file__).unlink(missing_ok=True)

    def score(completions, trainer_state):
        os.chdir("/" if trainer_state.global_step == 2 else ".")
        return list(map(len, completions))
    """
    monkeypatch.chdir(tmp_path)
    write(tmp_path, code)
    with pytest.raises(UserError, match="changed the working folder.*Step 2 is saved"):
        run(
            "grpo", **flags("grpo", "out", environment="my.py:tool", reward="my.py:score", stop=STOP, max_new_tokens=20)
        )
    assert Path.cwd() == tmp_path and Path("out/checkpoints/step-2").exists() and not Path("my.py").exists()


def test_a_word_in_the_users_file_changes_no_call(flags, tmp_path):
    code = """
    class Game:
        def reset(self, **row):
            return "environments"

    def sizes(completions, **kwargs):
        return [len(completions)] * len(completions)

    def peeks(completions, **kwargs):
        return [1 for _ in kwargs["environments"]]
    """
    given = dict(environment=f"{write(tmp_path, code)}:Game", max_steps=1, max_new_tokens=30)
    assert (
        metrics(run("grpo", **flags("grpo", tmp_path / "a", reward=f"{tmp_path}/my.py:sizes", **given)))[1]["score"]
        == 4
    )
    with pytest.raises(UserError, match="name that argument in its signature"):
        run("grpo", **flags("grpo", tmp_path / "b", reward=f"{tmp_path}/my.py:peeks", **given))


def test_a_worker_that_outlives_its_run_does_not_keep_the_lock(tmp_path):
    (reading, writing), (hearing, telling) = os.pipe(), os.pipe()
    with contextlib.ExitStack() as held:
        out_folder.claim(tmp_path, held)
        if (worker := os.fork()) == 0:
            os.write(telling, b".")
            os.read(reading, 1)
            os._exit(0)
        os.read(hearing, 1)
        with pytest.raises(UserError, match="another live run"), contextlib.ExitStack() as second:
            out_folder.claim(tmp_path, second)
    try:
        with contextlib.ExitStack() as held:
            assert out_folder.claim(tmp_path, held) == {}
    finally:
        os.write(writing, b".")
        os.waitpid(worker, 0)


@pytest.mark.parametrize("kind", [Exception, RuntimeError])
def test_a_full_disk_is_one_line_whichever_library_reports_it(kind):
    def write():
        raise kind("No space left on device (os error 28)")

    with pytest.raises(UserError, match="No space left.*same command"):
        launch.on_rank_zero(write)
    with pytest.raises(SystemExit, match="error: .*No space left"), launch.clean_exit():
        write()
    with pytest.raises(ZeroDivisionError):
        launch.on_rank_zero(lambda: 1 / 0)


def test_an_accent_prints_under_an_ascii_locale(flags, tmp_path):
    rows = write_rows(tmp_path / "d.jsonl", [{"prompt": "café", "completion": " crème"}])
    command = [sys.executable, ROOT / "sft.py", *argv(flags("sft", tmp_path / "out", data=rows, dry_run=True))]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert result.returncode == 0 and "caf\\xe9" in result.stdout, result.stderr
