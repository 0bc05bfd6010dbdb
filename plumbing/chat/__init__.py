"""Content to examples: rendering, tokenising, repairing what a template would lose, and cutting to length."""

import bisect
import itertools
import os
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from common import Example
from plumbing.chat import targets
from plumbing.chat.content import Content, continued, is_empty
from plumbing.chat.messages import Chat, Unusable, is_blank
from plumbing.chat.templates import Style, find_style, holds, render, render_prompt
from plumbing.chat.tokenising import Cutter, Tokens
from plumbing.console import UserError, warn_once

_LOST_ITS_END = "cut: lost the end of an answer, and its terminator"
_RENDERED = re.compile(r"(?:<[|｜][^\s<>]+>|<start_of_turn>)(?:assistant|model)\b|<[|｜]+[Aa]ssistant[|｜]+>|\[/INST\]")


@dataclass(frozen=True)
class Encoded:
    example: Example
    prompt: str | Chat  # after cutting
    notes: list[str]  # what the summary should count about this row
    earlier: tuple[Example, ...] = ()  # where a chat is taught a turn at a time, those before the last


@dataclass(frozen=True)
class _Job:
    style: Style
    cutter: Cutter
    max_length: int
    every_turn: bool
    checks: bool = True


def _without_terminators(style: Style, content: Content) -> Content:
    """An answer that already ends in EOS must not get a second."""
    raw = isinstance(content.prompt, str)
    tokens = (style.tokenizer.eos_token,) if raw else (style.tokenizer.eos_token, style.terminator)

    def clean(text: str) -> str:
        if not text.rstrip().endswith(tokens):
            return text
        backwards = r"\A(?:\s*(?:{}))+".format("|".join(re.escape(token[::-1]) for token in tokens))
        return re.sub(backwards, "", text[::-1])[::-1]  # anchored at the end, the search would be quadratic

    def each(chat: Chat) -> Chat:
        return [turn | {"content": clean(turn["content"])} if turn["role"] == "assistant" else turn for turn in chat]

    turns = () if raw else itertools.chain(content.prompt, *content.answers)
    if not (raw or any([turn["content"].rstrip().endswith(tokens) for turn in turns])):
        return content
    prompt = content.prompt if raw else each(content.prompt)
    return replace(content, prompt=prompt, answers=tuple(map(clean if raw else each, content.answers)))


def _texts(style: Style, content: Content) -> list[str]:
    """The whole text of each side, or of the prompt if there are no answers."""
    prompt, options = content.prompt, content.options
    if isinstance(prompt, str):
        return [prompt + answer + style.tokenizer.eos_token for answer in content.answers] or [prompt]
    return [render(style, prompt + a, options) for a in content.answers] or [render_prompt(style, prompt, options)]


def _tokenise(job: _Job, contents: list[Content], rows: list[list[str]]) -> list[list[Tokens]]:
    """Every side of every row, in one call to the tokenizer."""
    texts, raw = [], []
    for content, row in zip(contents, rows):
        is_raw = isinstance(content.prompt, str)
        texts += row if is_raw or not content.answers else [targets.closed(job.style, text) for text in row]
        raw += [is_raw] * len(row)
    sides = iter(job.cutter(texts, raw))
    return [[next(sides) for _ in row] for row in rows]


def _shortest_cut(
    job: _Job, content: Content, head: Chat, starts: list[int]
) -> tuple[Content, list[str], list[Tokens]]:
    """`head`, and the prompt from the first of `starts` that lets it fit, or else from the last."""
    tried = {}

    def fits(start: int) -> bool:
        shorter = replace(content, prompt=head + content.prompt[start:])
        texts = _texts(job.style, shorter)
        tried[start] = shorter, texts, _tokenise(job, [shorter], [texts])[0]
        return _fits(job, tried[start][2])

    start = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    if start not in tried:
        fits(start)
    return tried[start]


def _fits(job: _Job, sides: list[Tokens]) -> bool:
    return all(len(side.ids) <= job.max_length for side in sides)


def _drop_turns(job: _Job, content: Content, notes: list[str]) -> tuple[Content, list[str], list[Tokens]]:
    """As few as will do. The first exchange holds the task, so those after it go first."""
    prompt, roles = content.prompt, [turn["role"] for turn in content.prompt]
    asked = [index for index, role in enumerate(roles) if role == "user"] or [0]
    # In an agent's trace with one question, an exchange is a call and its results.
    starts = asked[1:] or [i for i in range(1, len(roles)) if roles[i - 1 : i + 1] == ["tool", "assistant"]]
    if len(starts) > 1:
        cut = _shortest_cut(job, content, prompt[: starts[0]], starts[1:])
        if _fits(job, cut[2]):
            notes.append("cut: lost turns from their middle")
            return cut
    teaches_first = job.every_turn and targets.taught(prompt, asked[0])[:1] == [asked[0] + 1]
    if teaches_first:  # so it can lose its end instead
        return _shortest_cut(job, content, [], [0])
    cut = _shortest_cut(job, content, [turn for turn in prompt[: asked[0]] if turn["role"] == "system"], asked)
    notes += ["cut: lost their oldest turns"] * (len(cut[0].prompt) < len(prompt))
    return cut


def _keep_end(style: Style, prompt: array, length: int) -> array:
    if len(prompt) <= length:
        return prompt
    bos = int(length > 1 and prompt[:1].tolist() == style.bos)
    return prompt[:bos] + prompt[len(prompt) - length + bos :]


def _first_taught(job: _Job, prompt: Chat) -> int:
    """A greeting that opens the chat answers nothing, so it is never a target."""
    return [turn["role"] for turn in prompt].index("user") if job.every_turn else len(prompt)


def _spans(job: _Job, content: Content, texts: list[str]) -> list[list[tuple[int, int]]]:
    """For each side, the start and end of each stretch of characters to learn."""
    style, prompt, options = job.style, content.prompt, content.options
    if isinstance(prompt, str):
        return [[(len(prompt), len(text))] for text in texts]
    opening = render(style, prompt, options, generation_prompt=True)
    if not job.checks:
        return [[(len(os.path.commonprefix([opening, text])), len(targets.closed(style, text)))] for text in texts]
    first = _first_taught(job, prompt)
    sides = zip(content.answers, texts)
    return [list(targets.spans(style, prompt + a, options, text, first, (len(prompt), opening))) for a, text in sides]


def _finish(job: _Job, content: Content, texts: list[str], sides: list[Tokens]) -> Encoded:
    style, max_length, tokenizer, notes = job.style, job.max_length, job.style.tokenizer, list[str]()
    if isinstance(content.prompt, list) and not _fits(job, sides):
        content, texts, sides = _drop_turns(job, content, notes)

    if not content.answers:
        prompt, text = _keep_end(style, sides[0].ids, max_length), content.prompt
        if not prompt:
            raise Unusable("the prompt is empty")
        if len(prompt) < len(sides[0].ids):
            if isinstance(text, list):
                raise Unusable(f"the last question alone is over the limit of {max_length} tokens")
            text = tokenizer.decode(prompt[len(style.bos) :].tolist(), clean_up_tokenization_spaces=False)
            notes.append("cut: lost the start of the prompt")
        return Encoded(Example(np.array(prompt, np.int32)), text, notes + _remarks(job, content, texts[0]))

    spans = _spans(job, content, texts)
    if content.gaps:
        spans = [targets.without(*side) for side in zip(spans, texts, content.answers, content.gaps)]
    if not all(spans):
        raise Unusable("every answer is marked as not for training")
    if len({text[: min(own[0][0] for own in spans)] for text in texts}) > 1:
        raise Unusable("the chat template writes a different prompt for each side")
    # A token that straddles a start holds some of the answer, so it is a target.
    stretches = [
        [(side.ending_by(start), side.ending_by(end)) for start, end in own] for side, own in zip(sides, spans)
    ]

    # The sides share the tokens before the first target. One that a side merged into its answer is scored on both.
    shared = min(own[0][0] for own in stretches)
    if sides[0].ids[:shared] != sides[-1].ids[:shared]:
        shared = len(os.path.commonprefix([side.ids[:shared].tolist() for side in sides]))
    shared = max(shared, content.document)  # with no BOS, a document's first token is all the prompt it has
    prompt = sides[0].ids[:shared]
    prompt = prompt or array("i", [tokenizer.convert_tokens_to_ids(tokenizer.bos_token or tokenizer.eos_token)])

    # The prompt gives way to the answer, but keeps half the room: an answer to nothing teaches nothing.
    longest = max(len(side.ids) for side in sides) - shared
    kept = _keep_end(style, prompt, max(max_length - longest, max_length // 2))
    room = max_length - len(kept)
    notes += ["cut: lost the start of the prompt"] * (len(kept) < len(prompt))
    notes += [_LOST_ITS_END] * (longest > room)
    first = min(own[0][0] for own in spans)  # a side that opens with a tool's text begins later
    starts = [own[0][0] if content.gaps and chars[0][0] > first else shared for own, chars in zip(stretches, spans)]
    masks = [_mask([(start, own[0][1]), *own[1:]]) for start, own in zip(starts, stretches)]
    masks = [mask[shared : shared + room].rstrip(b"\0") for mask in masks]
    answers = [side.ids[shared : shared + len(mask)] for side, mask in zip(sides, masks)]
    if not all(answers):
        raise Unusable("the answer is empty")
    if len(answers) == 2 and answers[0] == answers[1]:
        raise Unusable("the two answers are the same" + f" within the limit of {max_length} tokens" * (longest > room))
    continuations = tuple(np.frombuffer(ids, np.int32) for ids in answers)
    example = Example(np.frombuffer(kept, np.int32), continuations, tuple(np.frombuffer(mask, bool) for mask in masks))
    return Encoded(example, content.prompt, notes + _remarks(job, content, texts[0]))


def _mask(stretches: list[tuple[int, int]]) -> bytearray:
    mask = bytearray()
    for start, end in stretches:
        mask += bytes(max(start - len(mask), 0))
        mask += b"\1" * (end - len(mask))
    return mask


def _remarks(job: _Job, content: Content, text: str) -> list[str]:
    """Of a row that is kept. `text` is its first side, as rendered."""
    style, parts, remarks = job.style, [content.prompt, *content.answers], []
    is_raw = isinstance(content.prompt, str)
    if any(map(is_empty, content.answers)):
        remarks.append("have an empty answer")
    if not (content.prompt or content.document):
        remarks.append("have no prompt; if it is in another column, map that with --columns")
    if style.control.search(" ".join(parts if is_raw else [turn["content"] for part in parts for turn in part])):
        remarks.append("hold the tokenizer's control tokens, which the model reads as such")
    if not is_raw and any(_RENDERED.search(turn["content"]) for turn in content.prompt if turn["role"] == "user"):
        remarks.append(
            "have a question that a chat template has already rendered, and are now rendered again; to use it as raw "
            "text, give --prompt-format raw, and for messages also --columns prompt=prompt.0.content"
        )
    if not is_raw and not style.has_system and content.prompt[0]["role"] == "system":
        remarks.append("have a system prompt, put in the first question since the template has no place for one")
    if not is_raw and job.checks:
        chat = [turn for part in parts[:2] for turn in part]
        targets.check_results(style, chat, content.options)
        lost = {t["role"] for t in chat if t["role"] in ("system", "user") and not holds(text, t["content"])}
        remarks += [f"have a {role} message that the template changes or leaves out" for role in sorted(lost)]
    for name in (name for name, value in content.options.items() if not is_blank(value)):
        if is_raw or name not in str(style.tokenizer.chat_template):
            what = "list tools" if name == "tools" else f"set {name}"
            remarks.append(f"{what}, which {'raw text' if is_raw else 'the chat template'} leaves out")
    return remarks


def _repaired(job: _Job, content: Content, lost: targets.Lost) -> Encoded | Unusable:
    """Templates write a chat's last turn most fully. So teach each turn as the last, and respell that if need be."""
    chat = content.prompt + content.answers[0]
    taught = targets.taught(chat, _first_taught(job, content.prompt))
    if len(content.answers) == 1 and taught != [len(chat) - 1]:
        parts = [replace(content, prompt=chat[:index], answers=([chat[index]],)) for index in taught]
        results = _encode(replace(job, every_turn=False), parts)
        kept = [result for result in results if isinstance(result, Encoded)]
        if len(kept) < len(results):
            return next(result for result in results if isinstance(result, Unusable))
        notes = dict.fromkeys(note for result in kept for note in result.notes)
        note = f"are taught a turn at a time, since in the whole chat the template {lost.what}"
        return replace(kept[-1], notes=[note, *notes], earlier=tuple(result.example for result in kept[:-1]))
    if any(message == side[-1]["content"] for side, gaps in zip(content.answers, content.gaps) for message, *_ in gaps):
        return lost  # respelt, the tool's text in it could not be found
    for spelling, how in enumerate(("in the template's own field", "between <think> tags")):
        answers = tuple([*side[:-1], targets.respellings(job.style, side[-1])[spelling]] for side in content.answers)
        (result,) = _encode(job, [replace(content, answers=answers)], repairs=False)
        if isinstance(result, Encoded):
            return replace(result, notes=[f"have reasoning that the template would lose, now put {how}", *result.notes])
    return lost


def _encode(job: _Job, contents: list[Content], repairs: bool = True) -> list[Encoded | Unusable]:
    results: dict[int, Encoded | Unusable] = {}
    texts = {}
    for index, content in enumerate(contents):
        try:
            texts[index] = _texts(job.style, content)
        except Unusable as reason:
            results[index] = reason
    for index, sides in zip(texts, _tokenise(job, [contents[index] for index in texts], list(texts.values()))):
        try:
            results[index] = _finish(job, contents[index], texts[index], sides)
        except targets.Lost as lost:
            results[index] = _repaired(job, contents[index], lost) if repairs else lost
        except Unusable as reason:
            results[index] = reason
    return [results[index] for index in range(len(contents))]


def encode(
    style: Style, contents: list[Content], max_length: int, every_turn: bool, cutter: Cutter | None = None
) -> list[Encoded | Unusable]:
    """Each content as an example, or the reason there is none. `every_turn` adds the prompt's answers as targets."""
    if max_length < (2 if any(content.answers for content in contents) else 1):
        raise UserError(f"a limit of {max_length} tokens leaves no room for a row; raise --max-length")
    job = _Job(style, cutter or Cutter(style), max_length, every_turn)
    return _encode(job, [_without_terminators(style, content) for content in contents])


def as_answer(prompt: str | Chat, answer: str | Chat) -> Any:
    """Text after raw text, and messages after a chat."""
    is_message = isinstance(answer, str) and not isinstance(prompt, str)
    return [{"role": "assistant", "content": answer}] if is_message else answer


def encode_answers(
    tokenizer: Any,
    prompts: list[str | Chat],
    answers: list[Any],
    max_length: int,
    options: Sequence[dict[str, Any]] = (),
) -> list[list[int] | None]:
    """The ids of prompt + answer + terminator, as one side of a pair would be. None if the answer would be cut.

    `options` are each row's arguments for the template, such as its tools.
    """
    style, rows = find_style(tokenizer), list[list[int] | None]()
    given = zip(prompts, answers, options or [{}] * len(prompts), strict=True)
    contents = [continued(Content(p, (as_answer(p, answer),), template_kwargs=kwargs)) for p, answer, kwargs in given]
    for content, encoded in zip(contents, encode(style, contents, max_length, every_turn=False)):
        if isinstance(content.prompt, list) and (isinstance(encoded, Unusable) or encoded.earlier):
            # A sample must get a score whatever it holds: here, as far as the template shows it.
            warn_once("the reward model's template cannot show all of some samples, so it scores the part that it can")
            plain = [turn | {"content": style.control.sub("", turn["content"])} for turn in content.answers[0]]
            job = _Job(style, Cutter(style), max_length, every_turn=False, checks=False)
            (encoded,) = _encode(job, [replace(content, answers=(plain,))])
        if isinstance(encoded, Unusable):
            raise UserError(f"cannot score an answer to {str(content.prompt)[:80]}: {encoded}")
        ids = encoded.example.prompt.tolist() + encoded.example.continuations[0].tolist()
        rows.append(None if _LOST_ITS_END in encoded.notes else ids)
    return rows
