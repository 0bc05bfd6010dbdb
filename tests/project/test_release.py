"""What was written against a release, or stored by it, still works. The release's code comes from git's history."""

import dataclasses
import functools
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import release_worker
import torch
from faults import run_until
from helpers import (
    CPU,
    PYTHON,
    ROOT,
    argv,
    load_lm,
    make_model,
    metrics,
    own_logprobs,
    read_rows,
    run,
    weights,
    write_rows,
)

import common
from fastpath import decoding, schedule
from plumbing import export, memory, models, probe, sampling
from plumbing.console import UserError

FIRST, SECOND = "cb98424", "992f7d2"
OWN_CODE = """
import asyncio, os, random

order = random.Random(os.environ.get("ORDER"))

def fail_if_asked(function, prompt):
    assert os.environ.get("FAILING") != function or not prompt.startswith("4")

def tool(prompt, completion):
    fail_if_asked("tool", prompt)
    return None if completion.endswith(tuple("abcdef")) else "[ok]"

def score(prompts, completions):
    for prompt in prompts:
        fail_if_asked("score", prompt)
    return [(text.count("[ok]") + len(text) / 10) * (int(prompt[0]) % 3) for prompt, text in zip(prompts, completions)]

async def late_tool(prompt, completion):
    for _ in range(order.randrange(3)):
        await asyncio.sleep(order.random() / 200)
    return tool(prompt, completion)
"""
TOOL = dict(environment="my.py:tool", reward="my.py:score", stop=list("abcdefghijklmnopqrstuvwxyz"), max_new_tokens=24)
RUNS = {
    (FIRST, "sft"): ("sft", {}),
    (FIRST, "reward"): ("reward", dict(micro_batch_tokens=20)),  # no pair fits, and none may be split
    (FIRST, "dpo"): ("dpo", dict(micro_batch_tokens=20, lora_rank=2)),
    (FIRST, "ppo"): ("ppo", dict(critic="separate", ppo_epochs=2)),
    (FIRST, "ppo-lora"): ("ppo", dict(lora_rank=2, activation_checkpointing=True)),
    (FIRST, "grpo"): ("examples.grpo", dict(batch_size=8, group_size=4, micro_batch_tokens=30)),
    (SECOND, "sft"): ("sft", dict(lora_rank=2, keep_best="loss")),
    (SECOND, "reward"): ("reward", {}),
    (SECOND, "dpo"): ("dpo", dict(loss="ipo")),
    (SECOND, "ppo"): ("ppo", dict(kl_estimator="full", critic_warmup=1)),
    (SECOND, "grpo-tool"): ("grpo", TOOL | dict(max_turns=3, batch_size=8, resample=2)),
}
LONG = TOOL | dict(max_new_tokens=60, batch_size=12, group_size=3, ppo_epochs=1, kl_coef=0, max_steps=2)
LONG |= dict(environment="my.py:late_tool", missing_eos_penalty=0, eval_every=1)
each_run = pytest.mark.parametrize(("commit", "name"), RUNS)


@pytest.fixture(scope="module")
def own_code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "my.py").write_text(OWN_CODE)
    return lambda given: {k: f"{folder}/{x}" if str(x).startswith("my.py") else x for k, x in given.items()}


@pytest.fixture(scope="module")
def settings(flags, own_code):
    def of(commit, name, out):
        script, changes = RUNS[commit, name]
        return flags(script, out, save_every=1, keep_checkpoints=3, **own_code(changes))

    return of


@pytest.fixture(scope="module")
def comparison(flags, llama, own_code, tmp_path_factory):
    """sample.py's flags."""
    models = dict(model=[llama, make_model(tmp_path_factory.mktemp("other"), seed=3)], reference=llama)
    shared = models | own_code(TOOL) | dict(data=flags("sft", None)["data"], samples=2, batch_size=4, seed=1)
    return lambda out: shared | {"out": out}


@pytest.fixture(scope="module")
def long_run(flags, deep_llama, own_code):
    return lambda out, **changes: flags("grpo", out, model=deep_llama, **own_code(LONG) | changes)


@pytest.fixture(scope="module")
def traces(flags, tmp_path_factory):
    """sft.py's flags, on rows that are now cut and wrapped in another way."""
    turns = [{"role": role, "content": f"{role} {i}"} for i in range(9) for role in ("user", "assistant")]
    rows = [{"messages": turns[2 * i :], "tools": [{"name": "f"}]} for i in range(5)]
    data = write_rows(tmp_path_factory.mktemp("traces") / "d.jsonl", rows)
    return lambda out: flags("sft", out, data=data, max_length=150, save_every=1, keep_checkpoints=3)


@pytest.fixture(scope="module")
def release(settings, comparison, long_run, traces, tmp_path_factory):
    """A release's tree, with the runs that its own code made under runs/."""

    @functools.cache
    def of(commit):
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs a clone that has commit {commit}")
        folder = tmp_path_factory.mktemp(commit)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        names = [name for each, name in RUNS if each == commit]
        jobs = [(RUNS[commit, n][0], argv(settings(commit, n, folder / "runs" / n)), "") for n in names]
        for failing in ("", "tool", "score") if commit == SECOND else ():
            jobs.append(("sample", argv(comparison(folder / "runs" / f"sample{failing}")), failing))
        jobs += [("grpo", argv(long_run(folder / "runs/long")), "")] * (commit == SECOND)
        jobs += [("sft", argv(traces(folder / "runs/traces")), "")] * (commit == SECOND)
        subprocess.run([PYTHON, release_worker.__file__, json.dumps(jobs)], cwd=folder, check=True)
        return folder

    return of


def assert_as_released(out, released):
    """Later versions may add metrics and fields, and must keep those that there were."""
    for ours, theirs in zip(metrics(out), metrics(released), strict=True):
        torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, rtol=2e-4, atol=2e-4)
    for ours, theirs in zip(*(read_rows(each / "metrics.jsonl") for each in (out, released))):
        assert ours.keys() >= theirs.keys()
    torch.testing.assert_close(weights(out), weights(released), rtol=0, atol=2e-4)
    if (released / "samples.jsonl").exists():
        for ours, theirs in zip(*(read_rows(each / "samples.jsonl") for each in (out, released)), strict=True):
            assert_same_line(ours, theirs)


def assert_same_line(ours, theirs):
    numbers = {name: pytest.approx(value, abs=1e-4) for name, value in theirs.items() if isinstance(value, float)}
    assert {name: ours[name] for name in theirs} == theirs | numbers


def assert_same_comparison(out, released):
    for name in ("samples.jsonl", "pairs.jsonl"):
        assert read_rows(released / name)
        for ours, theirs in zip(read_rows(out / name), read_rows(released / name), strict=True):
            assert_same_line(ours, theirs)
    ours, theirs = (json.loads((each / "summary.json").read_text()) for each in (out, released))
    for model in theirs:  # these scores are not 0 or 1, so they no longer have a pass@k
        assert_same_line(ours[model], {name: x for name, x in theirs[model].items() if "pass@" not in name})


@pytest.mark.parametrize("commit", [FIRST, SECOND])
def test_every_public_name_takes_the_calls_that_it_took(commit, release):
    released = json.loads((release(commit) / "names.json").read_text())
    assert {"common:pack", "common:Policy.logits", "plumbing.memory:units", "ppo:Args"} <= released.keys()
    assert commit == FIRST or {"plumbing.layouts:Chat", "plumbing.rollouts:Episodes.is_equal"} <= released.keys()
    for name, before in released.items():
        now = release_worker.describe(name)
        if before is None:
            continue
        in_order = [parameter for parameter in before if not parameter[1].startswith(("KEYWORD", "VAR_KEYWORD"))]
        required = {parameter for parameter, _, default in before if default is None}
        now = [[parameter, kind, None if parameter in required else default] for parameter, kind, default in now]
        for old, new in zip(before, now):  # a group of flags may gain some
            if old[2] and old[2].startswith("EpisodeArgs(") and new[2].startswith(old[2][:-1]):
                new[2] = old[2]
        assert now[: len(in_order)] == in_order and all(parameter in now for parameter in before), name
        added = [parameter for parameter in now if parameter not in before]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def run_file(path, flags):
    run(path, **flags)
    assert sys.modules["other_script"].common is common


@each_run
def test_a_released_script_runs_unchanged_on_the_shared_code(commit, name, release, settings, two_ranks, tmp_path):
    path = release(commit) / (RUNS[commit, name][0].replace(".", "/") + ".py")
    run_file(path, settings(commit, name, tmp_path / "one"))
    assert_as_released(tmp_path / "one", release(commit) / "runs" / name)
    assert two_ranks.call(run_file, path, settings(commit, name, tmp_path / "two")) == [None, None]
    assert_as_released(tmp_path / "two", release(commit) / "runs" / name)


def test_the_released_sample_py_runs_unchanged_on_the_shared_code(release, comparison, two_ranks, tmp_path):
    run_file(release(SECOND) / "sample.py", comparison(tmp_path / "one"))
    assert_same_comparison(tmp_path / "one", release(SECOND) / "runs/sample")
    assert two_ranks.call(run_file, release(SECOND) / "sample.py", comparison(tmp_path / "two")) == [None, None]
    assert_same_comparison(tmp_path / "two", release(SECOND) / "runs/sample")


def run_crowded(seed, flags):
    """Tools answer in the seed's order, rooms are tight, and for odd seeds the host looks as rarely as on a GPU.

    Returns how many rows were evicted.
    """
    evicted, plan, capacity = [], schedule.Schedule.plan, sampling._capacity

    def counted(self):
        held = [row for row in self._rows.values() if row.room]
        result = plan(self)
        evicted.extend(row for row in held if not row.room)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORDER", str(seed))
        patch.setattr(schedule.Schedule, "plan", counted)
        patch.setattr(sampling, "_capacity", lambda *args: dataclasses.replace(capacity(*args), spare=1, places=5))
        patch.setattr(decoding, "steps_between_checks", lambda _: 1 + 7 * (seed % 2))
        run("grpo", **flags)
    return len(evicted)


@pytest.mark.parametrize("seed", range(6))
def test_rollouts_are_the_releases_on_any_ranks_with_any_cache_in_any_order(
    seed, release, long_run, two_ranks, tmp_path
):
    rng = np.random.default_rng(seed)
    given = long_run(tmp_path, cache_gib=rng.uniform(2e-5, 4e-5), micro_batch_tokens=rng.integers(5, 200))
    assert sum(two_ranks.call(run_crowded, seed, given) if seed % 3 == 0 else [run_crowded(seed, given)]) > 0
    assert_as_released(tmp_path, release(SECOND) / "runs/long")
    assert all(line["turns"] > 2 and line["equal_groups"] > 0 < line["grad_norm"] for line in metrics(tmp_path)[1:])


def after_one_step(stored, out):
    later = shutil.ignore_patterns("model", "adapter", "step-2", "step-3", "best")
    return shutil.copytree(stored, out, ignore=later)


@each_run
def test_a_stored_run_resumes_to_the_same_result(commit, name, release, settings, tmp_path, capsys):
    out = after_one_step(release(commit) / "runs" / name, tmp_path / "out")
    run(RUNS[commit, name][0].removeprefix("examples."), **settings(commit, name, out))
    assert "resuming after step 1" in capsys.readouterr().out
    assert_as_released(out, release(commit) / "runs" / name)
    if name == "grpo-tool":
        assert all(line["turns"] > 1 and line["grad_norm"] > 0 for line in metrics(out)[1:])
        assert any("extra_groups" in line for line in metrics(out)[2:])


def test_a_stored_run_goes_on_with_its_own_reading_of_the_rows(release, traces, tmp_path):
    stored = release(SECOND) / "runs/traces"
    assert run_until(2, "sft", traces(after_one_step(stored, tmp_path / "out"))) == 143
    assert_as_released(run("sft", **traces(tmp_path / "out")), stored)
    assert metrics(run("sft", **traces(tmp_path / "new")))[1]["loss"] != pytest.approx(metrics(stored)[1]["loss"])


@pytest.mark.parametrize(("failed", "stage"), [("tool", "samples"), ("score", "scores")])
def test_a_stored_comparison_resumes_to_the_same_result(failed, stage, release, comparison, tmp_path, capsys):
    out = shutil.copytree(release(SECOND) / f"runs/sample{failed}", tmp_path / "out")
    run("sample", **comparison(out))
    assert re.search(f"resuming: {stage} of .* with 4 of 7 prompts done", capsys.readouterr().out)
    assert_same_comparison(out, release(SECOND) / "runs/sample")


def test_a_finished_comparison_shows_its_table_again(release, comparison, capsys):
    with pytest.raises(SystemExit, match="0"):
        run("sample", **comparison(release(SECOND) / "runs/sample"))
    assert re.search("win_rate.*already finished", capsys.readouterr().out, re.DOTALL)


@each_run
def test_a_stored_checkpoint_is_a_model_and_a_start_for_a_branch(commit, name, release, settings, tmp_path):
    stored = release(commit) / "runs" / name
    export.save_checkpoint(stored / "checkpoints/step-3", tmp_path / "exported/model")
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(stored), rtol=0, atol=1e-7)
    assert (tmp_path / "exported/model/config.json").read_text() == (stored / "model/config.json").read_text()
    given = settings(commit, name, tmp_path / "branch") | {"start_from": stored / "checkpoints/step-1"}
    torch.testing.assert_close(weights(run(RUNS[commit, name][0], **given)), weights(stored), rtol=0, atol=2e-4)


def test_a_released_script_with_state_of_its_own_refuses_to_branch(release, settings, tmp_path):
    flags = settings(FIRST, "dpo", tmp_path) | {"start_from": release(FIRST) / "runs/dpo/checkpoints/step-1"}
    with pytest.raises(UserError, match="which of .*reference.* carry over"):
        run_file(release(FIRST) / "dpo.py", flags)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ppo", dict(kl_estimator="full"), "kl_estimator was k1, now full"),
        ("ppo", dict(stop="."), r"stop was \[\], now"),
        ("grpo", dict(loss_average="response"), "loss_average was token, now response"),
        ("sft", dict(system_prompt="Be brief"), "system_prompt was None, now Be brief"),
        ("dpo", dict(quantize="8bit"), "quantize was None, now 8bit"),
    ],
)
def test_a_flag_that_a_stored_run_lacks_counts_as_its_default(name, change, message, release, settings, tmp_path):
    out = after_one_step(release(FIRST) / "runs" / name, tmp_path / "out")
    before = (out / "args.json").read_text()
    assert not change.keys() & json.loads(before)["settings"].keys()
    with pytest.raises(UserError, match=message):
        run(name, **settings(FIRST, name, out) | change)
    assert (out / "args.json").read_text() == before


def test_a_released_scripts_own_flags_keep_their_rules(release, settings, tmp_path, monkeypatch):
    tree, given = release(SECOND), settings(SECOND, "grpo-tool", tmp_path / "out")
    after_one_step(tree / "runs/grpo-tool", tmp_path / "out")
    monkeypatch.chdir(Path(given["reward"]).parent)
    run_file(tree / "grpo.py", given | dict(cache_gib=0.5, log_kl=True, reward="my.py:score"))
    assert_as_released(tmp_path / "out", tree / "runs/grpo-tool")
    branch = dict(start_from=tree / "runs/ppo", critic="separate")
    with pytest.raises(UserError, match="another kind of run .critic was shared, now separate"):
        run_file(tree / "ppo.py", settings(SECOND, "ppo", tmp_path / "branch") | branch)


def test_a_fork_can_still_read_and_set_the_switches(llama):
    policy, lm = common.Policy(load_lm(llama)), load_lm(llama)
    assert not (policy.packed or policy.direct_head or policy.own_cache or policy.left_padding)
    assert probe.choose_paths(policy, 64, "mine").startswith("fast path")
    assert policy.packed and policy.direct_head and policy.own_cache
    prompts, uniforms = [np.arange(5), np.arange(2)], torch.full((2, 4), 0.3)
    fast = sampling.sample(policy, prompts, uniforms, 1.0, [], 1.0, 64)
    policy.packed = policy.direct_head = policy.own_cache = False
    policy.left_padding = True
    assert not (policy.packed or policy.direct_head or policy.own_cache) and policy.left_padding
    torch.testing.assert_close(sampling.sample(policy, prompts, uniforms, 1.0, [], 1.0, 64), fast)

    unchecked = common.Policy(load_lm(llama))
    unchecked.packed = unchecked.direct_head = unchecked.own_cache = True
    torch.testing.assert_close(sampling.sample(unchecked, prompts, uniforms, 1.0, [], 1.0, 64), fast)
    example = common.Example(np.arange(3), (np.arange(4), np.arange(4, 8)))
    own = torch.stack([own_logprobs(lm, example.prompt, c) for c in example.continuations])
    for model in (policy, unchecked):
        (batch,) = common.micro_batches([example], 64, model.packed, CPU)
        torch.testing.assert_close(model(batch)[0], own)


def test_a_fork_can_still_run_the_trunk_itself_and_keeps_its_groups_whole(llama):
    policy = models.load_policy(models.ModelArgs(llama), models.load_tokenizer(models.ModelArgs(llama)), 64)
    assert not list(memory.units(policy, memory.MemoryArgs(), torch.float32, CPU))
    example, lm = common.Example(np.arange(3), tuple(np.arange(i, i + 4) for i in range(5))), load_lm(llama)
    (batch,) = common.micro_batches([example], 8, True, CPU)
    own = torch.stack([lm.model(torch.tensor([[*example.prompt, *c]]))[0][0, -1] for c in example.continuations])
    for trunk in (policy.lm, lm):
        torch.testing.assert_close(common.hidden_states(trunk, batch)[batch.ends], own)
    prompt, part = batch.prompt_starts, batch.part_starts
    allowed = ((prompt[:, :, None] == part[:, None]) | (part[:, :, None] == part[:, None])).tril()
    inputs = dict(position_ids=batch.position_ids, attention_mask=common.additive_mask(allowed, torch.float32))
    torch.testing.assert_close(policy.lm.model(batch.input_ids, **inputs)[0].flatten(0, 1)[batch.ends], own)
