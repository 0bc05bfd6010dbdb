"""One episode, from making its environment to closing it."""

import copy
import functools
import inspect
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plumbing import rewards
from plumbing.chat import messages
from plumbing.chat.messages import UNREADABLE_CALL, Chat
from plumbing.console import UserError
from plumbing.data.formats import TASK
from plumbing.launch import calling, user_code
from plumbing.rewards import functions
from plumbing.rollouts import turns
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.rollouts.failures import FailureLimit
from plumbing.rollouts.playing import Desk
from plumbing.sampling import Uniforms

Reply = tuple[Sequence[int], Chat] | None  # the ids and the messages that follow a turn


@dataclass(frozen=True)
class Setting:
    """What a rank's episodes of one rollout share."""

    args: EpisodeArgs
    writer: turns.Writer
    judges: Sequence[rewards.Reward]
    limit: int  # --max-new-tokens
    step: int | None
    calls: calling.Calls
    failure_limit: FailureLimit | None = None  # None if none of the user's code plays
    notes: dict[str, str] = field(default_factory=dict)  # lines for the user, by their kind
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)  # of calls, by the tool and any error

    def note(self, line: str, kind: str = "") -> None:
        self.notes.setdefault(kind or line, line)


def _observation(value: Any, info: Any) -> str | Chat:
    """Text and messages as they are, and an object or a list as JSON. GEM keeps part of a text in the info."""
    items = value if isinstance(value, list) else [value]
    if items and all(map(messages.is_message, items)):
        return items
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else value
    text, parts = "" if text is None else str(text), info if isinstance(info, Mapping) else {}
    prefix, suffix = (
        x if isinstance(x := parts.get(name), str) and x not in text else "" for name in ("prefix", "suffix")
    )
    return prefix + text + "\n" * bool(suffix and text[-1:].strip()) + suffix


def read_reward(value: Any) -> float | None:
    if not (value is None or (hasattr(value, "__float__") and math.isfinite(value))):
        raise UserError(f"gave the reward {str(value)[:80]}; it must give a finite number")
    return None if value is None else float(value)


class Episode:
    def __init__(self, setting: Setting, transcript: turns.Transcript, uniforms: Uniforms, seed: int) -> None:
        """`uniforms` has its one row. `seed` is its group's."""
        self.setting, self.transcript, self.uniforms, self.seed = setting, transcript, uniforms, seed
        self.sequences = [transcript]
        self.instance: Any = None  # of the environment
        self.observation = self.failure = ""
        self.turn_rewards: dict[int, float] = {}  # by the turn's number
        self.results: functions.Results = {}
        self.tool_calls = self.tool_errors = 0
        self.is_out_of_room = False
        self._step_gave_a_reward = False
        self._code, self._calls = setting.args.code, 0

    async def play(self, desk: Desk) -> None:
        """A fault of the user's code ends this episode alone. If the rollout is given up, the instance stays open."""
        try:
            await self._play(desk)
        except user_code.Fault as fault:
            self.failure = str(fault)
            self.transcript.finished = False
            self.setting.note(f"warning: an episode has failed, and has no score: {self.failure}", fault.kind)
        finally:
            for sequence in self.sequences:
                desk.release(sequence)
        self._stop_if_too_many_failed()
        if self.instance is not None:
            await self._code.close(self.setting.calls, self.instance)

    def _stop_if_too_many_failed(self) -> None:
        if self.setting.failure_limit is None:
            return
        try:
            self.setting.failure_limit.count(self.failure)
        except user_code.Failure:
            self.setting.calls.abandon()
            raise

    async def _play(self, desk: Desk) -> None:
        setting, transcript, most = self.setting, self.transcript, self.setting.args.max_turn_tokens
        await self.open()
        while True:
            drawn = await desk.draw(transcript, self.uniforms, setting.limit, most, setting.writer)
            setting.writer.add_drawn(transcript, drawn, most, transcript.turns)
            if not (transcript.finished or transcript.was_cut):
                self.is_out_of_room = True
                if self._code.schemas:
                    setting.writer.set_reasoning_apart(transcript)
                break
            if not self._goes_on(await self._reply()):
                break
        for number, judge in enumerate(setting.judges):
            if judge.is_early:
                self.results[str(number)] = await self._score(judge)

    @property
    def subject(self) -> str:
        """For an error: which episode, and how far into it."""
        return f"after turn {self.transcript.turns} for the prompt {functions.tail(self.transcript.record['prompt'])}"

    async def _call(self, title: str, function: Any, read: Callable, row: Any = None, limit: Any = None) -> Any:
        self._calls += 1
        seed, limit = (self.seed + self._calls) % 2**32, limit or self.setting.args.limit
        return await self.setting.calls(calling.Call(title, self.subject, function, row or {}, read, limit, seed))

    async def _method(self, name: str, function: Any, read: Callable, row: Any = None) -> Any:
        return await self._call(f"`{name}` of the environment {self.setting.args.environment}", function, read, row)

    def row_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        """With the group's seed, if the function names one and the row has none."""
        row, named = copy.deepcopy(self.transcript.record), inspect.signature(function).parameters
        row = {name: value for name, value in row.items() if name in named or TASK not in row}
        return row | ({"seed": self.seed} if "seed" in named and row.get("seed") is None else {})

    async def open(self) -> None:
        if self._code.factory:
            await self._method("__init__", self._code.factory, self._keep)
            await self._method("reset", self.instance.reset, self._begin_with, self.row_for(self.instance.reset))

    def _keep(self, instance: Any) -> None:
        if id(instance) in self._code.open or not hasattr(instance, "reset"):
            raise UserError(f"gave {str(instance)[:80]}; it must make a new environment for each episode")
        self.instance = self._code.open[id(instance)] = instance

    def _begin_with(self, result: Any) -> None:
        setting, has_info = self.setting, isinstance(result, tuple) and len(result) == 2
        if not isinstance(observation := _observation(*(result if has_info else (result, None))), str):
            raise UserError("returned messages from `reset`; return text, which is added to the last user message")
        self.observation = messages.as_text(observation, "observation")
        if not (is_huge := setting.writer.is_far_longer(observation, setting.limit)):
            setting.writer.add_observation(self.transcript, observation)
        if is_huge or len(self.transcript.ids) >= setting.limit:
            raise UserError(
                f"gave an observation that leaves no room in --max-new-tokens {setting.limit}; raise that or shorten it"
            )

    async def _reply(self) -> Reply:
        """What follows a turn: its calls' results or, if it has none, what the environment says."""
        transcript, code, title = self.transcript, self._code, f"the environment {self.setting.args.environment}"
        if code.schemas and (results := await self._tool_results()):
            with user_code.blamed("a tool", self.subject):
                return self._read_reply(results)
        if code.function:
            prompt = transcript.record["prompt"]
            opening = [messages.new_turn("user", prompt)] if isinstance(prompt, str) else prompt
            row = transcript.record | {"completion": transcript.texts[-1], "messages": opening + transcript.messages}
            call = calling.Call(
                title, self.subject, code.function, copy.deepcopy(row), self._read_reply, self.setting.args.limit
            )
            return await self.setting.calls(call)
        if code.has("step"):
            return await self._method(
                "step", functools.partial(self.instance.step, transcript.texts[-1]), self._read_step
            )
        return None

    def _read_reply(self, reply: Any) -> Reply:
        if reply is None:
            return None
        if not reply and not isinstance(reply, str):
            raise UserError(f"returned {reply!r}; return text, messages, or None to end the episode")
        try:
            read = messages.as_text if isinstance(reply, str) else messages.chat
            reply = read(reply if isinstance(reply, str) else json.loads(json.dumps(reply)), "reply")
        except (UserError, TypeError) as error:
            raise UserError(f"returned {str(reply)[:80]!r} ({error}); return text, messages, or None to end") from None
        if self.setting.writer.is_far_longer(reply, self.setting.limit):
            return range(self.setting.limit), []  # too many to fit
        return self.setting.writer.encode(self.transcript, reply)

    def _read_step(self, result: Any) -> Reply:
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise UserError(f"returned {str(result)[:80]}; return observation, reward, terminated, truncated, info")
        observation, reward, terminated, truncated, info = result
        self.turn_rewards[self.transcript.turns - 1] = read_reward(reward) or 0.0
        self._step_gave_a_reward |= reward is not None
        self.transcript.finished &= not truncated
        return None if terminated or truncated else self._read_reply(_observation(observation, info))

    def _goes_on(self, reply: Reply) -> bool:
        """Append the reply, if there is one and the episode has room for it and for another turn."""
        setting, transcript = self.setting, self.transcript
        if reply is None:
            return False
        if transcript.turns == setting.args.max_turns:  # a turn that awaits a result is no end
            transcript.finished = transcript.ids[-1] in setting.writer.stop_ids and not transcript.has_calls
            setting.note("some episodes end at --max-turns, without the environment's last reply")
            return False
        if len(transcript.ids) + len(reply[0]) >= setting.limit:
            transcript.finished, self.is_out_of_room = False, True
            setting.note(
                "warning: some episodes end unfinished, as the environment's reply does not fit --max-new-tokens"
            )
            return False
        transcript.add(*reply, sampled=False)
        return True

    async def _tool_results(self) -> Chat:
        """A message for each call in the last turn. They run in order, since one may depend on what the last did."""
        try:
            calls = self.setting.writer.parse_last_turn(self.transcript, self._code.schemas, self.transcript.turns)
        except ValueError as error:
            return [
                {"role": "tool", "name": UNREADABLE_CALL, "content": self._error(f"the call is malformed: {error}")}
            ]
        return [
            {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}
            | {"content": await self._use(call["function"]["name"], copy.deepcopy(call["function"]["arguments"]))}
            for call in calls
        ]

    def _error(self, reason: str) -> str:
        self.tool_calls, self.tool_errors = self.tool_calls + 1, self.tool_errors + 1
        return f"Error: {reason}".encode(errors="replace").decode()

    async def _use(self, name: str, arguments: dict[str, Any]) -> str:
        """What the model reads of one call."""
        setting, code = self.setting, self._code
        if name not in code.tool_names:
            return self._error(f"there is no tool {name}. Use: {', '.join(code.tool_names)}")
        tool = code.tools.get(name) or getattr(self.instance, name)
        try:
            inspect.signature(tool).bind(**arguments)
        except TypeError as error:  # the model's fault, and not the tool's
            return self._error(f"TypeError: {name}: {error}")
        try:
            text = await self._call(f"the tool {name}", lambda: tool(**arguments), str, limit=setting.args.call_limit)
        except user_code.Fault as fault:
            setting.note(f"{fault}. The model reads such errors, and `tools/errors` counts them", fault.kind)
            setting.outcomes[name, re.sub("0x[0-9a-f]+", "", fault.reason)] += 1  # without objects' addresses
            return self._error(fault.reason)
        setting.outcomes[name, ""] += 1
        self.tool_calls += 1
        return text.encode(errors="replace").decode()

    async def _score(self, judge: rewards.Reward) -> dict[str, Any]:
        """By a reward that needs the instance, while it is open."""
        setting = self.setting
        if judge.name != setting.args.environment:
            call = functions.call(
                judge.name, judge.function, [self.answer()], setting.step, setting.args.limit, [self.instance]
            )

            def read(returned: Any) -> dict[str, Any]:
                (result,) = call.read(returned)
                return result | {"score": read_reward(result["score"])}

            return await self._call(call.title, call.function, read, call.arguments)
        return await self._environments_score()

    async def _environments_score(self) -> dict[str, Any]:
        """Returns the sum of what `step` and `get_reward` gave."""
        if self._code.has("step") and self.is_out_of_room:  # The sum so far would escape what the game's end costs.
            return {"score": None, "was_cut": True}
        last = None
        if self._code.has("get_reward"):
            last = await self._method("get_reward", self.instance.get_reward, read_reward)
        if not self._step_gave_a_reward:
            return {"score": last}
        return {"score": sum(self.turn_rewards.values(), last or 0.0)}

    def answer(self) -> rewards.Answer:
        ids = np.array([token for sequence in self.sequences for token in sequence.ids], np.int32)
        return turns.for_rewards(self.transcript.record, self.line(), ids, self.results)

    def line(self) -> dict[str, Any]:
        """As samples.jsonl has it."""
        transcript, code = self.transcript, self._code
        line = {"prompt": transcript.record["prompt"], "completion": transcript.text, "finished": transcript.finished}
        line["length"] = sum(sum(sequence.sampled) for sequence in self.sequences)
        if self.setting.args.has_turns:
            line |= {"turns": transcript.turns, "messages": transcript.messages}
        if code.factory:
            line["observation"] = self.observation
        if code.has("step"):
            line["turn_rewards"] = list(self.turn_rewards.values())
        if code.schemas:
            line |= {"tools/calls": self.tool_calls, "tools/errors": self.tool_errors}
        return line | ({"failure": self.failure} if self.failure else {})
