"""One rank's episodes, each a coroutine that asks for turns. One more task steps the sampler, and hands those out."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence

import torch.distributed as dist
from tqdm import tqdm

from plumbing.launch import calling
from plumbing.rollouts.turns import Transcript, Writer
from plumbing.sampling import Engine, SampledTurn, Uniforms

_BAR_AFTER = 10.0  # seconds
_ROUND = 2.0  # seconds for which the plain path waits for more turns to sample together


class Desk:
    """Where episodes wait for their turns. It makes no collective call of its own."""

    def __init__(self, sampler: Engine, calls: calling.Calls) -> None:
        self._sampler, self._calls, self._numbers = sampler, calls, itertools.count()
        self._asked: dict[int, asyncio.Future] = {}
        self._has_news, self._live = asyncio.Event(), 0
        self.seconds_waited = 0.0  # with nothing being sampled

    async def draw(
        self, transcript: Transcript, uniforms: Uniforms, limit: int, most: int | None, writer: Writer
    ) -> SampledTurn:
        """At `most` so many tokens, for `writer.add_drawn`. The sequence may reach `limit` after its prompt."""
        if transcript.row is None:
            transcript.row = next(self._numbers)
            self._sampler.add(transcript.row, transcript.prompt, limit, uniforms.source(0))
        self._sampler.extend(transcript.row, transcript.ids, most, writer.has_ended if writer.stop else None)
        self._asked[transcript.row] = future = asyncio.get_running_loop().create_future()
        self._has_news.set()
        return await future

    def release(self, transcript: Transcript) -> None:
        if transcript.row is not None:
            self._sampler.release(transcript.row)
            if future := self._asked.pop(transcript.row, None):
                future.cancel()
            transcript.row = None

    def _step(self) -> dict[int, SampledTurn]:
        started = time.perf_counter()
        turns = self._sampler.step() if self._sampler.has_work else {}
        self.seconds_waited -= time.perf_counter() - started
        return turns

    async def _serve(self, bar: tqdm) -> None:
        while True:
            self._has_news.clear()
            await self._calls.settled()
            if not self._live:
                return
            if not self._sampler.has_work:
                await self._has_news.wait()
                continue
            deadline = time.monotonic() + _ROUND * (not self._sampler.runs_beside_tools)
            while len(self._asked) < self._live and time.monotonic() < deadline:
                await self._calls.settled()
            for row, drawn in (await self._calls.outside(self._step)).items():
                if (future := self._asked.pop(row, None)) and not future.done():
                    future.set_result(drawn)
            bar.update(0)  # its clock runs through a long tail

    async def play(self, episodes: Sequence[Callable[["Desk"], Awaitable]], at_once: int) -> None:
        async def one_after_another() -> None:
            for episode in waiting:
                await episode(self)
                bar.update()
            self._live -= 1
            self._has_news.set()

        self.seconds_waited = -time.perf_counter()
        waiting, self._live, quiet = iter(episodes), min(at_once, len(episodes)), dist.get_rank() > 0
        with tqdm(
            desc="rollout", total=len(episodes), unit="episode", delay=_BAR_AFTER, leave=False, disable=quiet
        ) as bar:
            await calling.together([*(one_after_another() for _ in range(self._live)), self._serve(bar)])
        self.seconds_waited += time.perf_counter()
