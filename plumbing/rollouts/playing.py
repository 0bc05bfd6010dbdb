"""One rank's episodes, from their first token to their last: the sampler decodes while the environment answers."""

import inspect
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch.distributed as dist
from tqdm import tqdm

from plumbing.launch import user_code
from plumbing.models.sampling import Sampler
from plumbing.rollouts import environments
from plumbing.rollouts.environments import EpisodeArgs
from plumbing.rollouts.turns import Transcript, Writer

_BAR_AFTER = 10.0  # seconds
_HELD_UP = "a plain --environment function holds up sampling while it runs. An `async` one would not: see docs/tools.md"


@dataclass
class Played:
    measures: list[np.ndarray]  # for each episode, [2, its tokens]: the sampler's log-probs, and its entropies
    notes: set[str]  # lines for the user
    seconds_waited: float = 0.0  # for the environment, with nothing being sampled


def play(
    sampler: Sampler, writer: Writer, transcripts: Sequence[Transcript], args: EpisodeArgs, limit: int, step: int | None
) -> Played:
    """Fill in the transcripts, each up to `limit` tokens. It makes no collective call."""
    played, started = Played([np.zeros((2, limit), np.float32) for _ in transcripts], set()), time.perf_counter()
    function, quiet = args.function(), dist.get_rank() > 0
    for number, transcript in enumerate(transcripts):
        sampler.add(number, transcript.prompt, limit)

    def end(number: int) -> None:
        sampler.release(number)
        played.measures[number] = played.measures[number][:, : len(transcripts[number].ids)]
        bar.update()

    with (
        tqdm(
            desc="rollout", total=len(transcripts), unit="episode", delay=_BAR_AFTER, leave=False, disable=quiet
        ) as bar,
        user_code.Calls(args.reward_timeout) as calls,
    ):
        while sampler.has_work or calls:
            for number, turn in (sampler.step() if sampler.has_work else {}).items():
                transcript, start = transcripts[number], len(transcripts[number].ids)
                writer.add_turn(transcript, turn[0].astype(np.int64))
                played.measures[number][:, start : len(transcript.ids)] = turn[1:, : len(transcript.ids) - start]
                if function and transcript.finished:
                    calls.add(number, environments.call(args, function, writer, transcript, limit, step))
                else:
                    end(number)
            asked = time.perf_counter()
            replies = calls.answers("all" if not sampler.runs_beside_tools else "none" if sampler.has_work else "one")
            played.seconds_waited += time.perf_counter() - asked
            for number, reply in replies.items():
                if environments.goes_on(args, writer, transcripts[number], reply, limit, played.notes):
                    sampler.extend(number, transcripts[number].ids)
                else:
                    end(number)
            bar.update(0)  # its clock runs through a long tail
    is_mostly_waiting = played.seconds_waited > max(_BAR_AFTER, (time.perf_counter() - started) / 2)
    if is_mostly_waiting and not inspect.iscoroutinefunction(function):
        played.notes.add(_HELD_UP)
    return played
