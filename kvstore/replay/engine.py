"""One DP rank of the modelled engine: its queue, its steps, and its HBM prefix cache."""

import asyncio
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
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


@dataclass(slots=True)
class _Prefill:
    job: Job
    left: int  # tokens
    each_s: dict[Limit, float]  # for one of them, by cause


class Rank:
    """As SGLang and vLLM do on a GPU, it plans a step while the one before runs. So a request that
    arrives during one step can join the next but one."""

    def __init__(self, parts: Parts, waiting: list[Job]) -> None:
        self._parts, self._waiting = parts, deque(waiting)
        self._hbm = Hbm(parts.hbm_tokens // parts.page_size)
        self._running: list[tuple[int, int, Job]] = []  # a heap, by the step that ends each
        self._arrived, self._order = asyncio.Event(), itertools.count()
        self._prefilling: deque[_Prefill] = deque()
        self._steps = self._context = 0
        self._planned = now()  # the next step knows the requests that were sent by this time

    def add(self, job: Job) -> None:
        self._waiting.append(job)
        self._arrived.set()

    def unfinished(self) -> list[Job]:
        jobs = [*(job for _, _, job in self._running), *self._waiting]
        jobs += (each.job for each in self._prefilling)
        return sorted(jobs, key=lambda job: job.sent)

    async def run(self) -> None:
        while True:
            self._arrived.clear()
            if not await self._prefill():
                await (self._decode() if self._running else self._idle())
            while self._running and self._running[0][0] <= self._steps:
                _, _, job = heapq.heappop(self._running)
                self._hbm.finish(job.play.number, job.ids, job.extra)
                self._context -= job.record.input_tokens
                job.record.ended(now() - job.sent, job.output)
                if not job.reply.cancelled():
                    job.reply.set_result(None)

    async def _idle(self) -> None:
        if not self._waiting:
            await self._arrived.wait()
        self._planned = now()

    async def _prefill(self) -> bool:
        """One step, with as many tokens as it takes. The last request may need more steps."""
        costs, began, spent = self._parts.costs, now(), defaultdict[Limit, float](float)
        profile = costs.profile
        room = profile.prefill_batch_tokens
        while room and ((self._prefilling and self._prefilling[-1].left) or self._admit()):
            last = self._prefilling[-1]
            tokens = min(last.left, room)
            last.left, room = last.left - tokens, room - tokens
            for cause, each_s in last.each_s.items():
                spent[cause] += each_s * tokens
        if not spent:
            return False
        spent[Limit.PREFILL] += profile.prefill_step_s
        if riding := profile.mixed_steps and bool(self._running):
            step_s = costs.decode_s(len(self._running), self._context)
            spent[Limit.DECODE] = step_s - costs.decode_s(0, 0)
        await asyncio.sleep(seconds := sum(spent.values()))
        self._steps, self._planned = self._steps + riding, began
        self._parts.spend(began, {cause: s / seconds for cause, s in spent.items()})
        while self._prefilling and not self._prefilling[0].left:
            record = (job := self._prefilling.popleft().job).record
            record.ttft_s = now() - job.sent
            record.prefill_s = record.ttft_s - (record.queue_s or 0) - (record.load_s or 0)
            heapq.heappush(self._running, (self._steps + job.output - 1, next(self._order), job))
            self._context += record.input_tokens
        return True

    def _next(self) -> Job | None:
        """The first waiting request, if the next step knows of it."""
        known = self._waiting and self._waiting[0].sent <= self._planned
        return self._waiting[0] if known else None

    def _admit(self) -> bool:
        if (job := self._next()) is None:
            return False
        parts, record = self._parts, job.record
        in_hbm = self._hbm.admit(job.play.number, job.ids, job.id_count, job.extra)
        if in_hbm is None:
            return False
        pages = {"hbm": in_hbm} | parts.exchange(job, in_hbm)
        found = {source: count * parts.page_size for source, count in pages.items()}
        new = record.input_tokens - (cached := sum(found.values()))
        record.tokens_from = found | {"recompute": new}
        compute = parts.costs.prefill_s(new := max(new, 1), cached)
        load = parts.costs.fetch_s(found.get("disk", 0), found.get("remote", 0)) / parts.packing
        loaded = (cached - found["hbm"]) / parts.packing
        beside = compute + parts.costs.profile.prefill_step_s if parts.layerwise else 0
        load += parts.costs.load_s(loaded, beside)
        record.queue_s, record.load_s = now() - job.sent, load
        reusable = max(record.reusable_tokens, cached)
        needed = parts.costs.prefill_s(max(record.input_tokens - reusable, 1), reusable)
        causes = {Limit.CACHE: compute - needed, Limit.PREFILL: needed, Limit.LINK: load}
        each_s = {cause: s / new for cause, s in causes.items()}
        self._prefilling.append(_Prefill(self._waiting.popleft(), new, each_s))
        return True

    async def _decode(self) -> None:
        """Step the batch until a request ends, or to the end of the step in which one arrives."""
        costs, began, steps = self._parts.costs, now(), self._running[0][0] - self._steps
        step_s = costs.decode_s(len(self._running), self._context)
        blocked = self._next() is not None
        # A step's fixed part is shared by any number of requests, so it never runs out.
        causes = {Limit.HBM: 1.0} if blocked else {Limit.DECODE: 1 - costs.decode_s(0, 0) / step_s}
        if self._waiting and not blocked:
            steps = 1
        with suppress(TimeoutError):
            async with asyncio.timeout(steps * step_s):
                await self._arrived.wait()
            steps = min(steps, ceil((now() - began) / step_s))
            await asyncio.sleep(began + steps * step_s - now())
        self._steps, self._planned = self._steps + steps, max(now() - step_s, began)
        self._parts.spend(began, causes)
