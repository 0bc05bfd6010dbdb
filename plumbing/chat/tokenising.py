"""Tokenise many texts, each as if whole. A text is cut where no token can cross, and a piece is tokenised once."""

import bisect
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from plumbing.chat.templates import Style

_MOST_CHARACTERS = 1_000_000  # in the words that are remembered
_BEFORE_A_WORD = re.compile(r" (?=[A-Za-z])(?<=[!-~] )")
_ACROSS = re.compile(r"[!-~][ Ġ▁](?:[A-Za-z]|$)")  # a token that could cross there, as vocabularies spell a space
_TRIAL = "It's 3 p.m. in  Oslo,\n and x = f(y) + 12 z. \tCafé au lait!\n\nA b\n"
_FIRST = "\ud800"  # no text holds this. It marks a stretch's first word, which has no space before it.


@dataclass(frozen=True)
class Tokens:
    """One text's."""

    ids: array
    _stretches: list[tuple[list[str], bytes, int]]  # each one's words, ids and length
    _word: Callable[[str], tuple[bytes, tuple[int, ...]]]  # a word's ids, and where in it each ends

    def ending_by(self, position: int) -> int:
        """How many tokens end at or before this character. It counts back, since answers come last."""
        count, at = len(self.ids), sum([length for _, _, length in self._stretches])
        for words, ids, length in reversed(self._stretches):
            if at <= position:
                break
            at, count = at - length, count - len(ids) // self.ids.itemsize
            for word in words if at < position else ():
                ends, size = self._word(word)[1], len(word) + (-1 if word is words[0] else 1)
                if at + size > position:
                    return count + bisect.bisect_right(ends, position - at)
                at, count = at + size, count + len(ends)
        return count


class Cutter:
    """It cuts before each terminator and, with `by_words` and a tokenizer that allows it, before each word."""

    def __init__(self, style: Style, by_words: bool = False) -> None:
        self._tokenizer, self._bos, self._terminator = style.tokenizer, style.bos, style.terminator
        added = self._tokenizer.added_tokens_decoder
        self._by_turns = not added[self._tokenizer.convert_tokens_to_ids(style.terminator)].lstrip
        self._by_words = by_words and not any(token.rstrip for token in added.values()) and self._keeps_words_apart()
        self._words: dict[str, tuple[bytes, tuple[int, ...]]] = {}
        self._characters = 0

    def _encodings(self, texts: list[str]) -> list[Any]:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).encodings

    def _keeps_words_apart(self) -> bool:
        """BPE joins only what some token spells. The trial catches a tokenizer that treats a text's start apart."""
        model = self._tokenizer.backend_tokenizer.model
        if type(model).__name__ != "BPE" or model.dropout or any(map(_ACROSS.search, self._tokenizer.get_vocab())):
            return False
        text = f"{_TRIAL}{self._terminator} {_TRIAL}"
        first, *others = _BEFORE_A_WORD.split(text)
        whole, *pieces = self._encodings([text, first, *(" " + other for other in others)])
        return whole.ids == [token for piece in pieces for token in piece.ids]

    def _stretches(self, text: str) -> list[str]:
        first, *others = text.split(self._terminator) if self._by_turns else [text]
        return [first, *(self._terminator + other for other in others)]

    def __call__(self, texts: list[str], raw: list[bool]) -> list[Tokens]:
        """Raw text gets the tokenizer's BOS. In a chat, that is the template's business."""
        if self._characters > _MOST_CHARACTERS:
            self._words, self._characters = {}, 0
        known, cut = self._words, list(map(self._stretches, texts))
        split = _BEFORE_A_WORD.split if self._by_words else lambda text: [text]
        words = {stretch: split(_FIRST + stretch) for stretch in set().union(*cut)}
        new = [word for word in set().union(*words.values()) if word not in known]
        spelt = [word[1:] if word.startswith(_FIRST) else " " + word for word in new]
        for word, encoding in zip(new, self._encodings(spelt) if new else []):
            known[word] = array("i", encoding.ids).tobytes(), tuple([end for _, end in encoding.offsets])
            self._characters += len(word)
        done = {text: (own, b"".join([known[word][0] for word in own]), len(text)) for text, own in words.items()}
        results = []
        for stretches, is_raw in zip(cut, raw):
            parts = [done[stretch] for stretch in stretches]
            ids = array("i", b"".join([part[1] for part in parts]))
            bos = array("i", self._bos if is_raw and ids[:1].tolist() != self._bos else [])
            results.append(Tokens(bos + ids, parts, known.__getitem__))
        return results
