"""The closed loop: lanes of sessions, in which each request waits for the replies before it."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .traces import Request, Trace

MAX_PAUSE_S = 300.0
RECYCLE_S = 1.0  # between a lane's sessions


class Play(NamedTuple):
    """One playing of a trace. No two share a prefix."""

    number: int
    trace: Trace


class Served(NamedTuple):
    ttft_s: float
    hbm: int
    dram: int
    recompute: int


Target = Callable[[Play, Request, int], Awaitable[Served]]  # the int is the tokens to generate


@dataclass(frozen=True)
class Scenario:
    concurrency: int
    duration: float | None  # of the measured window; None plays every trace once, whole
    seed: int


class Player:
    def __init__(
        self, scenario: Scenario, target: Target, advance: Callable[[float], object]
    ) -> None:
        """`advance` hears the share of the run that is done."""
        self._scenario, self._target, self._advance = scenario, target, advance
        self._served: list[Served] = []
        self._numbers = itertools.count()
        self._total, self._opened, self._closes = 0, 0.0, np.inf

    async def play(self, traces: list[Trace]) -> list[Served]:
        """Every request that was sent in the window, once all have been answered."""
        self._total = sum(len(trace.requests) for trace in traces)
        lanes = list(self._lanes([trace for trace in traces if not trace.timed]))
        await asyncio.gather(*(self._prime(play, at) for play, at, _ in lanes))
        self._opened = self._now()
        self._closes = self._opened + (self._scenario.duration or np.inf)
        await asyncio.gather(
            *(self._lane(*lane) for lane in lanes),
            *(self._arrivals(self._new(trace)) for trace in traces if trace.timed),
        )
        return self._served

    def _new(self, trace: Trace) -> Play:
        return Play(next(self._numbers), trace)

    def _now(self) -> float:
        return asyncio.get_running_loop().time()

    def _lanes(self, sessions: list[Trace]) -> Iterator[tuple[Play, float, Iterator[Trace]]]:
        """For each lane: its first play, the recorded time to start it at, and its later traces."""
        seed, lanes = self._scenario.seed, self._scenario.concurrency
        order = (sessions[i] for i in np.random.default_rng(seed).permutation(len(sessions)))
        if self._scenario.duration is None:
            yield from ((self._new(t), -np.inf, order) for t in itertools.islice(order, lanes))
            return
        for lane, first in enumerate(itertools.islice(itertools.cycle(order), lanes)):
            random = np.random.default_rng([seed, lane])  # its own: the same in every setup
            starts = [request.start for request in first.requests]
            at = min(starts) + random.uniform(0.25, 0.75) * float(np.ptp(starts))
            yield self._new(first), at, _drawn(sessions, random)

    async def _lane(self, first: Play, at: float, later: Iterator[Trace]) -> None:
        await self._session(first, at)
        while await self._pause(RECYCLE_S) and (trace := next(later, None)):
            await self._session(self._new(trace), -np.inf)

    async def _prime(self, play: Play, at: float) -> None:
        """Warm the caches with the last earlier request of each agent that is active at `at`."""
        for request in play.trace.requests:
            before = request.previous
            if before and before.agent == request.agent and before.start < at <= request.start:
                await self._target(play, before, 1)

    async def _session(self, play: Play, at: float) -> None:
        """Play the requests that were recorded from `at` on."""
        replies: dict[Request, asyncio.Task[bool]] = {}
        orphans = set()

        async def follow(request: Request) -> bool:
            """Whether it was sent, which it is not if the window closes first."""
            pause = min(request.pause, MAX_PAUSE_S)
            if request.previous and request.previous in replies:
                if not await replies[request.previous]:
                    return False
            elif request.pause:  # the start point cut this pause
                pause *= min(1, (request.start - at) / request.pause)
            if await self._pause(pause) and all(
                [await replies[r] for r in request.joins if r in replies]
            ):
                return await self._send(play, request)
            return False

        for request in play.trace.requests:
            if request.agent and not request.previous:  # a subagent that no request spawned
                orphans.add(request.agent)
            if request.start >= at and request.agent not in orphans:
                replies[request] = asyncio.create_task(follow(request))
        await asyncio.gather(*replies.values())

    async def _arrivals(self, play: Play) -> None:
        """Send each request at its recorded time, however many are in flight."""
        requests = sorted(play.trace.requests, key=lambda request: request.start)
        async with asyncio.TaskGroup() as sent:
            for request in requests:
                due = self._opened + request.start - requests[0].start
                if not await self._pause(max(0, due - self._now())):
                    break
                sent.create_task(self._send(play, request))

    async def _pause(self, seconds: float) -> bool:
        """False, at once, if the window closes first."""
        if self._now() + seconds >= self._closes:
            return False
        await asyncio.sleep(seconds)
        return True

    async def _send(self, play: Play, request: Request) -> bool:
        if self._now() >= self._closes:
            return False
        self._served.append(await self._target(play, request, max(1, request.output_tokens)))
        if duration := self._scenario.duration:
            self._advance(min(1, (self._now() - self._opened) / duration))
        else:
            self._advance(len(self._served) / self._total)
        return True


def _drawn(sessions: list[Trace], random: np.random.Generator) -> Iterator[Trace]:
    while True:
        yield sessions[random.integers(len(sessions))]
