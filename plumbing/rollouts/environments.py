"""Tools, environments and agents: the flags, and the user's code that they name."""

import contextlib
import functools
import importlib.util
import inspect
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers.utils import get_json_schema

from plumbing import models, rewards, sampling
from plumbing.chat.templates import ChatFormat
from plumbing.console import UserError, warn_from_any_rank
from plumbing.flags import Fraction, MayChange, PerRank, Place, Positive, Size, require
from plumbing.launch import calling, user_code
from plumbing.rewards import functions
from plumbing.rollouts.turns import TurnCodec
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
    """The most environments, or agents, that a rank has open. With agents, a run may not repeat exactly."""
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
        flags_for_turns = {"--max-turns": (self.max_turns or 1) > 1, "--max-turn-tokens": self.max_turn_tokens}
        for flag, is_set in flags_for_turns.items():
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
    def code(self) -> "EpisodeCode":
        return EpisodeCode(self)

    @property
    def call_limit(self) -> calling.Limit:
        """This is the time limit for a call of a tool, and for an agent between two requests."""
        return "--call-timeout", self.call_timeout

    @property
    def environment_limit(self) -> calling.Limit:
        """This is the time limit for a call of the environment's own."""
        if self.reward_timeout:
            return "--reward-timeout", self.reward_timeout
        return self.call_limit

    def codec(self, chat_format: ChatFormat, stop_ids: Sequence[int] = ()) -> TurnCodec:
        keeps_special = bool(self.stop or self.has_turns)
        return TurnCodec(chat_format, stop_ids, self.stop, keeps_special, self.response_template)

    def engine_config(self, weights: models.ModelArgs, max_length: int, compile: bool) -> sampling.EngineConfig:
        return sampling.EngineConfig(
            weights=weights,
            max_length=max_length,
            kind=self.sampler,
            cache_gib=self.cache_gib,
            compile=compile,
            vllm_ranks=self.sampler_ranks,
        )

    def tokens_after_prompt(self, longest_prompt: int, max_new_tokens: int, max_length: int, chose_length: bool) -> int:
        """Return the most tokens in a sequence beyond the longest prompt. `chose_length` says --max-length is set."""
        if not self.agent:
            return max_new_tokens
        room = max_length - longest_prompt
        return room if chose_length else min(room, max_new_tokens + _AGENTS_TOKENS)


def _answers_turns(function: Callable[..., Any]) -> bool:
    """Say whether the signature is that of a function that answers a turn, and not of one that makes environments."""
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD and not inspect.isfunction(function):
            continue  # A partial's **kwargs are for what it makes.
        if parameter.default is parameter.empty or parameter.name in ("prompt", "completion", "messages"):
            return True
    return False


def _keep_loopback_from_proxies() -> None:
    """Otherwise an agent's client would send its prompts and its key to the proxy that `http_proxy` names."""
    for name in ("no_proxy", "NO_PROXY"):
        given = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        hosts = [host.strip() for host in given.split(",") if host.strip()]
        if hosts != ["*"] and "127.0.0.1" not in hosts:
            hosts.append("127.0.0.1")
        os.environ[name] = ",".join(hosts)


class EpisodeCode:
    """This is the user's code that --environment, --tools and --agent name, imported and checked."""

    def __init__(self, args: EpisodeArgs) -> None:
        self._args = args
        self.open_environments: dict[int, object] = {}  # the instances that are not closed yet, by their `id`

        self.agent: Callable[..., Any] | None = None
        if args.agent:
            _keep_loopback_from_proxies()  # A client reads the variables when it is made, which may be on import.
            self.agent = user_code.load("--agent", args.agent)

        self.factory: Callable[..., Any] | None = None  # --environment, if it makes an instance for each episode
        self.function: Callable[..., Any] | None = None  # --environment, if it answers a turn
        self._class: type | None = None  # of what `factory` makes
        if args.environment:
            self._load_environment(args.environment)

        function_names = [spec.rpartition(":")[2] for spec in args.tools]
        self.tools = {name: user_code.load("--tools", spec) for name, spec in zip(function_names, args.tools)}
        methods = self._methods_that_are_tools()
        self.tool_names = [*function_names, *methods]
        if len(set(self.tool_names)) < len(self.tool_names):
            raise UserError(f"two of the tools have one name ({', '.join(self.tool_names)}): rename one")
        self.schemas = [_schema(name, tool) for name, tool in (self.tools | methods).items()]

    def _load_environment(self, spec: str) -> None:
        named = user_code.load("--environment", spec)
        unwrapped = getattr(named, "func", named)  # It may be a functools.partial.
        if inspect.isclass(unwrapped):
            self._class = unwrapped
        elif not _answers_turns(named):
            self._class = self._class_made_by(named)
        if self._class is None:
            self.function = named
            return
        self.factory = named
        if not self.has_method("reset"):
            raise UserError(f"--environment {spec}: the class needs a method `reset`")

    def _class_made_by(self, function: Callable[..., Any]) -> type | None:
        """Call a function of no arguments, since nothing else can tell whether it makes an environment."""
        title = f"the environment {self._args.environment}"
        call = calling.Call(title, "at start-up", function, {}, lambda made: made, self._args.environment_limit)
        (made,) = calling.run([call])
        if not hasattr(made, "reset"):
            return None
        self.open_environments[id(made)] = made
        self.close_all(in_threads=False)
        return type(made)

    def _methods_that_are_tools(self) -> dict[str, Callable[..., Any]]:
        """As in TRL, the public methods of an environment with no `step` are its tools."""
        if not self.factory or self.has_method("step"):
            return {}
        members = inspect.getmembers(self._class, inspect.isfunction)
        return {name: method for name, method in members if not (name.startswith("_") or name in _NOT_TOOLS)}

    async def close(self, calls: calling.Calls, environment: object, in_a_thread: bool = False) -> None:
        """Call the environment's `close`, if it has one. It counts as open until that has answered."""
        close = getattr(environment, "close", None)
        if close:
            if in_a_thread:
                close = calling.in_a_thread(close)
            title = f"`close` of {self._args.environment}"
            call = calling.Call(title, "so it may still be open", close, {}, bool, self._args.environment_limit)
            try:
                await calls(call)
            except user_code.Fault as fault:
                warn_from_any_rank(str(fault), fault.kind)
        del self.open_environments[id(environment)]

    def close_all(self, in_threads: bool = True) -> None:
        """Close what a rollout that was given up has left open, all at once, since the process may soon be killed."""
        calls = calling.Calls()
        closings = [self.close(calls, environment, in_threads) for environment in self.open_environments.values()]
        with contextlib.suppress(UserError):
            calls.run(calling.together(closings))

    @property
    def begins_episodes(self) -> bool:
        """The user's code starts each episode, and holds something until it ends."""
        return bool(self.factory or self.agent)

    @property
    def has_reward(self) -> bool:
        return bool(self.agent) or self.has_method("step") or self.has_method("get_reward")

    def has_method(self, name: str) -> bool:
        """Say whether the environment is a class with this method."""
        return self.factory is not None and callable(getattr(self._class, name, None))


def _schema(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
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
    code = args.code
    if args.response_template and not (code.schemas or code.agent):
        raise UserError("--response-template needs --tools, --agent, or an --environment whose methods are tools")
    if args.max_environments != EpisodeArgs.max_environments and not code.begins_episodes:
        raise UserError("--max-environments needs --agent, or an --environment that is a class")
    if args.tasks != EpisodeArgs.tasks and has_data:
        raise UserError("--tasks stands in for --data: leave one out")


def with_own_reward(named_rewards: Sequence[rewards.Reward], args: EpisodeArgs) -> list[rewards.Reward]:
    """Add the environment's or the agent's own reward last, unless --reward names it, and mark the per-episode ones."""
    code = args.code
    own_name = str(args.agent or args.environment)
    all_rewards = list(named_rewards)
    if code.has_reward and all(reward.name != own_name for reward in named_rewards):
        all_rewards.append(rewards.Reward(own_name, function=code.agent or code.factory))

    def is_per_episode(reward: rewards.Reward) -> bool:
        if code.has_reward and reward.name == own_name:
            return True
        return code.factory is not None and functions.reads_environments(reward.function)

    return [replace(reward, is_per_episode=is_per_episode(reward)) for reward in all_rewards]
