"""Stock templates."""

import json
import re

import numpy as np
import pytest
from data_fixtures import chat, load, load_demonstrations, load_pairs, load_tokenizer, make_tokenizer
from helpers import make_model

from benchmarks import templates as sweep
from plumbing import models
from plumbing.chat import templates
from plumbing.chat.messages import chat as as_chat
from plumbing.console import UserError
from plumbing.rollouts import turns
from plumbing.rollouts.transcript import Transcript

TRL = {file.stem: file for file in sweep.files()}


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.quick_cases(0)
def test_every_turn_is_taught_after_the_prompt_that_sampling_gives_in_every_template_that_trl_ships(half):
    verdicts = {(name, *key): x for name in list(TRL)[half::2] for key, x in sweep.verdicts(TRL[name]).items()}
    assert {key: why for key, (verdict, why) in verdicts.items() if verdict == "wrong"} == {}
    assert sum(verdict == "right" and key[2] == "by default" for key, (verdict, _) in verdicts.items()) > 700
    for name in {"qwen2_5", "qwen3", "glm4moe", "gemma4_v10"}.intersection(list(TRL)[half::2]):
        assert {verdicts[name, kind, "on"][0] for kind in sweep.CHATS} == {"right"}, name


def test_a_chat_is_rendered_as_transformers_renders_it():
    chats = [as_chat(messages, "") for messages in sweep.CHATS.values()]
    for name in ("qwen3", "llama3_1", "glm4moe", "gemma4_v10", "mistral_large_4", "nemotron_3_nano"):
        tokenizer = sweep.make_tokenizer(TRL[name].read_text())
        for messages in (templates.TextEncoder(tokenizer).quoted_chat(each[:-1]) for each in chats):
            if len(messages[1:2] and messages[1].get("tool_calls", ())) < 2:
                given = {"tools": sweep._TOOLS, "enable_thinking": True, "date_string": "today"}
                theirs = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **given)
                assert templates.apply(tokenizer, messages, given, opens=True) == theirs


def taught(tmp_path, name, row, loader=load_demonstrations, side=0, **kwargs):
    """Each turn's prompt and target, as text."""
    tokenizer, found = sweep.make_tokenizer(TRL[name].read_text()), []
    for example in load(loader, tmp_path, [row | {"chat_template_kwargs": kwargs}], tokenizer, 9999):
        sides = np.cumsum(np.logical_not(example.follows)) - 1
        for ids, mask in (pair for pair, own in zip(zip(example.continuations, example.targets), sides) if own == side):
            for start, end in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2):
                found.append((tokenizer.decode([*example.prompt, *ids[:start]]), tokenizer.decode(ids[start:end])))
    return found, tokenizer


@pytest.mark.parametrize(
    ("name", "thinking", "prompt_ends", "before", "after"),
    [
        ("gemma4_v10", False, "<|channel>thought\n<channel|>", "", "<turn|>"),
        ("qwen3", False, "<think>\n\n</think>\n\n", "", "<|im_end|>"),
        ("qwen3", True, "assistant\n", "<think>\n\n</think>\n\n", "<|im_end|>"),
        ("deepseek_r1_distill", True, "<think>\n", "\n</think>\n\n", "<｜end▁of▁sentence｜>"),
        ("nemotron_3_nano", True, "<think>\n", "</think>", "<|im_end|>"),
    ],
)
@pytest.mark.parametrize("is_pair", [False, True])
def test_a_template_that_adds_to_its_prompt(tmp_path, name, thinking, prompt_ends, before, after, is_pair):
    messages = chat("Q", "one", "R", "two")
    row = {"chosen": chat("Q", "no"), "rejected": messages} if is_pair else {"messages": messages}
    how = (load_pairs, 1) if is_pair else ()
    turns, tokenizer = taught(tmp_path, name, row, *how, enable_thinking=thinking)
    assert [target for _, target in turns] == [f"{before}one{after}", f"{before}two{after}"]
    for (prompt, _), history in zip(turns, (messages[:1], messages[:3])):
        given = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinking}
        assert prompt == tokenizer.apply_chat_template(history, **given) and prompt.endswith(prompt_ends)


def test_reasoning_is_refused_after_a_prompt_that_turns_it_off(tmp_path):
    with pytest.raises(UserError, match="has reasoning.*--template-kwargs enable_thinking=true"):
        taught(tmp_path, "gemma4_v10", {"messages": chat("Q", "<think>why</think>A")})


def call(town, **fields):
    return {"name": f"in_{town}", "arguments": {"town": town}} | fields


def test_a_turn_that_is_spread_over_messages_is_one_turn(tmp_path):
    middle = [{"role": "assistant", "content": None, "reasoning": "why"}, {"role": "assistant", "content": "Wait."}]
    middle += [{"role": "tool_call", "content": json.dumps(call(town))} for town in ("Oban", "Wick")]
    results = [{"role": "tool_response", "content": text} for text in ("6", "11")]
    whole = {"role": "assistant", "content": "Wait.", "reasoning": "why", "tool_calls": [call("Oban"), call("Wick")]}
    spread, one = (
        taught(tmp_path, "qwen3", {"messages": [*chat("Q"), *x, *results, *chat("", "A")[1:]]})[0]
        for x in (middle, [whole])
    )
    assert spread == one and len(one) == 2 and all(word in one[0][1] for word in ("why", "Wait.", "Oban", "Wick"))


def test_reasoning_before_a_call_in_one_text_is_taught_with_it(tmp_path):
    turns = [
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": "<think>\nwhy\n</think>\n\n" + json.dumps(call("Oban"))},
    ]
    [(_, target)], _ = taught(tmp_path, "qwen3", {"conversations": turns})
    assert target == f"<think>\nwhy\n</think>\n\n<tool_call>\n{json.dumps(call('Oban'))}\n</tool_call><|im_end|>"


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("name", ["qwen2_5", "gemma4_v10"])
def test_each_result_stays_with_its_call(tmp_path, name, has_ids):
    calls = [call(town, **{"id": town} if has_ids else {}) for town in ("Oban", "Wick")]
    results = [
        {"role": "tool", "content": f"at {x}"} | ({"tool_call_id": x} if has_ids else {}) for x in ("Oban", "Wick")
    ]
    middle = [{"role": "assistant", "tool_calls": calls}, *results[:: -1 if has_ids else 1]]
    prompt = taught(tmp_path, name, {"messages": [*chat("Q"), *middle, *chat("", "A")[1:]]})[0][1][0]
    named = ["response:in_Oban", "at Oban", "response:in_Wick", "at Wick"]
    assert re.findall(r"at \w+|response:\w+", prompt) == (named if name == "gemma4_v10" else named[1::2])


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
def test_a_borrowed_template_brings_the_tokens_of_its_calls_after_those_of_a_plain_chat(tmp_path, name):
    make_tokenizer(None, control=False).save_pretrained(tmp_path / "base")
    plain, every = (load_tokenizer(tmp_path / "base", TRL[name], all_tokens=flag) for flag in (False, True))
    assert plain.get_vocab().items() < every.get_vocab().items()
    row = {"messages": [*chat("Q"), {"role": "assistant", "tool_calls": [call("Oban")]}]}
    [example] = load(load_demonstrations, tmp_path, [row], every, 999)
    text = every.decode(example.continuations[0], skip_special_tokens=True)
    assert "Oban" in text and "|" not in text
    assert every.decode(example.continuations[0][-1:]) == {"gptoss": "<|call|>", "gemma4_v10": "<|tool_response>"}[name]


def test_a_lenders_tokens_that_are_not_special_stay_so(tmp_path):
    lender = sweep.make_tokenizer(TRL["qwen3"].read_text())
    lender.add_tokens(["<think>", "</think>", "<tool_call>", "<unused>"])
    lender.save_pretrained(tmp_path / "lender")
    make_tokenizer(None, control=False).save_pretrained(tmp_path / "base")
    tokenizer = load_tokenizer(tmp_path / "base", tmp_path / "lender")
    added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
    assert added["<|im_end|>"] and not (added["<think>"] or added["<tool_call>"] or "<unused>" in added)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "glm4moe", "gemma4_v10", "mistral_large_4"])
def test_a_tools_result_follows_a_turn_under_stock_templates(name):
    tokenizer = sweep.make_tokenizer(TRL[name].read_text())
    chat_format = templates.ChatFormat(tokenizer)
    codec = turns.TurnCodec(chat_format, chat_format.stop_ids, (), True)
    transcript = Transcript(np.arange(3), {"prompt": []}, ids=[1])
    ids, _ = codec.encode(transcript, [{"role": "tool", "content": "RESULT"}])
    assert "RESULT" in (text := tokenizer.decode(ids)) and templates.MARK not in text


def test_the_checkpoints_own_stop_tokens_end_turns(tmp_path):
    folder = make_model(tmp_path, generation={"eos_token_id": [256, 257]}, vocab_size=258)
    tokenizer = load_tokenizer(folder)
    tokenizer.add_tokens(["<|user|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert models.describe(models.ModelArgs(folder)).chat_format.stops == ("<eos>", "<|user|>")
