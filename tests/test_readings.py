"""A row is read as it was meant, or a line says what was not: fields, marks, templates, --map, ranks and the cache."""

import json
import random
import re
import shutil

import numpy as np
import pytest
from data_fixtures import CHATML, TOOLS, chat, make_tokenizer, targets, write_jsonl
from helpers import make_model, read_rows, run

from benchmarks import templates as sweep
from plumbing import console, data, files, models, reading, sampling, templates, token_cache, turns
from plumbing.chat import encode_answers
from plumbing.console import UserError
from plumbing.messages import Unusable
from plumbing.messages import chat as as_chat
from plumbing.pieces import Cutter

LOADERS = [data.load_prompts, data.load_demonstrations, data.load_pairs]
THINKS = CHATML.replace("assistant\n{% endif %}", "assistant\n{{ '<think>\n' if think is not false }}{% endif %}")
STRIPS = THINKS.replace("m.content", "m.content.split('</think>')[-1]")
TRL = {file.stem: file for file in sweep.files()}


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
    assert [row for _, row in files.read_rows(str(tmp_path / "a.parquet"), ())] == rows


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
    assert "takes no --system-prompt" in read([{"prompt": "Q"}], 0, system_prompt="S")[1][0]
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


def test_no_template_that_trl_ships_teaches_the_wrong_thing():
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


def test_the_short_cut_renders_as_the_template_does():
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


def fingerprint(path, shared=False, tokenizer=None, max_length=50, seed=0, **flags):
    """And the rows that this process tokenised."""
    done, encode = [], reading._encode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_encode", lambda batch, *rest: done.extend(batch) or encode(batch, *rest))
        parts = data.load_prompts(
            data.DataArgs((path,), **flags), tokenizer or make_tokenizer(), max_length, seed, shared
        )
    return [part.fingerprint for part in parts], len(done)


def test_the_cache_is_used_and_follows_all_that_decides_the_tokens(tmp_path):
    rows = [{"messages": chat("Q" * 20, "A", f"R{n}"), "other": f"O{n}"} for n in range(9)]
    path, added = write_jsonl(tmp_path / "a.jsonl", rows), make_tokenizer(THINKS)
    added.add_tokens(["QQ"])
    changes = [dict(max_length=40), dict(seed=1), dict(system_prompt="S"), dict(template_kwargs=("think=false",))]
    changes += [dict(columns=("system=other",)), dict(tokenizer=added), dict(tokenizer=make_tokenizer(CHATML)), {}]
    changes = [dict(tokenizer=make_tokenizer(THINKS), max_length=90) | each for each in changes]
    first, second = ([fingerprint(path, **each) for each in changes] for _ in range(2))
    assert second == [(value, 0) for value, _ in first] and len({str(value) for value, _ in first}) == len(changes)
    assert fingerprint(path + "@0.5", **changes[-1])[0] != first[-1][0]
    write_jsonl(tmp_path / "a.jsonl", rows[::-1])
    assert fingerprint(path, **changes[-1])[0] != first[-1][0]


def test_the_cache_follows_the_stop_ids_the_code_and_the_libraries(tmp_path, monkeypatch):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("Q", "A")}]), make_tokenizer(CHATML)

    def is_read_anew_once():
        return [fingerprint(path, tokenizer=tokenizer)[1] for _ in range(2)] == [1, 0]

    assert is_read_anew_once()
    tokenizer.checkpoint_stops = [tokenizer.convert_tokens_to_ids("<|eot|>")]
    assert is_read_anew_once()
    monkeypatch.setattr(token_cache, "__file__", str(tmp_path / "token_cache.py"))
    for code in ("a fork", "its next version"):
        (tmp_path / "chat.py").write_text(code)
        assert is_read_anew_once()
    monkeypatch.setattr(token_cache.importlib.metadata, "version", lambda _: "99")
    assert is_read_anew_once()


def test_a_large_files_encoding_is_found_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reading, "_LARGE_FILE", 0)
    (tmp_path / "a.txt").write_text("Café au lait\nThé\n", "cp1252")
    expected = fingerprint(str(tmp_path / "a.txt"))[0]
    monkeypatch.setattr(files, "_encoding", lambda *_: 1 / 0)
    assert fingerprint(str(tmp_path / "a.txt")) == (expected, 0) and capsys.readouterr().out.count("Windows-1252") == 2


def test_a_torn_misplaced_or_unwritable_cache_changes_nothing(tmp_path, monkeypatch, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": f"Q{n}"} for n in range(9)])
    monkeypatch.setenv("PLAIN_RLHF_CACHE", "")
    expected = fingerprint(path)
    monkeypatch.setenv("PLAIN_RLHF_CACHE", str(tmp_path / "cache"))
    fingerprint(path, seed=1)
    (other,) = (tmp_path / "cache").iterdir()
    assert fingerprint(path) == expected
    (file,) = set((tmp_path / "cache").iterdir()) - {other}
    whole = file.read_bytes()
    for damaged in (b"", whole[:-30], whole[:200] + bytes([whole[200] ^ 1]) + whole[201:], other.read_bytes()):
        file.write_bytes(damaged)
        assert fingerprint(path) == expected and "made again" in capsys.readouterr().out
    monkeypatch.setattr(token_cache, "_UNUSED_DAYS", -1)
    fingerprint(path, seed=2)
    assert not other.exists()
    monkeypatch.setenv("PLAIN_RLHF_CACHE", path + "/cache")
    assert fingerprint(path) == expected and "cannot cache" in capsys.readouterr().out


def test_ranks_share_the_work_and_its_errors(tmp_path, two_ranks):
    rows = [{"question": f"Q{n}"} for n in range(600)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    (first, done), (second, also_done) = two_ranks.call(fingerprint, path, True)
    alone = fingerprint(shutil.copy(path, tmp_path / "b.jsonl").as_posix())
    assert first == second == alone[0] and (done, also_done, alone[1]) == (344, 256, 600)
    assert two_ranks.call(fingerprint, path, True) == [(first, 0)] * 2
    rows[300] = {"question": None}
    assert all("line 301" in str(e) for e in two_ranks.call(fingerprint, write_jsonl(tmp_path / "a.jsonl", rows), True))


@pytest.mark.parametrize("script", ["sft", "reward", "dpo", "ppo", "grpo", "sample"])
def test_mistakes_are_refused_before_the_data_is_tokenised(script, flags, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "load", None)
    (tmp_path / "file").write_text("x")
    torn = shutil.copytree(llama, tmp_path / "torn")
    (torn / "model.safetensors").write_bytes((torn / "model.safetensors").read_bytes()[:-9])
    mistakes = [(dict(out=tmp_path), "not a run of ours"), (dict(out=tmp_path / "file/out"), "not a folder")]
    mistakes += [(dict(model=torn), "cannot load the model"), (dict(map="absent.py:f"), "no file")]
    if script != "sample":
        mistakes += [(dict(start_from=torn), "neither a run")]
    if script in ("ppo", "grpo", "sample"):
        mistakes += [(dict(reward=llama), "no trained score"), (dict(environment="absent.py:f"), "no file")]
    for changes, message in mistakes:
        given = flags(script, tmp_path / "out")
        given = {name: given[name] for name in ("model", "data", "out")} if script == "sample" else given
        with pytest.raises(UserError, match=message):
            run(script, **given | changes)
    assert not (tmp_path / "out").exists()


def test_a_run_on_rows_that_were_misread_is_told_so(flags, tmp_path):
    out = run("sft", **flags("sft", tmp_path / "out", max_steps=1))
    shutil.rmtree(out / "model")
    stored = json.loads((out / "args.json").read_text())
    del stored["settings"]["version of the data reader"]
    stored["settings"]["training data"] = "8 rows with hash 0"
    (out / "args.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="misread some rows.*--start-from"):
        run("sft", **flags("sft", out, max_steps=1))
    assert len(read_rows(run("sft", **flags("sft", tmp_path / "on", start_from=out)) / "metrics.jsonl")) == 2
