"""Calling a reward function: as TRL does, by keyword and with lists, or as verl does, for one completion at a time."""

import asyncio
import copy
import functools
import inspect
import json
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plumbing import runs
from plumbing.chat import messages
from plumbing.console import UserError
from plumbing.launch import calling, user_code

# As JSON, by a function's number: its `score`, and any `metrics` and `columns`. An environment's or an agent's own
# result has `was_cut` if the episode ran out of tokens before its score was given.
Results = dict[str, dict[str, Any]]
_OURS = "step model prompt completion finished length score kl turns messages failure sequences tools"  # of a sample


@dataclass
class Answer:
    """What rewards read of an episode."""

    record: dict[str, Any]  # its row, with the prompt
    completion: Any  # text or, after a chat, perhaps messages
    text: str = ""  # all of it as it was written, with calls and reasoning
    ids: Any = ()
    has_failed: bool = False
    results: Results = field(default_factory=dict)  # so far

    @property
    def as_given(self) -> Any:
        return messages.as_answer(self.record["prompt"], self.completion)


def tail(prompt: Any) -> str:
    return repr(str(prompt)[-200:])


def reads_environments(function: Callable[..., Any] | None) -> bool:
    return function is not None and "environments" in inspect.signature(function).parameters


class _Closed:
    """What **kwargs has for the environments, which are closed by the time that a whole batch is scored."""

    def __getitem__(self, _: Any) -> None:
        raise UserError("reads `environments` from its **kwargs; name that argument in its signature")


def _for_each_completion(compute_score: Callable[..., Any], texts: list[str], /, **columns: Any) -> Any:
    """verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`."""
    results = []
    for number, text in enumerate(texts):
        row = {name: values[number] for name, values in columns.items() if isinstance(values, list)}
        row = {"data_source": None, "extra_info": None} | row
        if isinstance(reward_model := messages.parsed(row.get("reward_model")), dict):
            row["ground_truth"] = reward_model.get("ground_truth")
        if "ground_truth" not in row and "ground_truth" in inspect.signature(compute_score).parameters:
            raise UserError("needs a column `ground_truth`, or verl's `reward_model`; --map can make one")
        results.append(compute_score(**user_code.wanted(compute_score, row | {"solution_str": text})))

    async def together() -> list[Any]:
        return await asyncio.gather(*results)

    return together() if any(map(inspect.isawaitable, results)) else results


def _plain(value: Any) -> Any:
    """As JSON holds it: arrays and tensors as numbers, a non-finite number as null, and other objects as text."""
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    return json.loads(text, parse_constant=lambda _: None)


def _column(name: Any) -> str:
    return f"reward/{name}" if str(name).split("/")[0] in _OURS.split() or str(name).startswith("_") else str(name)


class _Report:
    """What one call returns, and gives to TRL's `log_metric` and `log_extra`."""

    def __init__(self, episodes: int) -> None:
        self._metrics: list[tuple[dict[str, float], int]] = []
        self._columns: list[dict[str, Any]] = [{} for _ in range(episodes)]

    def log_metric(self, name: str, value: float) -> None:
        try:
            self._metrics.append(({f"reward/{name}": float(value)}, 1))
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"gave log_metric {str(value)[:80]!r} for {name}; it takes one number") from None

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        values = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        if len(values) != len(self._columns):
            raise UserError(f"must give log_extra a list for {column}, with one value for each completion")
        for columns, value in zip(self._columns, values):
            columns[_column(column)] = _plain(value)

    def read(self, returned: Any) -> list[dict[str, Any]]:
        """It has a number, None, or as for verl a dictionary with a `score`, for each episode."""
        try:
            rows = [dict(each) if isinstance(each, Mapping) else {"score": each} for each in returned]
            scores = [None if (score := row.pop("score")) is None else float(score) for row in rows]
        except (TypeError, ValueError, KeyError):
            raise UserError(f"returned {str(returned)[:80]}; it must return a list of floats") from None
        if len(scores) != len(self._columns):
            raise UserError(f"returned {len(scores)} scores; it must return one for each")
        logged, results = runs.weighted_means(self._metrics), []
        for score, row, columns in zip(scores, map(_plain, rows), self._columns):
            numbers = {f"reward/{name}": float(x) for name, x in row.items() if isinstance(x, int | float)}
            columns |= {_column(name): x for name, x in row.items() if not isinstance(x, int | float | None)}
            results.append({"score": score, "metrics": logged | numbers, "columns": columns})
        return results


def call(
    name: str,
    function: Any,
    answers: Sequence[Answer],
    step: int | None,
    limit: calling.Limit,
    environments: Any = None,
) -> calling.Call:
    """Its result has an item of `Results` for each answer."""
    names, report = set().union(*(each.record for each in answers)), _Report(len(answers))
    arguments: dict[str, Any] = {name: [copy.deepcopy(each.record.get(name)) for each in answers] for name in names}
    arguments["prompts"] = arguments.pop("prompt")
    arguments["completions"] = [copy.deepcopy(each.as_given) for each in answers]
    arguments["completion_ids"] = [np.asarray(each.ids).tolist() for each in answers]
    arguments["trainer_state"] = types.SimpleNamespace(global_step=max((step or 0) - 1, 0))
    arguments |= {"log_metric": report.log_metric, "log_extra": report.log_extra}
    if environments is not None:
        arguments["environments"] = environments
    elif not reads_environments(function):
        arguments.setdefault("environments", _Closed())
    if "solution_str" in inspect.signature(function).parameters and "solution_str" not in names:
        function = functools.partial(_for_each_completion, function, [each.text for each in answers])
    subject = f"on {len(answers)} completions, the first for the prompt {tail(arguments['prompts'][0])}"
    return calling.Call(f"the reward {name}", subject, function, arguments, report.read, limit)
