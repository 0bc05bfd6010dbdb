"""tokens.html shows what the update used, and keeps users' text as text."""

import numpy as np
import pytest
import torch
from helpers import make_tokenizer, run
from page import Page

import common
import ppo
from plumbing.rollouts import token_page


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
