"""A prompt and its answers to examples. Each turn is taught after the prompt that sampling would give it.

Where that prompt extends the sequence so far, the turn joins the sequence. Otherwise it starts another.
"""

import bisect
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common import Example
from plumbing.chat.messages import Chat, LeftOut, Unusable
from plumbing.chat.targets import lost, target
from plumbing.chat.templates import GAP, MARK, SEAM, Style

_TAIL = 32  # characters of a prompt that could merge with its answer
_SPELT = "spell a control token, which the model reads as plain text"
_EXTRA = "tokens are in extra sequences, since a turn's prompt does not extend the turn before"


class TooLong(Unusable):
    def __init__(self, limit: int) -> None:
        super().__init__(f"it does not fit in {limit:,} tokens")


@dataclass(frozen=True)
class Content:
    """What every layout comes down to: raw text if these are strings, and a chat if they are lists of messages."""

    prompt: Any
    answers: tuple[Any, ...] = ()  # best first
    tools: list[dict] | None = None
    margin: float = 0.0
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_whole: bool = field(default=False, compare=False)  # the user's finished text: a document, or a pair of them


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    is_target: bytearray = field(default_factory=bytearray)

    def add(self, ids: list[int], is_target: bool) -> None:
        self.ids += ids
        self.is_target += bytes([is_target]) * len(ids)

    def add_answer(self, style: Style, text: str) -> None:
        """A tool's text within it is no target."""
        for place, piece in enumerate(text.split(GAP) if text else ()):
            self.add(style.ids(piece, after_token=True), place % 2 == 0)


def _up_to_a_seam(text: str) -> tuple[str, str]:
    first = text.partition(SEAM)[0].partition(GAP)[0]
    return first, text[len(first) :]


def _without_ending(text: str, stops: tuple[str, ...]) -> str:
    """An answer that already ends in a stop token must not get a second."""
    if not text.rstrip().endswith(stops):
        return text
    backwards = r"\A(?:\s*(?:{}))+".format("|".join(re.escape(stop[::-1]) for stop in stops))
    return re.sub(backwards, "", text[::-1])[::-1]  # anchored at the end, the search would be quadratic


def _raw(style: Style, content: Content, notes: Counter[str]) -> list[list[_Sequence]]:
    """Each side is tokenised with its prompt. A token that holds some of either answer is a target on both."""
    eos, prompt, sides = style.tokenizer.eos_token, content.prompt, []
    for answer in content.answers:
        answer = _without_ending(answer, (eos,))
        body = "" if content.is_whole else _without_ending(answer, style.stops)
        first, rest = _up_to_a_seam(style.quoted_answer(body) + answer[len(body) :] + eos)
        notes[_SPELT] |= SEAM in rest
        tokens = style.encode(prompt + first, offsets=True)
        bos = style.bos if tokens.ids[:1] != style.bos else []
        start = len(bos) + bisect.bisect([end for _, end in tokens.offsets], len(prompt))
        sides.append((bos + tokens.ids, start, rest))
    shared = os.path.commonprefix([ids[:start] for ids, start, _ in sides])
    is_document = content.is_whole and len(sides) == 1 and not prompt  # with no BOS, its first token is its prompt
    shared = shared or sides[0][0][:is_document]
    sequences = [_Sequence() for _ in sides]
    for sequence, (ids, _, rest) in zip(sequences, sides):
        sequence.add(shared or style.ids(style.tokenizer.bos_token or eos), False)
        sequence.add(ids[len(shared) :], True)
        sequence.add_answer(style, rest)
    return [[sequence] for sequence in sequences]


def _check_context(style: Style, chat: Chat, options: dict[str, Any]) -> None:
    """A short result is often in the text by chance, as in the answer that uses it. So look for a stand-in."""
    for role in sorted({turn["role"] for turn in chat[1:]} & {"system", "tool"}):
        marked = [turn | {"content": MARK} if turn["role"] == role else turn for turn in chat]
        if style.prompt(marked, options).count(MARK) < sum(turn["role"] == role for turn in chat):
            raise lost(f"a {role} message")


def _tokens_after(style: Style, prompt: str, text: str) -> tuple[_Sequence, bool]:
    """And whether the two texts stay apart when joined. If they would merge, the prompt still keeps its own tokens."""
    (first, rest), tail = _up_to_a_seam(text), prompt.rpartition(SEAM)[2].rpartition(GAP)[2][-_TAIL:]
    turn, before, both = _Sequence(), style.ids(tail), style.ids(tail + first)
    is_apart = both[: len(before)] == before
    turn.add(both[len(before) :] if is_apart else style.ids(first, after_token=True), True)
    turn.add_answer(style, rest)
    return turn, is_apart


def _sequences(
    style: Style, chat: Chat, taught: list[int], options: dict[str, Any], limit: int, asked: dict[int, Any]
) -> Iterator[_Sequence]:
    """For each turn that fits, the sequence that it ends. `asked` keeps a prompt that two sides share."""
    sequence, so_far = _Sequence(), None  # and its text, if tokenising that afresh would give its ids
    for index in taught:
        history = chat[:index] + ([chat[index]["begun"]] if "begun" in chat[index] else [])
        prompt, ids = asked.get(index) or (style.prompt(history, options), None)
        if so_far and prompt.startswith(so_far):
            ids = style.ids(prompt[len(so_far) :], after_token=True)
        else:
            sequence, ids = _Sequence(), ids or style.ids(prompt)
            asked |= {index: (prompt, ids)} if index == taught[0] else {}
        if len(sequence.ids) + len(ids) >= limit:
            return
        text = target(style, chat, index, options, prompt)
        turn, is_apart = _tokens_after(style, prompt, text)
        so_far = None
        if len(sequence.ids) + len(ids) + len(turn.ids) <= limit:
            sequence.add(ids, False)
            sequence.ids += turn.ids
            sequence.is_target += turn.is_target
            so_far = prompt + text if is_apart else None
            yield sequence


def _without_stops(style: Style, turn: dict[str, Any]) -> dict[str, Any]:
    return turn | {"content": _without_ending(turn["content"], style.stops)} if turn["role"] == "assistant" else turn


def _chats(style: Style, content: Content, limit: int, every_turn: bool, notes: Counter[str]) -> list[list[_Sequence]]:
    options, asked, sides = _options(style, content), dict[int, Any](), []
    first = len(content.prompt) - bool(content.prompt[-1].get("prefix"))  # the answer's place
    opening = [turn["role"] for turn in content.prompt].index("user") if every_turn else first
    for answer in content.answers:
        chat = style.quoted_chat([_without_stops(style, turn) for turn in (*content.prompt, *answer)])
        if first < len(content.prompt):
            begun, rest = chat[first], chat.pop(first + 1)
            chat[first] = (
                begun | rest | {"prefix": False, "content": begun["content"] + rest["content"], "begun": begun}
            )
        notes[_SPELT] |= any(SEAM in turn["content"] for turn in chat)
        taught = [i for i in range(opening, len(chat)) if chat[i]["role"] == "assistant" and chat[i].get("weight") != 0]
        if not taught:
            raise LeftOut("every answer is marked as not for training")
        _check_context(style, chat[: taught[-1]], options)
        asked = {index: prompt for index, prompt in asked.items() if index == first}
        ends = list(_sequences(style, chat, taught, options, limit, asked))
        if not ends or (len(ends) < len(taught) and not every_turn):
            raise TooLong(limit)
        notes[f"turns dropped: they do not fit in {limit:,} tokens"] += len(taught) - len(ends)
        sides.append(list({id(sequence): sequence for sequence in ends}.values()))
        notes[_EXTRA] += sum(len(sequence.ids) for sequence in sides[-1][:-1])
    return sides


def _options(style: Style, content: Content) -> dict[str, Any]:
    return style.quoted(content.template_kwargs | ({"tools": content.tools} if content.tools else {}))


def _example(sides: list[list[_Sequence]]) -> Example:
    """The tokens that all its sequences begin with, before any target, are its prompt."""
    every = [sequence for side in sides for sequence in side]
    prompts = [each.ids[: each.is_target.index(1)] for each in every]
    if not (shared := len(prompts[0] if prompts.count(prompts[0]) == len(prompts) else os.path.commonprefix(prompts))):
        raise Unusable("its prompts have no token in common")
    return Example(
        np.array(every[0].ids[:shared], np.int32),
        tuple(np.array(each.ids[shared:], np.int32) for each in every),
        tuple(np.frombuffer(each.is_target, bool)[shared:] for each in every),
        tuple(place > 0 for side in sides for place in range(len(side))),
    )


def encode(style: Style, content: Content, limit: int, every_turn: bool, notes: Counter[str]) -> list[Example]:
    """One example, but for a demonstration that takes several sequences. `every_turn` teaches the prompt's too.

    What a summary should say of the row is counted in `notes`.
    """
    is_raw = isinstance(content.prompt, str)
    if not content.answers:
        if is_raw:
            ids = style.encode(content.prompt).ids
            ids = style.bos * (ids[:1] != style.bos) + ids
        else:
            chat, options = style.quoted_chat(content.prompt), _options(style, content)
            _check_context(style, chat, options)
            ids = style.ids(text := style.prompt(chat, options))
            notes[_SPELT] |= SEAM in text
        if not ids or len(ids) > limit:
            raise TooLong(limit) if ids else Unusable("the prompt is empty")
        return [Example(np.array(ids, np.int32))]
    sides = _raw(style, content, notes) if is_raw else _chats(style, content, limit, every_turn, notes)
    if any(len(side[0].ids) > limit for side in sides):
        if not (content.is_whole and len(sides) == 1 and not content.prompt and limit > 1):
            raise TooLong(limit)
        notes[f"documents cut: they lose what follows their first {limit:,} tokens"] += 1
        del sides[0][0].ids[limit:], sides[0][0].is_target[limit:]
    if not all(1 in sequence.is_target for side in sides for sequence in side):
        raise Unusable("the answer is empty")
    if len(sides) == 2 and sides[0] == sides[1]:
        raise LeftOut("the two answers are the same")
    return [_example(sides)] if len(sides) == 2 else [_example([[sequence]]) for sequence in sides[0]]
