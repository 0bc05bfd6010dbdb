"""From prompts to scored episodes: sharing among ranks, sampling turn by turn, gathering, decoding, rewards."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import common
from plumbing import data, models, rewards, runs
from plumbing.console import warn
from plumbing.launch import user_code
from plumbing.models import probe, sampling
from plumbing.models.memory import MemoryArgs
from plumbing.rollouts import environments, turns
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
    metrics: runs.Metrics  # time/..., turns, unscored, score/N, and reward/NAME for what `log_metric` was given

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


def _sample_turns(
    sample: Callable[..., tuple[Tensor, ...]], contexts: list[np.ndarray], uniforms: Tensor, used: np.ndarray
) -> Tensor:
    """Tokens, log-probs and entropies, [3, *uniforms.shape]. A row's turn starts at its column `used`."""
    device, width = uniforms.device, uniforms.shape[1]
    starts, columns = common.to_device(used[:, None], device), torch.arange(width, device=device)
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    draws = uniforms.gather(1, (columns + starts) % width)
    outputs = torch.zeros(3, *uniforms.shape, device=device)
    outputs[:, mine] = torch.stack(sample(contexts[mine], draws[mine], (width - used)[mine]))
    dist.all_reduce(outputs)  # each row was filled in by one rank, and fp32 holds any token id exactly
    return outputs.gather(2, ((columns - starts) % width).expand(3, -1, -1))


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
    transcripts = [turns.Transcript(*row) for row in zip(prompts, records) for _ in range(group_size)]

    def sample(contexts: list[np.ndarray], draws: Tensor, limits: Any) -> tuple[Tensor, ...]:
        return sampling.sample(
            policy,
            contexts,
            draws,
            temperature=temperature,
            stop_ids=stop_ids,
            cache_gib=cache_gib,
            prefill_tokens=memory.micro_batch_tokens,
            compile=memory.compile,
            limits=limits,
            has_ended=writer.has_ended if episode.stop else None,
        )

    seconds: collections.Counter[str] = collections.Counter()
    per_token, running = torch.zeros(2, count, width, device=device), list(range(count))
    while running:
        times: runs.Metrics = {}
        with runs.phase("sample", times):
            these, used = common.to_device(np.array(running), device), np.array([len(t.ids) for t in transcripts])
            outputs = _sample_turns(sample, [transcripts[i].context for i in running], uniforms[these], used[running])
            is_new = torch.arange(width, device=device) >= common.to_device(used[running, None], device)
            per_token[:, these] = outputs[1:].where(is_new, per_token[:, these])
            for i, tokens in zip(running, outputs[0].int().cpu().numpy()):  # a host read
                writer.add_turn(transcripts[i], tokens[used[i] :])
        with runs.phase("environment", times if episode.environment else None):
            waiting = [i for i in running if transcripts[i].finished]
            running = environments.reply(episode, writer, transcripts, waiting, width, step)
        seconds.update(times)

    metrics: runs.Metrics = dict(seconds)
    responses = [np.array(transcript.ids, np.int32) for transcript in transcripts]
    lines = [_line(transcript, bool(episode.environment)) for transcript in transcripts]
    with runs.phase("reward", metrics):
        verdict = rewards.judge(
            judges,
            records=[transcript.record for transcript in transcripts],
            completions=list(map(answer, lines)),
            completion_ids=responses,
            step=step,
            max_tokens=memory.micro_batch_tokens,
            device=device,
            timeout=episode.reward_timeout,
        )
    metrics |= verdict.logged | {"unscored": 1 - float(verdict.scored.mean())}
    if episode.environment:
        metrics["turns"] = float(np.mean([transcript.turns for transcript in transcripts]))
    if len(judges) > 1:
        means = verdict.by_reward.sum(1) / max(1, verdict.scored.sum())
        metrics |= {f"score/{number}": float(mean) for number, mean in enumerate(means, 1)}

    targets = [np.array(t.sampled) & is_scored for t, is_scored in zip(transcripts, verdict.scored)]
    groups = [slice(start, start + group_size) for start in range(0, count, group_size)]
    examples = [common.Example(p, tuple(responses[g]), tuple(targets[g])) for p, g in zip(prompts, groups)]
    mask = common.to_device(np.stack([np.pad(row, (0, width - len(row))) for row in targets]), device).float()
    finished = common.to_device(np.array([transcript.finished for transcript in transcripts]), device).float()
    completions, scores = [line["completion"] for line in lines], common.to_device(verdict.scores, device)
    lines = [line | scored for line, scored in zip(lines, verdict.lines)]
    logprobs, entropy = per_token * mask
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
