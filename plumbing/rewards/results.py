"""What the rewards read of an episode, what they write into it, and the means of that over a batch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from plumbing import runs
from plumbing.chat.messages import Chat, Json
from plumbing.data.rows import DataRow


@dataclass(frozen=True)
class FunctionResult:
    """One reward function gave this for one episode."""

    score: float | None
    metrics: dict[str, float] = field(default_factory=dict)  # reward/NAME, from `log_metric` or a returned dictionary
    extras: dict[str, Json] = field(default_factory=dict)  # for samples.jsonl, from `log_extra` or that dictionary
    was_cut: bool = False  # The episode ran out of tokens before its environment or agent could give a score.


@dataclass(frozen=True)
class Scores:
    """All the rewards together gave this to one episode."""

    total: float | None  # the weighted sum, or None if the episode has no score
    by_reward: Sequence[float | None] = ()  # unweighted, and None where that reward gave no number
    terms: Sequence[float] = ()  # of `total`, with NaN where a reward passed over it. With no total, all are 0.
    extras: dict[str, Json] = field(default_factory=dict)  # what all its reward functions logged for samples.jsonl

    def as_line(self) -> dict[str, Json]:
        """Return the scores' part of the episode's line in samples.jsonl."""
        by_reward = {f"score/{number}": score for number, score in enumerate(self.by_reward, 1)}
        return {"score": self.total, **by_reward, **self.extras}


class Scorable(Protocol):
    """The rewards use these parts of an `Episode`. plumbing/rollouts/episode.py defines and explains them."""

    prompt: str | Chat
    completion: str
    failure: str
    function_results: dict[int, FunctionResult]
    scores: Scores | None

    @property
    def columns_as_played(self) -> DataRow: ...

    @property
    def answer(self) -> str | Chat: ...

    @property
    def completion_ids(self) -> list[int]: ...


class Mean(NamedTuple):
    value: float
    episodes: int  # how many it is a mean of


def logged_means(episodes: Sequence[Scorable]) -> dict[str, Mean]:
    """Return each reward/NAME that a function logged, as a mean over the episodes that have it and did not fail."""
    logged = []
    for episode in episodes:
        if not episode.failure:
            logged += [result.metrics for result in episode.function_results.values()]
    counts = Counter(name for metrics in logged for name in metrics)
    means = runs.weighted_means([(metrics, 1) for metrics in logged])
    return {name: Mean(value, counts[name]) for name, value in means.items()}


def mean_of_each_reward(episodes: Sequence[Scorable]) -> dict[str, Mean]:
    """If there are several rewards, return each one's score/N, as a mean over the episodes that it gave a number."""
    table = np.array([episode.scores.by_reward for episode in episodes if episode.scores], np.float32)
    means = {}
    if table.shape[1] > 1:  # [episodes, rewards]
        for number, scores in enumerate(table.T, 1):
            given = scores[~np.isnan(scores)]
            if len(given):
                means[f"score/{number}"] = Mean(float(given.mean()), len(given))
    return means
