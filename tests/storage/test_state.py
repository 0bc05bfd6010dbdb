"""Whatever a fork keeps in `State` resumes, or is refused before training."""

import collections
import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from faults import run_until
from helpers import ROOT, run
from own_code import function
from torch import nn
from torch.distributed.fsdp import fully_shard

from plumbing.console import UserError
from plumbing.models import memory
from plumbing.storage import checkpoints
from plumbing.storage.state import State


class Counting(torch.optim.Optimizer):
    """Its state is a Python number, a list of tensors, an entry of its group, and one of no weight's."""

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["calls"] += 1
        calls = self.state["calls"] = self.state.get("calls", 0) + 1
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = self.state[weight]
            state["count"], state["all"] = state.get("count", 0) + 1, [*state.get("all", []), torch.ones(())]
            if state["count"] > 1:  # this entry is not there after a first step
                state["late"] = state.get("late", 0) + torch.ones(())
            weight -= weight.grad / (state["count"] + group["calls"] + len(state["all"]) + calls + state.get("late", 0))


OPTIMIZERS = {
    "sgd": lambda matrices, others: torch.optim.SGD(matrices + others, 0.1, momentum=0.9),
    "adafactor": lambda matrices, others: torch.optim.Adafactor(matrices + others, 0.1),
    "muon and adam": lambda matrices, others: [torch.optim.Muon(matrices, 0.1), torch.optim.Adam(others, 0.1)],
    "own": lambda matrices, others: Counting(matrices + others, {"calls": 0}),
}


def make_state(optimizers="sgd", **extra):
    torch.manual_seed(0)
    models = {name: nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)) for name in ("policy", "average", "fixed")}
    for name, model in models.items():
        model.requires_grad_(name == "policy")
        if dist.get_world_size() > 1:
            fully_shard(model, reshard_after_forward=True)
    weights = list(models["policy"].parameters())
    return State(models, OPTIMIZERS[optimizers](weights[::2], weights[1::2]), extra)


def train(state, steps):
    for step in steps:
        state.models["policy"](torch.arange(4.0)[None] / (step + 3)).tanh().square().sum().backward()
        for optimizer in state.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        state.models["average"][0].weight.data.lerp_(state.models["policy"][0].weight.data, 1e-4)
    return [memory.full_tensor(x.detach()).tolist() for model in state.models.values() for x in model.parameters()]


def resumed_and_unbroken(optimizers, folder):
    for steps in ([1], [2]):  # the second checkpoint is from a run that has resumed
        checkpoints.load(folder, state := make_state(optimizers))
        train(state, steps)
        checkpoints.save(folder, steps[0], state)
    assert checkpoints.load(folder, state := make_state(optimizers)) == 2
    return train(state, [3, 4]), train(make_state(optimizers), [1, 2, 3, 4])


@pytest.mark.parametrize("optimizers", OPTIMIZERS)
def test_any_optimizers_and_an_averaged_model_resume(optimizers, two_ranks, tmp_path):
    one = resumed_and_unbroken(optimizers, tmp_path / "one")
    can_shard = optimizers != "adafactor"  # torch's own step fails under FSDP
    for resumed, unbroken in [
        one,
        *(two_ranks.call(resumed_and_unbroken, optimizers, tmp_path / "two") if can_shard else ()),
    ]:
        assert resumed == unbroken
    assert [key for key in checkpoints.shapes(tmp_path / "one/step-2") if "frozen" in key] == [
        "frozen/average.0.weight"
    ]
    with pytest.raises(UserError, match="saved with other optimizers"):
        checkpoints.load(tmp_path / "one", make_state("own" if optimizers == "sgd" else "sgd"))


def test_extra_takes_what_torch_reads_back(tmp_path):
    def new():
        return make_state(
            count=0, seen={}, best=torch.tensor(0.0), buffer=torch.zeros(0), later=None, share=torch.tensor(0)
        )

    state = new()
    state.extra.update(count=3, buffer=torch.arange(3.0), later=torch.tensor([7]), share=torch.tensor(0.5), added=2.5)
    state.extra["seen"]["a"], _ = [torch.ones(2), (1, "b")], state.extra["best"].fill_(-torch.inf)
    checkpoints.save(tmp_path, 1, state)
    loaded = new()
    seen, best = loaded.extra["seen"], loaded.extra["best"]
    checkpoints.load(tmp_path, loaded)
    assert repr(loaded.extra) == repr(state.extra) and loaded.extra["seen"] is seen and loaded.extra["best"] is best
    checkpoints.restore(tmp_path / "step-1", branch := new(), carried=["count"])
    assert (branch.extra["count"], branch.extra["seen"]) == (3, {})


@pytest.mark.parametrize("value", [np.zeros(2), np.random.default_rng(0), lambda: 0, [collections.deque()]])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(UserError, match="cannot hold State's extra/odd"):
        checkpoints.check(make_state(fine=1, odd=value))


def test_a_weight_outside_the_state_is_refused_and_a_bad_step_is_skipped_by_any_optimizer():
    (state := make_state()).optimizer.add_param_group({"params": [loose := torch.ones(1, requires_grad=True)]})
    with pytest.raises(UserError, match="add it to the script's State"):
        checkpoints.check(state)
    for norm, wanted in ((torch.nan, 1), (1.0, 0.9)):
        loose.grad = torch.ones(1)
        memory.skip_unless_finite(state.optimizer, torch.tensor(norm))
        state.optimizer.step()
        assert loose.item() == pytest.approx(wanted)


def test_a_run_refuses_its_state_before_the_first_step(flags, tmp_path):
    (fork := tmp_path / "fork.py").write_text(
        (ROOT / "sft.py")
        .read_text()
        .replace("}, optimizer))", "}, optimizer, {'x': np}))")
        .replace("import torch\n", "import numpy as np\nimport torch\n")
    )
    with pytest.raises(UserError, match="cannot hold State's extra/x"):
        run(fork, **flags("sft", tmp_path / "out"))
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_a_run_keeps_its_code_and_says_what_changed(flags, tmp_path, capsys, monkeypatch):
    (tmp_path / "part_of_the_fork.py").write_text("def helper(): pass")
    (fork := tmp_path / "fork.py").write_text((ROOT / "grpo.py").read_text() + "from part_of_the_fork import helper")
    monkeypatch.syspath_prepend(tmp_path)
    reward, out = function(tmp_path, "return list(map(len, completions))"), tmp_path / "out"
    given, file = flags("grpo", out, reward=reward, max_steps=4), tmp_path / "reward0.py"
    first = file.read_text()
    assert run_until(1, fork, given) == run_until(2, fork, given) == 143 and "other code" not in capsys.readouterr().out
    file.write_text(first + "# fixed\n")
    run(fork, **given)
    assert "warning: the run resumes after step 2 with other code: reward0.py changed" in capsys.readouterr().out
    assert [(out / f"code/after-step-{n}/reward0.py").read_text() for n in (0, 2)] == [first, file.read_text()]
    assert (out / "code/after-step-0/fork.py").read_text() == fork.read_text()
    assert sorted(x.name for x in out.glob("code/*-0/*")) == ["common.py", "fork.py", "reward0.py"]
    one, two = json.loads((out / "code.json").read_text())
    assert (one["script"], one["commit"], two["after_step"], one["flags"]["max_steps"]) == ("fork.py", None, 2, 4)
    assert one["versions"]["torch"].startswith(torch.__version__.partition("+")[0]) and "clip" not in one["flags"]


def test_the_users_own_files_come_first_among_many_changes(flags, tmp_path, capsys):
    run_until(1, "sft", given := flags("sft", tmp_path))
    (entry,) = json.loads((tmp_path / "code.json").read_text())
    entry |= {kind: dict.fromkeys(entry[kind], "other") for kind in ("files", "shared")}
    (tmp_path / "code.json").write_text(json.dumps([entry]))
    run("sft", **given)
    assert "with other code: sft.py, common.py, fastpath/" in capsys.readouterr().out
