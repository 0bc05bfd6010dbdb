"""A row is read as it was meant, or a line says what was not: fields, marks, templates and --map."""

import copy
import json
import os
import random
import re

import numpy as np
import pyarrow
import pytest
from data_fixtures import (
    CHATML,
    THINKS,
    TOOLS,
    as_scored,
    chat,
    load_demonstrations,
    load_pairs,
    load_prompts,
    make_tokenizer,
    targets,
    write_jsonl,
)
from pyarrow import parquet

from plumbing import data
from plumbing.chat.messages import chat as as_chat
from plumbing.console import UserError
from plumbing.data import formats
from plumbing.rollouts import texts

LOADERS = [load_prompts, load_demonstrations, load_pairs]
STRIPS = THINKS.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.fixture
def read(tmp_path, capsys):
    """The examples as prompts and targets in text, what was said of the rows, and the data set."""

    def of(rows, answers=1, template=TOOLS, **flags):
        tokenizer = make_tokenizer(template)
        args = data.DataArgs((write_jsonl(tmp_path / "rows.jsonl", rows),), eval_fraction=0, **flags)
        dataset = LOADERS[answers](args, tokenizer, 500, 0)[0]
        texts = [(tokenizer.decode(e.prompt), *(targets(tokenizer, e, i) for i in range(answers))) for e in dataset]
        return (
            texts,
            [line for line in capsys.readouterr().out.splitlines() if re.search("not read|first at", line)],
            dataset,
        )

    return of


@pytest.mark.parametrize(
    ("row", "unread"),
    [
        ({"question": "Q", "answer": "A", "passage": "P", "correct": False, "notes": ""}, "passage, correct"),
        ({"instruction": "I", "output": "negative", "label": 0}, "label"),
        ({"text": "T", "label": 0}, "label"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A", "label": 0}]}, "messages.label"),
        ({"question": "Q", "answer": "A", "chat_template_kwargs": {"tone": 1}}, "chat_template_kwargs.tone"),
    ],
)
def test_one_line_lists_what_is_not_read(read, row, unread):
    (said,) = read([row, row])[1]
    assert said.endswith(f"2 demonstrations kept; not read: {unread}")


def test_repeats_are_not_listed_and_a_rewards_column_gets_no_advice(read):
    row = {"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B"), "messages": chat("Q", "A")}
    assert read([row | {"system": None}], 2)[1] == read([row], 1)[1] == []
    _, [said], prompts = read([{"messages": chat("Q", "A"), "solution": "It is A."}], 0)
    assert said.endswith("not read: solution") and prompts.record(0)["solution"] == "It is A."


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "Q", "completion": "A", "context": "Ann went home."}, "context"),
        ({"messages": chat("Q", "A"), "Input": "b, c"}, "Input"),
        ({"messages": chat("Q", "A", system="S"), "system": "Another"}, "system"),
        ({"prompt": "Q", "completion": "A", "history": "We spoke."}, "history"),
    ],
)
@pytest.mark.parametrize("answers", [0, 1])
def test_a_column_for_the_model_reaches_it_or_is_refused(read, row, column, answers):
    with pytest.raises(UserError, match=f"line 2: the column '{column}' would not reach.*--columns {column.lower()}=$"):
        read([row | {column: None}, row], answers)
    assert read([row], answers, columns=(f"{column}=",))[1][0].partition("not read: ")[2].startswith(column)


@pytest.mark.parametrize("off", [False, "false", "FALSE"])
def test_a_column_that_the_template_reads_reaches_it(read, off):
    texts, said, prompts = read([{"question": "Q", "think": off}, {"question": "Q", "think": None}], 0, THINKS)
    assert [text.endswith("<think>\n") for (text,) in texts] == [False, True] and not said
    assert prompts.record(0)["chat_template_kwargs"] == {"think": False}


@pytest.mark.parametrize("template", [TOOLS, CHATML])
@pytest.mark.parametrize("tool", [{"parameters": {}}, {"type": "function", "parameters": {}}, {"input_schema": {}}])
def test_tools_reach_the_model_as_functions(read, tool, template):
    [(prompt, _)], _, _ = read([{"messages": chat("Q", "A"), "tools": [{"name": "f"} | tool]}], 1, template)
    assert '[{"type": "function", "function": {"name": "f", "parameters": {}}}]' in prompt
    with pytest.raises(UserError, match="tools need a chat"):
        read([{"prompt": "Q", "completion": "A", "tools": [{"name": "f"} | tool]}])


def test_any_value_in_any_field_gives_examples_or_one_error(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {"x": 1}}}]}
    turns = [*chat("Q", system="S"), call, {"role": "tool", "content": "R", "tool_call_id": "1"}, *chat("", "A")[1:]]
    options = {"tools": [{"name": "f"}], "chat_template_kwargs": {"think": True}, "system": "S", "label": True}
    rows = [{"messages": turns} | options, {"prompt": chat("Q", "It"), "chosen": "a", "rejected": turns[2:]} | options]
    rows += [{"prompt": "Q", "chosen": "ab", "rejected": "b", "chosen_gaps": [[0, 0, 1]], "margin": 1, "history": []}]
    odd = [
        None,
        "",
        "x",
        0,
        -1,
        1.5,
        True,
        [],
        {},
        [[]],
        [{}],
        ["x"],
        "[]",
        "{}",
        "{1: 2}",
        "\ud83d",
        "[" * 999 + "]" * 999,
    ]
    odd += [{"role": "user"}, chat("Q"), turns, call, {"messages": 1}, {"tools": 1}, "[{'role'", "</think>", "</s>"]
    tokenizer = make_tokenizer(TOOLS)
    for seed in range(int(os.environ.get("FUZZ", 400))):
        rng = random.Random(seed)
        node = row = copy.deepcopy(rng.choice(rows))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or rng.random() < 0.3:
                break
            node = node[key]
        node[key] = rng.choice(odd)
        args = data.DataArgs((write_jsonl(tmp_path / "a.jsonl", [row]),), eval_fraction=0)
        try:
            assert len(rng.choice(LOADERS)(args, tokenizer, 500, 0)[0][0].prompt), seed
        except UserError as error:
            assert "a.jsonl" in str(error), seed


def test_zero_and_false_are_content_and_every_part_of_a_question_is_asked(read):
    row = {"system": 0, "instruction": "I", "input": 0, "context": False, "question": "Q", "answer": 0}
    assert read([row])[:2] == read([{"messages": chat("I\n\n0\n\nfalse\n\nQ", "0", system="0")}])[:2]


@pytest.mark.parametrize("bad", [False, 0, "False"])
def test_what_a_row_marks_as_bad_is_not_learnt(read, bad):
    rows = [{"prompt": chat("Q"), "completion": text, "label": label} for text, label in (("no", bad), ("yes", True))]
    [(_, learnt)], [said], _ = read(rows)
    assert learnt == ["yes<|im_end|>"] and "1 left out: its label" in said and len(read(rows, 0)[0]) == 2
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


def test_a_tools_records_are_kept_whole_and_parquet_gives_what_jsonl_gives(tmp_path):
    datasets, records = pytest.importorskip("datasets"), [{"text": "Lima", "score": 1}, {"text": "Quito", "score": 2}]
    assert as_chat({"role": "tool", "content": records}, "")[0]["content"] == json.dumps(records)
    calls = [{"name": "f", "arguments": {"walls": [{x: 2}], x: 1}} for x in "ab"]
    schemas = [{"name": "f", "parameters": {"properties": {x: {"type": "string"}}}} for x in "ab"]
    rows = [
        {"messages": [*chat("Q"), {"role": "assistant", "tool_calls": [x]}], "tools": [y]}
        for x, y in zip(calls, schemas)
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "arrow.parquet")
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "datasets.parquet")
    assert [row for _, row in formats.open_rows(str(tmp_path / "arrow.parquet"), (), "train")[0]()] == rows
    with_json_cells = datasets.Dataset.from_json(write_jsonl(tmp_path / "a.jsonl", rows), cache_dir=tmp_path / ".cache")
    with_json_cells.to_parquet(tmp_path / "cells.parquet")
    with_json_cells.save_to_disk(tmp_path / "folder")
    sources = [data.DataArgs((str(path),), eval_fraction=0) for path in tmp_path.glob("[a-z]*")]
    assert len({load_demonstrations(args, make_tokenizer(TOOLS), 500, 0)[0].fingerprint for args in sources}) == 1


def test_a_begun_turn_is_continued(read):
    prompt, opening = chat("Q", "It is"), "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    [(text,)], _, prompts = read([{"prompt": prompt}], 0)
    assert text == opening + "It is"
    texts, _, pairs = read([{"prompt": prompt, "chosen": " one", "rejected": " two"}], 2)
    assert texts == [(text, [" one<|im_end|>"], [" two<|im_end|>"])]
    scored = as_scored(make_tokenizer(TOOLS), prompts.record(0)["prompt"], " one")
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
    [(prompt, learnt)], _, _ = read([{"messages": [*chat("Q"), {"role": "assistant"} | turn]}], 1, STRIPS)
    assert prompt.endswith("<think>\n") and learnt == ["why\n</think>\n\nA<|im_end|>"]


def test_a_lost_call_or_result_drops_the_row(read):
    calls = [{"function": {"name": "add", "arguments": {"x": x}}} for x in ("one", "two")]
    messages = [*chat("Q"), {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "R"}]
    row = {"messages": [*messages, {"role": "assistant", "content": "A"}]}
    with pytest.raises(UserError, match="1 dropped: the chat template leaves out tool calls.*--chat-template"):
        read([row], 1, TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    with pytest.raises(UserError, match="1 dropped: the chat template leaves out a tool message"):
        read([row], 1, TOOLS.replace("in messages", "in messages if m.role != 'tool'"))


def test_a_reward_can_tell_reasoning_from_the_answer():
    def seen(template, prompt, sampled):
        tokenizer = make_tokenizer(template)
        return texts.as_written(tokenizer, np.array(tokenizer.encode(prompt)), tokenizer.encode(sampled))

    assert seen(THINKS, "Q <think>\n", "why</think>A") == "<think>\nwhy</think>A"
    assert seen(THINKS, "Q <think>\n</think>\n", "A") == "A"
    assert seen(THINKS, "Q", "<|head|>why<|body|>A") == "<|head|>why<|body|>A"
    assert seen(CHATML, "Q <think>", "<|head|>A") == "A"


def test_dotted_columns_reach_inside(read):
    expected = read([{"instruction": "I", "input": "x", "output": "y"}])[:2]
    for inner in ([{"in": "x", "out": ["y"]}], '[{"in": "x", "out": ["y"]}]'):
        assert (
            read([{"instruction": "I", "items": inner}], columns=("input=items.in", "output=items.0.out.0"))[:2]
            == expected
        )
    two = [{"instruction": "I", "items": [{"out": "y"}, {"out": "z"}]}]
    assert read(two, columns=("output=items.1.out",))[0][0][1] == ["z<|im_end|>"]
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


_CALL = {"name": "add", "arguments": {"x": 1}}


@pytest.mark.parametrize(
    "part",
    [
        {"type": "tool_call", "value": json.dumps(_CALL)},
        {"type": "tool_call", "value": json.dumps([_CALL])},
        {"type": "tool_call", "tool_call": _CALL},
        {"type": "tool_call", "name": "add", "args": {"x": 1}},
        {"type": "function_call", "name": "add", "arguments": '{"x": 1}'},
        {"type": "function", "function": _CALL},
    ],
)
def test_a_call_among_the_content_parts_is_a_target_and_its_result_is_not(read, part):
    parts = [{"type": "reasoning", "value": "Why"}, part]
    result = {"role": "tool", "content": [{"type": "text", "value": "RESULT"}]}
    texts, _, _ = read([{"messages": [*chat("Q", parts), result, *chat("", "A")[1:]]}])
    learnt = [turn for _, turns in texts for turn in turns]
    assert learnt == ["<think>\nWhy\n</think>\n\n" + json.dumps(_CALL) + "<|im_end|>", "A<|im_end|>"]


def test_a_part_that_is_not_read_is_refused_with_advice(read):
    with pytest.raises(UserError, match="a part of type 'audio'.*--map"):
        read([{"messages": chat([{"type": "audio"}], "A")}])


@pytest.mark.parametrize("prompt", ["Human: Q\n\nAssistant: A\n\nHuman: R", "\n\nHuman: R\n\nAssistant:", "R"])
@pytest.mark.parametrize("answers", [0, 1, 2])
def test_transcripts_are_read_beside_a_prompt_that_repeats_them(read, prompt, answers):
    start = "Human: Q\n\nAssistant: A\n\nHuman: R\n\nAssistant: "
    row = {"chosen": start + "yes", "rejected": start + "no"}
    assert read([row | {"prompt": prompt}], answers)[:2] == read([row], answers)[:2]
    with pytest.raises(UserError, match="'prompt' would not reach the model"):
        read([row | {"prompt": "Human: Something else"}], answers)
