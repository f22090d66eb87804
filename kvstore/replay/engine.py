"""One DP rank of the modelled engine: a queue, prefill before decode, and an HBM prefix cache."""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import ceil
from typing import NamedTuple

from .clock import now
from .hbm import Hbm, Ids
from .metrics import Limit
from .profile import Costs
from .results import Record
from .session import Play


class Job(NamedTuple):
    name: str  # for the pool
    play: Play
    ids: Ids  # of the prompt's full pages
    id_count: int  # of its play
    extra: int  # pages for the rest of the prompt and the output
    output: int
    record: Record
    sent: float
    reply: "asyncio.Future[None]"


class Parts(NamedTuple):
    """What a rank has from its node."""

    costs: Costs
    page_size: int
    hbm_tokens: int
    layerwise: bool
    packing: float
    # Given a job and its pages in HBM: loads what follows, and returns the pages from each source.
    exchange: Callable[[Job, int], dict[str, int]]
    # Hears what the GPUs did since a time, and the share of it that each resource was the cause of.
    spend: Callable[[float, dict[Limit, float]], None]


class Rank:
    def __init__(self, parts: Parts, waiting: list[Job]) -> None:
        self._parts, self._waiting = parts, deque(waiting)
        self._hbm = Hbm(parts.hbm_tokens // parts.page_size)
        self._running: list[tuple[int, int, Job]] = []  # a heap, by the step that ends each
        self._arrived, self._order = asyncio.Event(), itertools.count()
        self._steps = self._context = 0

    def add(self, job: Job) -> None:
        self._waiting.append(job)
        self._arrived.set()

    def unfinished(self) -> list[Job]:
        jobs = [*(job for _, _, job in self._running), *self._waiting]
        return sorted(jobs, key=lambda job: job.sent)

    async def run(self) -> None:
        while True:
            self._arrived.clear()
            if not await self._prefill():
                await (self._decode() if self._running else self._arrived.wait())
            while self._running and self._running[0][0] <= self._steps:
                _, _, job = heapq.heappop(self._running)
                self._hbm.finish(job.play.number, job.ids, job.extra)
                self._context -= job.record.input_tokens
                job.record.ended(now() - job.sent, job.output)
                if not job.reply.cancelled():
                    job.reply.set_result(None)

    async def _prefill(self) -> bool:
        if not self._waiting:
            return False
        job, parts, began = self._waiting[0], self._parts, now()
        in_hbm = self._hbm.admit(job.play.number, job.ids, job.id_count, job.extra)
        if in_hbm is None:
            return False
        record = job.record
        pages = {"hbm": in_hbm} | parts.exchange(job, in_hbm)
        found = {source: count * parts.page_size for source, count in pages.items()}
        new = record.input_tokens - (cached := sum(found.values()))
        compute = parts.costs.prefill_s(max(new, 1), cached)
        load = parts.costs.fetch_s(found.get("disk", 0), found.get("remote", 0)) / parts.packing
        loaded = (cached - found["hbm"]) / parts.packing
        load += parts.costs.load_s(loaded, compute if parts.layerwise else 0)
        await asyncio.sleep(compute + load)
        record.tokens_from = found | {"recompute": new}
        record.queue_s, record.load_s, record.prefill_s = began - job.sent, load, compute
        record.ttft_s = now() - job.sent
        reusable = max(record.reusable_tokens, cached)
        needed = parts.costs.prefill_s(max(record.input_tokens - reusable, 1), reusable)
        causes = {Limit.CACHE: compute - needed, Limit.PREFILL: needed, Limit.LINK: load}
        parts.spend(began, {cause: s / (compute + load) for cause, s in causes.items()})
        last_step = self._steps + job.output - 1
        heapq.heappush(self._running, (last_step, next(self._order), self._waiting.popleft()))
        self._context += record.input_tokens
        return True

    async def _decode(self) -> None:
        """Step the batch until a request ends, or to the end of the step in which one arrives."""
        costs, began, steps = self._parts.costs, now(), self._running[0][0] - self._steps
        step_s = costs.decode_s(len(self._running), self._context)
        # A step's fixed part is shared by any number of requests, so it never runs out.
        causes = (
            {Limit.HBM: 1.0} if self._waiting else {Limit.DECODE: 1 - costs.decode_s(0, 0) / step_s}
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(steps * step_s):
                await self._arrived.wait()
            steps = min(steps, ceil((now() - began) / step_s))
            await asyncio.sleep(began + steps * step_s - now())
        self._steps += steps
        self._parts.spend(began, causes)
