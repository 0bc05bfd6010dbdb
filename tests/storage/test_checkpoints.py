"""A checkpoint is whole or is passed over, and keeps its format."""

import dataclasses
import errno
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from faults import run_until, saved
from helpers import assert_same_run, run
from safetensors import SafetensorError

from plumbing.console import UserError
from plumbing.storage import checkpoints


@pytest.mark.parametrize("damage", ["flip", "cut", "manifest", "missing"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, flags, tmp_path, capsys):
    run_until(3, "sft", settings := flags("sft", tmp_path / "out", save_every=1, max_steps=4))
    assert saved(tmp_path / "out") == ["step-2", "step-3"]
    newest = tmp_path / "out/checkpoints/step-3"
    path = newest / "manifest.json" if damage == "manifest" else next(newest.glob("*.distcp"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink() if damage == "missing" else path.write_bytes(content if damage == "flip" else content[:20])
    with (tmp_path / "out/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    assert_same_run(run("sft", **settings), run("sft", **settings | dict(out=tmp_path / "unbroken")), 0)
    assert "step-3 is damaged, so the run goes on from step-2" in capsys.readouterr().out


def test_a_full_disk_loses_nothing(flags, tmp_path, monkeypatch):
    def full(value, file, save=torch.save, **kwargs):
        if isinstance(value, dict):  # those are pickled in memory
            return save(value, file, **kwargs)
        raise OSError(errno.ENOSPC, "No space left on device")

    def full_in_safetensors(*args, **kwargs):
        raise SafetensorError("No space left on device")

    run_until(1, "sft", settings := flags("sft", tmp_path / "out"))
    for target, name, fault in (
        (torch, "save", full),
        (transformers.PreTrainedModel, "save_pretrained", full_in_safetensors),
    ):
        with monkeypatch.context() as patch, pytest.raises(UserError, match="free some space"):
            patch.setattr(target, name, fault)
            run("sft", **settings)
        assert "step-1" in saved(tmp_path / "out") and not (tmp_path / "out/model").exists()
    assert_same_run(run("sft", **settings), run("sft", **settings | dict(out=tmp_path / "unbroken")), 0)


def test_format_1_keeps_its_keys(flags, tmp_path):
    """Stored runs depend on these names: changing one needs a new format and a migration."""
    folder = run("ppo", **flags("ppo", tmp_path, max_steps=1)) / "checkpoints/step-1"
    keys = set(checkpoints.dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)
    assert json.loads((folder / "manifest.json").read_text()).keys() == {"format", "step", "files"}
    assert keys >= {"extra/kl_coef", "extra/score_moments", "weights/policy.value_head.weight"}
    assert keys >= {f"adam/policy.lm.model.norm.weight/{name}" for name in ("step", "exp_avg", "exp_avg_sq")}


def test_a_field_that_the_checkpoint_lacks_is_named(tmp_path):
    model = torch.nn.Linear(2, 2)
    state = checkpoints.State({"policy": model}, torch.optim.AdamW(model.parameters()), {"old": torch.ones(1)})
    checkpoints.save(tmp_path, 1, state)
    for kind in ("extra", "constants"):
        with pytest.raises(UserError, match="before the script's State had 'new'"):
            checkpoints.load(tmp_path, dataclasses.replace(state, **{kind: {"new": torch.ones(1)}}))


def resumed_with_no_manifest_on_rank_1(flags):
    read = Path.read_text

    def unseen(path, *args, **kwargs):
        if path.name == "manifest.json" and path.parent.name == "step-2" and dist.get_rank():
            raise FileNotFoundError(path)
        return read(path, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "read_text", unseen)
        return run("sft", **flags)


def test_ranks_agree_on_the_checkpoint_though_one_cannot_read_its_manifest(flags, two_ranks, tmp_path):
    run_until(2, "sft", settings := flags("sft", tmp_path / "out", save_every=1))
    assert two_ranks.call(resumed_with_no_manifest_on_rank_1, settings) == [tmp_path / "out"] * 2
    assert saved(tmp_path / "out") == ["step-2", "step-3"]
    assert_same_run(tmp_path / "out", run("sft", **settings | dict(out=tmp_path / "unbroken")))
