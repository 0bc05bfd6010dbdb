"""The user's functions: pools, coroutines, failures and long waits."""

import itertools
import re
import time

import pytest
from helpers import (
    LIGHT,
    assert_same_run,
    metrics,
    run,
)
from own_code import STOP, write

from plumbing import launch
from plumbing.console import UserError
from plumbing.launch import calling


def test_a_reward_can_use_a_pool_and_async_ones_run_together(flags, tmp_path):
    code = """
    import multiprocessing
    first, second = asyncio.Queue(), asyncio.Queue()

    def pooled(completions):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.apply_async(time.sleep, [999])  # only SIGTERM ends this worker
            return pool.map(len, completions)

    async def one(completions):
        await first.put(1)
        return [await second.get()] * len(completions)

    async def other(completions):
        await second.put(await first.get() + 1)
        return [0] * len(completions)
    """
    rewards = [f"{write(tmp_path, code)}:{name}" for name in ("pooled", "one", "other")]
    lines = metrics(run("ppo", **flags("ppo", tmp_path / "out", reward=rewards, reward_timeout=30)))
    assert [line["score/2"] for line in lines[1:]] == [2] * 3 and lines[1]["score/1"] > 0


def test_a_reward_that_sigterm_leaves_stuck_does_not_lose_the_save(flags, tmp_path, monkeypatch):
    code = """
    def score(completions, trainer_state):
        if trainer_state.global_step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(999)
        return [len(text) for text in completions]
    """
    monkeypatch.setattr(launch.ending, "GRACE", 0.1)
    with pytest.raises(UserError, match="no answer after a signal.*Step 2 is saved"):
        run("ppo", **flags("ppo", tmp_path / "out", reward=f"{write(tmp_path, code)}:score"))


FAULTS = {
    "1 / 0": "failed with ZeroDivisionError.* at .*my.py:6",
    "sys.exit()": "failed with SystemExit.* at .*my.py:6",
    "time.sleep(999)": "no answer within --reward-timeout 1 at .*my.py:6",
    "re.match('(a+)+$', 'a' * 99 + '!')": "no answer within --reward-timeout 1 at .*my.py:6",
    "await asyncio.sleep(999)": "no answer within --reward-timeout 1 at .*my.py:6",
    "await asyncio.sleep(0) or sys.exit()": "failed with SystemExit.* at .*my.py:6",
    "await (future := asyncio.Future(), future.cancel())[0]": "failed with CancelledError.* at .*my.py:6",
    "5": "returned 5|returned '5'",
}


@pytest.mark.parametrize(("role", "fault"), list(itertools.product(["environment", "reward"], FAULTS)))
@pytest.mark.quick_cases(0, 4, 9, 11, 15)
def test_a_failure_on_one_rank_names_its_line_and_saves(role, fault, flags, two_ranks, tmp_path):
    code = f"""
    {"async " * ("await" in fault)}def mine(**given):
        trained = sum(len(log.read_text().splitlines()) for log in Path(__file__).parent.glob("out/metrics.jsonl"))
        if os.environ.get("RANK") == "1" and trained == 3:
            return {fault}
        return [len(text) for text in given["completions"]] if "completions" in given else None
    """
    changes = LIGHT | {role: f"{write(tmp_path, code)}:mine", "reward_timeout": 1, "stop": STOP, "max_new_tokens": 12}
    changes |= {"max_turn_tokens": 2} if role == "environment" else {}
    errors = two_ranks.call(run, "ppo", **flags("ppo", tmp_path / "out", **changes))
    assert str(errors[0]) == str(errors[1]) and isinstance(errors[0], UserError)
    assert re.search(f"step 3: .*the {role} .*({FAULTS[fault]}).*Step 2 is saved", str(errors[0]))
    if fault == "1 / 0":
        resumed = run("ppo", **flags("ppo", tmp_path / "out", **changes | {"reward_timeout": None}))
        assert_same_run(resumed, run("ppo", **flags("ppo", tmp_path / "unbroken", **changes)))


def test_a_failure_in_an_evaluation_keeps_that_steps_update(flags, tmp_path):
    code = """
    def score(completions, trainer_state):
        assert len(completions) > 1 or trainer_state.global_step != 1
        return [len(text) for text in completions]
    """
    changes = dict(reward=f"{write(tmp_path, code)}:score")
    with pytest.raises(UserError, match="Step 2 is saved, without its evaluation"):
        run("ppo", **flags("ppo", tmp_path / "out", eval_every=2, **changes))
    assert_same_run(*(run("ppo", **flags("ppo", tmp_path / name, **changes)) for name in ("out", "unbroken")), 0)


def test_a_long_wait_is_reported_and_goes_on(monkeypatch, capfd):
    monkeypatch.setattr(calling, "_FIRST_REPORT", 0.1)
    said = []

    def slow():
        while "waiting" not in "".join(said):
            time.sleep(0.05)
            said.append(capfd.readouterr().err)
        return 3

    assert calling.run([calling.Call("the reward slow", "for x", slow, {}, float, ("--limit", 30))]) == [3]
    assert re.search("warning: the reward slow has kept rank 0 waiting for .* for x", "".join(said))
