"""What was written against a release, or stored by it, still works. The release's code comes from git's history."""

import importlib.util
import io
import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import release_worker
import torch
from helpers import CPU, ROOT, argv, load_lm, metrics, own_logprobs, read_rows, run, weights

import common
from plumbing import export, launch, memory, models, probe, sampling
from plumbing.console import UserError

RELEASE = "cb98424"
RUNS = {
    "sft": ("sft", {}),
    "reward": ("reward", dict(micro_batch_tokens=20)),  # no pair fits, and none may be split
    "dpo": ("dpo", dict(micro_batch_tokens=20, lora_rank=2)),
    "ppo": ("ppo", dict(critic="separate")),
    "ppo-lora": ("ppo", dict(lora_rank=2, activation_checkpointing=True)),
    "grpo": ("examples.grpo", dict(batch_size=8, group_size=4, micro_batch_tokens=30)),
}


@pytest.fixture(scope="module")
def settings(flags):
    return lambda name, out: flags(RUNS[name][0], out, save_every=1, keep_checkpoints=3, **RUNS[name][1])


@pytest.fixture(scope="module")
def release(settings, tmp_path_factory):
    """The release's tree, with the runs that its own code made under runs/."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    jobs = [(script, argv(settings(name, folder / "runs" / name))) for name, (script, _) in RUNS.items()]
    subprocess.run([sys.executable, release_worker.__file__, json.dumps(jobs)], cwd=folder, check=True)
    return folder


def assert_as_released(out, released):
    """Later versions may add metrics and fields, and must keep those that there were."""
    for ours, theirs in zip(metrics(out), metrics(released), strict=True):
        torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, rtol=2e-4, atol=2e-4)
    for ours, theirs in zip(*(read_rows(each / "metrics.jsonl") for each in (out, released))):
        assert ours.keys() >= theirs.keys()
    torch.testing.assert_close(weights(out), weights(released), rtol=0, atol=2e-4)
    if (released / "samples.jsonl").exists():
        for ours, theirs in zip(*(read_rows(each / "samples.jsonl") for each in (out, released)), strict=True):
            assert {name: ours[name] for name in theirs} == theirs | {"score": pytest.approx(theirs["score"], abs=1e-4)}


def test_every_public_name_takes_the_calls_that_it_took(release):
    released = json.loads((release / "names.json").read_text())
    assert {"common:pack", "common:Policy.logits", "plumbing.memory:units", "ppo:Args"} <= released.keys()
    for name, before in released.items():
        now = release_worker.describe(name)
        if before is None:
            continue
        in_order = [parameter for parameter in before if not parameter[1].startswith(("KEYWORD", "VAR_KEYWORD"))]
        assert now[: len(in_order)] == in_order and all(parameter in now for parameter in before), name
        added = [parameter for parameter in now if parameter not in before]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def run_file(path, flags):
    spec = importlib.util.spec_from_file_location("released_script", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.common is common
    module.main(launch.parse(module.Args, argv(flags)))


@pytest.mark.parametrize("name", RUNS)
def test_a_released_script_runs_unchanged_on_the_shared_code(name, release, settings, two_ranks, tmp_path):
    path = release / (RUNS[name][0].replace(".", "/") + ".py")
    run_file(path, settings(name, tmp_path / "one"))
    assert_as_released(tmp_path / "one", release / "runs" / name)
    assert two_ranks.call(run_file, path, settings(name, tmp_path / "two")) == [None, None]
    assert_as_released(tmp_path / "two", release / "runs" / name)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_the_same_result(name, release, settings, tmp_path, capsys):
    later = shutil.ignore_patterns("model", "adapter", "step-2", "step-3")
    out = shutil.copytree(release / "runs" / name, tmp_path / "out", ignore=later)
    run(RUNS[name][0].removeprefix("examples."), **settings(name, out))
    assert "resuming after step 1" in capsys.readouterr().out
    assert_as_released(out, release / "runs" / name)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_checkpoint_is_a_model_and_a_start_for_a_branch(name, release, settings, tmp_path):
    stored = release / "runs" / name
    export.save_checkpoint(stored / "checkpoints/step-3", tmp_path / "exported/model")
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(stored), rtol=0, atol=1e-7)
    assert (tmp_path / "exported/model/config.json").read_text() == (stored / "model/config.json").read_text()
    branch = run(RUNS[name][0], **settings(name, tmp_path / "branch"), start_from=stored / "checkpoints/step-1")
    torch.testing.assert_close(weights(branch), weights(stored), rtol=0, atol=2e-4)


def test_a_released_script_with_state_of_its_own_refuses_to_branch(release, settings, tmp_path):
    flags = settings("dpo", tmp_path) | {"start_from": release / "runs/dpo/checkpoints/step-1"}
    with pytest.raises(UserError, match="which of .*reference.* carry over"):
        run_file(release / "dpo.py", flags)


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
