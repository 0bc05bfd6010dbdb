"""A row is read as it was meant, or a line says what was not: fields, marks, templates and --map."""

import json
import re

import numpy as np
import pytest
from data_fixtures import CHATML, THINKS, TOOLS, chat, make_tokenizer, targets, write_jsonl

from plumbing import console, data
from plumbing.chat import encode_answers
from plumbing.chat.messages import chat as as_chat
from plumbing.console import UserError
from plumbing.data import formats
from plumbing.models import sampling

LOADERS = [data.load_prompts, data.load_demonstrations, data.load_pairs]
STRIPS = THINKS.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.fixture
def read(tmp_path, capsys):
    """The examples as prompts and targets in text, the warnings, and the data set."""

    def of(rows, answers=1, template=TOOLS, **flags):
        tokenizer = make_tokenizer(template)
        args = data.DataArgs((write_jsonl(tmp_path / "rows.jsonl", rows),), eval_fraction=0, **flags)
        dataset = LOADERS[answers](args, tokenizer, 500, 0)[0]
        texts = [(tokenizer.decode(e.prompt), *(targets(tokenizer, e, i) for i in range(answers))) for e in dataset]
        return texts, [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning:")], dataset

    return of


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"question": "Q", "answer": "A", "passage": "P"}, "2 have the column 'passage'.*--map.*--columns"),
        ({"question": "Q", "answer": "A", "correct": False}, "the column 'correct'"),
        ({"prompt": "Q", "completion": "A", "context": "C"}, "the column 'context'"),
        ({"instruction": "I", "output": "A", "source": "The cat sat."}, "the column 'source'"),
        ({"instruction": "I", "output": "negative", "label": 0}, "the column 'label'"),
        ({"messages": chat("Q", [{"type": "text", "text": "A", "train": False}])}, "'messages.content.train'"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "value": "B"}]}, "'messages.value'"),
        ({"prompt": "今天天气", "completion": "问: 今天天气很好"}, "repeating the prompt"),
        ({"text": "T", "label": 0}, "the column 'label'"),
        ({"messages": chat("Q", "A", system="S"), "system": "Another"}, "the column 'system'"),
        ({"prompt": "Another", "completion": chat("Q", "A")}, "the column 'prompt'"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "refusal": 0}]}, "'messages.refusal'.*--map"),
        ({"messages": chat([{"type": "text", "text": "Q", "hint": "H"}], "A")}, "'messages.content.hint'"),
        ({"prompt": "It is", "completion": "It is hot"}, "repeating the prompt"),
        ({"question": '["Q", "R"]', "answer": "A"}, "hold a list in 'question'"),
        ({"question": "Q", "answer": '{"text": "A"}'}, "hold a JSON object in 'answer'"),
        ({"question": "Q", "answer": "A", "chat_template_kwargs": {"tone": 1}}, "set tone, which the chat template"),
    ],
)
def test_what_is_not_used_is_named_once(read, row, warning):
    (said,) = read([row, row])[1]
    assert re.search(warning, said)


def test_ids_blanks_repeats_and_what_rewards_get_are_not_warned_of(read):
    row = {"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B"), "messages": chat("Q", "A")}
    row |= {"promptId": 3, "source": "web", "created_at": "today", "notes": "", "system": None}
    assert read([row], 2)[1] == read([row], 1)[1] == []
    assert read([{"question": "Q", "answer": x} for x in ("A", "B", "[1, 2]")])[1] == []
    _, said, prompts = read([{"messages": chat("Q", "A"), "level": 0}], 0)
    assert not said and prompts.record(0) == {"prompt": chat("Q"), "messages": chat("Q", "A"), "level": 0}


def test_zero_and_false_are_content_and_every_part_of_a_question_is_asked(read):
    row = {"system": 0, "instruction": "I", "input": 0, "context": False, "question": "Q", "answer": 0}
    assert read([row])[:2] == read([{"messages": chat("I\n\n0\n\nfalse\n\nQ", "0", system="0")}])[:2]


@pytest.mark.parametrize("bad", [False, 0, "False"])
def test_what_a_row_marks_as_bad_is_not_learnt(read, bad):
    rows = [{"prompt": chat("Q"), "completion": text, "label": label} for text, label in (("no", bad), ("yes", True))]
    [(_, learnt)], [said], _ = read(rows)
    assert learnt == ["yes<|im_end|>"] and "1 dropped: its label" in said and len(read(rows, 0)[0]) == 2
    for mark in ("loss", "weight", "train"):
        messages = chat("Q", "no", "R", "yes")
        messages[1][mark] = bad
        assert read([{"messages": messages}])[0][0][1] == ["yes<|im_end|>"]
        with pytest.raises(UserError, match="every answer is marked as not for training"):
            read([{"messages": messages[:2]}])


def test_older_spellings_read_as_todays(read):
    function, call = {"name": "add", "description": "Adds"}, {"name": "add", "arguments": '{"x": 1}'}
    asks, answer = {"role": "assistant", "content": "Wait"}, {"role": "assistant", "content": "A"}
    middle = [asks | {"tool_calls": [{"function": call}]}, {"role": "tool", "content": "2"}]
    tools = [{"type": "function", "function": function}]
    today = read([{"messages": [*chat("Q"), *middle, answer], "tools": tools}])[:2]
    middle = [asks | {"function_call": call}, {"role": "function", "content": 2}]
    assert read([{"messages": [*chat("Q"), *middle, answer], "functions": [function]}])[:2] == today
    blocks = [{"type": "text", "text": "Wait"}, {"type": "tool_use", "name": "add", "input": {"x": 1}}]
    blocks = chat("Q", blocks, [{"type": "tool_result", "content": [{"type": "text", "text": "2"}]}], "A")
    assert read([{"messages": blocks, "tools": tools}])[:2] == today and today[1] == []
    whole = read([{"messages": chat("Q", "A", "R", "B", system="S")}])[:2]
    for history in ([["Q", "A"]], chat("Q", "A"), '[["Q", "A"]]'):
        assert read([{"system": "S", "history": history, "instruction": "R", "output": "B"}])[:2] == whole


def test_a_tools_records_are_kept_whole_and_parquet_adds_no_arguments(tmp_path):
    datasets, records = pytest.importorskip("datasets"), [{"text": "Lima", "score": 1}, {"text": "Quito", "score": 2}]
    assert as_chat({"role": "tool", "content": records}, "")[0]["content"] == json.dumps(records)
    rows = [{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {x: 1}}]}]} for x in "ab"]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert [row for _, row in formats.open_rows(str(tmp_path / "a.parquet"), (), "train")[0]()] == rows


def test_a_begun_turn_is_continued(read):
    prompt, opening = chat("Q", "It is"), "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    [(text,)], _, prompts = read([{"prompt": prompt}], 0)
    assert text == opening + "It is"
    texts, _, pairs = read([{"prompt": prompt, "chosen": " one", "rejected": " two"}], 2)
    assert texts == [(text, [" one<|im_end|>"], [" two<|im_end|>"])]
    (scored,) = encode_answers(make_tokenizer(TOOLS), [prompts.record(0)["prompt"]], [" one"], 99)
    assert scored == [*pairs[0].prompt, *pairs[0].continuations[0]]
    assert read([{"prompt": chat("Q", "<think>\nHm")}], 0, STRIPS)[0] == [(opening + "<think>\nHm",)]


def test_flags_fill_in_what_a_row_does_not_say(read):
    rows = [{"question": "Q"}, {"messages": chat("Q", system="Own"), "chat_template_kwargs": {"think": True}}]
    for spelling in ("think=false", "think=False", '{"think": false}'):
        ours, own = (read([row], 0, THINKS, system_prompt="S", template_kwargs=(spelling,))[0][0][0] for row in rows)
        assert ours.startswith("<|im_start|>system\nS<") and ours.endswith("assistant\n")
        assert own.startswith("<|im_start|>system\nOwn<") and own.endswith("<think>\n")
    with pytest.raises(UserError, match="NAME=VALUE"):
        read(rows, 0, template_kwargs=("think",))


@pytest.mark.parametrize("turn", [{"content": "<think>\nwhy\n</think>\n\nA"}, {"content": "A", "reasoning": "why"}])
def test_reasoning_that_a_template_strips_is_put_back(read, turn):
    [(prompt, learnt)], [said], _ = read([{"messages": [*chat("Q"), {"role": "assistant"} | turn]}], 1, STRIPS)
    assert prompt.endswith("<think>\n") and learnt == ["why\n</think>\n\nA<|im_end|>"] and "reasoning" in said


def test_a_lost_call_or_result_drops_the_row(read):
    calls = [{"function": {"name": "add", "arguments": {"x": x}}} for x in ("one", "two")]
    messages = [*chat("Q"), {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "R"}]
    row = {"messages": [*messages, {"role": "assistant", "content": "A"}]}
    with pytest.raises(UserError, match="1 dropped: the chat template leaves out tool calls.*--chat-template"):
        read([row], 1, TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    with pytest.raises(UserError, match="1 dropped: the chat template leaves out a tool's result"):
        read([row], 1, TOOLS.replace("in messages", "in messages if m.role != 'tool'"))


def test_a_reward_can_tell_reasoning_from_the_answer():
    def seen(template, prompt, sampled):
        tokenizer = make_tokenizer(template)
        return sampling.as_written(tokenizer, np.array(tokenizer.encode(prompt)), tokenizer.encode(sampled))

    assert seen(THINKS, "Q <think>\n", "why</think>A") == "<think>\nwhy</think>A"
    assert seen(THINKS, "Q <think>\n</think>\n", "A") == "A"
    assert seen(THINKS, "Q", "<|head|>why<|body|>A") == "<|head|>why<|body|>A"
    assert seen(CHATML, "Q <think>", "<|head|>A") == "A"


def test_a_sample_that_the_template_would_cut_is_scored_with_a_warning(capsys):
    tokenizer = make_tokenizer(CHATML.replace("m.content", "m.content.split('|')[0]"))
    console.forget()
    for _ in range(2):
        whole, cut = encode_answers(tokenizer, [chat("Q")] * 2, ["kept", "kept|and lost"], 99)
    assert whole == cut and capsys.readouterr().out.count("warning: the reward model's template cannot show") == 1


def test_dotted_columns_reach_inside(read):
    expected = read([{"instruction": "I", "input": "x", "output": "y"}])[:2]
    for inner in ([{"in": "x", "out": ["y"]}], '[{"in": "x", "out": ["y"]}]'):
        assert (
            read([{"instruction": "I", "items": inner}], columns=("input=items.in", "output=items.0.out.0"))[:2]
            == expected
        )
    two = [{"instruction": "I", "items": [{"out": "y"}, {"out": "z"}]}]
    assert "the column 'items'" in read(two, columns=("output=items.0.out",))[1][0]
    with pytest.raises(UserError, match="line 1: --columns items.out meets a list of 2"):
        read(two, columns=("output=items.out",))


def test_map_makes_one_row_several_or_none(read, tmp_path):
    code = """
def pairs(row):
    if row["winner"] != "tie":
        return {"question": row["q"], "chosen": row[row["winner"]], "rejected": row["ab".replace(row["winner"], "")]}
def both(row):
    yield from ({"question": row["q"], "answer": row[side]} for side in "ab")
def text(row):
    return "Q"
"""
    (file := tmp_path / "my.py").write_text(code)
    rows = [{"q": "Q", "a": "one", "b": "two", "winner": winner} for winner in ("b", "tie")]
    assert [text[1:] for text in read(rows, 2, map=f"{file}:pairs")[0]] == [(["two<|im_end|>"], ["one<|im_end|>"])]
    assert [text[1][0][:3] for text in read(rows, map=f"{file}:both")[0]] == ["one", "two"] * 2
    with pytest.raises(UserError, match=r"KeyError.* at .*my.py:3, on .*line 2"):
        read([rows[0], {"q": "Q"}], 2, map=f"{file}:pairs")
    with pytest.raises(UserError, match="must return a row"):
        read(rows, map=f"{file}:text")
