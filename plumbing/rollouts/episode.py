"""One episode, from making its environment to closing it, as a generator of what it must wait for."""

import copy
import functools
import inspect
import json
import math
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plumbing import rewards
from plumbing.chat import messages
from plumbing.chat.messages import UNREADABLE_CALL, Chat
from plumbing.console import UserError
from plumbing.launch import user_code
from plumbing.rewards import functions
from plumbing.rollouts import environments, turns
from plumbing.rollouts.environments import Environment, EpisodeArgs, Reply

Steps = Generator[user_code.Call | None, Any, Any]  # a call, which is sent its result, or None for a sampled turn


@dataclass(frozen=True)
class Setting:
    """What the episodes of a rollout share."""

    args: EpisodeArgs
    environment: Environment
    writer: turns.Writer
    judges: Sequence[rewards.Reward]
    limit: int  # tokens after the prompt
    step: int | None
    notes: set[str] = field(default_factory=set)  # lines for the user


def _caught(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Its result, or what it raised."""

    async def awaited(result: Awaitable) -> Any:
        try:
            return await result
        except (Exception, SystemExit) as error:
            return error

    try:
        result = function(**arguments)
    except (Exception, SystemExit) as error:
        return error
    return awaited(result) if inspect.isawaitable(result) else result


def _observation(value: Any) -> str | Chat:
    """Text and messages as they are. An object or a list becomes JSON, and anything else is printed."""
    items = value if isinstance(value, list) else [value]
    if items and all(map(messages.is_message, items)):
        return items
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _read_reset(result: Any) -> str:
    has_info = isinstance(result, tuple) and len(result) == 2
    if not isinstance(observation := _observation(result[0] if has_info else result), str):
        raise UserError("returned messages from `reset`; return text, which is added to the last user message")
    return messages.as_text(observation, "observation")


def _read_reward(value: Any) -> float:
    if not (hasattr(value, "__float__") and math.isfinite(value)):
        raise UserError(f"gave the reward {str(value)[:80]}; it must give a finite number")
    return float(value)


class Episode:
    def __init__(self, setting: Setting, transcript: turns.Transcript, seed: int) -> None:
        self.setting, self.transcript, self._seed = setting, transcript, seed
        self.instance: Any = None  # of the environment's class, from when it is made until it is closed
        self.observation = ""
        self.turn_rewards: dict[int, float] = {}  # by the number of tokens so far
        self.early: functions.Early = {}
        self.tool_calls = self.tool_errors = 0
        self._calls = 0

    def _call(self, what: str, function: Any, read: Callable[[Any], Any], row: dict | None = None) -> user_code.Call:
        title, subject = functions.title(self.setting.step, what), environments.subject(self.transcript)
        self._calls += 1
        return user_code.Call(title, subject, function, row or {}, read, seed=(self._seed + self._calls) % 2**32)

    def _method(self, name: str, function: Any, read: Callable[[Any], Any], row: dict | None = None) -> user_code.Call:
        return self._call(f"`{name}` of the environment {self.setting.args.environment}", function, read, row)

    def play(self) -> Steps:
        setting, transcript = self.setting, self.transcript
        yield from self.open()
        while True:
            yield None
            if not (transcript.finished or transcript.was_cut):  # it is out of room
                break
            reply = yield from self._reply()
            if not environments.goes_on(setting.args, setting.writer, transcript, reply, setting.limit, setting.notes):
                break
        yield from self._score()
        if call := self.closing_call():
            yield call
        self.instance = None

    def open(self) -> Steps:
        setting, transcript = self.setting, self.transcript
        if setting.environment.factory is None:
            return
        yield self._method("__init__", setting.environment.factory, functools.partial(setattr, self, "instance"))
        row = copy.deepcopy(transcript.record)
        if "seed" in inspect.signature(self.instance.reset).parameters and row.get("seed") is None:
            row["seed"] = self._seed
        yield self._method("reset", self.instance.reset, self._begin_with, row)

    def _begin_with(self, result: Any) -> None:
        setting, self.observation = self.setting, _read_reset(result)
        is_huge = setting.writer.is_far_longer(self.observation, setting.limit)
        if not is_huge:
            setting.writer.add_observation(self.transcript, self.observation)
        if is_huge or len(self.transcript.ids) >= setting.limit:
            raise UserError(
                f"gave an observation that leaves no room in --max-new-tokens {setting.limit}; raise that or shorten it"
            )

    def closing_call(self) -> user_code.Call | None:
        """Until it has answered, the instance counts as open."""
        if not hasattr(self.instance, "close"):
            return None
        return self._method("close", functools.partial(_caught, self.instance.close, {}), self._closed)

    def _closed(self, result: Any) -> None:
        self.instance = None
        if isinstance(result, BaseException):
            self.setting.notes.add(f"warning: the environment's `close` raised {type(result).__name__}")

    def _reply(self) -> Steps:
        """What follows a turn: its calls' results or, if it has none, what the environment says."""
        setting, transcript, environment = self.setting, self.transcript, self.setting.environment
        if environment.schemas and (results := (yield from self._tool_results())):
            return environments.read_reply(setting.writer, transcript, setting.limit, results)
        if environment.function:
            args, function = setting.args, environment.function
            return (yield environments.call(args, function, setting.writer, transcript, setting.limit, setting.step))
        if environment.has("step"):
            return (yield self._method("step", functools.partial(self.instance.step, transcript.texts[-1]), self._read))
        return None

    def _read(self, result: Any) -> Reply:
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise UserError(f"returned {str(result)[:80]}; return observation, reward, terminated, truncated, info")
        observation, reward, terminated, truncated, _ = result
        self.turn_rewards[len(self.transcript.ids)] = _read_reward(0 if reward is None else reward)
        if terminated or truncated:
            return None
        setting = self.setting
        return environments.read_reply(setting.writer, self.transcript, setting.limit, _observation(observation))

    def _tool_results(self) -> Steps:
        """A message for each call in the last turn. They run in order, since one may depend on what the last did."""
        environment, results = self.setting.environment, []
        try:
            calls = self.setting.writer.parse_last_turn(self.transcript, environment.schemas)
        except ValueError as error:
            self.tool_calls, self.tool_errors = self.tool_calls + 1, self.tool_errors + 1
            return [{"role": "tool", "name": UNREADABLE_CALL, "content": f"Error: the call is malformed: {error}"}]
        for call in calls:
            name, arguments = call["function"]["name"], copy.deepcopy(call["function"]["arguments"])
            if name in environment.tool_names:
                tool = functools.partial(
                    _caught, environment.tools.get(name) or getattr(self.instance, name), arguments
                )
                content, failed = yield self._call(f"the tool {name}", tool, functools.partial(self._as_text, name))
            else:
                content, failed = f"Error: there is no tool {name}. Use: {', '.join(environment.tool_names)}", True
            self.tool_calls, self.tool_errors = self.tool_calls + 1, self.tool_errors + failed
            results.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": content})
        return results

    def _as_text(self, name: str, result: Any) -> tuple[str, bool]:
        if failed := isinstance(result, BaseException):
            kind = type(result).__name__
            self.setting.notes.add(f"the tool {name} raised {kind}, which the model reads; `tools/errors` counts these")
            result = f"Error: {kind}: {result}"
        return str(result).encode(errors="replace").decode(), failed

    def _score(self) -> Steps:
        """The rewards that need the instance, while it is open."""
        setting, transcript = self.setting, self.transcript
        for number, judge in enumerate(setting.judges if setting.environment.factory else ()):
            if judge.function is setting.environment.factory:
                self.early[str(number)] = {"score": (yield from self._own_reward())}
            elif functions.reads_environments(judge.function):
                completion, ids = turns.answer(self.line()), np.array(transcript.ids)
                episode = functions.Inputs([transcript.record], [completion], [ids], [self.instance])
                self.early[str(number)] = yield functions.early_call(judge.name, judge.function, episode, setting.step)

    def _own_reward(self) -> Steps:
        total = sum(self.turn_rewards.values(), 0.0)
        if not self.setting.environment.has("get_reward"):
            return total
        last = yield self._method("get_reward", self.instance.get_reward, lambda x: x if x is None else _read_reward(x))
        return None if last is None and not self.turn_rewards else total + (last or 0)

    def line(self) -> dict[str, Any]:
        """As samples.jsonl has it."""
        transcript, environment = self.transcript, self.setting.environment
        line = {"prompt": transcript.record["prompt"], "completion": transcript.text, "finished": transcript.finished}
        line["length"] = sum(transcript.sampled)
        if self.setting.args.has_turns:
            line |= {"turns": transcript.turns, "messages": transcript.messages}
        if environment.factory:
            line["observation"] = self.observation
        if environment.has("step"):
            line["turn_rewards"] = list(self.turn_rewards.values())
        if environment.schemas:
            line |= {"tools/calls": self.tool_calls, "tools/errors": self.tool_errors}
        return line
