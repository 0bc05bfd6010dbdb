"""Scoring a batch of episodes: functions on each rank's share, then models on all, and the weighted sum."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from plumbing import launch, runs
from plumbing.chat import templates
from plumbing.console import say_once
from plumbing.launch import calling, user_code
from plumbing.rewards import classifiers, functions, reading
from plumbing.rewards.functions import Answer
from plumbing.rewards.loading import Reward


@dataclass(frozen=True)
class Verdict:
    """On the host, and the same on every rank."""

    by_reward: np.ndarray  # [rewards, episodes] unweighted, and NaN where that reward gave no number
    scores: np.ndarray  # [episodes] their weighted sum, and NaN where the episode has no score
    lines: list[dict[str, Any]]  # for each episode: score, score/1, score/2, ..., and what `log_extra` gave
    logged: dict[str, float]  # reward/NAME for each name that `log_metric` gave
    logged_counts: dict[str, int]  # how many episodes each of those is a mean of

    @property
    def scored(self) -> np.ndarray:
        """[episodes]"""
        return ~np.isnan(self.scores)


def own_episodes(rewards: Sequence[Reward], count: int, group_size: int) -> list[int]:
    """Those that this rank plays and scores: neighbours, and whole groups if a function is to read them."""
    unit = group_size if any(each.function and not each.is_early for each in rewards) else 1
    if count // unit < min(count, dist.get_world_size()):
        say_once("a reward function gets whole groups, so a batch with fewer groups than ranks leaves some ranks idle")
    return np.array_split(np.arange(count).reshape(-1, unit), dist.get_world_size())[dist.get_rank()].ravel().tolist()


def call_functions(
    rewards: Sequence[Reward], own: Sequence[Answer], group_size: int, step: int | None, timeout: float | None
) -> list[functions.Results]:
    """On this rank's episodes, but for groups of which all failed. Returns each one's `results`, with those added."""
    groups = [own[start : start + group_size] for start in range(0, len(own), group_size)]
    given = [each for group in groups if not all(each.has_failed for each in group) for each in group]
    due = {str(number): each for number, each in enumerate(rewards) if each.function and not each.is_early and given}
    limit = "--reward-timeout", timeout
    calls = [functions.call(each.name, each.function, given, step, limit) for each in due.values()]
    for number, results in zip(due, calling.run(calls)):
        for answer, result in zip(given, results):
            answer.results[number] = result
    return [answer.results for answer in own]


@torch.no_grad()
def judge(
    rewards: Sequence[Reward],
    answers: Sequence[Answer],
    step: int | None,
    group_size: int = 1,
    timeout: float | None = None,
) -> Verdict:
    """Every rank passes all episodes and gets all scores. `step` is None outside training."""
    own = [answers[i] for i in own_episodes(rewards, len(answers), group_size)]
    call = functools.partial(call_functions, rewards, own, group_size, step, timeout)
    for answer, results in zip(answers, itertools.chain(*launch.on_every_rank(call, user_code.Failure))):
        answer.results = results
    verdict = conclude(rewards, answers, step, group_size)
    warn_of_unscored(verdict, answers)
    return verdict


def _model_scores(reward: Reward, answers: dict[int, Answer], title: str) -> dict[int, float]:
    model: Any = reward.guest or reward.model
    if reward.mean is None:
        read: Any = functools.partial(reading.foreign, templates.Text(reward.tokenizer), reward.input, reward.adds_eos)
    else:
        read = functools.partial(reading.ours, templates.Style(reward.tokenizer), reward.input)
    return classifiers.scores(model, classifiers.longest_text(model.lm, reward.tokenizer), read, answers, title)


def _scores_of(reward: Reward, number: int, answers: Sequence[Answer]) -> list[float | None]:
    """Returns one reward's score for each episode, or None where it has none."""
    title = f"the reward {reward.name}"
    played = {i: answer for i, answer in enumerate(answers) if not answer.has_failed}
    if reward.function:
        scores = {i: answer.results[str(number)]["score"] for i, answer in played.items()}
    else:
        scores = _model_scores(reward, played, title)
    for i, score in scores.items():
        if score is not None and not abs(score) < np.finfo(np.float32).max:
            prompt = functions.tail(answers[i].record["prompt"])
            raise user_code.Failure(f"{title} gave {score} for the prompt {prompt}; it must give a finite number")
    return [scores.get(i) for i in range(len(answers))]


def _has_failed(
    reward: Reward, number: int, answers: Sequence[Answer], judged: np.ndarray, group_size: int
) -> np.ndarray:
    """[episodes] True where this reward owes a score and gave none. `judged` is true where it gave one.

    As in TRL, a function may pass over a prompt that it does not apply to. But it does apply if it judged another
    episode of the group, and an environment's own does if the episode was only cut before it could be asked.
    """
    if not reward.function:
        return ~judged
    applies = judged.reshape(-1, group_size).any(1).repeat(group_size)
    if judged.any():
        applies |= [answer.results.get(str(number), {}).get("was_cut", False) for answer in answers]
    return applies & ~judged


@torch.no_grad()
def conclude(rewards: Sequence[Reward], answers: Sequence[Answer], step: int | None, group_size: int = 1) -> Verdict:
    """Add the models' scores to the functions'. A model may be sharded, so all ranks run it together.

    An episode has no score if no reward judged it, or if any reward failed on it: a sum that lacked one of its terms
    could be the highest. What such an episode counts as is for the script to say.
    """
    table = [_scores_of(reward, number, answers) for number, reward in enumerate(rewards)]
    by_reward = np.array(table, np.float32).reshape(len(rewards), len(answers))
    judged = ~np.isnan(by_reward)
    scored = judged.sum(0) > 0
    for number, reward in enumerate(rewards):
        scored &= ~_has_failed(reward, number, answers, judged[number], group_size)
    weights = np.array([reward.weight for reward in rewards], np.float32)
    totals = np.nansum(weights[:, None] * by_reward, axis=0)
    totals[~scored] = np.nan

    lines: list[dict[str, Any]] = []
    logged: list[dict[str, float]] = []
    for i, answer in enumerate(answers):
        line: dict[str, Any] = {}
        if rewards:
            line["score"] = float(totals[i]) if scored[i] else None
        line |= {f"score/{number}": scores[i] for number, scores in enumerate(table, 1)}
        if not answer.has_failed:
            for result in answer.results.values():
                line |= result.get("columns", {})
                logged.append(result.get("metrics", {}))
        lines.append(line)
    if step is not None and any(len(line) > 1 + len(rewards) for line in lines):
        say_once("log_extra's columns go with each evaluation's samples; other rollouts are not written down")
    means = runs.weighted_means([(metrics, 1) for metrics in logged])
    return Verdict(by_reward, totals, lines, means, Counter(name for metrics in logged for name in metrics))


def warn_of_unscored(verdict: Verdict, answers: Sequence[Answer]) -> None:
    """Warns once in a run. A failed episode has had a warning of its own."""
    unscored = [answer for answer, scored in zip(answers, verdict.scored) if not (scored or answer.has_failed)]
    if unscored:
        say_once(
            f"warning: {len(unscored)} of {len(answers)} episodes have no score, the first for the prompt "
            f"{functions.tail(unscored[0].record['prompt'])}. They count as failures, and `unscored` is their share",
            kind="unscored",
        )
