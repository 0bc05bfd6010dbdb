"""Which characters of a rendered chat are to be learnt, and whether they hold all that the row meant to teach.

Turns are found by comparing renderings, and never by looking for a header, which a message is free to quote.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from plumbing.chat.content import Gap
from plumbing.chat.messages import REASONING, Chat, Unusable, walk
from plumbing.chat.templates import ANSWER, MARK, SEAM, Style, holds, render

_THINKING = re.compile(r"\s*(?:<think>)?(.*?)</think>(.*)", re.DOTALL)


class Lost(Unusable):
    """The template loses something of the chat as it stands. Written another way, it might not."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the chat template {what}; change that with --chat-template or --template-kwargs")
        self.what = what


def closed(style: Style, text: str) -> str:
    """A rendered chat, with a terminator if the template ends it on nothing that the sampler stops on."""
    return text if text.rstrip().endswith(style.stops) else text + style.terminator


def taught(chat: Chat, first: int) -> list[int]:
    return [i for i in range(first, len(chat)) if chat[i]["role"] == "assistant" and chat[i].get("weight") != 0]


def _reasoning_and_text(turn: dict[str, Any]) -> tuple[str, str]:
    content = turn["content"].replace(SEAM, "")
    inline = _THINKING.match(content) if "</think>" in content else None
    field = next((turn[name] for name in REASONING if turn.get(name)), "")
    return (field, content) if field or not inline else (inline[1], inline[2])


def respellings(style: Style, turn: dict[str, Any]) -> list[dict[str, Any]]:
    """The turn with its reasoning in every field that templates read, then between tags that they cannot strip."""
    reasoning, text = (part.strip() for part in _reasoning_and_text(turn))
    template = str(style.tokenizer.chat_template)
    plain = {name: value for name, value in turn.items() if name not in REASONING}
    in_fields = plain | dict.fromkeys(REASONING, reasoning) | {"content": text}
    in_tags = plain | {"content": f"<think>\n{reasoning}\n</{SEAM}think>\n\n{text}"}
    has_other_marks = "think>" not in template and re.search("thinking|reasoning_content", template)
    return [in_fields, in_fields if has_other_marks else in_tags] if reasoning else [turn, turn]


def _locate(style: Style, chat: Chat, options: dict[str, Any], index: int, text: str, before: str) -> tuple[int, int]:
    """Where in `text` the assistant's turn `index` lies, given the generation prompt that comes `before` it."""
    through = text if index == len(chat) - 1 else render(style, chat[: index + 1], options)
    if through.startswith(before) and text.startswith(through):
        return len(before), len(through)
    # The template rewrites turns as the chat grows, say to hide old reasoning. Swap this one and see what stays.
    ahead, found, after = render(style, [*chat[:index], ANSWER, *chat[index + 1 :]], options).partition(MARK)
    start, end = len(os.path.commonprefix([ahead, text])), len(text) - len(after)
    others = (turn["content"].strip() for turn in chat if turn["role"] != "assistant")
    swallows = any(other in text[start:end] and other not in ahead[:start] + after for other in others)
    if found and text[start:].endswith(after) and style.terminator not in ahead[start:] and not swallows:
        return start, end
    # Or the generation prompt alone differs, by opening the turn in a way that this one does not.
    start = len(os.path.commonprefix([before, through]))
    if text.startswith(through) and before[:start].startswith(render(style, chat[:index], options)):
        return start, len(through)
    raise Lost("rewrites it so that an assistant turn cannot be told from the rest")


@functools.cache
def _any_of(texts: tuple[str, ...]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, texts)))


def _stop_after(style: Style, turn: dict[str, Any], text: str, start: int, end: int) -> int:
    """Where the first stop token that the template wrote ends. It must be within the turn, or follow at once."""
    stops = _any_of(style.stops)
    quoted = len(stops.findall(str(turn) if len(turn) > 2 else turn["content"]))
    match = next(itertools.islice(stops.finditer(text, start), quoted, None), None)
    if match and not text[end : match.start()].strip():
        return match.end()
    raise Lost("ends a turn with no token that the sampler stops on")


def _names_and_values(arguments: Any) -> Iterator[str]:
    """But for None, true and false, which templates spell in many ways."""
    for path, value in walk(arguments):
        yield from (key for key in path[-1:] if isinstance(key, str))
        if not isinstance(value, dict | list | bool | None):
            yield str(value)


def _check_turn(turn: dict[str, Any], span: str) -> None:
    if len(turn) == 2 and turn["content"].strip() in span:
        return
    reasoning, text = _reasoning_and_text(turn)
    calls = [call["function"] for call in turn.get("tool_calls", [])]
    names = [call["name"] for call in calls]
    arguments = _names_and_values([call.get("arguments") for call in calls])
    if any(span.count(name) < names.count(name) for name in names) or not all(holds(span, x) for x in arguments):
        raise Lost("leaves out tool calls")
    if not holds(span, reasoning):
        raise Lost("leaves out reasoning")
    if not holds(span, text):
        raise Lost("leaves out an assistant's text")


def check_results(style: Style, chat: Chat, options: dict[str, Any]) -> None:
    """A short result is often in the text by chance, as in the answer that uses it. So look for a stand-in."""
    if count := sum([turn["role"] == "tool" for turn in chat]):
        marked = [turn | {"content": MARK} if turn["role"] == "tool" else turn for turn in chat]
        if render(style, marked, options, generation_prompt=chat[-1]["role"] != "assistant").count(MARK) < count:
            raise Unusable("the chat template leaves out a tool's result; give another with --chat-template")


def spans(
    style: Style, chat: Chat, options: dict[str, Any], text: str, first: int, opening: tuple[int, str]
) -> Iterator[tuple[int, int]]:
    """Those of the assistant's turns from `first` on. `opening` is a turn's index and the generation prompt for it."""
    whole = closed(style, text)
    for index in taught(chat, first):
        turn = chat[index]
        before = opening[1] if index == opening[0] else render(style, chat[:index], options, generation_prompt=True)
        start, end = _locate(style, chat, options, index, text, before)
        end = _stop_after(style, turn, whole, start, end)
        _check_turn(turn, whole[start:end])
        if SEAM in turn["content"] and whole[max(start - 12, 0) : end].count("</think>") > 1:
            raise Lost("closes the reasoning itself")
        given = turn.get("given", "").strip()  # what the prompt had begun is no target
        yield whole.index(given, start) + len(given) if given and given in whole[start:end] else start, end


def without(spans: list[tuple[int, int]], text: str, answer: str | Chat, gaps: list[Gap]) -> list[tuple[int, int]]:
    """The spans, less the text that a tool wrote within a message."""
    for message, start, end in gaps:
        lead, wanted = len(message) - len(message.lstrip()), re.escape(message.strip())  # a template may trim it
        places = [found.start() - lead for found in re.finditer(wanted, text)]
        if not places and (isinstance(answer, str) or any(turn["content"] == message for turn in answer)):
            raise Unusable("the chat template rewrites a message, so the tool's text in it cannot be found")
        for place in places:
            low, high = place + start, place + min(end, len(message.rstrip()) if message not in text else end)
            pieces = [piece for a, b in spans for piece in ((a, min(b, low)), (max(a, high), b))]
            spans = [(a, b) for a, b in pieces if a < b]
    return spans
