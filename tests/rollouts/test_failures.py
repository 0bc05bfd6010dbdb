"""A bad episode does not stop a run, and a broken environment or tool does."""

import json
import re

import pytest
from helpers import assert_same_run, metrics, read_rows, run, write_rows
from own_code import write

from plumbing.console import UserError
from plumbing.launch import calling, ending, user_code
from plumbing.rollouts.player import _observation

# A random model can write this form of call: a letter calls the tool `go`.
ANY_LETTER = {"open_pattern": "[a-z]", "close_pattern": ".", "repeats": True}
ANY_LETTER |= {"transform": {"type": "function", "function": {"name": "go", "arguments": {}}}}
GAME = """
import functools

class Game:
    def __init__(self, turns=2):
        self.left = turns

    def reset(self, seed=None, level=1, **others):
        self.level, self.seed = 1 / level, seed
        assert "task_number" not in others
        return "Go", {"suffix": f"board {seed % 100}"}

    def step(self, text):
        self.left -= 1
        return "On", len(text), not self.left, not self.left and self.seed % 2, {"suffix": "board"}

def make(name, **kwargs):
    return Game(**kwargs)

made = functools.partial(make, "game", turns=3)
"""


@pytest.fixture
def given(llama, tmp_path):
    def of(out, code, name, rows=None, **changes):
        flags = dict(model=llama, out=tmp_path / out, environment=f"{write(tmp_path, code)}:{name}")
        flags |= dict(data=rows and write_rows(tmp_path / "d.jsonl", rows), max_new_tokens=150, max_turn_tokens=4)
        return flags | changes

    return of


TRAINING = dict(batch_size=8, group_size=2, max_steps=2, eval_fraction=0)


def test_an_episode_that_fails_before_it_samples_is_counted_and_left_out(given, two_ranks, capsys):
    code = GAME + "def whole(completions): return [len(completions) % 2] * len(completions)"
    flags = given("one", code, "Game", [{"level": n} for n in range(4)], **TRAINING)
    one = run("grpo", **flags | {"reward": flags["environment"].replace(":Game", ":whole")})
    assert all(x["failed"] == x["unscored"] == 0.25 and x["grad_norm"] > 0 == x["score/1"] for x in metrics(one)[1:])
    assert len(re.findall(r"has failed.*`reset`.*ZeroDivisionError.*my.py:\d", capsys.readouterr().out)) == 1
    flags |= {"reward": flags["environment"].replace(":Game", ":whole"), "out": one.with_name("two")}
    assert_same_run(one, two_ranks.run("grpo", **flags))
    with pytest.raises(UserError, match="step 1: 3 of 8 episodes failed, the first since `reset`"):
        run("grpo", **given("many", GAME, "Game", [{"level": n // 2, "n": n} for n in range(4)], **TRAINING))


def test_sample_counts_a_failed_episode_in_its_measures(given, llama, usual_model):
    rows, other = [{"level": n} for n in (1, 2, 3, 4, 0)], usual_model("other-agent", seed=3, num_hidden_layers=1)
    out = run("sample", **given("out", GAME, "Game", rows, batch_size=1, reference=other))
    *good, bad = read_rows(out / "samples.jsonl")
    summary = json.loads((out / "summary.json").read_text())[llama]
    assert "ZeroDivisionError" in bad["failure"] and bad["score"] is None and summary["unscored"] == 0.2
    assert summary["failed"] == 0.2
    assert all(summary[name] == pytest.approx(sum(x[name] for x in good) / 5) for name in ("score", "length", "kl"))


def test_any_callable_makes_the_environment_and_that_needs_no_data(given):
    lines = read_rows(
        run(
            "sample",
            **given(
                "out", GAME, "made", tasks=12, max_turn_tokens=None, stop=list("aeiou0123456789"), max_new_tokens=400
            ),
        )
        / "samples.jsonl"
    )
    assert len(lines) == 12 and {line["turns"] for line in lines} == {3} and len({x["observation"] for x in lines}) > 6
    for line in lines:
        assert line["finished"] == (int(line["observation"].removeprefix("Go\nboard ")) % 2 == 0)  # or truncated
        assert line["messages"][1]["content"] == "On\nboard"
    first, *_ = metrics(run("grpo", **given("trained", GAME, "made", **TRAINING | {"eval_fraction": 0.004})))
    assert first["eval/turns"] == 3
    with pytest.raises(UserError, match="must make a new environment"):
        run("sample", **given("shared", GAME + "one = Game()\nsame = lambda: one", "same", tasks=4))
    with pytest.raises(UserError, match="--tasks stands in for --data"):
        run("sample", **given("both", GAME, "made", [{"level": 1}], tasks=4))


def test_an_info_that_a_wrapper_has_shown_is_not_shown_again():
    assert _observation("A Go B", {"prefix": "A ", "suffix": " B"}) == "A Go B"
    assert _observation("Go ", {"prefix": "A ", "suffix": "B", "other": "C"}) == "A Go B"


@pytest.fixture
def with_tool(given, tmp_path):
    template = {"start_anchor_pattern": r"\Z", "fields": {"content": {}, "tool_calls": ANY_LETTER}}
    (tmp_path / "calls.json").write_text(json.dumps(template))
    (tmp_path / "t.jinja").write_text("{{ tools and 'T' }}{% for m in messages %}[{{ m.content }}]{% endfor %}")

    def of(body, prefix="", **changes):
        code = f"class Odd:\n def __str__(self): return 1\n{prefix}def go() -> str:\n 'Goes.'\n {body}"
        flags = given("out", code, "go", [{"question": "Q"}], max_turn_tokens=30, max_turns=2, max_new_tokens=900)
        flags |= dict(response_template=tmp_path / "calls.json", chat_template=tmp_path / "t.jinja")
        return flags | {"tools": flags["environment"], "environment": None} | changes

    return of


@pytest.mark.parametrize(
    ("prefix", "body", "error"),
    [
        ("", "time.sleep(999)", "gave no answer within --call-timeout 0.1"),
        ("async ", "await asyncio.sleep(999)", "gave no answer within --call-timeout 0.1"),
        ("", "return Odd()", "TypeError: __str__ returned non-string"),
    ],
)
def test_the_model_reads_a_tools_failure(prefix, body, error, with_tool):
    lines = read_rows(
        run("sample", **with_tool(body, prefix, call_timeout=0.1, samples=2, max_turn_tokens=6)) / "samples.jsonl"
    )
    results = [message["content"] for line in lines for message in line["messages"] if message["role"] == "tool"]
    assert results and all(each.startswith(f"Error: {error}") for each in results)


def test_a_tool_whose_calls_all_fail_alike_stops_the_run(with_tool):
    run("sample", **with_tool("raise KeyError(time.time_ns())", samples=16) | {"out": with_tool("")["out"] / "../a"})
    with pytest.raises(UserError, match=r"(\d+) of \1 calls of the tool go failed alike, with 'OSError: <"):
        run("sample", **with_tool("raise OSError(object())", samples=16))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_limit_is_for_one_call(is_async, monkeypatch):
    """By a clock that only the calls move."""
    clock = [0.0]
    monkeypatch.setattr(calling.time, "monotonic", lambda: clock[0])

    def plain(seconds):
        clock[0] += seconds
        calling.time.sleep(0.15 if seconds < 2 else 999)
        return 1

    async def blocking(seconds):
        await calling.asyncio.sleep(0)
        return plain(seconds)

    def calls(*seconds):
        return [
            calling.Call("f", "", blocking if is_async else plain, {"seconds": x}, int, ("--limit", 2)) for x in seconds
        ]

    assert calling.run(calls(*[0.5] * 8)) == [1] * 8
    with pytest.raises(user_code.Fault, match="no answer within --limit 2"):
        calling.run(calls(0.5, 3))


def test_a_plain_function_may_run_a_loop_of_its_own():
    def own():
        return calling.asyncio.run(calling.asyncio.sleep(0, 4))

    assert calling.run([calling.Call("f", "", own, {}, int, ("", None))]) == [4]


def test_after_sigterm_the_run_saves_and_then_closes_all_instances_at_once(given, monkeypatch, tmp_path):
    code = """
import threading
out, everyone = Path(__file__).with_name("out"), threading.Barrier(8)

def is_step_two():
    return '"step": 1' in (out / "metrics.jsonl").read_text()

class Slow(Game):
    def step(self, text):
        if is_step_two():
            os.kill(os.getpid(), signal.SIGTERM)
        return super().step(text)

    def close(self):
        if is_step_two():
            everyone.wait(60)
            with open(out / "closed", "a") as file:
                file.write(f"{(out / 'checkpoints/step-1').exists()} ")
"""
    monkeypatch.setattr(ending, "GRACE", 0)
    with pytest.raises(UserError, match="step 2: the run was told to stop.*Step 1 is saved"):
        run("grpo", **given("out", GAME + code, "Slow", **TRAINING))
    assert (tmp_path / "out/closed").read_text() == "True " * 8


def test_a_reward_function_gets_whole_groups_on_any_ranks(llama, two_ranks, tmp_path):
    code = "def f(prompts): return [prompts.count(each) for each in prompts]"
    flags = dict(model=llama, reward=f"{write(tmp_path, code)}:f", max_new_tokens=3)
    flags["data"] = write_rows(tmp_path / "d.jsonl", [{"prompt": each} for each in "abc"])
    out = two_ranks.run("grpo", out=tmp_path / "grpo", **flags | TRAINING | dict(batch_size=12, group_size=4))
    assert [line["score"] for line in metrics(out)[1:]] == [4, 4]
    out = two_ranks.run("sample", out=tmp_path / "sample", samples=4, **flags)
    assert {line["score"] for line in read_rows(out / "samples.jsonl")} == {4}


def test_a_nan_from_a_reward_that_reads_the_environment_fails_its_episode(given):
    code = GAME + "def f(environments): return [1 if environments[0].level < 1 else float('nan')]"
    flags = given("out", code, "Game", [{"level": n} for n in (2, 3, 4, 1)])
    lines = read_rows(run("sample", **flags, reward=flags["environment"].replace(":Game", ":f")) / "samples.jsonl")
    assert [line["score/1"] for line in lines] == [1, 1, 1, None] and "finite number" in lines[3]["failure"]
