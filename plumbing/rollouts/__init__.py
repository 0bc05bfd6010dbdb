"""From prompts to scored episodes: sharing among ranks, playing each share, scoring it, and gathering all."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import common
from fastpath.decoding import Draws
from plumbing import data, launch, models, rewards, runs
from plumbing.console import say_once, warn
from plumbing.launch import user_code
from plumbing.models import probe, sampling
from plumbing.models.memory import MemoryArgs
from plumbing.rollouts import playing, turns
from plumbing.rollouts.environments import EpisodeArgs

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

    @property
    def is_equal(self) -> np.ndarray:
        """For a fork of release 992f7d2's grpo.py, which has no `equal_groups` of its own."""
        return np.array([np.ptp(scores or [0]) <= 1e-5 for scores in self.scores_by_group])


@dataclass(frozen=True)
class _Share:
    """One rank's episodes, as they are gathered."""

    responses: list[np.ndarray]
    sampled: list[np.ndarray]  # for each token: by the policy?
    lines: list[dict[str, Any]]
    played: playing.Played
    judged: rewards.Share
    places: int  # in all its decode steps
    seconds: float  # for all of it
    reward_seconds: float


def _line(transcript: turns.Transcript, has_environment: bool) -> dict[str, Any]:
    text = "\n\n".join(message["content"] for message in turns.as_read(transcript.messages))
    line = {"prompt": transcript.record["prompt"], "completion": text, "finished": transcript.finished}
    line["length"] = sum(transcript.sampled)
    return line | ({"turns": transcript.turns, "messages": transcript.messages} if has_environment else {})


def answer(line: Mapping[str, Any]) -> Any:
    """What rewards read of an episode: its text or, for a chat with an environment, its messages."""
    is_text = isinstance(line["prompt"], str) or "messages" not in line
    return line["completion"] if is_text else turns.as_read(line["messages"])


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
) -> Episodes:
    """Sample and score. Every rank passes all the rows.

    `uniforms`, [episodes, new_tokens], is all the randomness: a number for each place in an episode, whichever turn
    that falls in. With several rows for each prompt, it samples groups.
    """
    prompts, records = [dataset[row].prompt for row in rows], [dataset.record(row) for row in rows]
    device, (count, width), group_size = uniforms.device, uniforms.shape, len(uniforms) // len(prompts)
    stop_ids = models.stop_ids(policy.lm, tokenizer)
    probe.confirm_sampler(policy, memory.compile)
    writer = turns.Writer(tokenizer, stop_ids, episode.stop, keeps_special=bool(episode.stop or episode.environment))
    records, mine = [record for record in records for _ in range(group_size)], rewards.own_episodes(count)

    def own_share() -> _Share:
        started = time.perf_counter()
        transcripts = [turns.Transcript(prompts[i // group_size], records[i]) for i in mine]
        own_uniforms = uniforms[common.to_device(np.array(mine, int), device)]
        draws = Draws(own_uniforms, temperature, stop_ids, writer.has_ended if episode.stop else None)
        lengths, limits = np.array([len(each.prompt) for each in transcripts], int), np.full(len(mine), width)
        prefill_tokens = memory.micro_batch_tokens
        with sampling.sampler(policy, draws, lengths, limits, cache_gib, prefill_tokens, memory.compile) as sampler:
            played = playing.play(sampler, writer, transcripts, episode, width, step)
        responses = [np.array(transcript.ids, np.int32) for transcript in transcripts]
        sampled = [np.array(transcript.sampled) for transcript in transcripts]
        lines, ended = [_line(each, bool(episode.environment)) for each in transcripts], time.perf_counter()
        judged = rewards.call_functions(
            judges, records, list(map(answer, lines)), responses, step, episode.reward_timeout
        )
        now = time.perf_counter()
        return _Share(
            responses, sampled, lines, played, judged, sampler.steps * sampler.places, now - started, now - ended
        )

    metrics: runs.Metrics = {}
    with runs.phase("sample", metrics):
        shares = launch.on_every_rank(own_share, user_code.Failure)  # no rank waits for another before this
    responses = [response for share in shares for response in share.responses]
    sampled = [row for share in shares for row in share.sampled]
    lines = [line for share in shares for line in share.lines]
    for note in sorted(set().union(*(share.played.notes for share in shares))):
        say_once(note)
    with runs.phase("reward", metrics):
        judged, answers = [share.judged for share in shares], list(map(answer, lines))
        verdict = rewards.conclude(judges, judged, records, answers, step, memory.micro_batch_tokens, device)

    slowest = max(shares, key=lambda share: share.seconds)
    metrics["time/sample"] -= slowest.played.seconds_waited + slowest.reward_seconds
    metrics["time/reward"] += slowest.reward_seconds
    metrics["decode_occupancy"] = sum(line["length"] for line in lines) / sum(share.places for share in shares)
    metrics |= verdict.logged | {"unscored": 1 - float(verdict.scored.mean())}
    if episode.environment:
        metrics["time/environment"] = slowest.played.seconds_waited
        metrics["turns"] = float(np.mean([line["turns"] for line in lines]))
    if len(judges) > 1:
        means = verdict.by_reward.sum(1) / max(1, verdict.scored.sum())
        metrics |= {f"score/{number}": float(mean) for number, mean in enumerate(means, 1)}

    targets = [row & is_scored for row, is_scored in zip(sampled, verdict.scored)]
    groups = [slice(start, start + group_size) for start in range(0, count, group_size)]
    examples = [common.Example(p, tuple(responses[g]), tuple(targets[g])) for p, g in zip(prompts, groups)]
    mask = common.to_device(np.stack([np.pad(row, (0, width - len(row))) for row in targets]), device).float()
    finished = common.to_device(np.array([line["finished"] for line in lines]), device).float()
    completions, scores = [line["completion"] for line in lines], common.to_device(verdict.scores, device)
    lines = [line | scored for line, scored in zip(lines, verdict.lines)]
    measures = [
        np.pad(each, ((0, 0), (0, width - each.shape[1]))) for share in shares for each in share.played.measures
    ]
    logprobs, entropy = common.to_device(np.stack(measures, 1), device) * mask
    return Episodes(examples, completions, mask, logprobs, entropy, finished, scores, lines, metrics)


def replace_groups(episodes: Episodes, unwanted: np.ndarray, others: Episodes, wanted: np.ndarray) -> Episodes:
    """`unwanted` groups give way to the `wanted` ones of `others`, as far as those go. Times add up."""
    size, groups = len(episodes.lines) // len(episodes.examples), np.arange(len(episodes.examples))
    for place, pick in zip(np.flatnonzero(unwanted), np.flatnonzero(wanted)):
        groups[place] = len(groups) + pick
    rows = (groups[:, None] * size + np.arange(size)).ravel()

    def mixed(name: str) -> Any:
        ours, theirs = getattr(episodes, name), getattr(others, name)
        if isinstance(ours, Tensor):
            return torch.cat([ours, theirs])[common.to_device(rows, ours.device)]
        both = ours + theirs
        return [both[i] for i in (groups if name == "examples" else rows)]

    times = {name: x + others.metrics[name] for name, x in episodes.metrics.items() if name.startswith("time/")}
    extra = episodes.metrics.get("extra_groups", 0) + len(others.examples)
    fields = {name: mixed(name) for name in vars(episodes) if name != "metrics"}
    return Episodes(**fields, metrics=episodes.metrics | times | {"extra_groups": extra})


def check_sampler_gap(gap: Tensor | float, dtype: torch.dtype, temperature: float, step: int) -> None:
    """`gap` is the mean distance between the sampler's log-probs and training's, the same on every rank."""
    colder = max(1, 1 / temperature)  # logits are divided by the temperature, and their rounding with them
    value, explained = float(gap), colder * _ROUNDING_GAP[dtype]  # a host read
    found = f"step {step}: sampler_gap is {value:.2g} nats a token, where rounding explains up to {explained:.2g}"
    if value > colder * _FAR_GAP:
        raise user_code.Failure(
            f"{found}, so the episodes are not the policy's. Leave out --compile if it is set, or try --precision fp32"
        )
    if value > explained:
        warn(f"{found}, so the episodes are somewhat off-policy")


def count_scored(lines: Sequence[dict[str, Any]]) -> int:
    return sum(line.get("score", 0) is not None for line in lines)


def require_scores(lines: Sequence[dict[str, Any]], step: int) -> None:
    """A training step must have something to learn from."""
    if not count_scored(lines):
        raise rewards.nothing_scored(step, lines[0]["prompt"])
