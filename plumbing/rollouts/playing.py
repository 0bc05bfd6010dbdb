"""One rank's episodes, from their first token to their last: the sampler decodes while the environment answers."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

from plumbing.console import UserError, warn_from_any_rank
from plumbing.launch import ending, user_code
from plumbing.models import sampling
from plumbing.rollouts import vllm_sampler
from plumbing.rollouts.episode import Episode, Setting, Steps

_BAR_AFTER = 10.0  # seconds
_HELD_UP = (
    "a plain function of the environment holds up sampling while it runs. An `async` one would not: see docs/tools.md"
)


@dataclass
class Played:
    measures: list[list[np.ndarray]]  # of each episode's turns, [4, tokens]: place, turn, log-prob and entropy
    seconds_waited: float = 0.0  # for the environment, with nothing being sampled


def run_alone(steps: Steps, timeout: float | None) -> None:
    """Steps that sample nothing."""
    result = None
    with contextlib.suppress(StopIteration):
        while call := steps.send(result):
            (result,) = user_code.run([call], timeout)


@contextlib.contextmanager
def closing(episodes: Sequence[Episode], setting: Setting) -> Iterator[None]:
    """However the block ends, no instance of the environment stays open."""
    with ending.signals_deferred(saves=False) if setting.environment.factory else contextlib.nullcontext():
        try:
            yield
        finally:
            try:
                user_code.run([call for each in episodes if (call := each.closing_call())], setting.args.reward_timeout)
            except UserError as error:
                warn_from_any_rank(f"some environments may still be open: {error}")


def play(sampler: sampling.Sampler | vllm_sampler.Sampler, episodes: Sequence[Episode], setting: Setting) -> Played:
    """Fill in the episodes. It makes no collective call of its own."""
    played = Played([[] for _ in episodes])
    started, has_instances = time.perf_counter(), setting.environment.factory is not None
    most = setting.args.max_environments if has_instances else len(episodes)
    waiting, live = list(range(len(episodes)))[::-1], dict[int, Steps]()
    if most < len(episodes):
        setting.notes.add(f"--max-environments lets a rank play {most} episodes at once; more would sample faster")

    def advance(number: int, result: Any = None) -> None:
        transcript = episodes[number].transcript
        try:
            call = live[number].send(result)
        except StopIteration:
            del live[number]
            sampler.release(number)
            bar.update()
            return
        if call:
            return calls.add(number, call)
        if not transcript.turns:
            sampler.add(number, transcript.prompt, setting.limit)
        if transcript.ids:
            sampler.extend(number, transcript.ids)

    def answers() -> dict[int, Any]:
        asked = time.perf_counter()
        results = calls.answers("all" if not sampler.runs_beside_tools else "none" if sampler.has_work else "one")
        played.seconds_waited += time.perf_counter() - asked
        return results

    quiet = dist.get_rank() > 0
    bar = tqdm(desc="rollout", total=len(episodes), unit="episode", delay=_BAR_AFTER, leave=False, disable=quiet)
    with closing(episodes, setting), bar, user_code.Calls(setting.args.reward_timeout) as calls:
        while waiting or live:
            if has_instances and ending.stop.is_overdue():
                raise UserError("the run was told to stop, so it has left the rollout and closed its environments")
            while waiting and len(live) < most:
                number = waiting.pop()
                live[number] = episodes[number].play()
                advance(number)
            if results := answers():
                for number, result in results.items():
                    advance(number, result)
                continue
            for number, turn in (sampler.step() if sampler.has_work else {}).items():
                transcript, start = episodes[number].transcript, len(episodes[number].transcript.ids)
                setting.writer.add_turn(transcript, turn[0].astype(np.int64))
                places, earlier = np.arange(start, len(transcript.ids)), played.measures[number]
                earlier.append(np.vstack([places, np.full_like(places, len(earlier)), turn[1:, : len(places)]]))
                advance(number)
            bar.update(0)  # its clock runs through a long tail
    if played.seconds_waited > max(_BAR_AFTER, (time.perf_counter() - started) / 2) and not calls.met_a_coroutine:
        setting.notes.add(_HELD_UP)
    return played
