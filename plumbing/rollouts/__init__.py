"""From prompts to scored episodes: sharing among ranks, playing each share, scoring it, and gathering all."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import common
from fastpath.decoding import Draws
from plumbing import data, disk, launch, models, rewards, runs
from plumbing.console import UserError, say, say_once, warn
from plumbing.data import layouts
from plumbing.launch import user_code
from plumbing.models import probe, sampling
from plumbing.models.memory import MemoryArgs
from plumbing.rollouts import environments, playing, turns, vllm_sampler
from plumbing.rollouts.environments import Environment, EpisodeArgs
from plumbing.rollouts.episode import Episode, Setting

_ROUNDING_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # nats a token, at a temperature of 1
_FAR_GAP = 0.5


@dataclass(frozen=True)
class Episodes:
    """The same on every rank. A prompt's episodes are neighbours. One that no reward could score has no targets."""

    examples: list[common.Example]  # each a prompt and its responses, which keep their stop id
    completions: list[str]
    mask: Tensor  # [episodes, new_tokens], as are the next two: 1 at sampled tokens, 0 at an environment's
    logprobs: Tensor  # the sampler's own. Training's forward pass differs from them by rounding.
    entropy: Tensor
    finished: Tensor  # [episodes] 1 if it ended by itself, and not for lack of room
    scores: Tensor  # [episodes] the rewards' weighted sum
    lines: list[dict[str, Any]]  # each episode on the host, as samples.jsonl has it
    metrics: runs.Metrics  # time/..., decode_occupancy, turns, unscored, score/N, and `log_metric`'s reward/NAME
    turn_rewards: Tensor | float = 0.0  # the part of `scores` that an environment's `step` gave, at each turn's end

    @property
    def scored(self) -> Tensor:
        """[episodes] 1 where some reward gave a score. The others have an empty mask."""
        return self.mask.any(1).float()

    def mean(self, values: Tensor) -> Tensor:
        """Of a number for each episode, over those that were scored."""
        return common.masked_mean(values, self.scored)

    @property
    def scores_by_group(self) -> list[list[float]]:
        """On the host, without the episodes that have no score."""
        size = len(self.lines) // len(self.examples)
        groups = [self.lines[start : start + size] for start in range(0, len(self.lines), size)]
        return [[line["score"] for line in group if line.get("score") is not None] for group in groups]


@dataclass(frozen=True)
class _Tokens:
    """One episode's, as they are gathered."""

    prompt_length: int  # with an observation, the prompt's last few tokens are in `ids`
    ids: np.ndarray
    sampled: np.ndarray  # for each token: by the policy?
    measures: np.ndarray  # [2, tokens] log-probs and entropies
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


def _seeds(uniforms: Tensor) -> list[int]:
    """One for each episode, which follows from the seed, the step and its number, as its uniforms do."""
    return [zlib.crc32(row.tobytes()) for row in uniforms[:, :4].cpu().numpy()]  # a host read


def additions(args: EpisodeArgs, tokenizer: Any, max_new_tokens: int) -> data.Additions:
    """What the environment adds to the prompts, for `data.load_prompts`. Calls that cannot be read are refused."""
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
    uniforms: Tensor,
    temperature: float,
    step: int | None,
    memory: MemoryArgs,
    cache_gib: float | None,
    episode: EpisodeArgs,
    judges_to_come: Sequence[rewards.Reward] | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Episodes:
    """Sample and score. Every rank passes all the rows.

    `uniforms`, [episodes, new_tokens], is all the randomness: a number for each place in an episode, whichever turn
    that falls in. With several rows for each prompt, it samples groups. Of `judges_to_come`, only those that need an
    open environment are called, and what they give stays in each line's `_early`, for `rewards.judge`. Nothing may
    train on what `top_k` or `top_p` gives.
    """
    prompts, records = [dataset[row].prompt for row in rows], [dataset.record(row) for row in rows]
    device, (count, width), group_size = uniforms.device, uniforms.shape, len(uniforms) // len(prompts)
    environment, writer = Environment(episode), _writer(tokenizer, models.stop_ids(policy.lm, tokenizer), episode)
    if environment.schemas and "tools" not in layouts.template_options(records[0]):
        raise UserError("the prompts lack the tools: this script must give `rollouts.additions` to `data.load_prompts`")
    if not (uses_vllm := episode.sampler == "vllm"):
        probe.confirm_sampler(policy, memory.compile)
    judges = environments.with_own_reward(judges, episode) if judges_to_come is None else judges
    setting = Setting(episode, environment, writer, judges_to_come or judges, width, step)
    records, mine = [record for record in records for _ in range(group_size)], rewards.own_episodes(count)

    def own_share() -> _Share:
        started, own_uniforms = time.perf_counter(), uniforms[common.to_device(np.array(mine, int), device)]
        every = _seeds(uniforms) if environment.factory or environment.schemas or uses_vllm else [0] * count
        seeds, tasks = [every[i] for i in mine], [every[i - i % group_size] for i in mine]  # a group shares its task
        transcripts = [turns.Transcript(prompts[i // group_size], records[i]) for i in mine]
        own = [Episode(setting, transcript, seed) for transcript, seed in zip(transcripts, tasks)]
        has_ended = writer.has_ended if episode.stop else None
        draws = Draws(own_uniforms, temperature, writer.stop_ids, has_ended, episode.max_turn_tokens, top_k, top_p)
        lengths, limits = np.array([len(each.prompt) for each in transcripts], int), np.full(len(mine), width)
        with (
            vllm_sampler.sampler(policy, draws, seeds, prompts[0], episode.sampler_ranks, cache_gib)
            if uses_vllm
            else sampling.sampler(policy, draws, lengths, limits, cache_gib, memory.micro_batch_tokens, memory.compile)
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
            _Tokens(len(each.transcript.prompt), ids, np.array(each.transcript.sampled), measures, each.turn_rewards)
            for each, ids, measures in zip(own, responses, played.measures)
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
        verdict = rewards.conclude(judges, judged, records, answers, step, memory.micro_batch_tokens, device)

    metrics |= _times(metrics, shares, episode.has_turns) | _means(lines, verdict)
    metrics["decode_occupancy"] = sum(line["length"] for line in lines) / sum(share.places for share in shares)
    lines = [line | scored for line, scored in zip(lines, verdict.lines)]
    return _on_device(prompts, tokens, lines, verdict, metrics, width, device)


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


def _on_device(
    prompts: Sequence[np.ndarray],
    tokens: Sequence[_Tokens],
    lines: list[dict[str, Any]],
    verdict: rewards.Verdict,
    metrics: runs.Metrics,
    width: int,
    device: torch.device,
) -> Episodes:
    targets = [each.sampled & is_scored for each, is_scored in zip(tokens, verdict.scored)]
    size, examples = len(tokens) // len(prompts), []
    for prompt, start in zip(prompts, range(0, len(tokens), size)):
        responses = tuple(each.ids for each in tokens[start : start + size])
        shared = prompt[: tokens[start].prompt_length]
        examples.append(common.Example(shared, responses, tuple(targets[start : start + size])))
    per_token = np.zeros((4, len(tokens), width), np.float32)
    for number, (each, row) in enumerate(zip(tokens, targets)):
        per_token[0, number, : len(row)], per_token[1:3, number, : len(row)] = row, each.measures * row
        for end, reward in each.turn_rewards.items():
            per_token[3, number, np.flatnonzero(row[:end])[-1:]] += reward
    mask, logprobs, entropy, turn_rewards = common.to_device(per_token, device)
    finished = common.to_device(np.array([line["finished"] for line in lines]), device).float()
    completions, scores = [line["completion"] for line in lines], common.to_device(verdict.scores, device)
    return Episodes(examples, completions, mask, logprobs, entropy, finished, scores, lines, metrics, turn_rewards)


def replace_groups(episodes: Episodes, unwanted: np.ndarray, others: Episodes, wanted: np.ndarray) -> Episodes:
    """`unwanted` groups give way to the `wanted` ones of `others`, as far as those go. Times add up."""
    size, groups = len(episodes.lines) // len(episodes.examples), np.arange(len(episodes.examples))
    for place, pick in zip(np.flatnonzero(unwanted), np.flatnonzero(wanted)):
        groups[place] = len(groups) + pick
    rows = (groups[:, None] * size + np.arange(size)).ravel()

    def mixed(name: str) -> Any:
        ours, theirs = getattr(episodes, name), getattr(others, name)
        if isinstance(ours, float):
            return ours
        if isinstance(ours, Tensor):
            return torch.cat([ours, theirs])[common.to_device(rows, ours.device)]
        both = ours + theirs
        return [both[i] for i in (groups if name == "examples" else rows)]

    times = {name: x + others.metrics[name] for name, x in episodes.metrics.items() if name.startswith("time/")}
    extra = episodes.metrics.get("extra_groups", 0) + len(others.examples)
    fields = {name: mixed(name) for name in vars(episodes) if name != "metrics"}
    return Episodes(**fields, metrics=episodes.metrics | times | {"extra_groups": extra})


def save(out: Path, step: int, lines: Sequence[dict[str, Any]], mask: Tensor, **numbers: Tensor) -> None:
    """Write rollouts/step-N.jsonl. A tensor has a number for each episode, or for each token: those in `mask` stay."""

    def write() -> None:
        rows, is_target = [{"step": step} | line for line in lines], mask.cpu().bool()
        for name, tensor in numbers.items():
            for row, values, targets in zip(rows, tensor.cpu(), is_target, strict=True):
                row[name] = (values[targets] if values.dim() else values).tolist()
        (out / "rollouts").mkdir(exist_ok=True)
        disk.replace(out / "rollouts" / f"step-{step}.jsonl", disk.as_lines(rows))

    launch.on_rank_zero(write)


def check_sampler_gap(gap: Tensor | float, dtype: torch.dtype, temperature: float, step: int) -> None:
    """`gap` is the mean distance between the sampler's log-probs and training's, the same on every rank."""
    colder = max(1, 1 / temperature)  # logits are divided by the temperature, and their rounding with them
    value, explained = float(gap), colder * _ROUNDING_GAP[dtype]  # a host read
    found = f"step {step}: sampler_gap is {value:.2g} nats a token, where rounding explains up to {explained:.2g}"
    if value > colder * _FAR_GAP:
        raise user_code.Failure(
            f"{found}, so the episodes are not the policy's. Leave out --compile and --sampler, or try --precision fp32"
        )
    if value > explained:
        warn(f"{found}, so the episodes are somewhat off-policy")


def require_room(lines: Sequence[dict[str, Any]], max_new_tokens: int, episode: EpisodeArgs) -> None:
    """For the first rollout under a default --max-new-tokens. If most are cut, the scores measure brevity."""
    cut = sum(not line["finished"] and line.get("turns", 0) != episode.max_turns for line in lines)
    if 2 * cut > len(lines):
        raise UserError(
            f"{cut} of the first {len(lines)} responses were cut at the default of {max_new_tokens} tokens: "
            "set --max-new-tokens, higher to let them end, or to any number if they are meant to be cut"
        )


def count_scored(lines: Sequence[dict[str, Any]]) -> int:
    return sum(line.get("score", 0) is not None for line in lines)


def require_scores(lines: Sequence[dict[str, Any]], step: int) -> None:
    """A training step must have something to learn from."""
    if not count_scored(lines):
        raise rewards.nothing_scored(step, lines[0]["prompt"])
