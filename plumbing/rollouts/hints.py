"""A rollout as a teacher reads it: each question is followed by a hint that the student did not have."""

from dataclasses import replace

import numpy as np

from common import Example
from plumbing import data
from plumbing.chat.messages import Chat, new_turn
from plumbing.console import UserError
from plumbing.data.columns import ASKED, Columns
from plumbing.data.formats import plain_name
from plumbing.rollouts import turns
from plumbing.rollouts.rollout import Trajectory

FLAG = "--hint-column"


def longest(prompts: data.Dataset, column: str) -> int:
    """At most so many tokens."""
    return max((len(hint.encode()) + 2 for hint in prompts.texts(FLAG, column, range(len(prompts)))), default=0)


def refuse_if_asked(prompts: data.Dataset, column: str, mapping: tuple[str, ...]) -> None:
    """A layout may have put that column in the student's prompts."""
    if (name := Columns(mapping).names.get(plain_name(column))) in ASKED:
        hints = enumerate(prompts.texts(FLAG, column, range(len(prompts))))
        if all(hint.strip() in _text(prompts.record(row)["prompt"]) for row, hint in hints):
            raise UserError(f"{FLAG} {column} is in the student's prompts too: add --columns {name}= or use --map")


def _text(prompt: str | Chat) -> str:
    return prompt if isinstance(prompt, str) else "".join(turn["content"] for turn in prompt)


def added(writer: turns.Writer, episode: Trajectory, hint: str, limit: int) -> Trajectory | None:
    """In each of its sequences. None if one would then have more than `limit` tokens."""
    sequences = []
    for sequence, (prompt, options, start) in zip(episode.sequences, episode.openings):
        ids, targets = (np.asarray(each[0][start:]) for each in (sequence.continuations, sequence.targets or ()))
        if isinstance(prompt, str):
            text = [] if writer.is_far_longer(hint, limit) else writer.as_text(f"\n\n{hint}")
            hinted = text and [*sequence.prompt, *sequence.continuations[0][:start], *text]
        else:
            asked = [new_turn("user", "")] * all(turn["role"] != "user" for turn in prompt)
            hinted = writer.prompt_ids(turns.observed([*prompt, *asked], f"\n\n{hint}"), options, limit)
        if not hinted or len(hinted) + len(ids) > limit:
            return None
        sequences.append(Example(np.array(hinted, np.int32), (ids,), (targets,)))
    return replace(episode, sequences=tuple(sequences))
