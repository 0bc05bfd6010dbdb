"""Scoring a batch of episodes: functions on each rank's share, then models on all, and the weighted sum."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from plumbing import launch, runs
from plumbing.chat import templates
from plumbing.console import say_once, warn
from plumbing.launch import calling, user_code
from plumbing.rewards import classifiers, functions, reading
from plumbing.rewards.functions import Answer
from plumbing.rewards.loading import Reward


@dataclass(frozen=True)
class Verdict:
    """On the host, and the same on every rank."""

    by_reward: np.ndarray  # [rewards, episodes], unweighted
    scores: np.ndarray  # [episodes] their weighted sum
    scored: np.ndarray  # [episodes] false where every reward gave None, or a model could not read the answer
    lines: list[dict[str, Any]]  # for each episode: score, score/1, score/2, ..., and what `log_extra` gave
    logged: dict[str, Any]  # reward/NAME for each name that `log_metric` gave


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
    return conclude(rewards, answers, step)


def _model_scores(reward: Reward, answers: dict[int, Answer], title: str) -> dict[int, float]:
    model: Any = reward.guest or reward.model
    if reward.mean is None:
        read: Any = functools.partial(reading.foreign, templates.Text(reward.tokenizer), reward.input, reward.adds_eos)
    else:
        read = functools.partial(reading.ours, templates.Style(reward.tokenizer), reward.input)
    return classifiers.scores(model, classifiers.longest_text(model.lm, reward.tokenizer), read, answers, title)


@torch.no_grad()
def conclude(rewards: Sequence[Reward], answers: Sequence[Answer], step: int | None, needs_all: bool = True) -> Verdict:
    """Add the models' scores to the functions'. A model may be sharded, so all ranks run it together.

    As in TRL, a function may return None for an episode that it does not apply to, which counts as 0. An episode
    that every reward passes over has no score.
    """
    whole, numbers = {i: each for i, each in enumerate(answers) if not each.has_failed}, range(len(answers))
    table: list[list[float | None]] = []
    is_read = np.isin(numbers, list(whole))  # by every model. A sum that lacked one's score could be the highest.
    for number, reward in enumerate(rewards):
        title = f"the reward {reward.name}"
        if reward.function:
            scores = {i: answer.results[str(number)]["score"] for i, answer in whole.items()}
        else:
            scores = _model_scores(reward, whole, title)
        is_read &= np.isin(numbers, list(scores))
        table.append([scores.get(i) for i in numbers])
        for i in (i for i, value in scores.items() if not abs(value or 0) < np.finfo(np.float32).max):
            prompt = functions.tail(answers[i].record["prompt"])
            raise user_code.Failure(f"{title} gave {scores[i]} for the prompt {prompt}; it must give a finite number")
    scored = is_read & np.array([not rewards or any(row[i] is not None for row in table) for i in numbers])
    if unscored := [
        functions.tail(answer.record["prompt"]) for i, answer in whole.items() if needs_all and not scored[i]
    ]:
        warn(f"{len(unscored)} of {len(answers)} episodes have no score for the means (the first is for {unscored[0]})")
    by_reward = np.array([[value or 0 for value in row] for row in table], np.float32).reshape(-1, len(answers))
    by_reward *= scored
    totals = (np.array([reward.weight for reward in rewards], np.float32)[:, None] * by_reward).sum(0)
    fields = {"score": [x if has else None for x, has in zip(totals.tolist(), scored)]} if rewards else {}
    fields |= {f"score/{number}": row for number, row in enumerate(table, 1)}
    lines, logged = [{name: values[i] for name, values in fields.items()} for i in numbers], []
    for i, result in ((i, result) for i, answer in whole.items() for result in answer.results.values()):
        lines[i] |= result.get("columns", {})
        logged.append((result.get("metrics", {}), 1))
    if step is not None and any(len(line) > len(fields) for line in lines):
        say_once("log_extra's columns go with each evaluation's samples; other rollouts are not written down")
    return Verdict(by_reward, totals, scored, lines, runs.weighted_means(logged))
