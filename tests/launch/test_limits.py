"""The limits that a container or a Slurm job sets, and what vLLM is asked for."""

import sys
import types

import pytest
import torch
from exactness import load

from plumbing import models
from plumbing.console import UserError
from plumbing.models import host_memory
from plumbing.sampling import vllm_model


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": "1000\n"}),  # a container
        ("0::/job_7/step_0", {"job_7/memory.max": "1000\n", "job_7/step_0/memory.max": "max\n"}),
        ("4:memory:/slurm/job_7\n3:cpu:/", {"memory/slurm/job_7/memory.limit_in_bytes": "1000\n"}),
    ],
)
def test_the_hosts_memory_is_what_its_cgroup_allows(own, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    host_memory.check_copies(torch.nn.Linear(10, 10), "small")
    with pytest.raises(UserError, match="of the host's memory"):
        host_memory.check_copies(torch.nn.Linear(20, 20), "large")


def test_vllm_leaves_its_own_all_reduce_off(llama, monkeypatch):
    """It cannot share expandable segments, and exits with no traceback."""

    def start(*_, disable_custom_all_reduce=False, **__):
        raise UserError(f"it is off: {disable_custom_all_reduce}")

    distributed = types.SimpleNamespace(destroy_model_parallel=lambda: None)
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(LLM=start, distributed=distributed))
    monkeypatch.setitem(sys.modules, "vllm.distributed", distributed)
    monkeypatch.setattr("os.environ", dict(vllm_model.os.environ))
    policy = load(llama)
    policy.lm._is_stateful = False  # as the transformers beside vLLM has it
    with pytest.raises(UserError, match="it is off: True"):
        vllm_model.VllmModel(policy, models.ModelArgs(llama), vllm_model.Limits(1, 1.0, 64, 1, 0), 1)
