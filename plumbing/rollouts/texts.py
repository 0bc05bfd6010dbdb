"""From sampled ids to text."""

import re
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerFast

# A prompt's last tag, if it opens reasoning: <think>, [THINK], <|START_THINKING|>, <|channel>thought
_OPEN_REASONING = re.compile(r"[<\[](?![^\s<\[]*(?:/|end|no))[^\s<\[]*(?:think|thought)[^\s<\[]*\s*\Z", re.IGNORECASE)


def until_stop(tokens: np.ndarray, stop_ids: Sequence[int]) -> np.ndarray:
    """Return the sampled tokens up to and including the first stop id."""
    stops = np.flatnonzero(np.isin(tokens, stop_ids))
    return tokens[: stops[0] + 1] if len(stops) else tokens


def as_written(
    tokenizer: PreTrainedTokenizerFast, prompt: np.ndarray, ids: list[int], keeps_special: bool = False
) -> str:
    """Decode a turn for rewards and people. The tags around reasoning stay, with one that the prompt has opened."""
    vocabulary_size = len(tokenizer)
    has_reasoning = bool(re.search("think|reasoning", str(tokenizer.chat_template)))
    known = [token for token in ids if token < vocabulary_size]  # A padded head has ids that the tokenizer lacks.
    text = text_after(tokenizer, prompt[-4:].tolist(), known, skip_special_tokens=not (keeps_special or has_reasoning))
    if not has_reasoning:
        return text
    end_of_prompt = tokenizer.decode([token for token in prompt[-12:].tolist() if token < vocabulary_size])
    opening_tag = _OPEN_REASONING.search(end_of_prompt)
    return opening_tag[0] + text if opening_tag else text


def text_after(
    tokenizer: PreTrainedTokenizerFast, context: list[int], ids: list[int], skip_special_tokens: bool
) -> str:
    """Decode `ids` after the tokens that came before them, since some tokenizers drop a text's first space."""
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    before = tokenizer.decode(context, **options)
    with_ids = tokenizer.decode(context + ids, **options)
    if with_ids.startswith(before):
        return with_ids[len(before) :]
    return tokenizer.decode(ids, **options)
