"""Calling a reward function: as TRL does, by keyword and with lists, or as verl does, for one completion at a time."""

import asyncio
import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plumbing.chat import messages
from plumbing.console import UserError
from plumbing.launch import user_code
from plumbing.rewards.logs import Logs, merged

# What rewards gave while an episode's environment was open, as JSON: by each one's number, its score and its logs.
Early = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Inputs:
    """Each list has an item for each episode."""

    records: Sequence[dict[str, Any]]
    completions: Sequence[Any]
    ids: Sequence[np.ndarray]
    environments: Sequence[Any] | None = None


def title(step: int | None, what: str) -> str:
    return ("" if step is None else f"step {step}: ") + what


def tail(prompt: Any) -> str:
    return repr(str(prompt)[-200:])


def reads_environments(function: Callable[..., Any] | None) -> bool:
    return function is not None and "environments" in inspect.signature(function).parameters


class _Closed:
    """What **kwargs has for the environments, which are closed by the time that a whole batch is scored."""

    def __getitem__(self, _: Any) -> None:
        raise UserError("reads `environments` from its **kwargs; name that argument in its signature")


def _for_each_completion(compute_score: Callable[..., Any], **columns: Any) -> Any:
    """verl's `compute_score(data_source, solution_str, ground_truth, extra_info)`."""
    results = []
    for number, completion in enumerate(columns["completions"]):
        row = {name: values[number] for name, values in columns.items() if isinstance(values, list)}
        row = {"data_source": None, "extra_info": None} | row
        if isinstance(reward_model := messages.parsed(row.get("reward_model")), dict):
            row["ground_truth"] = reward_model.get("ground_truth")
        if "ground_truth" not in row and "ground_truth" in inspect.signature(compute_score).parameters:
            raise UserError("needs a column `ground_truth`, or verl's `reward_model`; --map can make one")
        text = completion if isinstance(completion, str) else "\n\n".join(each["content"] for each in completion)
        results.append(compute_score(**user_code.wanted(compute_score, row | {"solution_str": text})))

    async def together() -> list[Any]:
        return await asyncio.gather(*results)

    return together() if any(map(inspect.isawaitable, results)) else results


def _read_scores(episodes: list[int], logs: Logs, result: Any) -> list[float | None]:
    """A number, None, or as for verl a dictionary with a `score`, for each episode."""
    try:
        rows = [each if isinstance(each, Mapping) else {"score": each} for each in result]
        scores = [None if row["score"] is None else float(row["score"]) for row in rows]
    except (TypeError, ValueError, KeyError):
        raise UserError(f"returned {str(result)[:80]}; it must return a list of floats") from None
    if len(scores) != len(episodes):
        raise UserError(f"returned {len(scores)} scores; it must return one for each")
    logs.add_rows(episodes, [{name: x for name, x in row.items() if name != "score"} for row in rows])
    return scores


def call(name: str, function: Any, inputs: Inputs, step: int | None, logs: Logs, numbers: list[int]) -> user_code.Call:
    """Its result is a list of scores. What the function logs goes to `logs`, under the episodes' `numbers`."""
    columns: dict[str, list[Any]]
    columns = {column: [record.get(column) for record in inputs.records] for column in set().union(*inputs.records)}
    columns["prompts"] = columns.pop("prompt")
    columns["completions"] = list(map(messages.as_answer, columns["prompts"], inputs.completions))
    arguments: dict[str, Any] = {column: list(map(copy.deepcopy, values)) for column, values in columns.items()}
    arguments["completion_ids"] = [ids.tolist() for ids in inputs.ids]
    arguments["trainer_state"] = types.SimpleNamespace(global_step=max((step or 0) - 1, 0))
    arguments["log_metric"], arguments["log_extra"] = logs.recorders(numbers)
    if inputs.environments is not None:
        arguments["environments"] = list(inputs.environments)
    elif not reads_environments(function):
        arguments.setdefault("environments", _Closed())
    if "solution_str" in inspect.signature(function).parameters and "solution_str" not in columns:
        function = functools.partial(_for_each_completion, function)
    subject = f"on {len(numbers)} completions, the first for the prompt {tail(columns['prompts'][0])}"
    read = functools.partial(_read_scores, numbers, logs)
    return user_code.Call(title(step, f"the reward {name}"), subject, function, arguments, read)


def early_call(name: str, function: Any, episode: Inputs, step: int | None) -> user_code.Call:
    """On one episode. Its result is an item of `Early`."""
    logs = Logs()
    plain = call(name, function, episode, step, logs, [0])

    def read(result: Any) -> dict[str, Any]:
        (score,) = plain.read(result)
        metrics, (columns,) = merged([logs], 1)
        return {"score": score, "metrics": metrics, "columns": columns}

    return replace(plain, read=read)
