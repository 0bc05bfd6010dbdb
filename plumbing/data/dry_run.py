"""Prints an example as the model will see it, for --dry-run."""

import numpy as np
from transformers import PreTrainedTokenizerFast

from common import Example
from plumbing.console import say


def _decode(tokenizer: PreTrainedTokenizerFast, ids: np.ndarray) -> str:
    return tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)


def _with_targets_marked(tokenizer: PreTrainedTokenizerFast, ids: np.ndarray, is_target: np.ndarray) -> str:
    changes = np.flatnonzero(np.diff(is_target)) + 1
    pieces = []
    for start, run in zip([0, *changes], np.split(ids, changes)):
        text = _decode(tokenizer, run)
        pieces.append(f"⟦{text}⟧" if is_target[start] else text)
    return "".join(pieces)


def show(tokenizer: PreTrainedTokenizerFast, number: int, example: Example) -> None:
    say(f"\n--- row {number}, prompt: {len(example.prompt)} tokens\n{_decode(tokenizer, example.prompt)}")
    is_pair = example.follows.count(False) == 2
    labels = ["chosen", "rejected"] if is_pair else ["continuation"]
    answer = -1
    for ids, is_target, follows in zip(example.continuations, example.targets or (), example.follows):
        if not follows:
            answer += 1
        marked = _with_targets_marked(tokenizer, ids, is_target)
        say(f"--- {labels[answer]}: {len(ids)} tokens, {is_target.sum()} of them ⟦targets⟧\n{marked}")
