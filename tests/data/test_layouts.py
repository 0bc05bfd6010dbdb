import contextlib
import copy
import json
import random

import pytest
from data_fixtures import chat

from plumbing.chat.encoding import Content
from plumbing.chat.messages import Unusable
from plumbing.console import UserError
from plumbing.data.columns import Columns
from plumbing.data.row_reader import RowReader, narrow

_GOOD, _BAD = chat("Q", "good")[1:], chat("Q", "bad")[1:]
_PAIRS = [
    {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
    {"chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
    {"chosen": json.dumps(chat("Q", "good")), "rejected": str(chat("Q", "bad"))},
    {"prompt": "Q", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad"), "messages": chat("Q", "good")},
    {"prompt": "Q", "chosen": _GOOD, "rejected": _BAD},
    {"prompt": chat("Q"), "chosen": "good", "rejected": "bad"},
    {"prompt": chat("Q"), "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
    {"system": "", "question": "Q", "chosen": "good", "rejected": "bad"},
    {"input": "Q", "chosen": "good", "rejected": "bad"},
    {"instruction": "Q", "input": "", "output": "other", "chosen": "good", "rejected": "bad"},
    {"Question": "Q", "Up Ranking Answer": "good", "Low Ranking Answer": "bad"},
    {"input": {"messages": chat("Q")}, "preferred_output": _GOOD, "non_preferred_output": _BAD},
    {"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "good"}, "rejected": _BAD},
    {"question": {"full_text": "Q"}, "answer_0": "bad", "answer_1": "good", "score_0": -0.5, "score_1": 0.5},
]
_PAIRS[:0] = [
    {"messages": chat("Q", "good"), "rejected_response": "bad"},
    {"messages": chat("Q", "good"), "chosen": "good", "rejected": "bad"},
    {
        "role": "prompter",
        "text": "Q",
        "replies": [{"role": "assistant", "text": x, "rank": int(x < "c")} for x in ("bad", "good")],
    },
    {
        "conversations": '[{"from": "human", "value": "Q"}]',
        "chosen": '{"from": "gpt", "value": "good"}',
        "rejected": "bad",
    },
]
_DEMONSTRATIONS = [
    {"messages": chat("Q", "good")},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}], "tool_calls": None}, *_GOOD]},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "good"}]},
    {"prompt": chat("Q"), "completion": _GOOD, "label": True},
    {"messages": [{"role": "user", "content": [{"type": "text", "value": "Q"}]}, *_GOOD]},
    {"instruction": "Q", "context": "", "response": "good"},
    {"Question": "Q", "Answer": "good"},
    {"messages": chat("Q"), "response": "good"},
    {"conversation": [{"input": "Q", "output": "good"}]},
]


def _contents(row, answers, columns=(), first=None) -> list[Content]:
    reader = RowReader(first or row, Columns(columns), answers)
    return [narrow(content, answers) for content in reader.contents(row)]


def _node(role, text, *replies, **fields):
    return {"role": role, "text": text, "replies": list(replies), **fields}


_TREE = {
    "prompt": _node(
        "prompter",
        "Q",
        _node("assistant", "third", rank=3),
        _node("assistant", "gone", _node("prompter", "lost", _node("assistant", "lost")), rank=0, deleted=True),
        _node(
            "assistant",
            "first",
            _node("prompter", "unanswered"),
            _node("prompter", "Q2", _node("assistant", "worse", rank=1), _node("assistant", "better", rank=0)),
            rank=1,
        ),
        _node("assistant", "second", rank=2),
        _node("assistant", "unranked"),
    )
}


@pytest.mark.parametrize("row", _PAIRS)
def test_every_pair_layout_means_the_same(row):
    assert _contents(row, 2) == [Content(chat("Q"), (_GOOD, _BAD))]


@pytest.mark.parametrize("row", _PAIRS + _DEMONSTRATIONS)
def test_every_layout_with_an_answer_gives_a_demonstration_and_a_prompt(row):
    assert _contents(row, 1) == [Content(chat("Q"), (_GOOD,))]
    assert _contents(row, 0) == [Content(chat("Q"))]


def test_strings_beside_a_prompt_are_raw_text():
    assert _contents({"prompt": "a ", "chosen": "b", "rejected": " c"}, 2) == [Content("a ", ("b", " c"))]
    assert _contents({"text": "a b"}, 0) == [Content("a b")]


def test_system_and_context_join_the_conversation():
    [content] = _contents({"system": "S", "instruction": "Q", "input": "C", "output": "good"}, 1)
    assert content.prompt == chat("Q\n\nC", system="S")


def test_a_tree_gives_ranked_siblings_and_its_best_path():
    pairs = [[len(pair.prompt), *(side[0]["content"] for side in pair.answers)] for pair in _contents(_TREE, 2)]
    assert pairs == [[1, "first", "second"], [1, "first", "third"], [1, "second", "third"], [3, "better", "worse"]]
    [path] = _contents(_TREE, 1)
    assert path.prompt + path.answers[0] == chat("Q", "first", "Q2", "better")


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [("It is good", "It is good indeed", "It is"), ("Yes", "No", ""), ("It is grey", "It is green", "It is")],
)
def test_texts_without_a_prompt_split_so_that_they_rebuild(chosen, rejected, prompt):
    [content] = _contents({"chosen": chosen, "rejected": rejected}, 2)
    assert content.prompt == prompt
    assert [prompt + answer for answer in content.answers] == [chosen, rejected]


def test_chats_without_a_prompt_split_on_whole_messages():
    chosen, rejected = chat("Q", "A", "Q2", "It is good"), chat("Q", "A", "Q2", "It is bad")
    assert _contents({"chosen": chosen, "rejected": rejected}, 2) == [Content(chosen[:3], (chosen[3:], rejected[3:]))]


def test_a_speaker_named_twice_running_stays_in_the_text():
    text = "\n\nHuman: Q: why\n\nAssistant: a\n\nAssistant: b"
    [content] = _contents({"chosen": text, "rejected": text + "c"}, 1)
    assert content.prompt + content.answers[0] == chat("Q: why", "a\n\nAssistant: b")


def test_numbers_are_text_and_unused_fields_are_ignored():
    for unused in (1, "one", [{}]):
        row = {"prompt": "6 x 7 = ", "completion": 42, "id": unused, "margin": unused}
        assert _contents(row, 1) == [Content("6 x 7 = ", ("42",))]


def test_a_mapped_column_wins_over_one_with_our_name():
    row = {"prompt": "Q", "answer": "bad", "Best Reply": "good"}
    assert _contents(row, 1, ("question=prompt", "answer=best_reply")) == [Content(chat("Q"), (_GOOD,))]
    with pytest.raises(UserError, match="NAME=YOUR_COLUMN"):
        Columns(("reply=answer",))


@pytest.mark.parametrize(
    ("row", "answers", "message"),
    [
        ({"query": "Q", "reply": "A"}, 1, r"found the columns query, reply.*prompt \+ completion.*--columns"),
        ({"prompt": "Q", "completion": "A"}, 2, r"pairs need.*chosen \+ rejected"),
        ({"prompt": "Q", "completion": None}, 1, "'completion' is missing"),
        ({"prompt": "Q", "completion": float("nan")}, 1, "'completion' is not text"),
        ({"prompt": "\ud83d"}, 0, "'prompt' holds half"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, 1, r"messages\[0\].*narrator"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 0, r"messages\[0\].content.*'image'"),
        ({"messages": "[{'role': 'user', 'content': 'Q'}\n {'role': 'x'}]"}, 1, "printout of an array.*JSONL"),
        ({"task": "Q", "items": [{"in": 1}]}, 1, r"task, items.0.in.*--columns.*--map"),
        (_PAIRS[5] | {"margin": "1,250"}, 2, "'margin' is not a finite number"),
        ({"parent_id": None, "role": "prompter", "text": "Q"}, 1, "trees file"),
    ],
)
def test_a_broken_row_names_its_field(row, answers, message):
    with pytest.raises(UserError, match=message):
        _contents(row, answers)


def test_a_first_row_without_its_prompt_does_not_hide_the_others():
    with pytest.raises(UserError, match="'question' would not reach the model"):
        _contents({"question": "Q", "chosen": "a", "rejected": "b"}, 2, first={"chosen": "a", "rejected": "b"})


@pytest.mark.parametrize(
    ("row", "answers", "reason"),
    [
        (_PAIRS[-1] | {"score_0": 0, "score_1": 0}, 2, "neither answer is preferred"),
        ({"chosen": chat("Q", "A"), "rejected": chat("Other", "B")}, 2, "different prompts"),
        ({"messages": chat("Q")}, 1, "no answer"),
        ({"question": "Q", "answer": " "}, 1, "answer is empty"),
    ],
)
def test_a_row_with_nothing_to_learn_says_why(row, answers, reason):
    with pytest.raises(Unusable, match=reason):
        _contents(row, answers)


def test_any_value_in_any_field_gives_content_or_a_message():
    odd = [None, "", "x", 0, 10**400, True, [], {}, [[]], [{}], ["x"], {"role": "user"}, chat("Q"), "[{'role'"]
    for seed in range(3000):
        rng = random.Random(seed)
        first = rng.choice([*_PAIRS, *_DEMONSTRATIONS, _TREE])
        node = row = copy.deepcopy(first)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.3:
                break
            node = node[key]
        node[key] = rng.choice(odd)
        with contextlib.suppress(UserError, Unusable):
            _contents(row, rng.randrange(3), first=first)
