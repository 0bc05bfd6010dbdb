"""A scored batch of episodes as a script sees it: a number for each episode, or for each sampled token."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import common
from common import Batch, Example
from fastpath.transfer import indices_to_device
from plumbing.launch import user_code


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One episode on the host. If it failed, it has the tokens that it had sampled until then."""

    sequences: tuple[Example, ...]  # each with one continuation, whose targets are the tokens that were sampled
    measures: np.ndarray  # [4, targets] each one's turn, log-prob, entropy, and any reward for ending its turn
    line: dict[str, Any]  # as samples.jsonl has it
    is_out_of_room: bool = False  # in --max-new-tokens
    openings: Sequence[
        tuple[Any, dict, int]
    ] = ()  # a sequence's prompt, its template's options, its first turn's place
    reward_terms: Sequence[float] = ()  # the terms of its score, with NaN for a reward that passed over it
    failure_score: float = math.nan  # what it counts as if it has no score

    @property
    def is_unscored(self) -> bool:
        """Is it without a score, in a run that has a reward?"""
        return "score" in self.line and self.line["score"] is None

    @property
    def score(self) -> float:
        return self.failure_score if self.is_unscored else self.line.get("score", math.nan)

    @property
    def num_tokens(self) -> int:
        """How many it sampled."""
        return self.measures.shape[1]

    @property
    def length(self) -> int:
        """What it has used of --max-new-tokens. An agent's own tokens do not count."""
        return self.line["length"] if "sequences" in self.line else len(self.is_target)

    @property
    def is_target(self) -> np.ndarray:
        """For each token after a prompt."""
        return np.concatenate([targets for each in self.sequences for targets in each.targets or ()])


def _joined(episodes: Sequence[Trajectory]) -> list[Example]:
    return joined([each for episode in episodes for each in episode.sequences])


def joined(sequences: Sequence[Example]) -> list[Example]:
    """Neighbouring sequences with the same prompt share it."""
    examples = []
    for _, run in itertools.groupby(sequences, lambda each: each.prompt.tobytes()):
        (prompt, *_), ids, targets = zip(*((e.prompt, *e.continuations, *(e.targets or ())) for e in run))
        examples.append(Example(prompt, ids, targets))
    return examples


@dataclass(frozen=True)
class RolloutBatch(Batch):
    """Its `tokens` are places in the rollout's [tokens]. It has whole episodes."""

    episodes: Tensor  # [targets] whose each is, among the rollout's
    whole_groups: Tensor | None
    members: Sequence[int]  # on the host: its episodes, unless groups are cut

    @property
    def groups(self) -> Tensor:
        """[groups] Which of the rollout's are here."""
        if self.whole_groups is None:
            raise ValueError("a loss that compares a group's episodes needs them together: leave out cut_groups=True")
        return self.whole_groups


@dataclass(eq=False)
class Rollout:
    """The same on every rank. A prompt's episodes are neighbours, and [tokens] has those of all episodes end to end.

    An environment's tokens are not among them. An episode that failed before it sampled has a score of NaN.
    """

    trajectories: Sequence[Trajectory]
    group_size: int
    temperature: float
    device: torch.device
    metrics: dict[str, Any] = field(default_factory=dict)  # score, length, entropy, time/sample, reward/NAME, ...
    are_weights_unchanged: Callable[[], bool] = lambda: True
    num_judged: dict[str, int] = field(default_factory=dict)  # for score/N and reward/NAME: the episodes in that mean

    def __post_init__(self) -> None:
        self.num_episodes, self.num_groups = len(self.trajectories), len(self.trajectories) // self.group_size
        self._counts = np.array([each.num_tokens for each in self.trajectories])
        self.num_scored = sum(not each.is_unscored for each in self.trajectories)
        self._episode = np.repeat(np.arange(self.num_episodes), self._counts)
        measures = np.concatenate([each.measures for each in self.trajectories], axis=1, dtype=np.float32)
        self._host_scores = np.array([each.score if each.num_tokens else math.nan for each in self.trajectories])
        by_token = common.to_device(measures, self.device)

        self._scores = self._on_device(self._host_scores)
        # [episodes] it ended by itself, and not for lack of room
        self.finished = self._on_device([line["finished"] for line in self.lines]).bool()
        # [episodes] the user's code raised or hung in it, which also leaves it unfinished
        self.failed = self._on_device(["failure" in line for line in self.lines]).bool()
        # [episodes] tokens after the prompt, with an environment's
        self.lengths = self._on_device([each.length for each in self.trajectories])
        self.num_tokens = self._on_device(self._counts)  # [episodes] how many of [tokens] are its own
        self.episode = common.to_device(self._episode, self.device)  # [tokens] whose each is
        self.turn = by_token[0].long()  # [tokens] which of that episode's turns it is in, from 0
        self.sampler_logprobs = by_token[1]  # [tokens] The trainer's differ from them by rounding.
        self.turn_rewards = by_token[3]  # [tokens] the part of `scores` that an environment gave at a turn's end

    def _on_device(self, numbers: Sequence[float] | Sequence[Sequence[float]] | np.ndarray) -> Tensor:
        return common.to_device(np.array(numbers, np.float32), self.device)

    def summed_up(self) -> "Rollout":
        """Adds the metrics that follow from the episodes. Each is over all of them."""
        if "score" in self.lines[0]:
            self.metrics["score"] = float(np.mean([each.score for each in self.trajectories]))
        total_entropy = sum(float(each.measures[2].sum()) for each in self.trajectories)
        self.metrics["entropy"] = total_entropy / max(len(self._episode), 1)
        self.metrics["length"] = float(self._counts.mean())
        self.metrics["eos_rate"] = float(np.mean([line["finished"] for line in self.lines]))
        self.metrics["tokens"] = sum(example.num_tokens for example in self.examples)
        return self

    @property
    def given_scores(self) -> list[float]:
        """On the host: the scores of the episodes that have one."""
        return [line["score"] for line in self.lines if line.get("score") is not None]

    def with_failure_score(self, failure_score: float) -> "Rollout":
        """Returns the rollout in which each episode with no score counts as this, in `scores` and in the metric."""
        if self.num_scored == self.num_episodes:
            return self
        trajectories = [replace(each, failure_score=failure_score) for each in self.trajectories]
        mean_score = float(np.mean([each.score for each in trajectories]))
        return replace(self, trajectories=trajectories, metrics=self.metrics | {"score": mean_score})

    @property
    def scores(self) -> Tensor:
        """[episodes] The rewards' weighted sum, or the failure score."""
        if np.isnan(self._host_scores[self._counts > 0]).any():
            raise user_code.Failure(
                "some episodes have no score, and this script does not say what they count as: "
                "pass each rollout through `rollout.with_failure_score`, as `score_failures` in grpo.py does"
            )
        return self._scores

    @property
    def reward_terms(self) -> Tensor:
        """[episodes, rewards] Each weighted, and NaN where a reward passed over an episode that others scored."""
        return self._on_device([each.reward_terms for each in self.trajectories])

    @property
    def is_fresh(self) -> bool:
        """Are the policy's weights still those that sampled it?"""
        return self.are_weights_unchanged()

    @property
    def examples(self) -> list[Example]:
        """On the host: each prompt with its responses."""
        starts = range(0, self.num_episodes, self.group_size)
        return [each for start in starts for each in _joined(self.trajectories[start : start + self.group_size])]

    @property
    def lines(self) -> list[dict[str, Any]]:
        """On the host: each episode as samples.jsonl has it."""
        return [each.line for each in self.trajectories]

    @property
    def scores_by_group(self) -> list[list[float]]:
        """On the host, without the episodes that failed before they sampled."""
        scores = self._host_scores.reshape(self.num_groups, -1)
        return [group[~np.isnan(group)].tolist() for group in scores]

    def mean(self, values: Tensor) -> Tensor:
        """Of [episodes], over all of them. One that sampled nothing counts as 0."""
        return values.where(self.num_tokens > 0, 0).sum() / self.num_episodes

    def sum_by_episode(self, values: Tensor, batch: RolloutBatch | None = None) -> Tensor:
        """[tokens] to [episodes]. With a `batch`, from its [targets]: an episode that is not there then has NaN."""
        if batch is None:
            return common.sum_by(self.episode, values, self.num_episodes)
        here = common.sum_by(batch.episodes, torch.ones_like(values), self.num_episodes)
        return common.sum_by(batch.episodes, values, self.num_episodes).masked_fill(here < self.num_tokens, math.nan)

    def _columns(self) -> np.ndarray:
        return np.arange(len(self._episode)) - (self._counts.cumsum() - self._counts)[self._episode]

    def pad(self, values: Tensor) -> Tensor:
        """[tokens] to [episodes, the most tokens in one], with zeros after an episode's end."""
        padded = values.new_zeros(self.num_episodes, self._counts.max())
        return padded.index_put((self.episode, common.to_device(self._columns(), self.device)), values)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded[self.episode, common.to_device(self._columns(), self.device)]

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """On the host: [tokens] to an array for each episode."""
        return np.split(values, self._counts.cumsum()[:-1])

    def in_groups(self, groups: np.ndarray) -> np.ndarray:
        """[episodes] on the host: true at those of the groups with these numbers."""
        return np.isin(np.arange(self.num_episodes) // self.group_size, groups)

    def micro_batches(
        self, models: Sequence[Any], episodes: np.ndarray | None = None, cut_groups: bool = False
    ) -> Iterator[RolloutBatch]:
        """This rank's share, laid out to suit all of `models`. `episodes`, on the host, is true at those to run.

        A group stays in one batch. With `cut_groups` one that does not fit goes to several, each with its prompt.
        """
        is_run = (self._counts > 0) & (True if episodes is None else episodes)
        models, tokens = [model for model in models if model is not None], np.flatnonzero(is_run[self._episode])
        bundles: list[Sequence[Example]] = []
        groups = np.unique(np.flatnonzero(is_run) // self.group_size)
        for start in groups * self.group_size:
            own = [self.trajectories[i] for i in range(start, start + self.group_size) if is_run[i]]
            if not cut_groups:
                bundles.append(_joined(own))
            elif any(len(each.sequences) > 1 for each in own):
                bundles += [_joined([each]) for each in own]
            else:
                limits = models[0].micro_batch_tokens, all(model.packed for model in models)
                bundles += [[piece] for example in _joined(own) for piece in example.cut(*limits)]
        index = indices_to_device({"tokens": tokens, "groups": groups}, self.device)
        for batch in common.micro_batches(models, bundles, self.temperature):
            places, whole_groups = (
                index["tokens"][batch.tokens],
                None if cut_groups else index["groups"][batch.examples],
            )
            fields: dict[str, Any] = vars(batch) | {"tokens": places, "episodes": self.episode[places]}
            starts = groups[[] if cut_groups else list(batch.share)] * self.group_size
            members = [i for start in starts for i in range(start, start + self.group_size) if is_run[i]]
            yield RolloutBatch(**fields, whole_groups=whole_groups, members=members)

    def batch_like(self, other: RolloutBatch) -> Batch:
        """The same targets as a batch of another rollout, which has these episodes after other prompts."""
        examples = _joined([self.trajectories[i] for i in other.members])
        return common.pack(examples, other.packed, self.device, self.temperature)

    def replace_groups(self, unwanted: np.ndarray, others: "Rollout", wanted: np.ndarray) -> "Rollout":
        """`unwanted` groups give way to the `wanted` ones of `others`, as far as those go.

        The metrics stay those of the first draw, which no filter has biased, but for the times and `tokens`.
        """
        trajectories, size = list(self.trajectories), self.group_size
        for ours, theirs in zip(*((np.flatnonzero(each) * size).tolist() for each in (unwanted, wanted))):
            trajectories[ours : ours + size] = others.trajectories[theirs : theirs + size]
        times = {name: x + others.metrics[name] for name, x in self.metrics.items() if name.startswith("time/")}
        mixed = replace(self, trajectories=trajectories, metrics=self.metrics | times)
        mixed.metrics["extra_groups"] = self.metrics.get("extra_groups", 0) + others.num_groups
        mixed.metrics["tokens"] = sum(example.num_tokens for example in mixed.examples)
        return mixed
