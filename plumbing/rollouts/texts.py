"""From sampled ids to text."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

# A prompt's last tag, if it opens reasoning: <think>, [THINK], <|START_THINKING|>, <|channel>thought
_OPEN_REASONING = re.compile(r"[<\[](?![^\s<\[]*(?:/|end|no))[^\s<\[]*(?:think|thought)[^\s<\[]*\s*\Z", re.IGNORECASE)


def until_stop(tokens: np.ndarray, stop_ids: Sequence[int]) -> np.ndarray:
    """A sampled row as far as its first stop id, which it keeps."""
    stops = np.flatnonzero(np.isin(tokens, stop_ids))
    return tokens[: stops[0] + 1] if len(stops) else tokens


def as_written(tokenizer: Any, prompt: np.ndarray, ids: list[int], keeps_special: bool = False) -> str:
    """For rewards and people. Under a template with reasoning, the marks around that stay, or are put back."""
    size, reasons = len(tokenizer), bool(re.search("think|reasoning", str(tokenizer.chat_template)))
    known = [token for token in ids if token < size]  # a padded head has ids that the tokenizer lacks
    text = text_after(tokenizer, prompt[-4:].tolist(), known, skip_special_tokens=not (keeps_special or reasons))
    opened = reasons and _OPEN_REASONING.search(tokenizer.decode([x for x in prompt[-12:].tolist() if x < size]))
    return opened[0] + text if opened else text


def text_after(tokenizer: Any, context: list[int], ids: list[int], skip_special_tokens: bool) -> str:
    """Some tokenizers drop a text's first space, so decode it after the tokens that came before."""
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    before, whole = tokenizer.decode(context, **options), tokenizer.decode(context + ids, **options)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(ids, **options)
