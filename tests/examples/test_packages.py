"""The examples that use other packages, against those packages."""

import json
import multiprocessing
import socket
import subprocess
import sys
import time

import pytest
from faults import free_port
from helpers import ROOT, metrics, read_rows, run, write_rows

from examples import errands


def reply(text):
    return [{"role": "assistant", "content": text}]


def test_errands_rewards_the_next_place_alone(tmp_path):
    for texts, rewards in (
        (["Zoo.", "the bank", "park"], [1, 1, 1]),
        (["zoo", "bank, then park"], [1, 0]),
        ([""], [0]),
    ):
        (game := errands.Errands()).reset(["zoo", "bank", "park"])
        _, given, ended, *_ = zip(*map(game.step, texts))
        assert [3 * x for x in given] == rewards and ended == (False,) * (len(texts) - 1) + (True,)
    errands.write_routes(tmp_path)
    train, held_out = ({x for row in read_rows(path) for x in row["route"]} for path in tmp_path.iterdir())
    assert train and held_out and not train & held_out


@pytest.mark.examples
def test_reasoning_gym(llama, tmp_path):
    from examples import reasoning_tasks

    reasoning_tasks.write_tasks("chain_sum", tmp_path, json.dumps({"max_terms": 2, "max_digits": 1}), 60, 5)
    train, held_out = read_rows(tmp_path / "train.jsonl"), read_rows(tmp_path / "held_out.jsonl")
    assert len(held_out) == 5 and not {row["question"] for row in train} & {row["question"] for row in held_out}
    entry = train[0]["entry"]
    right = eval(entry["metadata"]["expression"])
    replies = [reply(text) for text in (f" {right}", f"So <answer>{right}</answer>", "no")]
    assert reasoning_tasks.score(replies, [entry] * 3) == [1, 1, 0]
    given = dict(data=tmp_path / "held_out.jsonl", reward="examples.reasoning_tasks:score", max_new_tokens=3)
    lines = read_rows(run("sample", model=llama, out=tmp_path / "out", **given) / "samples.jsonl")
    assert [0 <= line["score"] <= 1 for line in lines] == [True] * 5


@pytest.mark.examples
def test_math_verify_is_killed_when_it_hangs(monkeypatch):
    from examples import math_checker

    before, texts = set(multiprocessing.active_children()), [r"So \boxed{\frac{1}{2}}", "It is 1,200.", "It is 7"]
    monkeypatch.setattr(math_checker, "PATIENCE", 60)
    scores = math_checker.correct(list(map(reply, texts)), ["0.5", "6 * 200\n#### 1,200", 8])
    assert scores == [{"score": score, "timed_out": 0} for score in (1, 1, 0)]
    (worker,) = set(multiprocessing.active_children()) - before
    monkeypatch.setattr(math_checker, "PATIENCE", 0.5)
    assert (
        math_checker.correct([r"\boxed{9^{9^{9^9}}}"], [1]) == [{"score": 0, "timed_out": 1}] and not worker.is_alive()
    )
    monkeypatch.setattr(math_checker, "PATIENCE", 60)
    assert math_checker.correct(["3"], [3])[0]["score"] == 1
    math_checker._worker().terminate()
    math_checker._worker.cache_clear()


@pytest.mark.examples
def test_an_openenv_server_on_loopback(flags, overlap, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENENV_URL", f"http://127.0.0.1:{(port := free_port())}")
    server = subprocess.Popen([sys.executable, "-m", "examples.openenv_game", "--port", str(port)], cwd=ROOT)
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        data = write_rows(tmp_path / "d.jsonl", [{"seed": n} for n in range(10)])
        given = dict(environment="examples/openenv_game.py:Remote", max_new_tokens=200, max_turn_tokens=10, reward=None)
        out = run("grpo", **flags("grpo", tmp_path / "out", data=data, eval_data=data, max_steps=1, **given))
    finally:
        server.kill()
        server.wait()
    for digit, line in enumerate(read_rows(out / "samples.jsonl")[:10]):
        texts = [message["content"] + "0" for message in line["messages"][::2]]
        guesses = [int(next(x for x in text if x in "0123456789")) for text in texts]
        assert [m["content"] for m in line["messages"][1::2]] == [
            "Higher." if x < digit else "Lower." for x in guesses[:-1]
        ]
        assert line["score"] == (guesses[-1] == digit) and (line["score"] or len(guesses) == 4)
    assert metrics(out)[0]["eval/score"] > 0
