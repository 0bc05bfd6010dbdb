"""Tokenises text a word at a time, so that each distinct word goes through the tokenizer only once.

This is several times faster than the tokenizer on a large file. It is used only where it gives the same ids.
"""

import re
from array import array
from collections.abc import Callable

from transformers import PreTrainedTokenizerFast

_SPACE_BEFORE_A_WORD = re.compile(r" (?=[A-Za-z])(?<=[!-~] )")  # one space, between printable ASCII and a letter
_CROSSES_THAT_SPACE = re.compile(r"[!-~][ Ġ▁](?:[A-Za-z]|$)")  # a token that does, as vocabularies spell a space
_TRIAL = "It's 3 p.m. in  Oslo,\n and x = f(y) + 12 z. \tCafé au lait!\n\nA b\n"
_MAX_WORDS = 200_000
_MAX_WORD_LENGTH = 40  # characters. A longer stretch with no space seldom comes again.


class WordCache(dict[str, bytes]):
    """Maps each word to the ids that it has after a space, as the bytes of an array of int32."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        super().__init__()
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        ids = array("i", self._encode(" " + word)).tobytes()
        if len(self) >= _MAX_WORDS:
            self.clear()
        if len(word) <= _MAX_WORD_LENGTH:
            self[word] = ids
        return ids

    def ids(self, text: str) -> array:
        first, *words = _SPACE_BEFORE_A_WORD.split(text)
        ids = array("i", self._encode(first))
        ids.frombytes(b"".join(map(self.__getitem__, words)))
        return ids

    def is_exact_for(self, tokenizer: PreTrainedTokenizerFast) -> bool:
        """Return whether this tokenizer gives a text the same ids as it gives the text's words one by one.

        BPE joins only what some token spells, so its vocabulary shows whether a token can span two words.
        The trial then catches a tokenizer that treats the start of a text specially.
        """
        model = tokenizer.backend_tokenizer.model
        if type(model).__name__ != "BPE" or model.dropout:
            return False
        if any(token.rstrip for token in tokenizer.added_tokens_decoder.values()):
            return False
        if any(map(_CROSSES_THAT_SPACE.search, tokenizer.get_vocab())):
            return False
        trial = f"{_TRIAL}{tokenizer.eos_token} {_TRIAL}"
        return self.ids(trial).tolist() == self._encode(trial)
