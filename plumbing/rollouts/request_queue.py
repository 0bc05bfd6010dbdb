"""One rank's episodes run as coroutines that ask for turns. One more task steps the engine, and hands the turns out."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import torch.distributed as dist
from tqdm import tqdm

from plumbing.launch import calling
from plumbing.rollouts.transcript import Transcript
from plumbing.rollouts.turns import TurnCodec
from plumbing.sampling import Engine, SampledTurn, Uniforms

_BAR_AFTER = 10.0  # seconds
_BATCHING_WAIT = 2.0  # seconds for which an engine with long steps waits for more turns to sample together


@dataclass(frozen=True)
class TurnRequest:
    """Asks for the next turn of a transcript."""

    transcript: Transcript
    uniforms: Uniforms  # those of this one sequence
    limit: int  # the most tokens that the sequence may ever have after its prompt
    max_tokens: int | None  # in this turn
    codec: TurnCodec  # which knows the stop strings


class RequestQueue:
    """Episodes wait here for their turns. It makes no collective call of its own."""

    def __init__(self, engine: Engine, calls: calling.Calls) -> None:
        self._engine = engine
        self._calls = calls
        self._sequence_numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[SampledTurn]] = {}  # by the sequence's number in the engine
        self._has_news = asyncio.Event()
        self._num_workers = 0  # that still have an episode to play
        self.seconds_waited = 0.0  # in which the engine was not sampling

    async def draw(self, request: TurnRequest) -> SampledTurn:
        """Wait for the engine to sample the turn. The caller appends it, with `TurnCodec.add_drawn`."""
        transcript = request.transcript
        number = transcript.number_in_engine
        if number is None:
            number = next(self._sequence_numbers)
            transcript.number_in_engine = number
            self._engine.add(number, transcript.prompt_ids, request.limit, request.uniforms.source(0))
        has_ended = request.codec.has_ended if request.codec.stop_strings else None
        self._engine.extend(number, transcript.ids, request.max_tokens, has_ended)
        future = asyncio.get_running_loop().create_future()
        self._waiting[number] = future
        self._has_news.set()
        return await future

    def release(self, transcript: Transcript) -> None:
        """Make the engine forget this sequence, and cancel any turn that is open in it."""
        if transcript.number_in_engine is None:
            return
        self._engine.release(transcript.number_in_engine)
        if future := self._waiting.pop(transcript.number_in_engine, None):
            future.cancel()
        transcript.number_in_engine = None

    def _step(self) -> dict[int, SampledTurn]:
        started = time.perf_counter()
        turns = self._engine.step() if self._engine.has_work else {}
        self.seconds_waited -= time.perf_counter() - started
        return turns

    async def _wait_for_more_requests(self) -> None:
        deadline = time.monotonic() + _BATCHING_WAIT
        while len(self._waiting) < self._num_workers and time.monotonic() < deadline:
            await self._calls.settled()

    async def _serve(self, bar: tqdm) -> None:
        while True:
            self._has_news.clear()
            await self._calls.settled()
            if not self._num_workers:
                return
            if not self._engine.has_work:
                await self._has_news.wait()
                continue
            if not self._engine.runs_beside_tools:
                await self._wait_for_more_requests()
            ended_turns = await self._calls.outside(self._step)
            for number, turn in ended_turns.items():
                future = self._waiting.pop(number, None)
                if future and not future.done():
                    future.set_result(turn)
            bar.update(0)  # This keeps its clock running through a long tail.

    async def run(self, plays: Sequence[Callable[["RequestQueue"], Awaitable[None]]], at_once: int) -> None:
        """Run each of `plays`, which plays one episode, with at most `at_once` of them going at a time."""
        not_begun = iter(plays)

        async def worker() -> None:
            for play in not_begun:
                await play(self)
                bar.update()
            self._num_workers -= 1
            self._has_news.set()

        started = time.perf_counter()
        self._num_workers = min(at_once, len(plays))
        is_quiet = dist.get_rank() > 0
        bar = tqdm(desc="rollout", total=len(plays), unit="episode", delay=_BAR_AFTER, leave=False, disable=is_quiet)
        with bar:
            workers = [worker() for _ in range(self._num_workers)]
            await calling.together([*workers, self._serve(bar)])
        self.seconds_waited += time.perf_counter() - started  # `_step` has taken off the engine's own time.
