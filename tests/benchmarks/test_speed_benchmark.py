"""The speed benchmark's arithmetic and its claim of equal work. Nothing here is timed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from helpers import PYTHON
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import gpu, rollouts, speed, speed_ours, speed_plain
from benchmarks.speed_plain import Job

BROKEN = {"reward": dict(classifier="absent")}


def row(prompt, *answers):
    ids = np.random.default_rng(prompt).integers(200, size=prompt + sum(answers)).tolist()
    sides = [ids[prompt + sum(answers[:i]) :][:n] for i, n in enumerate(answers)]
    return {"prompt": ids[:prompt], "answers": sides, "targets": [[1] * n for n in answers], "record": {"prompt": "a"}}


def test_flops_match_torchs_count(deep_llama):
    lm = transformers.AutoModelForCausalLM.from_pretrained(deep_llama, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        lm(torch.arange(10)[None], logits_to_keep=4).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    attention = 3 * 2 * 4 * 32 * (10 * 11 // 2)  # passes, layers, two products of width 32, visible pairs
    job = Job("sft", deep_llama, "", [[row(6, 4)]])
    assert speed.needed_flops(lm.config, job) == counts[torch.ops.aten.mm] + attention


def test_flops_count_a_prompt_once_and_only_timed_steps(deep_llama):
    config = transformers.AutoConfig.from_pretrained(deep_llama)

    def flops(stage, *batches, **options):
        return speed.needed_flops(config, Job(stage, deep_llama, "", list(batches), **options))

    apart = flops("reward", [row(6, 4), row(6, 3)])
    assert flops("reward", [row(6, 4, 3)]) == apart - flops("reward", [row(6, 0)])
    assert flops("dpo", [row(9, 9)], [row(6, 4)], untimed=1) * 3 == flops("sft", [row(6, 4)]) * 4
    whole, trunk = (flops(stage, [row(6, 4)]) // 3 for stage in ("sft", "reward"))
    assert flops("ppo", [row(6)], new_tokens=4) == 8 * whole + 8 * trunk


def test_the_ratio_is_the_median_of_paired_ratios():
    assert speed.ratio([1, 2, 4], [3, 2, 8]) == "**2.00** (1.00 to 3.00, n=3)"  # the medians' ratio is 1.5


def test_timed_rows_are_typical():
    rows = [row(*lengths) for lengths in np.random.default_rng(0).lognormal(3, 0.7, (600, 3)).astype(int) + 1]
    batch = speed.typical(rows, 16, seed=0)
    assert len(batch) == 16
    assert np.mean(list(map(speed.tokens, batch))) == pytest.approx(np.mean(list(map(speed.tokens, rows))), rel=0.04)


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "ppo"])
def test_we_and_the_plain_loop_do_the_same_work(stage, deep_llama, judge):
    answers = {"sft": 1, "ppo": 0}.get(stage, 2)
    job = Job(stage, deep_llama, judge, [[row(n, *[n + 2, 3][:answers]) for n in (2, 9, 5)]], micro=2, new_tokens=20)
    ours = speed_ours.measure(replace(job, options=["--critic", "separate"] * (stage == "ppo")))
    plain = speed_plain.measure(job)
    if stage == "ppo":
        assert ours["sampled"] == plain["sampled"] == 3 * 20
    else:
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((plain["loss"], plain["grad_norm"]), rel=1e-4)


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("stage", ["grpo", "sample"])
def test_we_and_the_plain_loop_sample_as_much_in_turns(stage, turns, llama):
    job = Job(stage, llama, "", [[row(n, *[5] * (stage == "sample")) for n in (2, 9)]], new_tokens=5, turns=turns)
    assert speed_ours.measure(job)["sampled"] == speed_plain.measure(job)["sampled"] == job.sequences * 5 * turns


def test_rollouts_waste_little(tmp_path):
    work = rollouts.Args(
        prompts=8, prompt_tokens=60, mean_reply=30, max_new_tokens=200, cache_tokens=4000, out=tmp_path
    )
    counts = rollouts.counts(work)
    assert all(0.3 < count <= most for count, most in zip(counts.values(), [1.15, 0.6, 1.6, 1.3], strict=True)), counts


@pytest.mark.thorough
def test_the_gpu_benchmark_runs_tiny_and_a_failed_row_stops_no_other(tmp_path, monkeypatch, capsys):
    job, find_spec = gpu._job, gpu.importlib.util.find_spec
    monkeypatch.setattr(gpu.importlib.util, "find_spec", lambda name, *rest: name != "trl" and find_spec(name, *rest))
    monkeypatch.setattr(gpu, "_job", lambda args, name: replace(job(args, name), **BROKEN.get(name, {})))
    monkeypatch.setattr(speed, "interpreter", lambda side: PYTHON)
    with pytest.raises(SystemExit, match="True"):
        gpu.main(gpu.Args(tiny=True, out=tmp_path))
    printed = capsys.readouterr().out
    rows = {line.split()[1].strip(",;"): line.split(" | ")[1:] for line in printed.splitlines() if line.startswith("|")}
    assert [rows[name][-1] for name in ("Sampler's", "Training", "Gradient")] == ["ok |"] * 3
    assert rows["Reward"][:2] == ["FAILED", "FAILED"] and printed.count("FAILED") == 2
    for name in ("SFT", "DPO", "Sampling", "Long-tailed", "Ten", "PPO", "GRPO"):
        assert float(rows[name][0].replace(",", "")) > 0 and "×" in rows[name][1] and "% of" in rows[name][4]
    ours, plain = rows["SFT"][-1].strip(" |").split(", ")[:2]
    assert ours == plain and printed.count("Top costs") == 7 and "fast path for Llama-2-7B" in printed


def test_the_gpu_benchmark_tells_a_wrong_result_from_rounding(capsys):
    assert gpu._exactness({"said": "", "errors": {"Gradient": [2e-2, 1e-2]}})
    assert not gpu._exactness({"said": "", "errors": {"Gradient": [5e-2, 1e-2]}})
    assert not gpu._exactness({"said": "", "errors": {"Gradient": [float("nan"), 1e-2]}})
    assert capsys.readouterr().out.count("WRONG") == 2
