"""The closed loop, the same for both targets: lanes of sessions, a warm-up, then the window."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .clock import now
from .results import Record, Scenario, Stage
from .session import Play
from .traces import Request
from .workload import Entry, Workload

BRIEF_OUTPUT = 16
AFTER_FAILURE_S = 1.0  # or a lane would spin on a server that is down

Advance = Callable[[float], object]  # hears the share of the run that is done


class Target(Protocol):
    async def serve(self, play: Play, request: Request, output: int, record: Record) -> None:
        """Generate `output` tokens, and fill in the record."""

    def measuring(self) -> AbstractAsyncContextManager[None]:
        """Entered as the window opens, and left when its last request has ended."""


@dataclass(slots=True)
class _Lane:
    play: Play
    later: Iterator[Entry]
    zero: float = 0  # when the play's clock read 0; moving it back skips idle time
    flying: int = 0
    timer: asyncio.TimerHandle | None = None


class Player:
    def __init__(
        self,
        workload: Workload,
        scenario: Scenario,
        concurrency: int,
        advance: Advance,
        limit: int | None = None,
    ) -> None:
        """With a `limit`, it stops after that many brief replies, or at the first failure."""
        self.scenario, self.concurrency = scenario, concurrency
        self.records: list[Record] = []
        self.opened_s = self.window_s = self.sessions = 0.0
        self._workload, self._advance, self._limit = workload, advance, limit
        self._total = self._left = limit or sum(entry.requests for entry in workload.entries)
        self._numbers, self._ended, self._flying = itertools.count(), asyncio.Event(), 0

    async def play(self, target: Target) -> None:
        """Returns once every request has been answered. After a failed primer no window opens."""
        self._target, self._began, self._lanes = target, now(), list(self._new_lanes())
        self.agents = sum(not lane.play.trace.timed for lane in self._lanes)
        duration = self.scenario.duration_s
        async with asyncio.TaskGroup() as warming:
            for lane in self._lanes:
                if duration and not lane.play.trace.timed:
                    warming.create_task(self._warm(lane))
        if self._ended.is_set():
            return
        async with target.measuring():
            async with asyncio.TaskGroup() as self._tasks:
                self.opened_s = (opened := now()) - self._began
                for lane in self._lanes:
                    lane.zero += opened
                    self._arm(lane)
                self._skip_idle_time()
                try:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._ended.wait(), duration)
                finally:
                    self._ended.set()
            self.window_s = min(now() - opened, duration or np.inf)

    def _new_lanes(self) -> Iterator[_Lane]:
        entries, seed = self._workload.entries, self.scenario.seed
        sessions = [entry for entry in entries if not entry.timed]
        order = (sessions[i] for i in np.random.default_rng(seed).permutation(len(sessions)))
        firsts = itertools.cycle(order) if self.scenario.duration_s else order
        for lane, first in enumerate(itertools.islice(firsts, self.concurrency)):
            if self.scenario.duration_s:
                random = np.random.default_rng([seed, lane])  # its own: the same in every setup
                play = self._new(lane, first, random.uniform(0.25, 0.75))
                yield _Lane(play, _drawn(sessions, random))
            else:
                yield _Lane(self._new(lane, first), order)
        yield from (_Lane(self._new(0, entry), iter(())) for entry in entries if entry.timed)

    def _new(self, lane: int, entry: Entry, share: float = 0) -> Play:
        return Play(next(self._numbers), lane, self._workload.load(entry), share)

    async def _warm(self, lane: _Lane) -> None:
        """The primers, then the next requests with no pauses. Each asks for one token."""
        for request in lane.play.primers:
            if (await self._send(lane.play, request, "primer")).failure:
                self._ended.set()
        clock = 0.0
        for _ in range(self.scenario.warmup_requests):
            if self._ended.is_set():
                return
            due, request = lane.play.due or 0, lane.play.pop()
            await self._send(lane.play, request, "warmup")
            lane.play.replied(request, clock := due + request.duration)
            if lane.play.due is None:
                lane.play, clock = self._new(lane.play.lane, next(lane.later)), 0
        lane.zero = -clock

    def _arm(self, lane: _Lane) -> None:
        """Set the timer for the lane's next request, in a new session if this one is over."""
        if lane.timer:
            lane.timer.cancel()
        if lane.play.due is None and not lane.flying and (entry := next(lane.later, None)):
            lane.play, lane.zero = self._new(lane.play.lane, entry), now()
        lane.timer = None
        if (due := lane.play.due) is not None:
            if not lane.flying:
                idle = self.scenario.session_idle_s * self.scenario.scale
                lane.zero = min(lane.zero, now() + idle - due)
            lane.timer = asyncio.get_running_loop().call_at(lane.zero + due, self._fire, lane)

    def _skip_idle_time(self) -> None:
        """Call it when no request is in flight."""
        if not (dues := [lane.timer.when() for lane in self._lanes if lane.timer]):
            self._ended.set()
        elif (skip := min(dues) - now() - self.scenario.system_idle_s * self.scenario.scale) > 0:
            for lane in self._lanes:
                lane.zero -= skip
                self._arm(lane)

    def _fire(self, lane: _Lane) -> None:
        if not self._ended.is_set():
            lane.flying, self._flying, self._left = (
                lane.flying + 1,
                self._flying + 1,
                self._left - 1,
            )
            self._tasks.create_task(self._measure(lane, lane.play.pop()))
            if self._limit and not self._left:
                self._ended.set()
            self._arm(lane)

    async def _measure(self, lane: _Lane, request: Request) -> None:
        record = await self._send(lane.play, request, "measured")
        if not record.failure:
            self.sessions += 0 if lane.play.trace.timed else 1 / len(lane.play.places)
        elif self._limit:
            self._ended.set()
        else:
            await asyncio.sleep(AFTER_FAILURE_S * self.scenario.scale)
        lane.flying, self._flying = lane.flying - 1, self._flying - 1
        lane.play.replied(request, now() - lane.zero)
        self._arm(lane)
        if not self._flying:
            self._skip_idle_time()
        if duration := self.scenario.duration_s:
            self._advance(min(1, (now() - self._began - self.opened_s) / duration))
        else:
            self._advance(1 - self._left / self._total)

    async def _send(self, play: Play, request: Request, stage: Stage) -> Record:
        record = Record(
            session=play.trace.name,
            play=play.number,
            agent=request.agent,
            request=play.places[request],
            parent=play.places[request.previous] if request.previous else None,
            stage=stage,
            sent_s=now() - self._began,
            input_tokens=request.input_tokens,
            reusable_tokens=play.see(request),
        )
        self.records.append(record)
        output = request.output_tokens if stage == "measured" else 1
        output = min(output, BRIEF_OUTPUT) if self._limit else output
        await self._target.serve(play, request, output, record)
        return record


def _drawn(sessions: list[Entry], random: np.random.Generator) -> Iterator[Entry]:
    while True:
        yield sessions[random.integers(len(sessions))]
