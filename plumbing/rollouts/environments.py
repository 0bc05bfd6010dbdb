"""Tools, environments and agents: the flags, and the user's code that they name."""

import contextlib
import functools
import importlib.util
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers.utils import get_json_schema

from plumbing import models, rewards
from plumbing.console import UserError, warn_from_any_rank
from plumbing.flags import Fraction, MayChange, PerRank, Place, Positive, Size, require
from plumbing.launch import calling, user_code
from plumbing.rewards import functions
from plumbing.sampling import vllm_engine

_AGENTS_TOKENS = 8192  # what an agent may add to its row's prompt and the sampled tokens, if --max-length is not given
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
    failure_score: float | None = None
    """What an episode with no score counts as. By default, the lower of 0 and the lowest score in its rollout."""
    max_failed: MayChange[Fraction] = 0.25
    """Stop as soon as your environment or agent has raised or hung in more than this share of a rollout's episodes."""
    environment: Place[str | None] = None
    """FILE.py:NAME. What makes an environment in TRL's or Gym's shape, or a function that answers a turn."""
    agent: Place[str | None] = None
    """FILE.py:FUNCTION, which plays an episode through an OpenAI client at the `base_url` that it is given."""
    tasks: Size = 1000
    """With no --data: how many tasks the environment or the agent makes, as if there were so many empty rows."""
    max_turns: Size | None = None
    """The most sampled turns in an episode. --max-new-tokens bounds all of them, and the environment's text."""
    stop: tuple[str, ...] = ()
    """Strings that also end a turn. The string stays in the text."""
    reward_timeout: MayChange[Positive[float] | None] = None
    """Seconds for one call of a reward function. For the environment's own calls, it replaces --call-timeout."""
    call_timeout: MayChange[Positive[float]] = 600
    """Seconds for one call of a tool or of the environment, and for an agent between two requests."""
    tools: Place[tuple[str, ...]] = ()
    """Typed functions with docstrings, each as FILE.py:FUNCTION, which the model may call."""
    response_template: Place[str | None] = None
    """A JSON file that tells transformers' parse_response how calls are written. By default it is found."""
    max_turn_tokens: Size | None = None
    """End a turn after this many tokens. The environment gets it as it is."""
    max_environments: MayChange[Size] = 64
    """The most environments, or agents, that a rank has open. It does not change the result."""
    sampler: Literal["own", "vllm"] = "own"
    """Our engine, or vLLM, for a policy that one device cannot sample or that takes our plain path."""
    sampler_ranks: MayChange[Size] = 1
    """Split each vLLM engine over this many ranks."""
    cache_gib: PerRank[Positive[float] | None] = None if torch.cuda.is_available() else 1.0
    """Memory only: the size of the sampler's KV cache, on each rank. What is free on CUDA, 1 on CPU."""

    def __post_init__(self) -> None:
        if self.failure_score is not None and not math.isfinite(self.failure_score):
            raise UserError(f"--failure-score must be a finite number, not {self.failure_score}")
        if self.sampler_ranks > 1 and self.sampler != "vllm":
            raise UserError("--sampler-ranks needs --sampler vllm: our own engine holds a whole policy on each rank")
        for flag, is_set in (("--max-turns", (self.max_turns or 1) > 1), ("--max-turn-tokens", self.max_turn_tokens)):
            if is_set and not self.has_turns:
                raise UserError(f"{flag} needs --environment, --tools or --agent, to say what follows a turn")
        if self.agent and (self.environment or self.tools or self.stop):
            raise UserError(
                "an --agent brings its own tools and stop strings: leave out --environment, --tools, --stop"
            )
        if "" in self.stop:
            raise UserError("--stop has an empty string, which would end every turn at once")

    @property
    def has_turns(self) -> bool:
        return bool(self.environment or self.tools or self.agent)

    @property
    def has_reward_model(self) -> bool:
        """Is any reward a model, and not a function?"""
        return rewards.has_model(self.reward)

    @functools.cached_property
    def code(self) -> "Environment":
        return Environment(self)

    @property
    def limit(self) -> calling.Limit:
        """For a call of the environment's."""
        return ("--reward-timeout", self.reward_timeout) if self.reward_timeout else self.call_limit

    @property
    def call_limit(self) -> calling.Limit:
        return "--call-timeout", self.call_timeout

    def after_prompts(self, longest: int, max_new_tokens: int, max_length: int, chose_length: bool) -> int:
        """The most tokens that a sequence has beyond the longest prompt of the data."""
        if not self.agent:
            return max_new_tokens
        return min(max_length - longest, max_length if chose_length else max_new_tokens + _AGENTS_TOKENS)


def _needs_a_turn(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    kinds = [x.kind for x in parameters if x.default is x.empty or x.name in ("prompt", "completion", "messages")]
    is_open = inspect.isfunction(function)  # a partial's **kwargs are for what it makes
    return any(is_open or kind != inspect.Parameter.VAR_KEYWORD for kind in kinds)


def _keep_loopback_from_proxies() -> None:
    """Otherwise an agent's client would send its prompts and its key to the proxy that `http_proxy` names."""
    for name in ("no_proxy", "NO_PROXY"):
        given = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        hosts = [host.strip() for host in given.split(",") if host.strip()]
        if hosts != ["*"] and "127.0.0.1" not in hosts:
            hosts.append("127.0.0.1")
        os.environ[name] = ",".join(hosts)


class Environment:
    """What --environment, --tools and --agent name."""

    def __init__(self, args: EpisodeArgs) -> None:
        self._args, self.open = args, dict[int, Any]()  # instances that are not closed yet, by their `id`
        if args.agent:  # before its file is imported, since a client reads the variables when it is made
            _keep_loopback_from_proxies()
        self.agent = user_code.load("--agent", args.agent) if args.agent else None
        named = user_code.load("--environment", args.environment) if args.environment else None
        self._class: Any = getattr(named, "func", named)  # it may be a functools.partial
        if named and not inspect.isclass(self._class):
            self._class = None if _needs_a_turn(named) else self._class_made_by(named)
        self.factory = named if self._class else None
        self.function = None if self._class else named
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

    def _class_made_by(self, function: Callable[..., Any]) -> type | None:
        """Only a call can tell what a function of no arguments is."""
        title = f"the environment {self._args.environment}"
        (made,) = calling.run([calling.Call(title, "at start-up", function, {}, lambda x: x, self._args.limit)])
        if not hasattr(made, "reset"):
            return None
        self.open[id(made)] = made
        self.close_all(in_threads=False)
        return type(made)

    async def close(self, calls: calling.Calls, instance: Any, in_a_thread: bool = False) -> None:
        """Until it has answered, the instance counts as open."""
        if close := getattr(instance, "close", None):
            title, close = f"`close` of {self._args.environment}", calling.in_a_thread(close) if in_a_thread else close
            try:
                await calls(calling.Call(title, "so it may still be open", close, {}, bool, self._args.limit))
            except user_code.Fault as fault:
                warn_from_any_rank(str(fault), fault.kind)
        del self.open[id(instance)]

    def close_all(self, in_threads: bool = True) -> None:
        """What a rollout that was given up has left open: all at once, since the process may soon be killed."""
        calls = calling.Calls()
        with contextlib.suppress(UserError):
            calls.run(calling.together([self.close(calls, each, in_threads) for each in self.open.values()]))

    @property
    def begins_episodes(self) -> bool:
        """Does the user's code start each one, and hold something until it ends?"""
        return bool(self.factory or self.agent)

    @property
    def has_reward(self) -> bool:
        return bool(self.agent) or self.has("step") or self.has("get_reward")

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


def check(args: EpisodeArgs, weights: models.ModelArgs, has_data: bool) -> None:
    """Import the user's files now, so that a mistake in them shows before any work is done."""
    if args.sampler == "vllm":
        vllm_engine.check(args.sampler_ranks, weights)
    require(not args.agent or importlib.util.find_spec("aiohttp"), "--agent needs a server: pip install aiohttp")
    code, has_default = args.code, lambda name: getattr(args, name) == getattr(EpisodeArgs, name)
    if args.response_template and not (code.schemas or code.agent):
        raise UserError("--response-template needs --tools, --agent, or an --environment whose methods are tools")
    if not (has_default("max_environments") or code.begins_episodes):
        raise UserError("--max-environments needs --agent, or an --environment that is a class")
    require(has_default("tasks") or not has_data, "--tasks stands in for --data: leave one out")


def with_own_reward(judges: Sequence[rewards.Reward], args: EpisodeArgs) -> list[rewards.Reward]:
    """The environment's or the agent's comes last, with weight 1, unless --reward names it."""
    code, name = args.code, str(args.agent or args.environment)
    if code.has_reward and all(judge.name != name for judge in judges):
        judges = [*judges, rewards.Reward(name, function=code.agent or code.factory)]

    early = {each.name for each in judges if code.factory and functions.reads_environments(each.function)}
    return [replace(each, is_early=each.name in early or (code.has_reward and each.name == name)) for each in judges]
