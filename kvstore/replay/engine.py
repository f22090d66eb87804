"""A modelled engine: one queue, prefill before decode, an HBM prefix cache and maybe the pool."""

import asyncio
import heapq
import itertools
from collections import deque
from contextlib import suppress
from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np

from .dram import Dram
from .hbm import Hbm, Ids
from .profile import Profile
from .scenario import Play, Served
from .traces import Request


class _Job(NamedTuple):
    play: Play
    ids: Ids  # of the prompt's full pages
    tokens: int
    output: int
    extra: int  # pages for the rest of the prompt and the output
    sent: float
    reply: "asyncio.Future[Served]"


class Engine:
    def __init__(
        self, profile: Profile, page_size: int, hbm_tokens: int, dram: Dram | None
    ) -> None:
        self._profile, self._page_size, self._dram = profile, page_size, dram
        self._hbm = Hbm(hbm_tokens // page_size)
        self._id_count = cache(lambda trace: trace.block_count * (trace.block_size // page_size))
        self._waiting: deque[_Job] = deque()
        self._running: list[
            tuple[int, int, _Job, Served]
        ] = []  # a heap, by the step that ends each
        self._arrived, self._order = asyncio.Event(), itertools.count()
        self._steps = self._context = 0

    async def serve(self, play: Play, request: Request, output: int) -> Served:
        """Returns with the last token."""
        loop, split = asyncio.get_running_loop(), play.trace.block_size // self._page_size
        ids = np.add.outer(request.blocks * split, np.arange(split, dtype=np.int32)).ravel()
        extra = ceil((request.input_tokens + output) / self._page_size) - len(ids)
        job = _Job(
            play, ids, request.input_tokens, output, extra, loop.time(), loop.create_future()
        )
        self._waiting.append(job)
        self._arrived.set()
        return await job.reply

    async def run(self) -> None:
        while True:
            self._arrived.clear()
            if not await self._prefill():
                await (self._decode() if self._running else self._arrived.wait())
            while self._running and self._running[0][0] <= self._steps:
                _, _, job, served = heapq.heappop(self._running)
                self._hbm.finish(job.play.number, job.ids, job.extra)
                self._context -= job.tokens
                job.reply.set_result(served)

    async def _prefill(self) -> bool:
        if not self._waiting:
            return False
        job = self._waiting[0]
        number, trace = job.play
        in_hbm = self._hbm.admit(number, job.ids, self._id_count(trace), job.extra)
        if in_hbm is None:
            return False
        self._waiting.popleft()
        loaded = self._dram.exchange(number, job.ids, in_hbm) if self._dram else 0
        hbm, dram = in_hbm * self._page_size, loaded * self._page_size
        new = job.tokens - hbm - dram
        await asyncio.sleep(self._profile.prefill_s(max(new, 1), hbm + dram, dram))
        served = Served(asyncio.get_running_loop().time() - job.sent, hbm, dram, new)
        heapq.heappush(
            self._running, (self._steps + job.output - 1, next(self._order), job, served)
        )
        self._context += job.tokens
        return True

    async def _decode(self) -> None:
        """Step the batch until a request ends, or to the end of the step in which one arrives."""
        loop, step_s = asyncio.get_running_loop(), self._profile.decode_step_s(self._context)
        began, steps = loop.time(), self._running[0][0] - self._steps
        with suppress(TimeoutError):
            async with asyncio.timeout(steps * step_s):
                await self._arrived.wait()
            steps = min(steps, ceil((loop.time() - began) / step_s))
            await asyncio.sleep(began + steps * step_s - loop.time())
        self._steps += steps
