"""Render many plain chats without jinja: what a template writes around the messages is found once for each shape.

A template can tell one text from another only by the strings that it holds, or by what trials show: case, quoting,
spaces and length. A chat with any such string, and any shape that fails a trial, goes through the template itself.
It matters only before the tokens are cached: docs/data-size.md has what it saves.
"""

import functools
import itertools
import re
import string
from collections.abc import Callable
from typing import Any

import jinja2

from plumbing.chat.messages import Chat, Unusable, new_turn

_SLOT = "Qx7slot{}xQ"
_MOST_TURNS = 40


class Frames:
    def __init__(self, tokenizer: Any, render: Callable[[Chat, bool], str]) -> None:
        tokens = jinja2.Environment().lexer.tokenize(tokenizer.get_chat_template())
        held = {str(token.value) for token in tokens if token.type == "string"}
        short = sorted(text for text in held if len(text.strip()) < 3)
        long = {text.strip() for text in held.difference(short)} | set(map(str, tokenizer.special_tokens_map.values()))
        self._telling = [text for text in long if not any(other in text for other in long - {text})]
        self._short, self._render = set(short), render
        mixed = f"aB é😀\u2028  {string.punctuation}\r\n\t\n\n\n {'x'.join(short)} " + "long " * 8000
        self._trials = ["{}", *(f"{x}{{}}{x}" for x in sorted({text.strip() for text in short})), mixed + "{}"]
        self._frame = functools.lru_cache(maxsize=512)(self._find)

    def _find(self, roles: tuple[str, ...], generation_prompt: bool) -> list[str] | None:
        """The text before, between and after the messages."""

        def filled(texts: list[str]) -> str:
            return self._render(list(map(new_turn, roles, texts)), generation_prompt)

        try:
            frame = re.split(_SLOT.format(r"\d+"), filled([_SLOT.format(n) for n in range(len(roles))]))
            trials = ([trial.replace("{}", str(n)) for n in range(len(roles))] for trial in self._trials)
            is_faithful = len(frame) == len(roles) + 1 and all(filled(texts) == _fill(frame, texts) for texts in trials)
        except Unusable:
            return None
        return frame if is_faithful else None

    def __call__(self, chat: Chat, generation_prompt: bool) -> str | None:
        """None where the template itself must do it."""
        texts = [turn["content"] for turn in chat if len(turn) == 2]
        if len(set(texts) - self._short) < len(chat) or len(chat) > _MOST_TURNS:  # templates compare messages, too
            return None
        whole = "\0".join(texts)
        if "" in texts or texts != list(map(str.strip, texts)) or any(map(whole.__contains__, self._telling)):
            return None
        frame = self._frame(tuple([turn["role"] for turn in chat]), generation_prompt)
        return None if frame is None or len(whole) > len(self._trials[-1]) else _fill(frame, texts)


def _fill(frame: list[str], texts: list[str]) -> str:
    return "".join(itertools.chain(*zip(frame, texts))) + frame[-1]
