"""A source is refused if most of its rows can be read in two ways, and the flags that the error names settle it."""

import pytest
from data_fixtures import (
    chat,
    load_demonstrations,
    load_pairs,
    load_prompts,
    make_tokenizer,
    targets,
    whole,
    write_jsonl,
)

from plumbing.console import UserError
from plumbing.data import DataArgs

TOKENIZER = make_tokenizer()
RENDERED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>"


@pytest.fixture
def read(tmp_path):
    def of(loader, rows, **flags):
        args = DataArgs((write_jsonl(tmp_path / "rows.jsonl", rows),), eval_fraction=0, **flags)
        return loader(args, TOKENIZER, 500, 0)[0]

    return of


@pytest.mark.parametrize(
    "text",
    [
        RENDERED,
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>Q<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n",
        "[INST] Q [/INST]",
        "A conversation.\nUser: Q\nAssistant:",
        "A conversation.\nUser: Q\nAssistant: Step by step.\n<think>",
    ],
)
@pytest.mark.parametrize("column", ["prompt", "question"])
def test_a_rendered_prompt_is_refused_or_sent_as_the_flag_says(read, text, column):
    rows = [{column: chat(text) if column == "prompt" else text}]
    with pytest.raises(UserError, match="1 of 1 prompts.*already rendered.*--prompt-format raw.*--prompt-format chat"):
        read(load_prompts, rows)
    assert read(load_prompts, rows, prompt_format="raw")[0].prompt.tolist() == TOKENIZER.encode(text)
    as_a_message = TOKENIZER.decode(read(load_prompts, rows, prompt_format="chat")[0].prompt)
    assert as_a_message == f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_a_rendered_prompts_answers_follow_it_as_raw_text(read):
    [pair] = read(load_pairs, [{"prompt": chat(RENDERED), "chosen": "a", "rejected": "b"}], prompt_format="raw")
    assert [TOKENIZER.decode(whole(pair, side)) for side in (0, 1)] == [RENDERED + "a</s>", RENDERED + "b</s>"]
    with pytest.raises(UserError, match="beside other messages.*--map"):
        read(load_prompts, [{"prompt": chat(RENDERED, system="S")}], prompt_format="raw")


@pytest.mark.parametrize(
    "text", ["What does <|im_end|> mean?", "Reply as the assistant:", "Judge this.\nUser: Q\nAssistant: A\nIs it good?"]
)
def test_a_question_about_chats_is_no_rendered_prompt(read, text):
    assert text in TOKENIZER.decode(read(load_prompts, [{"question": text}])[0].prompt)


@pytest.mark.parametrize(
    ("cell", "path"),
    [([{"input": "b, a"}], "more.0.input"), ({"Context": "b, a"}, "more.Context"), ('{"input": "b, a"}', "more.input")],
)
def test_an_input_one_level_down_is_refused_or_read_as_the_flag_says(read, cell, path):
    rows = [{"instruction": "Sort", "more": cell}]
    name = path.rpartition(".")[2].lower()
    with pytest.raises(UserError, match=f"would not reach the model.*--columns {name}={path}, .*--columns {name}=$"):
        read(load_prompts, rows)
    assert "Sort\n\nb, a<" in TOKENIZER.decode(read(load_prompts, rows, columns=(f"{name}={path}",))[0].prompt)
    assert "Sort<" in TOKENIZER.decode(read(load_prompts, rows, columns=(f"{name}=",))[0].prompt)


def test_an_input_is_missed_even_where_its_output_is_read(read):
    rows = [{"instruction": "Sort", "instances": [{"input": "b, a", "output": "a, b"}]}]
    with pytest.raises(UserError, match="--columns input=instances.0.input"):
        read(load_demonstrations, rows, columns=("output=instances.0.output",))


def test_a_nested_copy_of_the_question_is_no_ambiguity(read):
    assert len(read(load_prompts, [{"prompt": chat("2+2? Think."), "extra_info": {"question": "2+2?"}}])) == 1


@pytest.mark.parametrize(
    ("row", "once", "twice"),
    [
        ({"prompt": "It is", "completion": "It is one"}, " one</s>", "It is one</s>"),
        ({"prompt": "It is\n", "completion": "It is\none"}, "one</s>", "It is\none</s>"),
        ({"prompt": "It is", "chosen": "It is one", "rejected": "It is two"}, " one</s>", "It is one</s>"),
        ({"question": "Which?", "answer": "Which?\n\none"}, "one<|im_end|>", "Which?\n\none<|im_end|>"),
        ({"prompt": chat("Q", "It is"), "completion": "It is one"}, " one<|im_end|>", "It is one<|im_end|>"),
    ],
)
def test_a_repeated_prompt_is_refused_or_trained_as_the_flag_says(read, row, once, twice):
    loader = load_pairs if "chosen" in row else load_demonstrations
    with pytest.raises(UserError, match="begins with its own prompt.*--repeated-prompt remove.*--repeated-prompt keep"):
        read(loader, [row])
    assert targets(TOKENIZER, read(loader, [row], repeated_prompt="remove")[0]) == [once]
    assert targets(TOKENIZER, read(loader, [row], repeated_prompt="keep")[0]) == [twice]


@pytest.mark.parametrize(
    "odd",
    [
        {"question": RENDERED, "answer": "A"},
        {"question": "Q", "answer": "A", "more": {"input": "b, a"}},
        {"question": "Q", "answer": "Q is a letter"},
    ],
)
def test_only_most_of_a_source_gets_it_refused_even_from_the_cache(read, odd):
    plain = {"question": "R", "answer": "A"}
    assert len(read(load_demonstrations, [plain, odd])) == 2
    for _ in range(2):
        with pytest.raises(UserError, match=r"2 of 3 demonstrations \(first at line 2\)"):
            read(load_demonstrations, [plain, odd, odd])
