"""From prompts to scored episodes: sharing among ranks, playing each share, scoring it, and gathering all."""

import contextlib
import functools
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import common
from plumbing import data, launch, models, rewards, runs, sampling
from plumbing.console import UserError, say, say_once
from plumbing.data.columns import template_options
from plumbing.launch import calling, ending, user_code
from plumbing.rewards import functions
from plumbing.rollouts import environments, processes, turns
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.rollouts.episode import Episode, Setting
from plumbing.rollouts.failures import FailureLimit
from plumbing.rollouts.playing import Desk
from plumbing.rollouts.rollout import Rollout, Trajectory
from plumbing.sampling import Uniforms

_LONG_WAIT = 10.0  # seconds
_ENOUGH_CALLS = 10  # of a tool in a step, to tell that it is broken


@dataclass(frozen=True)
class Method:
    """How a script samples, whatever the prompts."""

    episode: EpisodeArgs
    weights: models.ModelArgs  # those that the policy was loaded with
    max_length: int  # of a sequence
    temperature: float
    compile: bool = False
    top_k: int | None = None  # nothing may train on what this gives, or the next
    top_p: float | None = None
    scores_later: bool = False  # call only the early rewards, and keep what they give in each line's `_early`
    needs_scores: bool = True  # warn of episodes that have none
    failures_among: int | None = None  # the episodes that --max-failed is a share of, if not just the rollout's
    failed_before: int = 0  # how many of those have failed already
    batch_size: int = 1  # for vLLM, which is sized once: the most episodes in a rollout,
    bytes_to_come: int = 0  # and what is free now and will not be

    @property
    def engine(self) -> sampling.EngineConfig:
        return sampling.EngineConfig(
            weights=self.weights,
            max_length=self.max_length,
            kind=self.episode.sampler,
            cache_gib=self.episode.cache_gib,
            compile=self.compile,
            vllm_ranks=self.episode.sampler_ranks,
            batch_size=self.batch_size,
            reserved_bytes=self.bytes_to_come,
        )


@dataclass(frozen=True)
class _Share:
    """One rank's episodes."""

    trajectories: list[Trajectory]
    results: list[functions.Results]
    notes: dict[str, str]
    outcomes: Counter[tuple[str, str]]
    places: int  # in all its decode steps
    seconds: dict[str, float]


def writer_for(tokenizer: Any, stop_ids: Sequence[int], args: EpisodeArgs) -> turns.Writer:
    return turns.Writer(tokenizer, stop_ids, args.stop, bool(args.stop or args.has_turns), args.response_template)


def additions(args: EpisodeArgs, tokenizer: Any, max_new_tokens: int) -> data.Additions:
    """What the user's code adds to the prompts, for `data.load`. Calls that cannot be read are refused."""
    code, writer = args.code, writer_for(tokenizer, (), args)
    if code.schemas:
        say(f"tools: {', '.join(code.tool_names)}. Calls are read as: {writer.parser.name}")

    def show_start(prompts: data.Dataset) -> None:
        if code.agent:
            return say(f"\n--- row 1, of which the agent gets what it names\n{prompts.record(0)}")
        setting = Setting(args, writer, [], max_new_tokens, None, calling.Calls())
        first = Episode(
            setting,
            turns.Transcript(prompts[0].prompt, prompts.record(0)),
            Uniforms([], 0),
            seed=0,
        )
        try:
            setting.calls.run(first.open())
        finally:
            code.close_all(in_threads=False)
        counted = f"{len(first.transcript.ids)} of its tokens count towards --max-new-tokens"
        say(f"\n--- row 1 after `reset`: {counted}\n{tokenizer.decode(first.transcript.context.tolist())}")

    if code.begins_episodes:
        return data.Additions(code.schemas, show_start, args.tasks, bool(code.agent))
    return data.Additions(code.schemas)


def _episodes_at_once(setting: Setting, count: int) -> int:
    if not setting.args.code.begins_episodes:
        return count
    wanted = min(setting.args.max_environments, count)
    at_once = processes.make_room_for_episodes(wanted)
    if at_once < count:
        limit = "the limit on open files, `ulimit -Hn`," if at_once < wanted else "--max-environments"
        setting.note(f"{limit} lets a rank play {at_once} episodes at once; more would sample faster")
    return at_once


def _play(
    policy: common.Policy,
    setting: Setting,
    draws: sampling.SamplingConfig,
    starts: Sequence[tuple],
    any_prompt: np.ndarray,
    method: Method,
) -> tuple[list[Episode], int, float]:
    """This rank's episodes, from each one's transcript, uniforms and seed; the sampler's places; and its seconds."""
    args, calls = setting.args, setting.calls
    kind: Any = Episode
    server: Any = contextlib.nullcontext()
    lengths = np.array([len(transcript.prompt) for transcript, *_ in starts], int)
    limits = np.full_like(lengths, setting.limit)
    if args.agent:
        from plumbing.rollouts import agent, endpoint  # which import aiohttp

        door = endpoint.Endpoint()
        kind = functools.partial(agent.AgentEpisode, door, method.max_length, draws.temperature)
        server, limits = door.serving(), method.max_length - lengths
    episodes = [kind(setting, *start) for start in starts]
    at_once = _episodes_at_once(setting, len(starts))

    async def play() -> None:
        async with server:
            await desk.play([episode.play for episode in episodes], at_once)

    with sampling.open_engine(policy, method.engine, draws, sampling.Workload(lengths, limits), any_prompt) as sampler:
        desk = Desk(sampler, calls)
        calls.run(play())
    return episodes, sampler.steps * sampler.batch_size, desk.seconds_waited


def _trajectory(episode: Episode) -> Trajectory:
    parts = [each for each in episode.sequences if each.measures] or [episode.transcript]
    sequences, measures, openings = [], [], []
    for each in parts:
        sampled, drawn = np.array(each.sampled, bool), np.hstack([np.zeros((4, 0)), *each.measures])
        sequences.append(common.Example(each.prompt, (np.array(each.ids, np.int32),), (sampled,)))
        openings.append((each.record["prompt"], template_options(each.record), int(drawn[0, :1].sum())))
        measures.append(drawn[1:, sampled[drawn[0].astype(int)]])
    turn, *others = np.hstack(measures)
    turn_rewards = np.zeros(len(turn))
    for number, reward in episode.turn_rewards.items():
        turn_rewards[np.flatnonzero(turn <= number)[-1:]] += reward
    return Trajectory(
        tuple(sequences),
        np.array([turn, *others, turn_rewards], np.float32),
        episode.line(),
        episode.is_out_of_room,
        openings,
    )


@torch.no_grad()
def generate(
    policy: common.Policy,
    tokenizer: Any,
    judges: Sequence[rewards.Reward],
    dataset: data.Dataset,
    rows: np.ndarray,
    uniforms: Uniforms,
    method: Method,
    step: int | None = None,
) -> Rollout:
    """Sample and score. Every rank passes all the rows. After a failure, save and then call `episode.code.close_all`.

    `uniforms`, [episodes, new_tokens], is all the randomness: a number for each place in an episode, whichever turn
    that falls in. With several rows for each prompt, it samples groups.
    """
    prompts, records = [dataset[row].prompt for row in rows], [dataset.record(row) for row in rows]
    episode, temperature, scores_later = method.episode, method.temperature, method.scores_later
    count, size, code = len(uniforms), len(uniforms) // len(prompts), episode.code
    if code.schemas and "tools" not in template_options(records[0]):
        raise UserError("the prompts lack the tools: this script must read them with `sampler.load_prompts`")
    sampling.check_engine(policy, method.engine)
    writer = writer_for(tokenizer, models.stop_ids(policy.lm, tokenizer), episode)
    judges = environments.with_own_reward(judges, episode)
    failure_limit = None
    if episode.has_turns:
        failure_limit = FailureLimit(episode.max_failed, method.failures_among or count, method.failed_before)
    calls = calling.Calls(gives_up=code.begins_episodes)
    setting = Setting(episode, writer, judges, uniforms.width, step, calls, failure_limit)
    draws = sampling.SamplingConfig(temperature, writer.stop_ids, method.top_k, method.top_p)

    def start(number: int) -> tuple[turns.Transcript, Uniforms, int]:
        seed = (
            zlib.crc32(uniforms.first(number - number % size, 4).tobytes()) if episode.has_turns else 0
        )  # the group's
        return turns.Transcript(prompts[number // size], records[number // size]), uniforms.of([number]), seed

    def own_share() -> _Share:
        starts, started = list(map(start, rewards.own_episodes(judges, count, size))), time.perf_counter()
        with ending.signals_deferred(saves=False) if code.begins_episodes else contextlib.nullcontext():
            own, places, waited = _play(policy, setting, draws, starts, prompts[0], method)
        played, answers = time.perf_counter(), [each.answer() for each in own]
        if waited > max(_LONG_WAIT, (played - started) / 2) and not setting.calls.met_a_coroutine:
            setting.note(
                "a plain function holds up sampling while it runs. An `async` one would not: see docs/agents.md"
            )
        results = rewards.call_functions([] if scores_later else judges, answers, size, step, episode.reward_timeout)
        seconds = {"all": time.perf_counter() - started, "reward": time.perf_counter() - played, "environment": waited}
        return _Share(list(map(_trajectory, own)), results, setting.notes, setting.outcomes, places, seconds)

    metrics: runs.Metrics = {}
    with runs.phase("sample", metrics):
        shares = launch.on_every_rank(own_share, user_code.Failure)  # no rank waits for another before this
    played, results = ([x for share in shares for x in getattr(share, name)] for name in ("trajectories", "results"))
    for kind, note in (each for share in shares for each in share.notes.items()):
        say_once(note, kind)
    _require_working_tools(sum((share.outcomes for share in shares), Counter()))
    with runs.phase("reward", metrics):
        answers = [turns.for_rewards(records[i // size], x.line, (), results[i]) for i, x in enumerate(played)]
        if scores_later:
            played = [replace(x, line=x.line | {"_early": y}) for x, y in zip(played, results)]
            answers = [replace(x, results={}) for x in answers]
            judges = []
        verdict = rewards.conclude(judges, answers, step, size)
    if judges and method.needs_scores:
        rewards.warn_of_unscored(verdict, answers)

    terms = verdict.by_reward.T * [judge.weight for judge in judges]  # [episodes, rewards]
    terms[~verdict.scored] = 0
    trajectories = [
        replace(each, line=each.line | scores, reward_terms=own_terms.tolist())
        for each, scores, own_terms in zip(played, verdict.lines, terms)
    ]
    reward_means, num_judged = _means_of_each_reward(verdict)
    metrics |= _times(metrics, shares, episode.has_turns) | reward_means | _means(trajectories, episode.has_turns)
    places = sum(share.places for share in shares)
    metrics["decode_occupancy"] = sum(each.line["length"] for each in played) / max(places, 1)
    return Rollout(trajectories, size, temperature, policy.device, metrics, num_judged=num_judged).summed_up()


def _times(phases: runs.Metrics, shares: Sequence[_Share], has_turns: bool) -> runs.Metrics:
    """The slowest rank's environment and reward functions ran within the phase of sampling."""
    slowest = max((share.seconds for share in shares), key=lambda seconds: seconds["all"])
    times = {"time/environment": slowest["environment"]} if has_turns else {}
    sample = phases["time/sample"] - sum(times.values()) - slowest["reward"]
    return {"time/sample": sample, "time/reward": phases["time/reward"] + slowest["reward"], **times}


def _means(trajectories: Sequence[Trajectory], has_turns: bool) -> runs.Metrics:
    lines = [each.line for each in trajectories]
    means: runs.Metrics = {}
    if "score" in lines[0]:
        means["unscored"] = float(np.mean([each.is_unscored for each in trajectories]))
    if has_turns:
        means["failed"] = float(np.mean(["failure" in line for line in lines]))
    counts = [name for name in ("turns", "sequences", "tools/calls", "tools/errors") if name in lines[0]]
    return means | {name: float(np.mean([line[name] for line in lines])) for name in counts}


def _means_of_each_reward(verdict: rewards.Verdict) -> tuple[dict[str, float], dict[str, int]]:
    """Returns score/N and reward/NAME, each over the episodes that its reward judged, and how many those are."""
    means = dict(verdict.logged)
    counts = dict(verdict.logged_counts)
    if len(verdict.by_reward) > 1:
        for number, scores in enumerate(verdict.by_reward, 1):
            given = scores[~np.isnan(scores)]
            if len(given):
                means[f"score/{number}"] = float(given.mean())
                counts[f"score/{number}"] = len(given)
    return means, counts


def _require_working_tools(outcomes: Counter[tuple[str, str]]) -> None:
    for (tool, error), count in outcomes.items():
        calls = sum(times for (other, _), times in outcomes.items() if other == tool)
        if error and count >= max(_ENOUGH_CALLS, 0.9 * calls):
            raise user_code.Failure(
                f"{count} of {calls} calls of the tool {tool} failed alike, with {error[:300]!r}. "
                "Mend it or, if the model is meant to read that, let it return the text"
            )


def require_room(trajectories: Sequence[Trajectory], max_new_tokens: int) -> None:
    """For the first rollout under a default --max-new-tokens. If most are cut, the scores measure brevity."""
    cut = sum(each.is_out_of_room for each in trajectories)
    if 2 * cut > len(trajectories):
        raise UserError(
            f"{cut} of the first {len(trajectories)} responses were cut at the default of {max_new_tokens} tokens: "
            "set --max-new-tokens, higher to let them end, or to any number if they are meant to be cut"
        )
