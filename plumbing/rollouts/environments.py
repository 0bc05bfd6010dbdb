"""Tools and several turns: the flags, the user's code that they name, and what may follow a sampled turn."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers.utils import get_json_schema

from plumbing import models, rewards
from plumbing.chat import messages
from plumbing.chat.messages import Chat
from plumbing.console import UserError
from plumbing.flags import MayChange, PerRank, Place, Positive, Size
from plumbing.launch import user_code
from plumbing.rewards import functions
from plumbing.rollouts import vllm_sampler
from plumbing.rollouts.turns import Transcript, Writer

_NOT_TOOLS = ("reset", "get_reward", "close")


@dataclass(frozen=True)
class EpisodeArgs:
    """Rewards, tools, several turns, and what samples."""

    reward: Place[tuple[str, ...]] = ()
    """Any of: reward.py's model, a classifier as MODEL[:LABEL], FILE.py:FUNCTION. An environment may bring its own."""
    reward_weights: tuple[float, ...] = ()
    """One for each reward. The score is their weighted sum; by default the plain sum."""
    reward_inputs: tuple[rewards.Input, ...] = ()
    """One for each reward: does a classifier read prompt and completion joined, as a pair, or the completion alone?"""
    environment: Place[str | None] = None
    """FILE.py:NAME. A class in TRL's or Gym's shape, made anew for each episode, or a function that answers a turn."""
    max_turns: Size | None = None
    """The most sampled turns in an episode. --max-new-tokens bounds all of them, and the environment's text."""
    stop: tuple[str, ...] = ()
    """Strings that also end a turn. The string stays in the text."""
    reward_timeout: MayChange[Positive[float] | None] = None
    """Save and stop if reward functions, or the environment, keep a rank waiting for more seconds than this."""
    tools: Place[tuple[str, ...]] = ()
    """Typed functions with docstrings, each as FILE.py:FUNCTION, which the model may call."""
    response_template: Place[str | None] = None
    """A JSON file that tells transformers' parse_response how calls are written. By default it is found."""
    max_turn_tokens: Size | None = None
    """End a turn after this many tokens. The environment gets it as it is."""
    max_environments: MayChange[Size] = 64
    """The most instances of the environment's class that a rank has open. It does not change the result."""
    sampler: Literal["own", "vllm"] = "own"
    """Our engine, or vLLM, for a policy that one device cannot sample or that takes our plain path."""
    sampler_ranks: MayChange[Size] = 1
    """Split each vLLM engine over this many ranks."""
    cache_gib: PerRank[Positive[float] | None] = None if torch.cuda.is_available() else 1.0
    """Memory only: the size of the sampler's KV cache, on each rank. What is free on CUDA, 1 on CPU."""

    def __post_init__(self) -> None:
        if self.sampler_ranks > 1 and self.sampler != "vllm":
            raise UserError("--sampler-ranks needs --sampler vllm: our own engine holds a whole policy on each rank")
        for flag, is_set in (("--max-turns", (self.max_turns or 1) > 1), ("--max-turn-tokens", self.max_turn_tokens)):
            if is_set and not self.has_turns:
                raise UserError(f"{flag} needs --environment or --tools, to say what follows a turn")
        if "" in self.stop:
            raise UserError("--stop has an empty string, which would end every turn at once")

    @property
    def has_turns(self) -> bool:
        return bool(self.environment or self.tools)

    @property
    def has_reward_model(self) -> bool:
        """Is any reward a model, and not a function?"""
        return rewards.has_model(self.reward)

    def function(self) -> Callable[..., Any] | None:
        return user_code.load("--environment", self.environment) if self.environment else None


class Environment:
    """What --environment and --tools name."""

    def __init__(self, args: EpisodeArgs) -> None:
        named = args.function()
        self._class: Any = getattr(named, "func", named)  # it may be a functools.partial
        self.factory: Callable[[], Any] | None = named if inspect.isclass(self._class) else None
        self.function = None if self.factory else named
        if self.factory and not self.has("reset"):
            raise UserError(f"--environment {args.environment}: the class needs a method `reset`")
        loaded = [user_code.load("--tools", spec) for spec in args.tools]
        members = inspect.getmembers(self._class, inspect.isfunction) if self.factory and not self.has("step") else []
        methods = {name: method for name, method in members if not (name.startswith("_") or name in _NOT_TOOLS)}
        names = [spec.rpartition(":")[2] for spec in args.tools]
        self.tools: Mapping[str, Callable[..., Any]] = dict(zip(names, loaded))
        self.tool_names = [*names, *methods]
        if len(set(self.tool_names)) < len(self.tool_names):
            raise UserError(f"two of the tools have one name ({', '.join(self.tool_names)}): rename one")
        self.schemas = list(map(_schema, self.tool_names, [*loaded, *methods.values()]))

    def has(self, method: str) -> bool:
        return self.factory is not None and callable(getattr(self._class, method, None))


def _schema(name: str, tool: Any) -> dict[str, Any]:
    try:
        schema = get_json_schema(tool)
    except Exception as error:  # the library has a kind for each thing that is missing
        raise UserError(
            f"the tool {name} cannot be described to the model ({error}): give it type hints and a docstring with "
            "an Args section, or if it is a method and no tool, start its name with _"
        ) from None
    schema["function"]["name"] = name
    return schema


def check(args: EpisodeArgs, weights: models.ModelArgs | None = None) -> None:
    """Import the environment's file now, so that a mistake in it shows before any work is done."""
    if args.sampler == "vllm":
        vllm_sampler.check(args.sampler_ranks, weights)
    environment = Environment(args)
    if args.response_template and not environment.schemas:
        raise UserError("--response-template needs --tools, or an --environment whose methods are tools")
    if args.max_environments != EpisodeArgs.max_environments and not environment.factory:
        raise UserError("--max-environments needs an --environment that is a class")


def has_reward(args: EpisodeArgs) -> bool:
    """Does the environment give one of its own?"""
    return any(map(Environment(args).has, ("step", "get_reward")))


def with_own_reward(judges: Sequence[rewards.Reward], args: EpisodeArgs) -> list[rewards.Reward]:
    """The environment's own reward comes last, with weight 1."""
    is_missing = has_reward(args) and all(judge.name != args.environment for judge in judges)
    return [*judges, *[rewards.Reward(str(args.environment), function=args.function())] * is_missing]


Reply = tuple[Sequence[int], Chat] | None  # the ids and the messages to append


def read_reply(writer: Writer, transcript: Transcript, limit: int, reply: Any) -> Reply:
    if reply is None:
        return None
    if not reply and not isinstance(reply, str):
        raise UserError(f"returned {reply!r}; return text, messages, or None to end the episode")
    try:
        reply = (
            messages.as_text(reply, "reply")
            if isinstance(reply, str)
            else messages.chat(json.loads(json.dumps(reply)), "reply")
        )
    except (UserError, TypeError) as error:
        raise UserError(f"returned {str(reply)[:80]!r} ({error}); return text, messages, or None to end") from None
    if writer.is_far_longer(reply, limit):
        return range(limit), []  # too many to fit
    return writer.encode(transcript, reply)


def subject(transcript: Transcript) -> str:
    """For an error: which episode, and how far into it."""
    return f"after turn {transcript.turns} for the prompt {functions.tail(transcript.record['prompt'])}"


def call(
    args: EpisodeArgs,
    function: Callable[..., Any],
    writer: Writer,
    transcript: Transcript,
    limit: int,
    step: int | None,
) -> user_code.Call:
    """To ask what follows the transcript's last turn. Its result is a `Reply`."""
    prompt = transcript.record["prompt"]
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    ours = {"completion": transcript.texts[-1], "messages": opening + transcript.messages}
    title = functions.title(step, f"the environment {args.environment}")
    read = functools.partial(read_reply, writer, transcript, limit)
    return user_code.Call(title, subject(transcript), function, copy.deepcopy(transcript.record | ours), read)


def goes_on(
    args: EpisodeArgs, writer: Writer, transcript: Transcript, reply: Reply, limit: int, notes: set[str]
) -> bool:
    """Append the reply, if there is one and the episode has room for it and for another turn."""
    if reply is None:
        return False
    if transcript.turns == args.max_turns:  # a turn that closed itself is an end; one that awaits a result is not
        transcript.finished = transcript.ids[-1] in writer.stop_ids and not transcript.has_calls
        notes.add("some episodes end at --max-turns, without the environment's last reply")
        return False
    if len(transcript.ids) + len(reply[0]) >= limit:
        transcript.finished = False
        notes.add(
            "warning: some episodes end unfinished, since the environment's reply does not fit in --max-new-tokens"
        )
        return False
    transcript.add(*reply, sampled=False)
    return True
