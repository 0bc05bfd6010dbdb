"""Between sending a batch and logging it, the host reads nothing from a tensor."""

import collections
import sys

import pytest
import torch
from helpers import ROOT, SCRIPTS, run
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from plumbing import runs

aten = torch.ops.aten
OURS = {
    str(path)
    for pattern in ("*.py", "fastpath/*.py", "plumbing/**/*.py", "examples/*.py")
    for path in ROOT.glob(pattern)
}


def note(reads):
    """Under the name of the innermost function of ours."""
    frame = sys._getframe()
    while frame.f_code.co_filename not in OURS or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    reads[frame.f_code.co_name] += 1


def reads_per_step(script, flags):
    reads, history, steps = collections.Counter(), [], runs.Run.steps

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            indices = args[1] if func in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default) else []
            waits = func.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)
            if waits or any(index is not None and index.dtype == torch.bool for index in indices):
                note(reads)
            return func(*args, **kwargs or {})

    class Copies(TorchFunctionMode):  # on a CPU these reach no operator
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
                note(reads)
            return func(*args, **kwargs or {})

    def counted(self):
        for step in steps(self):
            reads.clear()
            with Operators(), Copies():
                yield step
            history.append(dict(reads))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs.Run, "steps", counted)
        run(script, **flags)
    return history[:-1]  # the last step also evaluates and saves


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("script", [*SCRIPTS, "grpo"])
def test_a_step_makes_one_transfer(script, ranks, flags, two_ranks, tmp_path):
    flags = flags(
        script,
        tmp_path,
        micro_batch_tokens=40,
        **(dict(stop_kl=100, ppo_epochs=2) if script in ("ppo", "grpo") else {}),
    )
    history = reads_per_step(script, flags) if ranks == 1 else two_ranks.call(reads_per_step, script, flags)[1]
    assert len(history) == 2
    for reads in history:
        if script in ("ppo", "grpo"):
            assert 1 <= reads.pop("sample") <= 6  # the stop check
            assert reads.pop("update") == (4 if script == "ppo" else 2)  # the KL stop
            assert reads.pop("generate") == 1  # the end of the rollout: its tokens, then the scores of its text
            for name in ("_score_padded", "forward", "gather"):
                reads.pop(name, None)
        assert reads == {"log": 1}


def test_the_counter_sees_a_read(flags, tmp_path, monkeypatch):
    clip = torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *a, **k: torch.tensor(clip(*a, **k).item()))
    assert reads_per_step("sft", flags("sft", tmp_path))[0] == {"log": 1, "train_step": 1}
