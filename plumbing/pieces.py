"""Tokenise many texts, each as if whole. A text is cut where no token can cross, and a piece is tokenised once."""

import bisect
import itertools
import json
import re
from array import array
from dataclasses import dataclass
from typing import Any

from plumbing.templates import Style

_MOST_CHARACTERS = 2_000_000  # in the pieces that are remembered
_BEFORE_A_WORD = re.compile(r" (?=[A-Za-z])(?<=[!-~] )")
_ACROSS = re.compile(r"[!-~][ Ġ▁](?:[A-Za-z]|$)")  # a token that could cross there, as vocabularies spell a space
_TRIAL = "It's 3 p.m. in  Oslo,\n and x = f(y) + 12 z. \tCafé au lait!\n\nA b\n"


@dataclass(frozen=True)
class Tokens:
    """One text's."""

    ids: array
    _piece_ends: list[int]  # in the text
    _pieces: list[bytes]  # each one's ids
    _ends: list[list[int]]  # where each token ends within its piece

    def ending_by(self, position: int) -> int:
        """How many tokens end at or before this character."""
        whole = bisect.bisect_right(self._piece_ends, position)
        count = len(self.ids) - sum(map(len, self._pieces[whole:])) // self.ids.itemsize
        if whole == len(self._pieces):
            return count
        return count + bisect.bisect_right(self._ends[whole], position - (whole and self._piece_ends[whole - 1]))


class Cutter:
    """It cuts before each terminator or, with `by_words` and a tokenizer that allows it, before each word."""

    def __init__(self, style: Style, by_words: bool = False) -> None:
        self._tokenizer, self._bos = style.tokenizer, style.bos
        added = self._tokenizer.added_tokens_decoder
        eats_space = added[self._tokenizer.convert_tokens_to_ids(style.terminator)].lstrip
        self._pattern, self._joint = re.compile("(?!)" if eats_space else re.escape(style.terminator)), style.terminator
        self._forget()
        if by_words and not any(token.rstrip for token in added.values()) and self._keeps_words_apart(style):
            self._pattern, self._joint = _BEFORE_A_WORD, " "

    def _forget(self) -> None:
        self._ids: dict[str, bytes] = {}
        self._ends: dict[str, list[int]] = {}
        self._characters = 0

    def _encodings(self, texts: list[str]) -> list[Any]:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).encodings

    def _keeps_words_apart(self, style: Style) -> bool:
        """BPE joins only what some token spells. The trial catches a tokenizer that treats a text's start apart."""
        model = json.loads(self._tokenizer.backend_tokenizer.to_str())["model"]
        if model["type"] != "BPE" or model.get("dropout") or any(map(_ACROSS.search, self._tokenizer.get_vocab())):
            return False
        text = f"{_TRIAL}{style.terminator} {_TRIAL}"
        first, *others = _BEFORE_A_WORD.split(text)
        whole, *pieces = self._encodings([text, first, *(" " + other for other in others)])
        return whole.ids == [token for piece in pieces for token in piece.ids]

    def __call__(self, texts: list[str], raw: list[bool]) -> list[Tokens]:
        """Raw text gets the tokenizer's BOS. In a chat, that is the template's business."""
        if self._characters > _MOST_CHARACTERS:
            self._forget()
        cut = [self._pattern.split(text) for text in texts]
        for pieces in cut:
            pieces[0] = "\ud800" + pieces[0]  # no text holds this: it marks a piece that has no joint before it
        new = list(set().union(*cut) - self._ids.keys())
        spelt = [piece[1:] if piece.startswith("\ud800") else self._joint + piece for piece in new]
        for piece, encoding in zip(new, self._encodings(spelt) if new else []):
            self._ids[piece] = array("i", encoding.ids).tobytes()
            self._ends[piece] = [end for _, end in encoding.offsets]
            self._characters += len(piece)
        results = []
        for pieces, is_raw in zip(cut, raw):
            parts, ends = list(map(self._ids.__getitem__, pieces)), list(map(self._ends.__getitem__, pieces))
            ids, sizes = array("i", b"".join(parts)), map(len(self._joint).__add__, map(len, pieces[1:]))
            if is_raw and ids[:1].tolist() != self._bos:
                ids = array("i", self._bos) + ids
            results.append(Tokens(ids, list(itertools.accumulate(sizes, initial=len(pieces[0]) - 1)), parts, ends))
        return results
