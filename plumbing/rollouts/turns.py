"""An episode as it grows: where a sampled turn ends, and the tokens for what an environment adds.

Sampled ids are kept as they are. Only the environment's part is tokenised, by itself, and no text of the
environment's can become a control token.
"""

import bisect
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plumbing.chat import templates
from plumbing.chat.messages import Chat, Unusable
from plumbing.chat.templates import SEAM
from plumbing.console import UserError
from plumbing.data.store import TEMPLATE_KWARGS
from plumbing.models import sampling

_NEWEST = 16  # tokens: more than a sampler draws between two questions


@dataclass
class Transcript:
    prompt: np.ndarray
    record: dict[str, Any]
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    sampled: list[bool] = field(default_factory=list)  # for each of them: by the policy?
    messages: Chat = field(default_factory=list)  # the same as text. One marked `inline` lies within a sampled turn.
    turns: int = 0
    finished: bool = False

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.ids, np.int32)])

    def add(self, ids: Sequence[int], messages: Chat, sampled: bool) -> None:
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

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], stop: Sequence[str], keeps_special: bool) -> None:
        self._tokenizer, self.stop_ids, self._stop, self._keeps_special = tokenizer, stop_ids, stop, keeps_special
        self._tail = _NEWEST + max((len(text.encode()) for text in stop), default=0)  # tokens, each at least a byte
        self._may_end_a_stop = functools.cache(self._can_end_a_stop)

    @functools.cached_property
    def _style(self) -> templates.Style:
        return templates.find_style(self._tokenizer)

    def _text(self, before: np.ndarray, ids: np.ndarray) -> str:
        known = ids[ids < len(self._tokenizer)].tolist()  # a padded head has ids that the tokenizer lacks
        return sampling.text_after(self._tokenizer, before[-4:].tolist(), known, skip_special_tokens=False)

    def _has_stop(self, before: np.ndarray, ids: np.ndarray) -> bool:
        text = self._text(before, ids) if self._stop else ""
        return any(stop in text for stop in self._stop)

    def has_ended(self, before: np.ndarray, ids: np.ndarray) -> bool:
        """For the sampler, which asks every few tokens: has a stop string come lately?"""
        may_have = any(map(self._may_end_a_stop, ids[-_NEWEST:].tolist()))
        return may_have and self._has_stop(before, ids[-self._tail :]) and self._has_stop(before, ids)

    def _can_end_a_stop(self, token: int) -> bool:
        """Most tokens lack every stop string's last character, and need no decoding again."""
        text = self._text(np.array([token] * (token < len(self._tokenizer)), int), np.array([token]))
        return not text or "\ufffd" in text or any(stop[-1] in text for stop in self._stop)

    def add_turn(self, transcript: Transcript, row: np.ndarray) -> None:
        """A sampled row as far as its first stop id, or the token that completes a stop string."""
        before, ids = transcript.context, sampling.until_stop(row, self.stop_ids)
        ends = bisect.bisect(range(1, len(ids) + 1), False, key=lambda n: self._has_stop(before, ids[:n]))
        at_string, ids = ends < len(ids), ids[: ends + 1]
        at_id = ids[-1] in self.stop_ids
        kept = ids[:-1] if at_id and self._text(before, ids[-1:]) not in self._stop else ids
        text = sampling.as_written(self._tokenizer, before, kept.tolist(), self._keeps_special)
        transcript.add(ids.tolist(), [{"role": "assistant", "content": text}], sampled=True)
        transcript.finished = at_string or at_id

    def is_far_longer(self, reply: str | Chat, limit: int) -> bool:
        """Than `limit` tokens. It tokenises only the start, since a whole huge text would take all the memory."""
        text = reply if isinstance(reply, str) else "".join(message.get("content") or "" for message in reply)
        size = 16 * (limit + 8)
        while size < len(text) and len(self._ids(self._disarmed(text[:size]))) <= 2 * (limit + 8):
            size *= 2
        return size < len(text)

    def encode(self, transcript: Transcript, reply: str | Chat) -> tuple[list[int], Chat]:
        """The ids that follow the last turn, and the reply as messages."""
        is_raw, closed = isinstance(transcript.record["prompt"], str), transcript.ids[-1] in self.stop_ids
        if isinstance(reply, str) and (is_raw or not closed):
            return self._ids(self._disarmed(reply)), [{"role": "tool", "content": reply, "inline": True}]
        if is_raw:
            raise UserError("returned messages, but the prompt is raw text; return text, or give the prompt as a chat")
        messages = [{"role": "user", "content": reply}] if isinstance(reply, str) else reply
        options = transcript.record.get(TEMPLATE_KWARGS) or {}
        try:
            ids = self._ids(templates.between_turns(self._style, self._disarmed(messages), options))
        except Unusable as reason:
            raise UserError(f"returned messages that cannot follow a turn: {reason}") from None
        # The template closes the assistant's turn, unless the model has.
        return ids[closed and ids[0] in (transcript.ids[-1], self.stop_ids[0]) :], messages

    def _disarmed(self, value: Any) -> Any:
        """With a seam in each added token, special or not, since DeepSeek's roles are not marked special."""
        if isinstance(value, dict):
            return {self._disarmed(name): self._disarmed(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._disarmed(each) for each in value]
        if not isinstance(value, str):
            return value
        found = [token for token in self._tokenizer.get_added_vocab() if len(token.strip()) > 1 and token in value]
        return re.sub(f"(?={'|'.join(map(re.escape, found))}).", rf"\g<0>{SEAM}", value) if found else value

    def _ids(self, text: str) -> list[int]:
        """After a token, since some tokenizers put a space before a text's start."""
        pieces = [self._tokenizer.eos_token + piece for piece in text.split(SEAM)]
        rows = self._tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"]
        return [token for row in rows for token in row[1:]]
