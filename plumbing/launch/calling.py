"""Calling the user's functions from our coroutines, each within its own time limit.

A plain function runs on the main thread while the event loop stands still, so `signal.alarm` and `asyncio.run` work
in it, and calls come in a fixed order. `async` ones share one loop for the process.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import math
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plumbing.console import UserError, printable
from plumbing.launch import user_code
from plumbing.launch.ending import stop
from plumbing.launch.user_code import Fault, Interrupted

_FIRST_REPORT = 60.0  # seconds. Each later one comes after twice as long.
_TICK = 0.1  # seconds between two looks at the clocks
_POLL, _POLLS = 0.001, 50  # seconds for which coroutines run between two pieces of our work; how often, if busy
_TOLD_TO_STOP = "the run was told to stop, so it has left the rollout"
Limit = tuple[str, float | None]  # a flag, and its seconds


@dataclass(eq=False)
class Call:
    title: str  # as in "step 3: the reward my.py:check"
    subject: str  # as in "for the prompt 'Hi'"
    function: Callable[..., Any]
    arguments: Mapping[str, Any]  # it gets those that it names, or all if it takes **kwargs
    read: Callable[[Any], Any]  # checks the result, and raises UserError
    limit: Limit
    seed: int | None = None  # for `random` and `numpy.random`, so that the call draws the same on any rank
    waited: float = 0.0  # seconds, without those in which the thread did other work
    requests: int = 0  # of its own, which we have yet to answer. Its clock stands meanwhile.
    began: float = 0.0
    awaited: Any = None  # what an `async` function has returned
    lateness: str = ""  # why it is being interrupted

    def seeded(self) -> "Call":
        if self.seed is not None:
            random.seed(self.seed)
            np.random.seed(self.seed)
        return self


def in_a_thread(function: Callable[..., Any]) -> Callable[..., Any]:
    """As an `async` function. Python does not wait for that thread when it exits."""

    def work(future: concurrent.futures.Future, call: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            future.set_result(_outcome(call))

    @functools.wraps(function)
    async def awaited(**arguments: Any) -> Any:
        future: concurrent.futures.Future = concurrent.futures.Future()
        call = user_code.on_this_gpu(functools.partial(function, **arguments))
        threading.Thread(target=work, args=(future, call), daemon=True).start()
        result = _unpacked(await asyncio.wrap_future(future))
        return await result if inspect.isawaitable(result) else result

    return function if inspect.iscoroutinefunction(function) else awaited


def _outcome(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return work(), None
    except (Exception, SystemExit, asyncio.CancelledError, Interrupted) as error:
        return None, error


def _unpacked(outcome: tuple[Any, BaseException | None]) -> Any:
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


async def together(coroutines: Iterable[Awaitable]) -> list[Any]:
    """Their results. The first error ends the others."""
    tasks = list(map(asyncio.ensure_future, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        if running := [task for task in tasks if task.cancel()]:
            await asyncio.wait(running, timeout=1)


class Calls:
    """Within `run`, `await calls(call)` gives the call's checked result, or raises its `Fault`.

    Once a signal is overdue, a call from before it raises `UserError`. With `gives_up`, so does all other work.
    """

    def __init__(self, gives_up: bool = False) -> None:
        self._loop, self._gives_up = user_code.event_loop(os.getpid()), gives_up
        self._open: dict[Any, Call] = {}  # by the task that waits for it
        self._jobs = collections.deque[tuple[Callable[[], Any], Call | None, asyncio.Future]]()
        self._running = contextvars.ContextVar[Call | None]("call", default=None)  # tasks that it starts inherit this
        self._outside: list[Call | None] = []  # whose plain work is running. None is ours.
        self._looked, self._report_at = time.monotonic(), _FIRST_REPORT
        self._is_abandoned = False
        self.met_a_coroutine = False

    def run(self, main: Awaitable) -> Any:
        task = asyncio.ensure_future(main, loop=self._loop)
        task.add_done_callback(lambda _: self._loop.stop())
        with self._watched():
            try:
                self._until_done(task)
            finally:
                task.cancel()
                self._until_done(task)
        return task.result()

    def _until_done(self, task: asyncio.Future) -> None:
        while not task.done():
            self._loop.run_forever()
            while self._jobs and not self._is_abandoned:
                work, call, future = self._jobs.popleft()
                if future.done():
                    continue
                result, error = _outcome(functools.partial(self._work, work, call))
                future.set_result((result, error))
                if error:  # The caller hears of it before the next call, which may hang for as long, and can `abandon`.
                    self._loop.call_soon(self._loop.stop)
                    break

    def abandon(self) -> None:
        """Starts no more calls. The caller must then raise, so that `run` ends."""
        self._is_abandoned = True

    def _work(self, work: Callable[[], Any], call: Call | None) -> Any:
        if self._gives_up and stop.is_overdue():
            raise UserError(_TOLD_TO_STOP)
        self._outside, token = [call], self._running.set(call)
        try:
            return work()
        finally:
            self._running.reset(token)
            self._look()
            self._outside = []

    async def outside(self, work: Callable[[], Any], call: Call | None = None) -> Any:
        """Do it while the loop stands still. No other call's clock runs meanwhile."""
        self._jobs.append((work, call, future := self._loop.create_future()))
        self._loop.stop()
        return _unpacked(await future)

    async def __call__(self, call: Call) -> Any:
        task: Any = asyncio.current_task()
        self._open[task], call.began, token = call, time.monotonic(), self._running.set(call)
        try:
            with user_code.blamed(call.title, call.subject, lambda: call.lateness):
                arguments = user_code.wanted(call.function, call.arguments)
                result = await self.outside(lambda: call.seeded().function(**arguments), call)
                if inspect.isawaitable(result):
                    call.awaited, self.met_a_coroutine = result, True
                    result = await call.seeded().awaited
                return call.read(result)
        except Fault as fault:
            if self._is_overdue(call):
                raise UserError(_TOLD_TO_STOP if self._gives_up else str(fault)) from None
            if task.cancelling():
                raise asyncio.CancelledError from None
            raise
        finally:
            del self._open[task]
            self._running.reset(token)

    async def settled(self) -> None:
        """Returns when every plain function that is due has run, and coroutines have had their turn."""
        for _ in range(_POLLS):
            busy_until = time.thread_time() + _POLL / 2
            await asyncio.sleep(_POLL if self._open else 0)
            while any(call.awaited is None for call in self._open.values()):
                await asyncio.sleep(0)
            if not self._open or time.thread_time() < busy_until:
                return

    def _is_overdue(self, call: Call) -> bool:
        return stop.is_overdue(-math.inf if self._gives_up else call.began)

    def _look(self) -> list[Call]:
        """Advance the clock of the call that has the thread or, if it is idle, of all. Returns those that are late."""
        now, calls = time.monotonic(), list(self._open.values())
        since, self._looked, running = self._looked, now, self._open.get(asyncio.current_task(self._loop))
        for call in filter(None, self._outside or ([running] if running else calls)):
            call.waited += (now - max(since, call.began)) * (not call.requests)
            if call.waited > (call.limit[1] or math.inf):
                call.lateness = f"gave no answer within {call.limit[0]} {call.limit[1]:g}"
            elif call.waited > self._report_at:
                self._report(call)
        for call in filter(self._is_overdue, calls):
            call.lateness = "gave no answer after a signal, which may have ended its workers"
        return [call for call in calls if call.lateness]

    def _report(self, call: Call) -> None:
        frame = getattr(call.awaited, "cr_frame", None) or sys._current_frames()[threading.main_thread().ident or 0]
        place, self._report_at = user_code.place(list(traceback.walk_stack(frame))[::-1]), 2 * self._report_at
        line = f"{call.title} has kept rank {os.environ.get('RANK', 0)} waiting for {call.waited:.0f} s{place}"
        os.write(2, printable(f"\nwarning: {line}, {call.subject}. {call.limit[0]} sets a limit.\n").encode())

    def _cancel(self, call: Call) -> None:
        for task in (task for task, other in self._open.items() if other is call and call.awaited is not None):
            task.cancel()
            task.uncancel()  # the call ends, and the task goes on

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        done = threading.Event()

        def interrupt(*_: Any) -> None:
            for call in () if done.is_set() else self._look():
                self._loop.call_soon_threadsafe(self._cancel, call)
                if call is self._running.get():
                    raise Interrupted

        def wake(thread: int) -> None:
            while not done.wait(_TICK):
                if self._look():
                    signal.pthread_kill(thread, signal.SIGVTALRM)

        # The thread wakes a call that sleeps. The timer counts CPU time, for one that holds the GIL, as a regex does.
        signal.signal(signal.SIGVTALRM, interrupt)
        signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
        threading.Thread(target=wake, args=[threading.get_ident()], daemon=True).start()
        try:
            yield
        finally:
            done.set()  # the handler stays, since a signal may be on its way
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def run(each: Sequence[Call]) -> list[Any]:
    """Their results. Plain functions run in turn, and then all `async` ones together."""
    calls = Calls()
    return calls.run(together(map(calls, each))) if each else []
