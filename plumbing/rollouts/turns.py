"""An episode as it grows: where a sampled turn ends, and the tokens for what an environment adds.

Sampled ids are kept as they are. Only the environment's part is tokenised, by itself, and no text of the
environment's can become a control token.
"""

import bisect
import contextlib
import copy
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plumbing import rewards
from plumbing.chat import templates
from plumbing.chat.messages import Chat, Unusable, new_turn
from plumbing.chat.templates import SEAM
from plumbing.console import UserError
from plumbing.data.columns import TEMPLATE_KWARGS, template_options
from plumbing.rollouts import texts, tool_calls
from plumbing.sampling import SampledTurn

_NEWEST = 16  # tokens: more than a sampler draws between two questions
_MARGIN = 2  # tokens before an observation, which could merge with its start
_HERE = "Qx7here7xQ"  # stands in for an observation


@dataclass(eq=False)
class Transcript:
    prompt: np.ndarray
    record: dict[str, Any]
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    sampled: list[bool] = field(default_factory=list)  # for each of them: by the policy?
    messages: Chat = field(default_factory=list)  # the same as text. One marked `inline` lies within a sampled turn.
    turns: int = 0
    finished: bool = False
    was_cut: bool = False  # the last turn ended at --max-turn-tokens
    turn_start: int = 0  # of the last turn, in `ids`
    texts: list[str] = field(default_factory=list)  # each message as it was written, with any calls in it
    closer: int | None = None  # what the template has in place of the last stop id, once more follows
    measures: list[np.ndarray] = field(default_factory=list)  # each turn's [4, tokens]: place, turn, log-prob, entropy
    row: int | None = None  # in the sampler, while it is there

    @property
    def text(self) -> str:
        written = [message | {"content": text} for message, text in zip(self.messages, self.texts)]
        return "\n\n".join(message["content"] for message in as_read(written))

    @property
    def has_calls(self) -> bool:
        """In its last turn."""
        return any("tool_calls" in message for message in self.messages[-1:])

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.ids, np.int32)])

    def add(self, ids: Sequence[int], messages: Chat, sampled: bool) -> None:
        if self.closer is not None:
            self.ids[-1], self.sampled[-1], self.closer = self.closer, False, None
        self.texts += [message["content"] for message in messages]
        self.ids += ids
        self.sampled += [sampled] * len(ids)
        self.messages += messages
        self.turns += sampled


def as_read(messages: Chat) -> Chat:
    """As the model read them: inline text, and the turn after it, are part of the assistant's message."""
    joined: Chat = []
    for before, message in zip([{}, *messages], messages):
        if message.get("inline") or before.get("inline"):
            joined[-1] = joined[-1] | {"content": joined[-1]["content"] + message["content"]}
        else:
            joined.append(message)
    return joined


def answer(line: Mapping[str, Any]) -> Any:
    """What rewards read of an episode: its text or, for a chat with an environment, its messages."""
    is_text = isinstance(line["prompt"], str) or "messages" not in line
    return line["completion"] if is_text else as_read(line["messages"]) or [new_turn("assistant", "")]


def for_rewards(record: dict[str, Any], line: Mapping[str, Any], ids: Any, results: dict) -> rewards.Answer:
    """The row gets the prompt that the model had: with an observation, or as an agent first asked."""
    record = record | {name: line[name] for name in ("prompt", "tools") if name in line}
    return rewards.Answer(record, answer(line), line["completion"], ids, "failure" in line, results)


def observed(prompt: str | Chat, observation: str) -> str | Chat:
    """With the observation at the end of its text, or of its last user message."""
    if isinstance(prompt, str):
        return prompt + observation
    last = max(index for index, turn in enumerate(prompt) if turn["role"] == "user")
    return [turn | {"content": turn["content"] + observation} if i == last else turn for i, turn in enumerate(prompt)]


def inline_places(messages: Chat) -> list[list[int]]:
    """For each inline text: which message of `as_read` holds it, and its start and end there."""
    places = []
    for count, message in enumerate(messages, 1):
        if message.get("inline") and message["content"]:
            *earlier, holder = as_read(messages[:count])
            places.append([len(earlier), len(holder["content"]) - len(message["content"]), len(holder["content"])])
    return places


class Writer:
    """Between ids and text, for one model."""

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Sequence[int],
        stop: Sequence[str],
        keeps_special: bool,
        response_template: str | None = None,
    ) -> None:
        self._tokenizer, self.stop_ids, self._keeps_special = tokenizer, stop_ids, keeps_special
        self._response_template, self._size = response_template, len(tokenizer)
        self._added = set(tokenizer.added_tokens_decoder)
        self._stop_at(stop)

    def _stop_at(self, stop: Sequence[str]) -> None:
        self.stop, self._may_end_a_stop = stop, functools.cache(self._can_end_a_stop)
        self._tail = _NEWEST + max((len(text.encode()) for text in stop), default=0)  # tokens, each at least a byte

    def stopping_at(self, stop: Sequence[str]) -> "Writer":
        """The same, with other stop strings."""
        _ = self._style  # which the two then share
        (other := copy.copy(self))._stop_at(stop)
        return other

    @functools.cached_property
    def _style(self) -> templates.Style:
        return templates.Style(self._tokenizer)

    @functools.cached_property
    def parser(self) -> tool_calls.Parser:
        return tool_calls.find_parser(self._style, self._response_template)

    def _ids(self, text: str) -> list[int]:
        return self._style.ids(text, after_token=True)

    def _render(self, record: dict[str, Any], observation: str) -> str:
        return self._prompt(observed(record["prompt"], observation), template_options(record))

    def _prompt(self, chat: Any, options: dict[str, Any]) -> str:
        return self._style.prompt(self._style.quoted_chat(chat), self._style.quoted(options))

    def as_text(self, text: str) -> list[int]:
        """After other tokens, and with no control token."""
        return self._ids(self._style.quoted(text))

    def prompt_ids(self, chat: Any, options: dict[str, Any], limit: int) -> list[int]:
        """None of them, if there are `limit` or more."""
        text = self._prompt(chat, options)
        ids = [] if self.is_far_longer(text, limit, is_quoted=True) else self._style.ids(text)
        return ids if len(ids) < limit else []

    def _shared(self, record: dict[str, Any], prompt: np.ndarray) -> tuple[int, int]:
        """How many of a chat's tokens its episodes share whatever each observes, and how many characters that is."""
        text, found, _ = self._render(record, _HERE).partition(_HERE)
        if not found:
            raise UserError("the chat template leaves out the last user message, which an observation is added to")
        text = text.partition(SEAM)[0]
        tokens = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start for start, _ in tokens["offset_mapping"]]
        agreed = len(os.path.commonprefix([tokens["input_ids"][:-_MARGIN], prompt.tolist()]))
        kept = max(1, starts.index(starts[agreed]))  # a character's bytes stay together
        return kept, tokens["offset_mapping"][kept - 1][1]

    def add_observation(self, transcript: Transcript, observation: str) -> None:
        """The prompt is the same for a whole group. So the observation, and all that follows it, joins the response."""
        text, record = self._style.quoted(observation), transcript.record
        if not isinstance(record["prompt"], str):
            kept, start = self._shared(record, transcript.prompt)
            transcript.prompt = transcript.prompt[:kept]
            text = self._render(record, observation)[start:]
        transcript.add(self._ids(text), [], sampled=False)
        transcript.record = record | {"prompt": observed(record["prompt"], observation)}

    def _parse(self, transcript: Transcript, schemas: Sequence[dict] | None) -> dict[str, Any]:
        start, end = transcript.turn_start, len(transcript.ids) - (transcript.ids[-1] in self.stop_ids)
        before = transcript.context[: len(transcript.prompt) + start].tolist()
        return self.parser(before, transcript.ids[start:end], schemas)

    def set_reasoning_apart(self, transcript: Transcript) -> None:
        """In the last turn's message, even if it was cut off."""
        with contextlib.suppress(ValueError):
            transcript.messages[-1] = self._parse(transcript, None)

    def parse_last_turn(self, transcript: Transcript, schemas: Sequence[dict], turn: int) -> list[dict[str, Any]]:
        """Its message gains `tool_calls`, which this returns. A malformed call is a ValueError, and stays text."""
        try:
            message = transcript.messages[-1] = self._parse(transcript, schemas)
        except ValueError:
            self.set_reasoning_apart(transcript)
            raise
        for number, call in enumerate(calls := message.get("tool_calls", [])):
            call["id"] = str(call.get("id") or f"call{turn:03}{number:02}")
        return calls

    @functools.cached_property
    def finds_reasoning(self) -> bool:
        """Does the template have it, in a form that is known?"""
        with contextlib.suppress(UserError):
            return self._style.has_reasoning and bool(self.parser)
        return False

    def _named(self, transcript: Transcript, replies: Chat) -> Chat:
        """A function's results may lack their tools' names, which some templates write."""
        if any(reply["role"] == "tool" and "name" not in reply for reply in replies):
            with contextlib.suppress(ValueError):
                calls = self._parse(transcript, []).get("tool_calls", []) if self._writes_names else []
                return [{"name": c["function"]["name"]} | x for c, x in zip(calls, replies, strict=True)]
        return replies

    @functools.cached_property
    def _writes_names(self) -> bool:
        """And can a call be parsed?"""
        with contextlib.suppress(Unusable, UserError):
            result = {"role": "tool", "content": "Done", "name": _HERE}
            return _HERE in self._style.between_turns([result], {}) and bool(self.parser)
        return False

    def _text(self, before: np.ndarray, ids: np.ndarray) -> str:
        known = ids[ids < self._size].tolist()  # a padded head has ids that the tokenizer lacks
        return texts.text_after(self._tokenizer, before[-4:].tolist(), known, skip_special_tokens=False)

    def _has_stop(self, before: np.ndarray, ids: np.ndarray) -> bool:
        text = self._text(before, ids) if self.stop else ""
        return any(stop in text for stop in self.stop)

    def has_ended(self, before: np.ndarray, ids: np.ndarray) -> bool:
        """For the sampler, which asks every few tokens: has a stop string come lately?"""
        may_have = any(map(self._may_end_a_stop, ids[-_NEWEST:].tolist()))
        return may_have and self._has_stop(before, ids[-self._tail :]) and self._has_stop(before, ids)

    def _can_end_a_stop(self, token: int) -> bool:
        """Most tokens lack every stop string's last character, and need no decoding again."""
        text = self._text(np.array([token] * (token < self._size), int), np.array([token]))
        return not text or "\ufffd" in text or any(stop[-1] in text for stop in self.stop)

    def add_turn(self, transcript: Transcript, row: np.ndarray, most: int | None = None) -> None:
        """A sampled row as far as its first stop id, or the token that completes a stop string."""
        before, ids = transcript.context, texts.until_stop(row, self.stop_ids)
        ends = bisect.bisect(range(1, len(ids) + 1), False, key=lambda n: self._has_stop(before, ids[:n]))
        at_string, ids = ends < len(ids), ids[: ends + 1]
        at_id = ids[-1] in self.stop_ids
        kept = ids[:-1] if at_id and self._text(before, ids[-1:]) not in self.stop else ids
        text = texts.as_written(self._tokenizer, before, kept.tolist(), self._keeps_special)
        transcript.turn_start = len(transcript.ids)
        transcript.add(ids.tolist(), [{"role": "assistant", "content": text}], sampled=True)
        transcript.finished = at_string or at_id
        transcript.was_cut = not transcript.finished and len(ids) == most

    def add_drawn(self, transcript: Transcript, drawn: SampledTurn, most: int | None, turn: int) -> None:
        """The same, from an engine's turn, as the episode's turn of that number."""
        self.add_turn(transcript, drawn.ids, most)
        places = np.arange(transcript.turn_start, len(transcript.ids))
        kept = drawn.first(len(places))
        transcript.measures.append(np.vstack([places, np.full_like(places, turn), kept.logprobs, kept.entropies]))

    def is_far_longer(self, reply: str | Chat, limit: int, is_quoted: bool = False) -> bool:
        """Than `limit` tokens. It tokenises only the start, since a whole huge text would take all the memory."""
        text = reply if isinstance(reply, str) else "".join(message.get("content") or "" for message in reply)
        size, quoted = 16 * (limit + 8), str if is_quoted else self._style.quoted
        while size < len(text) and len(self._ids(quoted(text[:size]))) <= 2 * (limit + 8):
            size *= 2
        return size < len(text)

    def encode(self, transcript: Transcript, reply: str | Chat) -> tuple[list[int], Chat]:
        """The ids that follow the last turn, and the reply as messages."""
        is_raw, closed = isinstance(transcript.record["prompt"], str), transcript.ids[-1] in self.stop_ids
        if isinstance(reply, str) and (is_raw or not (closed or transcript.was_cut)):
            return self.as_text(reply), [{"role": "tool", "content": reply, "inline": True}]
        if is_raw:
            raise UserError("returned messages, but the prompt is raw text; return text, or give the prompt as a chat")
        messages = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
        options = transcript.record.get(TEMPLATE_KWARGS) or {}
        try:
            shown, after_calls = self._style.quoted(self._named(transcript, messages)), transcript.has_calls
            ids = self._ids(self._style.between_turns(shown, options, after_calls))
        except Unusable as reason:
            raise UserError(f"returned messages that cannot follow a turn: {reason}") from None
        if closed and ids[0] in (transcript.ids[-1], self.stop_ids[0]):  # the model has closed its turn
            return ids[1:], messages
        if closed and ids[0] in self._added:  # gpt-oss's <|return|> ends only a last turn
            transcript.closer = ids[0]
            return ids[1:], messages
        return ids, messages
