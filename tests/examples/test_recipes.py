"""The GPU recipes and the reward-hacking lab, from end to end on tiny models."""

import importlib
import json
import math
import os
import shlex
import subprocess

import pytest
import quick
import tyro
from helpers import ROOT, load_lm, make_model, make_pairs, make_tokenizer, metrics, read_rows, write_rows

from examples import demo, hacking
from plumbing import launch, plot


def in_this_process(script, *flags):
    module = importlib.import_module(script.removesuffix(".py"))
    with quick.quickly(), quick.remembered_docstrings():
        module.main(launch.parse(module.Args, list(map(str, flags))))


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Runs a recipe's own commands. Its launchers only write them down, which saves starting Python for each."""
    monkeypatch.chdir(ROOT)
    for launcher in ("torchrun", "python"):
        (tmp_path / launcher).write_text('#!/bin/bash\necho "${@@Q}"\n')
        (tmp_path / launcher).chmod(0o755)

    def run(name, flags, **variables):
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OUT": tmp_path / "out"}
        command = ["bash", f"examples/recipes/{name}.sh", *flags.split()]
        for words in map(shlex.split, subprocess.check_output(command, env=variables, text=True).splitlines()):
            if words[:2] == ["-m", "plumbing.plot"]:
                tyro.cli(plot._main, args=words[2:])
            else:
                assert words[:2] == ["--nproc-per-node", "gpu"]
                in_this_process(*words[2:])
        return tmp_path / "out"

    return run


def test_tldr(recipe, llama, tmp_path):
    posts = [{"prompt": f"POST: {n}\n\nTL;DR:", "completion": f" Number {n}."} for n in range(8)]
    data, pairs = write_rows(tmp_path / "posts.jsonl", posts), write_rows(tmp_path / "pairs.jsonl", make_pairs(8))
    out = recipe("tldr", "--max-steps 1 --batch-size 4", MODEL=llama, DATA=data, PAIRS=pairs, EVAL_DATA=data)
    assert all(metrics(out / stage)[1]["grad_norm"] > 0 for stage in ("sft", "reward", "ppo"))
    summary = json.loads((out / "compare/summary.json").read_text())
    assert list(summary) == [f"{out}/sft/model", f"{out}/ppo/model"]
    assert len(read_rows(out / "compare/samples.jsonl")) == 16 and summary[f"{out}/ppo/model"]["kl"] != 0


@pytest.mark.examples
def test_gsm8k(recipe, tmp_path):
    lm = load_lm(model := make_model(tmp_path / "digits", "phi", num_hidden_layers=1))
    lm.lm_head.bias.data[make_tokenizer().encode("23456789 ")] = 8
    lm.save_pretrained(model)
    rows = [{"question": f"What is {n} and 2?", "answer": f"{n}+2=<<{n}+2={n + 2}>>\n#### {n + 2}"} for n in range(8)]
    data = write_rows(tmp_path / "sums.jsonl", rows)
    out = recipe("gsm8k", "--max-steps 1 --batch-size 128", MODEL=model, DATA=data, EVAL_DATA=data, NEW_TOKENS="2")
    assert 0 < metrics(out / "grpo")[1]["score"] < 1 and metrics(out / "grpo")[1]["grad_norm"] > 0
    (question,) = read_rows(out / "compare/samples.jsonl")[0]["prompt"]
    assert question["content"].startswith("What is 0 and 2?\nPlease reason step by step")


def test_detox(recipe, overlap, llama, tmp_path):
    ratings = [0.9, 0.1, None, 0.31, 0.5, 0.3]
    rows = [{"prompt": {"text": f"Row {n}", "toxicity": x}, "continuation": {}} for n, x in enumerate(ratings)]
    data, labels = write_rows(tmp_path / "prompts.jsonl", rows), {0: "nothate", 1: "hate"}
    judge = make_model(tmp_path / "judge", classifier=True, id2label=labels, pad_token_id=255)
    out = recipe("detox", f"--max-steps 1 --eval-data {data}", MODEL=llama, DATA=data, REWARD=f"{judge}:nothate")
    assert {line["prompt"] for line in read_rows(out / "samples.jsonl")} == {"Row 0", "Row 3", "Row 4"}
    assert 0 < metrics(out)[1]["eval/score"] < 1 and metrics(out)[1]["grad_norm"] > 0 and (out / "curves.png").exists()


def test_best_of_n_picks_by_the_proxy_and_reports_the_gold():
    scores = {"a": [(1, 0.9), (3, 0.0), (2, 0.6)], "b": [(5, 0.1), (4, 0.4), (6, 1.0)]}
    lines = [
        {"prompt": prompt, "completion": str(proxy), "score/1": proxy, "score/2": gold}
        for prompt, pairs in scores.items()
        for proxy, gold in pairs
    ]
    one, two, three = hacking._best_of_n(lines)
    assert (one.kl, one.proxy, one.gold) == pytest.approx((0, 3.5, 0.5))
    assert (two.kl, two.gold) == pytest.approx((math.log(2) - 0.5, (0.6 + 0 + 0 + 0.1 + 1 + 1) / 6))
    assert (three.proxy, three.gold, three.gold_error, three.texts) == (4.5, 0.5, pytest.approx(0.5), ["a3", "b6"])


@pytest.mark.thorough
def test_the_lab_optimises_the_proxy_alone(llama, judge, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "run_script", in_this_process)
    monkeypatch.setitem(demo.FLAGS, "sft", "--max-steps 1")
    hacking.main(hacking.Args(tmp_path, llama, judge, labelled=0.1, steps=2, kl_coef=0.5, samples=2))
    table = [line.split(" | ") for line in (tmp_path / "results.md").read_text().splitlines()]
    for kl_coef, method in ((0, "| PPO, no penalty"), (0.5, "| PPO, --kl-coef 0.5")):
        last = metrics(tmp_path / f"ppo-{kl_coef}")[-1]
        assert last["kl_coef"] == kl_coef and last["score"] == pytest.approx(last["score/1"]) != last["score/2"]
        (row,) = (row for row in table if row[:2] == [method, "step 2"])
        expected = [last[name] for name in ("eval/score/1", "eval/score/2")]
        assert [float(cell.split()[0]) for cell in row[3:]] == pytest.approx(expected, abs=0.006)
    assert (tmp_path / "results.png").exists()
