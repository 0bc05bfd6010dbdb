"""For distill.py alone: a rollout as a teacher reads it, with a hint after each question that the student lacked."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from common import Example
from plumbing import data
from plumbing.chat.messages import Chat, new_turn
from plumbing.chat.templates import TemplateOptions
from plumbing.console import UserError, warn
from plumbing.data.columns import PROMPT_COLUMNS, Columns, template_options
from plumbing.data.formats import plain_name
from plumbing.launch import user_code
from plumbing.rollouts.episode import Episode
from plumbing.rollouts.rollout import Rollout
from plumbing.rollouts.transcript import append_to_question
from plumbing.rollouts.turns import TurnCodec

_FLAG = "--hint-column"


def longest(prompts: data.Dataset, column: str) -> int:
    """Return an upper bound on the tokens that a hint adds to a prompt."""
    return max((len(hint.encode()) + 2 for hint in prompts.texts(_FLAG, column, range(len(prompts)))), default=0)


def refuse_if_in_prompts(prompts: data.Dataset, column: str, mapping: tuple[str, ...]) -> None:
    """Refuse a column that the data's layout has put in the student's prompts too. `mapping` is --columns."""
    name = Columns(mapping).names.get(plain_name(column))
    if name not in PROMPT_COLUMNS:
        return
    hints = prompts.texts(_FLAG, column, range(len(prompts)))
    if all(hint.strip() in _text(prompts.record(row)["prompt"]) for row, hint in enumerate(hints)):
        raise UserError(f"{_FLAG} {column} is in the student's prompts too: add --columns {name}= or use --map")


def _text(prompt: str | Chat) -> str:
    return prompt if isinstance(prompt, str) else "".join(message["content"] for message in prompt)


@dataclass(frozen=True)
class Hinter:
    """Puts the hints of one column into episodes."""

    column: str
    codec: TurnCodec
    max_length: int  # the most tokens in a sequence

    def add_to(
        self, rollout: Rollout, prompts: data.Dataset, rows: np.ndarray, step: int
    ) -> tuple[Rollout, np.ndarray]:
        """Return the rollout with its hints, and [episodes], true at those that have tokens and still fit."""
        hints = prompts.texts(_FLAG, self.column, rows.repeat(rollout.group_size))
        episodes = list(rollout.episodes)
        has_tokens = np.array([episode.num_tokens > 0 for episode in episodes])
        is_read = has_tokens.copy()
        for index, hint in enumerate(hints):
            if has_tokens[index] and hint.strip():
                hinted = self._with_hint(episodes[index], hint)
                if hinted is None:
                    is_read[index] = False
                else:
                    episodes[index] = hinted

        left_out = has_tokens.sum() - is_read.sum()
        if left_out:
            message = f"step {step}: {left_out} episodes do not fit --max-length with their hints, and are left out"
            if not is_read.any() and torch.is_grad_enabled():  # An evaluation goes on.
                raise user_code.Failure(message)
            warn(message)
        return replace(rollout, episodes=episodes), is_read

    def _with_hint(self, episode: Episode, hint: str) -> Episode | None:
        """Return the episode with the hint in each of its sequences, or None if one would then be too long."""
        if episode.agent_requests is not None:
            prompts = [self._chat_ids(each.messages, each.template_options, hint) for each in episode.agent_requests]
        elif isinstance(episode.prompt, str):
            prompts = [self._raw_ids(episode, hint)]
        else:
            prompts = [self._chat_ids(episode.prompt, template_options(episode.columns), hint)]

        sequences = []
        for prompt, sequence in zip(prompts, episode.sequences):
            assert sequence.targets
            # The new prompt holds any observation, so that leaves the continuation.
            ids = sequence.continuations[0][episode.observation_length :]
            is_target = sequence.targets[0][episode.observation_length :]
            if not prompt or len(prompt) + len(ids) > self.max_length:
                return None
            sequences.append(Example(np.array(prompt, np.int32), (ids,), (is_target,)))
        return replace(episode, sequences=sequences, observation_length=0)

    def _raw_ids(self, episode: Episode, hint: str) -> list[int]:
        """Return the tokens of a raw prompt, its observation and the hint, or an empty list for a huge hint."""
        if self.codec.is_far_longer(hint, self.max_length):
            return []
        (sequence,) = episode.sequences
        observation = sequence.continuations[0][: episode.observation_length]
        return [*sequence.prompt, *observation, *self.codec.text_ids(f"\n\n{hint}")]

    def _chat_ids(self, chat: Chat, options: TemplateOptions, hint: str) -> list[int]:
        """Return the tokens of a chat with the hint in its last question, or an empty list if they are too many."""
        if all(message["role"] != "user" for message in chat):
            chat = [*chat, new_turn("user", "")]
        return self.codec.prompt_ids(append_to_question(chat, f"\n\n{hint}"), options, self.max_length)
