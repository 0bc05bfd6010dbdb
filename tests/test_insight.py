"""What a run shows besides its loss: samples, what rewards log, the baseline, the split, and the token page."""

import html.parser
import json

import numpy as np
import pytest
import torch
from helpers import make_pairs, make_tokenizer, metrics, read_rows, run, write_rows

import common
import ppo
from plumbing import token_page
from plumbing.console import UserError

REWARDS = """
import numpy as np

def long(completion_ids, log_metric, log_extra):
    lengths = np.array([len(ids) for ids in completion_ids])
    log_metric("length", lengths.mean())
    log_extra("twice", 2 * lengths)
    log_extra("score", ["mine"] * len(lengths))
    return lengths / 10

def odd(completion_ids):
    return [1.0 if ids[0] % 2 else None for ids in completion_ids]

def short_column(completions, log_extra):
    log_extra("few", [])

def wordy_metric(completions, log_metric):
    log_metric("mood", "good")
"""


class Page(html.parser.HTMLParser):
    """Its tags, and for each table row its text and each token's number."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.rows = set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        if tag == "tr":
            self.rows.append({"th": "", "td": "", "numbers": []})
        if tag == "span":
            self.rows[-1]["numbers"].append(float(dict(attributes)["title"]))
        self.cell = tag if tag in ("th", "td") else "td" if tag == "span" else None

    def handle_endtag(self, tag):
        self.cell = None

    def handle_data(self, text):
        if getattr(self, "cell", None):
            self.rows[-1][self.cell] += text


@pytest.mark.parametrize("script", ["ppo", "grpo"])
def test_samples_and_evaluation_show_each_reward_and_what_it_logged(script, flags, two_ranks, tmp_path):
    (tmp_path / "my.py").write_text(REWARDS)
    changes = dict(reward=[f"{tmp_path}/my.py:{name}" for name in ("long", "odd")], reward_weights=[1, 3], max_steps=1)
    changes |= dict(eval_data=write_rows(tmp_path / "eval.jsonl", make_pairs(7, seed=2)))  # batches of 4 and 3
    for out in (
        run(script, **flags(script, tmp_path / "1", **changes)),
        two_ranks.run(script, **flags(script, tmp_path / "2", **changes)),
    ):
        line, samples = metrics(out)[1], read_rows(out / "samples.jsonl")[7:]
        for s in samples:
            assert (s["score/1"], s["twice"], s["reward/score"]) == (s["length"] / 10, 2 * s["length"], "mine")
            assert s["score"] == pytest.approx(s["score/1"] + 3 * (s["score/2"] or 0))
            assert s["finished"] or s["length"] == 10
        assert {s["score/2"] for s in samples} == {None, 1} and any(s["kl"] for s in samples)
        fields = {name: name for name in ("score", "score/1", "score/2", "kl", "length")}
        for name, field in (fields | {"eos_rate": "finished", "reward/length": "length"}).items():
            assert line[f"eval/{name}"] == pytest.approx(np.mean([s[field] or 0 for s in samples]), abs=1e-5), name
        assert line["reward/length"] == pytest.approx(line["length"])
        assert [row["th"] for row in Page(out / "tokens.html").rows].count("advantage") == 4


@pytest.mark.parametrize(("name", "message"), [("short_column", "one value for each"), ("wordy_metric", "one number")])
def test_a_wrong_log_call_is_named(name, message, flags, tmp_path):
    (tmp_path / "my.py").write_text(REWARDS)
    with pytest.raises(UserError, match=f"my.py:{name} .*{message}"):
        run("ppo", **flags("ppo", tmp_path / "out", reward=f"{tmp_path}/my.py:{name}"))


@pytest.mark.parametrize("script", ["reward", "dpo"])
def test_the_longer_answer_baseline(script, flags, tmp_path):
    sides = [("aaa", "b"), ("aaaa", "b"), ("aa", "bb"), ("a", "bbb")]
    data = write_rows(tmp_path / "eval.jsonl", [dict(prompt="q:", chosen=a, rejected=b) for a, b in sides])
    assert (
        metrics(run(script, **flags(script, tmp_path / "out", eval_data=data, max_steps=0)))[0]["eval/longer_accuracy"]
        == 2.5 / 4
    )


def test_the_split_seed_alone_decides_what_is_held_out(flags, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", make_pairs(60)) + "@0.5"

    def of(seed, split_seed):
        changes = dict(data=data, eval_data=None, eval_fraction=0.2, max_steps=1, seed=seed, split_seed=split_seed)
        out = run("sft", **flags("sft", tmp_path / f"{seed}-{split_seed}", **changes))
        return json.loads((out / "args.json").read_text())["settings"]["held-out data"], metrics(out)[1]["loss"]

    default, same, other_order, other_split = of(1, None), of(1, 1), of(2, 1), of(1, 0)
    assert default == same and other_order[0] == same[0] != other_split[0] and other_order[1] != same[1]


def test_the_page_has_the_numbers_that_the_update_used(flags, tmp_path, monkeypatch):
    seen, update = [], ppo.update
    monkeypatch.setattr(ppo, "update", lambda *args: seen.append(args[3:5]) or update(*args))
    rows = Page(run("ppo", **flags("ppo", tmp_path)) / "tokens.html").rows
    rollout, advantages = seen[-1]
    used = {"KL": rollout.logprobs - rollout.reference_logprobs, "value": rollout.values, "advantage": advantages}
    for name, values in used.items():
        shown = [x for row in rows if row["th"] == name for x in row["numbers"]]
        assert shown == pytest.approx(values[rollout.mask > 0].tolist(), rel=1e-3) and any(shown)


def test_users_text_stays_text_on_the_page(tmp_path):
    text, tokenizer = '</td><script>alert("é 漢 🙂")</script><img src=x onerror=y> &amp;', make_tokenizer()
    ids = np.array(tokenizer.encode(text))
    examples, values = [common.Example(ids, (ids, ids))], torch.full((2, len(ids)), torch.nan)
    lines = [{"prompt": text, text: text}, {"prompt": [{"role": "user", "content": text + "\ud800"}]}]
    token_page.write(tmp_path, 1, tokenizer, examples, lines, {"KL": values})
    page = Page(tmp_path / "tokens.html")
    assert [row["td"] for row in page.rows] == [text, text, f"user: {text}\\ud800", text]
    assert len(page.rows[1]["numbers"]) == len(ids) and not page.tags & {"script", "img", "src", "onerror", "href"}
