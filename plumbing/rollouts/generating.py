"""From prompts to scored episodes: sharing among ranks, playing each share, scoring it, and gathering all."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import common
from fastpath.decoding import Draws
from plumbing import data, launch, models, rewards, runs
from plumbing.console import UserError, say, say_once
from plumbing.data.columns import template_options
from plumbing.launch import user_code
from plumbing.models import probe, sampling
from plumbing.rollouts import environments, playing, turns, vllm_sampler
from plumbing.rollouts.environments import Environment, EpisodeArgs
from plumbing.rollouts.episode import Episode, Setting
from plumbing.rollouts.rollout import Rollout, Trajectory
from plumbing.rollouts.uniforms import Uniforms


@dataclass(frozen=True)
class _Tokens:
    """One episode's, as they are gathered."""

    prompt_length: int  # with an observation, the prompt's last few tokens are in `ids`
    ids: np.ndarray
    sampled: np.ndarray  # for each token: by the policy?
    measures: np.ndarray  # [4, tokens that were drawn] place, turn, log-prob and entropy
    turn_rewards: dict[int, float]  # by the number of tokens so far


@dataclass(frozen=True)
class _Share:
    """One rank's episodes."""

    tokens: list[_Tokens]
    lines: list[dict[str, Any]]
    notes: set[str]
    judged: rewards.Share
    places: int  # in all its decode steps
    seconds: float  # for all of it
    environment_seconds: float
    reward_seconds: float


def _writer(tokenizer: Any, stop_ids: Sequence[int], args: EpisodeArgs) -> turns.Writer:
    keeps_special = bool(args.stop or args.has_turns)
    return turns.Writer(tokenizer, stop_ids, args.stop, keeps_special, args.max_turn_tokens, args.response_template)


def _seeds(uniforms: Uniforms, episodes: Sequence[int]) -> list[int]:
    """Each follows from the seed, the step and the episode's number, as its uniforms do."""
    return [zlib.crc32(uniforms[episode, :4].tobytes()) for episode in episodes]


def additions(args: EpisodeArgs, tokenizer: Any, max_new_tokens: int) -> data.Additions:
    """What the environment adds to the prompts, for `data.load`. Calls that cannot be read are refused."""
    environment, writer = Environment(args), _writer(tokenizer, (), args)
    if environment.schemas:
        say(f"tools: {', '.join(environment.tool_names)}. Calls are read as: {writer.parser.name}")

    def show_observation(prompts: data.Dataset) -> None:
        setting = Setting(args, environment, writer, [], max_new_tokens, None)
        first = Episode(setting, turns.Transcript(prompts[0].prompt, prompts.record(0)), seed=0)
        with playing.closing([first], setting):
            playing.run_alone(first.open(), args.reward_timeout)
        counted = f"{len(first.transcript.ids)} of its tokens count towards --max-new-tokens"
        say(f"\n--- row 1 after `reset`: {counted}\n{tokenizer.decode(first.transcript.context.tolist())}")

    return data.Additions(environment.schemas, show_observation if environment.factory else None)


@torch.no_grad()
def generate(
    policy: common.Policy,
    tokenizer: Any,
    judges: Sequence[rewards.Reward],
    dataset: data.Dataset,
    rows: np.ndarray,
    uniforms: Uniforms,
    temperature: float,
    step: int | None,
    episode: EpisodeArgs,
    compile: bool = False,
    judges_to_come: Sequence[rewards.Reward] | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Rollout:
    """Sample and score. Every rank passes all the rows.

    `uniforms`, [episodes, new_tokens], is all the randomness: a number for each place in an episode, whichever turn
    that falls in. With several rows for each prompt, it samples groups. Of `judges_to_come`, only those that need an
    open environment are called, and what they give stays in each line's `_early`, for `rewards.judge`. Nothing may
    train on what `top_k` or `top_p` gives.
    """
    prompts, records = [dataset[row].prompt for row in rows], [dataset.record(row) for row in rows]
    count, width, group_size = len(uniforms), uniforms.width, len(uniforms) // len(prompts)
    environment, writer = Environment(episode), _writer(tokenizer, models.stop_ids(policy.lm, tokenizer), episode)
    if environment.schemas and "tools" not in template_options(records[0]):
        raise UserError("the prompts lack the tools: this script must read them with `sampler.load_prompts`")
    if not (uses_vllm := episode.sampler == "vllm"):
        probe.confirm_sampler(policy, compile)
    judges = environments.with_own_reward(judges, episode) if judges_to_come is None else judges
    setting = Setting(episode, environment, writer, judges_to_come or judges, width, step)
    records, mine = [record for record in records for _ in range(group_size)], rewards.own_episodes(count)

    def own_share() -> _Share:
        started, own_uniforms = time.perf_counter(), uniforms.of(mine)
        seeds = _seeds(uniforms, mine) if uses_vllm else []
        firsts = [i - i % group_size for i in mine]  # a group shares its task
        tasks = _seeds(uniforms, firsts) if environment.factory or environment.schemas else [0] * len(mine)
        transcripts = [turns.Transcript(prompts[i // group_size], records[i]) for i in mine]
        own = [Episode(setting, transcript, seed) for transcript, seed in zip(transcripts, tasks)]
        has_ended = writer.has_ended if episode.stop else None
        draws = Draws(own_uniforms, temperature, writer.stop_ids, has_ended, episode.max_turn_tokens, top_k, top_p)
        lengths, limits = np.array([len(each.prompt) for each in transcripts], int), np.full(len(mine), width)
        with (
            vllm_sampler.sampler(policy, draws, seeds, prompts[0], episode.sampler_ranks, episode.cache_gib)
            if uses_vllm
            else sampling.sampler(policy, draws, lengths, limits, episode.cache_gib, policy.micro_batch_tokens, compile)
        ) as sampler:
            played = playing.play(sampler, own, setting)
        lines, early, ended = [each.line() for each in own], [each.early for each in own], time.perf_counter()
        for i, transcript in zip(mine, transcripts):
            records[i] = transcript.record
        responses = [np.array(transcript.ids, np.int32) for transcript in transcripts]
        answers = list(map(turns.answer, lines))
        judged = rewards.call_functions(judges, records, answers, responses, step, episode.reward_timeout, early)
        if judges_to_come:
            lines = [line | {"_early": scores} if scores else line for line, scores in zip(lines, early)]
        tokens = [
            _Tokens(
                len(each.transcript.prompt), ids, np.array(each.transcript.sampled), np.hstack(drawn), each.turn_rewards
            )
            for each, ids, drawn in zip(own, responses, played.measures)
        ]
        places, now = sampler.steps * sampler.places, time.perf_counter()
        return _Share(tokens, lines, setting.notes, judged, places, now - started, played.seconds_waited, now - ended)

    metrics: runs.Metrics = {}
    with runs.phase("sample", metrics):
        shares = launch.on_every_rank(own_share, user_code.Failure)  # no rank waits for another before this
    tokens = [each for share in shares for each in share.tokens]
    lines = [line for share in shares for line in share.lines]
    for note in sorted(set().union(*(share.notes for share in shares))):
        say_once(note)
    with runs.phase("reward", metrics):
        judged, answers = [share.judged for share in shares], list(map(turns.answer, lines))
        records = [record | {"prompt": line["prompt"]} for record, line in zip(records, lines)]  # with any observation
        verdict = rewards.conclude(judges, judged, records, answers, step)

    metrics |= _times(metrics, shares, episode.has_turns) | _means(lines, verdict)
    metrics["decode_occupancy"] = sum(line["length"] for line in lines) / sum(share.places for share in shares)
    lines = [line | scored for line, scored in zip(lines, verdict.lines)]
    trajectories = [_trajectory(prompts[i // group_size], *each) for i, each in enumerate(zip(tokens, lines))]
    rollout = Rollout(trajectories, group_size, temperature, policy.device, metrics | _of_scored(trajectories))
    rollout.metrics["tokens"] = sum(example.num_tokens for example in rollout.examples)
    return rollout


def _times(phases: runs.Metrics, shares: Sequence[_Share], has_turns: bool) -> runs.Metrics:
    """The slowest rank's environment and reward functions ran within the phase of sampling."""
    slowest = max(shares, key=lambda share: share.seconds)
    times = {
        "time/sample": phases["time/sample"] - slowest.environment_seconds - slowest.reward_seconds,
        "time/reward": phases["time/reward"] + slowest.reward_seconds,
    }
    return times | ({"time/environment": slowest.environment_seconds} if has_turns else {})


def _means(lines: Sequence[dict[str, Any]], verdict: rewards.Verdict) -> runs.Metrics:
    means = verdict.logged | {"unscored": 1 - float(verdict.scored.mean())}
    counts = [name for name in ("turns", "tools/calls", "tools/errors") if name in lines[0]]
    means |= {name: float(np.mean([line[name] for line in lines])) for name in counts}
    if len(verdict.by_reward) > 1:
        by_reward = verdict.by_reward.sum(1) / max(1, verdict.scored.sum())
        means |= {f"score/{number}": float(mean) for number, mean in enumerate(by_reward, 1)}
    return {**means}


def _trajectory(prompt: np.ndarray, tokens: _Tokens, line: dict[str, Any]) -> Trajectory:
    targets = tokens.sampled & (line.get("score", 0) is not None)
    places, *measures = tokens.measures[:, targets[tokens.measures[0].astype(int)]]
    turn_rewards = np.zeros(len(places))
    for end, reward in tokens.turn_rewards.items():
        turn_rewards[np.flatnonzero(places < end)[-1:]] += reward
    sequence = common.Example(prompt[: tokens.prompt_length], (tokens.ids,), (targets,))
    return Trajectory((sequence,), np.array([*measures, turn_rewards], np.float32), line)


def _of_scored(trajectories: Sequence[Trajectory]) -> runs.Metrics:
    scored = [each for each in trajectories if each.measures.size]
    facts = [(each.score, each.measures.shape[1], each.line["finished"], each.measures[2].sum()) for each in scored]
    score, length, eos_rate, entropy = np.mean(facts or [(0, 0, 0, 0)], axis=0).tolist()
    return {"score": score, "entropy": entropy / (length or 1), "length": length, "eos_rate": eos_rate}


def require_room(lines: Sequence[dict[str, Any]], max_new_tokens: int, episode: EpisodeArgs) -> None:
    """For the first rollout under a default --max-new-tokens. If most are cut, the scores measure brevity."""
    cut = sum(not line["finished"] and line.get("turns", 0) != episode.max_turns for line in lines)
    if 2 * cut > len(lines):
        raise UserError(
            f"{cut} of the first {len(lines)} responses were cut at the default of {max_new_tokens} tokens: "
            "set --max-new-tokens, higher to let them end, or to any number if they are meant to be cut"
        )
