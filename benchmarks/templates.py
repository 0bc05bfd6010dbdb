"""Every chat template that trl ships, over plain, multi-turn, reasoning and tool chats: right, refused or wrong.

    python -m benchmarks.templates

Each text in the chats is a word of its own, so what is a target can be judged from the decoded tokens alone.
"""

import collections
import importlib.util
import re
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from plumbing import chat
from plumbing.chat.templates import find_style, stop_ids
from plumbing.console import UserError
from plumbing.data import layouts

_TAG = r"<[|｜][^\s<>]+>|<[^\s<>]+[|｜]>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
_PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "Its name"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks", "parameters": _PARAMETERS}}]


def _say(role: str, content: str | None, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def _call(*numbers: int, content: str | None = None, **fields: Any) -> list[dict[str, Any]]:
    functions = {f"call0000{n}": {"name": "weather", "arguments": {"town": f"TeachTown{n}"}} for n in numbers}
    calls = [{"id": name, "type": "function", "function": function} for name, function in functions.items()]
    results = [_say("tool", f"GivenResult{name[-1]}", tool_call_id=name, name="weather") for name in functions]
    return [_say("assistant", content, tool_calls=calls, **fields), *results]


_ASK, _ASK_AGAIN = _say("user", "GivenOne"), _say("user", "GivenTwo")
_ANSWER, _LAST = _say("assistant", "TeachOne"), _say("assistant", "TeachTwo")
CHATS = {
    "plain": [_say("system", "GivenRules"), _ASK, _ANSWER],
    "two turns": [_ASK, _ANSWER, _ASK_AGAIN, _LAST],
    "reasoning inline": [_ASK, _say("assistant", "<think>\nTeachWhy\n</think>\n\nTeachOne")],
    "reasoning in a field": [_ASK, _ANSWER | {"reasoning_content": "TeachWhy"}],
    "reasoning twice": [_ASK, _ANSWER | {"thinking": "TeachWhy"}, _ASK_AGAIN, _LAST | {"thinking": "TeachHow"}],
    "one call": [_ASK, *_call(1), _ANSWER],
    "two calls at once": [_ASK, *_call(1, 2), _ANSWER],
    "text and a call": [_ASK, *_call(1, content="TeachWait"), _ANSWER, _ASK_AGAIN, _LAST],
    "reasoning and a call": [
        _ASK,
        *_call(1, reasoning_content="TeachWhy"),
        _ANSWER | {"reasoning_content": "TeachHow"},
    ],
}


def files() -> list[Path]:
    spec = importlib.util.find_spec("trl")
    if spec is None or spec.origin is None:
        raise SystemExit("this needs trl: pip install trl")
    return sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja"))


def make_tokenizer(template: str) -> Any:
    """A token a byte, and a special one for each tag in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted({tag for tag in re.findall(_TAG, template) if not re.search("['\"{]", tag)}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def judge(tokenizer: Any, messages: list[dict[str, Any]]) -> tuple[str, str]:
    """right, refused or wrong, and why."""
    row = {"messages": messages, "tools": _TOOLS * any("tool_calls" in message for message in messages)}
    (content,) = layouts.find_layout("", row, layouts.column_names(()), 1)[1](row)
    try:
        (encoded,) = chat.encode(find_style(tokenizer), [layouts.narrow(content, 1)], 100_000, every_turn=True)
    except UserError as error:
        return "refused", str(error)
    if not isinstance(encoded, chat.Encoded):
        return "refused", str(encoded)
    stops, turns, seen = stop_ids(tokenizer), [], ""
    for example in (*encoded.earlier, encoded.example):
        (ids,), (mask,) = example.continuations, example.targets or (np.array([]),)
        turns += np.split(ids, np.flatnonzero(np.diff(mask)) + 1)[::2]
        seen += tokenizer.decode([*example.prompt, *ids])
    learnt = [tokenizer.decode(turn) for turn in turns]
    wanted = [sorted(re.findall(r"Teach\w+", str(message))) for message in messages if message["role"] == "assistant"]
    faults = {
        "the targets are not the turns": [sorted(re.findall(r"Teach[A-Z][a-z]+\d?", x)) for x in learnt] != wanted,
        "another speaker is a target": "Given" in "".join(learnt),
        "a turn does not end at its first stop": any(
            np.isin(t, stops).tolist() != [0] * (len(t) - 1) + [1] for t in turns
        ),
        "the context is lost unsaid": not encoded.notes
        and any(x not in seen for x in re.findall(r"Given\w+", str(row))),
    }
    found = [fault for fault, is_there in faults.items() if is_there]
    return ("wrong", f"{found[0]}: {learnt}") if found else ("right", "; ".join(encoded.notes) or "as it stands")


def _main(show: str = "wrong") -> None:
    """Args:
    show: Print each row whose template, verdict or reason has this in it.
    """
    counts: dict[str, collections.Counter] = {name: collections.Counter() for name in CHATS}
    for file in files():
        tokenizer = make_tokenizer(file.read_text())
        for name, messages in CHATS.items():
            verdict, why = judge(tokenizer, messages)
            counts[name][verdict] += 1
            if show in (line := f"{file.stem}, {name}: {verdict}, {why}"):
                print(line)
    print(f"{len(files())} templates\n| Chat | Right | Refused | Wrong |\n|---|---|---|---|")
    for name, count in (counts | {"all": sum(counts.values(), collections.Counter())}).items():
        print(f"| {name} | {count['right']:,} | {count['refused']:,} | {count['wrong']:,} |")


if __name__ == "__main__":
    tyro.cli(_main)
