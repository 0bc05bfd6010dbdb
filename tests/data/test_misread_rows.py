"""Rows whose content could go missing, or come twice."""

import pytest
from data_fixtures import TOOLS, chat, load, make_tokenizer, targets, whole
from own_code import write

from plumbing import data
from plumbing.launch import user_code

TRACE = chat("TASK", *(text for i in range(9) for text in (f"act {i}", f"saw {i}")), "done", system="Rules")
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
CALLS = [
    *chat("TASK"),
    *(
        x
        for i in range(9)
        for x in (
            {"role": "assistant", "content": f"act {i}", "tool_calls": [CALL]},
            {"role": "tool", "content": f"saw {i}"},
        )
    ),
]


def warnings(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]


@pytest.mark.parametrize("trace", [TRACE[:-1], CALLS], ids=["questions", "calls"])
@pytest.mark.parametrize("loader", [data.load_demonstrations, data.load_pairs, data.load_prompts])
def test_a_long_trace_keeps_its_task_and_its_end(loader, trace, tmp_path, capsys):
    tokenizer, row = make_tokenizer(TOOLS), {"prompt": trace, "chosen": "done", "rejected": "stuck"}
    example = load(loader, tmp_path, [row], tokenizer, 220)[0]
    text = tokenizer.decode(whole(example) if example.continuations else example.prompt.tolist())
    assert all(words in text for words in ("TASK", "act 0", "saw 8")) and "act 2" not in text
    assert ["lost turns from their middle" in line for line in warnings(capsys)] == [True]


def test_where_its_two_ends_do_not_fit_a_demonstration_loses_its_end(tmp_path, capsys):
    tokenizer = make_tokenizer()
    example = load(
        data.load_demonstrations, tmp_path, [{"messages": [*TRACE[:-1], chat("", "x" * 99)[1]]}], tokenizer, 80
    )[0]
    assert "TASK" in tokenizer.decode(example.prompt.tolist()) and targets(tokenizer, example)[0] == "act 0<|im_end|>"
    assert ["lost the end" in line for line in warnings(capsys)] == [True]


@pytest.mark.parametrize("tool", [{"parameters": {}}, {"type": "function", "parameters": {}}, {"input_schema": {}}])
def test_a_bare_schema_is_wrapped_as_a_function(tool, tmp_path):
    tokenizer, row = make_tokenizer(TOOLS), {"messages": chat("Q", "A"), "tools": [{"name": "f"} | tool]}
    text = tokenizer.decode(load(data.load_demonstrations, tmp_path, [row], tokenizer)[0].prompt.tolist())
    assert text.startswith('[{"type": "function", "function": {"name": "f", "parameters": {}}}]')


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"instruction": "Sort.", "instances": [{"input": "b, a", "output": "a, b"}]}, "context=instances.0.input"),
        ({"question": "Which?", "choices": ["red", "blue"], "answer": 0}, "--map"),
        ({"question": "Who?", "story": "Ann went home.", "answer": "Ann"}, "context=story"),
        ({"prompt": "Who?", "context": "Ann went home."}, "--map"),
        ({"prompt": chat("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")}, "prompt=prompt.0.content"),
        ({"prompt": chat("[INST] Hi [/INST]")}, "prompt=prompt.0.content"),
        ({"question": "Who?", "answer": "It was Ann.", "level": 3, "kind": "easy", "id": "a b"}, None),
        ({"prompt": chat("Who went home?"), "extra_info": {"input": "Who went home?"}, "rubric": "Be kind."}, None),
    ],
    ids=str,
)
def test_in_rl_a_column_that_seems_meant_for_the_model_is_named_with_the_flag(row, advice, tmp_path, capsys):
    user_code.forget()
    user_code.load("--reward", f"{write(tmp_path, 'def score(rubric, instances): pass')}:score")
    load(data.load_prompts, tmp_path, [row], make_tokenizer())
    said = warnings(capsys)
    assert any(advice in line for line in said) if advice else not said
    if advice and advice != "--map":
        prompt = load(data.load_prompts, tmp_path, [row], make_tokenizer(), columns=(advice,)).record(0)["prompt"]
        assert not any(advice in line for line in warnings(capsys)) and prompt != row.get("prompt")
