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


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One episode on the host. If it failed, or lacks a score that the script needs, it has no targets."""

    sequences: tuple[Example, ...]  # each with one continuation, whose targets are the tokens that were sampled
    measures: np.ndarray  # [4, targets] each one's turn, log-prob, entropy, and any reward for ending its turn
    line: dict[str, Any]  # as samples.jsonl has it
    is_out_of_room: bool = False  # in --max-new-tokens
    openings: Sequence[
        tuple[Any, dict, int]
    ] = ()  # a sequence's prompt, its template's options, its first turn's place

    @property
    def score(self) -> float:
        return math.nan if (score := self.line.get("score", 0.0)) is None or "failure" in self.line else score

    @property
    def length(self) -> int:
        """What it has used of --max-new-tokens. An agent's own tokens do not count."""
        return self.line["length"] if "sequences" in self.line else len(self.is_target)

    def without_targets(self) -> "Trajectory":
        sequences = tuple(replace(x, targets=(np.zeros(len(x.continuations[0]), bool),)) for x in self.sequences)
        return replace(self, sequences=sequences, measures=self.measures[:, :0])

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

    An environment's tokens are not among them. An episode that no reward scored has a score of NaN, and no tokens.
    """

    trajectories: Sequence[Trajectory]
    group_size: int
    temperature: float
    device: torch.device
    metrics: dict[str, Any] = field(default_factory=dict)  # score, length, entropy, time/sample, reward/NAME, ...
    are_weights_unchanged: Callable[[], bool] = lambda: True

    def __post_init__(self) -> None:
        self.num_episodes, self.num_groups = len(self.trajectories), len(self.trajectories) // self.group_size
        self._counts = np.array([each.measures.shape[1] for each in self.trajectories])
        self.num_scored = int(np.count_nonzero(self._counts))
        self._episode = np.repeat(np.arange(self.num_episodes), self._counts)
        measures = np.concatenate([each.measures for each in self.trajectories], axis=1, dtype=np.float32)
        facts = [(each.score, each.line["finished"], each.length) for each in self.trajectories]
        by_episode = common.to_device(np.array([*zip(*facts), self._counts], np.float32), self.device)
        by_token = common.to_device(measures, self.device)

        self.scores = by_episode[0]  # [episodes] the rewards' weighted sum
        self.finished = by_episode[1].bool()  # [episodes] it ended by itself, and not for lack of room
        self.lengths = by_episode[2]  # [episodes] tokens after the prompt, with an environment's
        self.num_tokens = by_episode[3]  # [episodes] how many of [tokens] are its own
        self.episode = common.to_device(self._episode, self.device)  # [tokens] whose each is
        self.turn = by_token[0].long()  # [tokens] which of that episode's turns it is in, from 0
        self.sampler_logprobs = by_token[1]  # [tokens] The trainer's differ from them by rounding.
        self.turn_rewards = by_token[3]  # [tokens] the part of `scores` that an environment gave at a turn's end

    def summed_up(self) -> "Rollout":
        """With the metrics of the episodes that have a score."""
        scored = [each for each in self.trajectories if each.measures.size]
        facts = [(each.measures.shape[1], each.line["finished"], each.measures[2].sum()) for each in scored]
        length, eos_rate, entropy = np.mean(facts or [(0, 0, 0)], axis=0).tolist()
        if "score" in self.lines[0]:
            self.metrics["score"] = float(np.mean([x.score for x in scored if not math.isnan(x.score)] or [0]))
        self.metrics |= {"entropy": entropy / (length or 1), "length": length, "eos_rate": eos_rate}
        self.metrics["tokens"] = sum(example.num_tokens for example in self.examples)
        return self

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
        """On the host, without the episodes that have no score."""
        scores = np.reshape([each.score for each in self.trajectories], (self.num_groups, -1))
        return [group[~np.isnan(group)].tolist() for group in scores]

    def mean(self, values: Tensor) -> Tensor:
        """Of [episodes], over those that have a score."""
        return values.where(self.num_tokens > 0, 0).sum() / max(self.num_scored, 1)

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

    def one_for_each_score(self, episodes: np.ndarray) -> np.ndarray:
        """[episodes] on the host: of those that are true and scored, one for each score, finished and not."""
        scored = np.flatnonzero(episodes & (self._counts > 0))
        outcomes = {(self.trajectories[i].score, self.trajectories[i].line["finished"]): i for i in scored.tolist()}
        return np.isin(np.arange(self.num_episodes), list(outcomes.values()))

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
