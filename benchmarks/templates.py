"""Every chat template that trl ships, over plain, multi-turn, reasoning and tool chats: right, refused or wrong.

    python -m benchmarks.templates

Each text in the chats is a word of its own, so what is a target can be judged from the decoded tokens alone.
Each turn must also follow the very ids that its history gives as a prompt for sampling.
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

from plumbing.chat.encoding import Content, encode
from plumbing.chat.messages import Unusable
from plumbing.chat.messages import chat as as_chat
from plumbing.chat.templates import ChatFormat
from plumbing.console import UserError

_TAG = r"<[|｜][^\s<>]+>|<[^\s<>]+[|｜]>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
_PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "Its name"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "GivenTool", "parameters": _PARAMETERS}}]


def _say(role: str, content: str | None, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def _call(*numbers: int, content: str | None = None, **fields: Any) -> list[dict[str, Any]]:
    functions = {f"call0000{n}": {"name": "weather", "arguments": {"town": f"TeachTown{n}"}} for n in numbers}
    calls = [{"id": name, "type": "function", "function": function} for name, function in functions.items()]
    results = [_say("tool", f"GivenResult{name[-1]}", tool_call_id=name, name="weather") for name in functions]
    return [_say("assistant", content, tool_calls=calls, **fields), *results]


_ASK, _ASK_AGAIN = _say("user", "GivenOne"), _say("user", "GivenTwo")
_ANSWER, _LAST = _say("assistant", "TeachOne"), _say("assistant", "TeachTwo")
THINKING = {"by default": None, "on": True, "off": False}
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


def _closes_what_it_opens(prompt: str, turn: str) -> bool:
    """The prompt's ending and the turn have one block of reasoning between them, or none."""
    ending = prompt[-40:].rpartition("Given")[2]
    marks = "".join(
        "()"[bool(close)] for close in re.findall(r"<think>|<\|channel>thought|(</think>|<channel\|>)", ending + turn)
    )
    return marks in ("", "()") or (marks == ")" and "</think>" in ending)


def judge(chat_format: ChatFormat, messages: list[dict[str, Any]], thinking: bool | None = None) -> tuple[str, str]:
    """right, refused or wrong, and why."""
    chat, tools = as_chat(messages, "messages"), _TOOLS * any("tool_calls" in message for message in messages)
    kwargs, decode = (
        {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking},
        chat_format.tokenizer.decode,
    )

    def examples(prompt: list, *answers: list) -> list:
        return encode(
            chat_format, Content(prompt, answers, tools, template_kwargs=kwargs), 100_000, True, collections.Counter()
        )

    try:
        taught = examples(chat[:-1], chat[-1:])
    except Unusable as reason:
        return "refused", str(reason)
    prompts, turns = [], []
    for example in taught:
        ids, mask = np.concatenate([example.prompt, *example.continuations]), example.targets[0]
        edges = len(example.prompt) + np.flatnonzero(np.diff(mask, prepend=False, append=False))
        prompts += [ids[:start].tolist() for start in edges[::2]]
        turns += [ids[start:end] for start, end in edges.reshape(-1, 2)]
    places, learnt = [i for i, turn in enumerate(chat) if turn["role"] == "assistant"], list(map(decode, turns))
    wanted = [sorted(re.findall(r"Teach\w+", str(chat[place]))) for place in places]
    faults = {
        "the targets are not the turns": [sorted(re.findall(r"Teach[A-Z][a-z]+\d?", x)) for x in learnt] != wanted,
        "sampling gives another prompt": prompts != [examples(chat[:place])[0].prompt.tolist() for place in places],
        "another speaker is a target": "Given" in "".join(learnt),
        "a turn does not end at its first stop": any(
            np.isin(x, chat_format.stop_ids).nonzero()[0].tolist() != [len(x) - 1] for x in turns
        ),
        "reasoning is left open, or comes twice": not all(map(_closes_what_it_opens, map(decode, prompts), learnt)),
        "the context is lost": any(x not in decode(prompts[-1]) for x in re.findall(r"Given\w+", str([chat, tools]))),
    }
    found = [fault for fault, is_there in faults.items() if is_there]
    return ("wrong", f"{found[0]}: {learnt}") if found else ("right", f"in {len(taught)} sequences")


def verdicts(file: Path) -> dict[tuple[str, str], tuple[str, str]]:
    """By chat, and by whether thinking is on."""
    try:
        chat_format = ChatFormat(make_tokenizer(file.read_text()))
        chat_format.check()
    except UserError as error:
        return {(name, how): ("refused", str(error)) for name in CHATS for how in THINKING}
    return {(name, how): judge(chat_format, CHATS[name], on) for name in CHATS for how, on in THINKING.items()}


def _main(show: str = "wrong") -> None:
    """Args:
    show: Print each row whose template, verdict or reason has this in it.
    """
    counts = collections.Counter[tuple[str, ...]]()
    for file in files():
        for (name, how), (verdict, why) in verdicts(file).items():
            counts.update([(name, how, verdict), ("all", how, verdict)])
            if show in (line := f"{file.stem}, {name}, thinking {how}: {verdict}, {why}"):
                print(line)
    print(f"{len(files())} templates")
    print("| Chat | Right, by default | Thinking on | Thinking off | Wrong |\n|---|---|---|---|---|")
    for name in (*CHATS, "all"):
        right = " | ".join(f"{counts[name, how, 'right']:,}" for how in THINKING)
        print(f"| {name} | {right} | {sum(counts[name, how, 'wrong'] for how in THINKING)} |")


if __name__ == "__main__":
    tyro.cli(_main)
