"""Stock templates, and the two fast paths for many rows: frames, and tokenising in pieces."""

import functools
import random

import numpy as np
import pytest
from data_fixtures import CHATML, chat, make_tokenizer
from helpers import make_model

from benchmarks import templates as sweep
from plumbing import models
from plumbing.chat import templates
from plumbing.chat.messages import Unusable
from plumbing.chat.tokenising import Cutter
from plumbing.rollouts import turns

TRL = {file.stem: file for file in sweep.files()}


def test_no_template_that_trl_ships_teaches_the_wrong_thing(monkeypatch):
    find_style = functools.lru_cache(1)(templates.find_style)  # once for a template's nine chats
    for module in (templates, sweep.chat):
        monkeypatch.setattr(module, "find_style", find_style)
    verdicts = {}
    for name, file in TRL.items():
        tokenizer = sweep.make_tokenizer(file.read_text())
        verdicts |= {(name, kind): sweep.judge(tokenizer, messages) for kind, messages in sweep.CHATS.items()}
    assert {key: why for key, (verdict, why) in verdicts.items() if verdict == "wrong"} == {}
    for name in ("qwen2_5", "qwen3", "glm4moe", "gemma4_v10"):
        assert {verdicts[name, kind][0] for kind in sweep.CHATS} == {"right"}, name
    assert verdicts["gptoss", "two calls at once"][0] == "refused"


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "glm4moe", "gemma4_v10", "mistral_large_4"])
def test_a_tools_result_follows_a_turn_under_stock_templates(name):
    tokenizer = sweep.make_tokenizer(TRL[name].read_text())
    stops, transcript = templates.stop_ids(tokenizer), turns.Transcript(np.arange(3), {"prompt": []}, ids=[1])
    ids, _ = turns.Writer(tokenizer, stops, (), True).encode(transcript, [{"role": "tool", "content": "RESULT"}])
    assert "RESULT" in (text := tokenizer.decode(ids)) and templates.MARK not in text


def test_the_checkpoints_own_stop_tokens_end_turns(tmp_path):
    folder = make_model(tmp_path, generation={"eos_token_id": [256, 257]}, vocab_size=258)
    tokenizer = templates.load_tokenizer(folder)
    tokenizer.add_tokens(["<|user|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert templates.find_style(models.load_tokenizer(models.ModelArgs(folder))).stops == ("<eos>", "<|user|>")


def rendered(style, messages, opens):
    try:
        return templates.render(style, messages, {"tools": None}, opens)
    except Unusable as reason:
        return str(reason)


def test_frames_render_as_the_template_does():
    rng, taken = random.Random(0), 0
    odd = ["m.content.replace('b', 'B')", "m.content[:50]", "m.content | tojson", "m.content.replace('-', '')"]
    odd += [
        "m.content if m.content[0] != '{' else ''",
        "m.content if m != messages[0]",
        "m.content.split() | join(' ')",
    ]
    texts = [CHATML.replace("m.content", each) for each in odd]
    texts += [TRL[name].read_text() for name in ("qwen3", "llama3_1", "gptoss", "glm4moe", "gemma3", "mistral_v3")]
    pieces = [*'ab \n"{-é', "</think>", "<think>", "\r\n", "/nothink", "<tool_response>", "</tool_response>", "x" * 60]
    for text in texts:
        style = templates.find_style(sweep.make_tokenizer(text))
        quick = templates.for_many(style)
        for _ in range(80):
            said = ["".join(rng.choices(pieces[: rng.choice([8, 99])], k=rng.randint(1, 4))) for _ in range(3)]
            messages, opens = chat(*said[: rng.randint(2, 3)]), rng.random() < 0.5
            assert rendered(quick, messages, opens) == rendered(style, messages, opens)
            taken += quick.frames(messages, opens) is not None
    assert taken > 30


@pytest.mark.parametrize(("metaspace", "joins_words"), [(False, False), (True, False), (False, True)])
def test_text_in_pieces_has_the_ids_and_offsets_of_the_whole(metaspace, joins_words):
    tokenizer, rng = make_tokenizer(metaspace=metaspace), random.Random(0)
    tokenizer.add_tokens(["is one"] * joins_words)
    cutter = Cutter(templates.find_style(tokenizer), by_words=True)
    assert cutter._by_words != joins_words
    pieces = [" one", " two", " is", "The", " ", "  ", "\n", " $", "5", ".", "é", "'s", "<|im_end|>", "</s>"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(300)]
    for text, ours, whole in zip(texts, cutter(texts, [False] * 300), tokenizer(texts).encodings):
        assert ours.ids.tolist() == whole.ids
        counts = [sum(end <= at for _, end in whole.offsets) for at in range(len(text) + 1)]
        assert [ours.ending_by(at) for at in range(len(text) + 1)] == counts
