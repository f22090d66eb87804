"""The modelled engine as a whole: DP ranks behind a router, the tiers below, and a restart."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from .clock import now
from .dram import Dram
from .engine import Job, Parts, Rank
from .hbm import Hbm
from .metrics import Limit
from .player import Player
from .profile import Costs
from .results import Modelled, Record
from .session import Play
from .traces import Request


class Setup(NamedTuple):
    pool: bool = True
    host_cache: bool = False
    dedup: bool = True
    shared: bool = True
    layerwise: bool = True
    durable: bool = True
    lower_tiers: bool = False


class Fleet:
    def __init__(
        self,
        settings: Modelled,
        costs: Costs,
        setup: Setup,
        page_size: int,
        tiers: list[dict[str, Dram]],
        host_pages: int,
    ) -> None:
        """`tiers` has each node's pools, from the top down, by their name as a cache source."""
        self._settings, self._setup, self._page_size = settings, setup, page_size
        self._tiers, self._host_pages = tiers, host_pages
        self.packing = costs.profile.packing if setup.pool else 1
        self._parts = partial(
            Parts, costs, page_size, settings.hbm_tokens, setup.layerwise, self.packing
        )
        self._turns, self._opened, self._closes = itertools.count(), inf, inf
        self._names = map(str, itertools.count())
        self.busy_s = 0.0  # in the window, summed over ranks
        self.spent_s: defaultdict[Limit, float] = defaultdict(float)

    async def play(self, player: Player) -> None:
        self._duration = player.scenario.duration_s or inf
        async with asyncio.TaskGroup() as self._group:
            self._start([[] for _ in range(self._settings.dp * self._settings.nodes)], 0)
            await player.play(self)
            for task in self._tasks:
                task.cancel()

    async def serve(self, play: Play, request: Request, output: int, record: Record) -> None:
        split = play.trace.block_size // self._page_size
        ids = np.add.outer(request.blocks * split, np.arange(split, dtype=np.int32)).ravel()
        extra = ceil((request.input_tokens + output) / self._page_size) - len(ids)
        reply = asyncio.get_running_loop().create_future()
        name, rank = next(self._names), self._route(play, request) % len(self._ranks)
        job = Job(name, play, ids, play.block_count * split, extra, output, record, now(), reply)
        self._ranks[rank].add(job)
        await reply
        if self._settings.hints:
            for tier in self._tiers[rank // self._settings.dp].values():
                tier.client.finished(name, request.stop, output)

    @asynccontextmanager
    async def measuring(self) -> AsyncIterator[None]:
        self._opened, self._closes = now(), now() + self._duration
        if (at := self._settings.restart_at_s) is not None:
            self._tasks.append(self._group.create_task(self._restart(at)))
        yield

    def _route(self, play: Play, request: Request) -> int:
        if self._settings.routing == "round-robin":
            return next(self._turns)
        # Arrivals have no sessions, and often share their first block.
        return int(request.blocks[:2].sum()) if play.trace.timed else play.lane

    def _start(self, waiting: list[list[Job]], after_s: float) -> None:
        async def run(rank: Rank) -> None:
            await asyncio.sleep(after_s)
            await rank.run()

        self._ranks = [
            Rank(self._parts(partial(self._exchange, n, Hbm(self._host_pages)), self._spend), jobs)
            for n, jobs in enumerate(waiting)
        ]
        self._tasks = [self._group.create_task(run(rank)) for rank in self._ranks]

    async def _restart(self, at: float) -> None:
        """The engine's own caches are lost, and its unfinished requests begin again."""
        await asyncio.sleep(at)
        for task in self._tasks[: len(self._ranks)]:
            task.cancel()
        if not self._setup.durable:
            for tiers in self._tiers:
                tiers["dram"].client.flush()
        self._start([rank.unfinished() for rank in self._ranks], self._settings.restart_s)

    def _exchange(self, rank: int, host: Hbm, job: Job, held: int) -> dict[str, int]:
        play, loaded = job.play.number, {"dram": 0}
        if self._setup.host_cache:
            loaded["dram"] = max(0, (host.admit(play, job.ids, job.id_count, 0) or 0) - held)
            host.finish(play, job.ids, 0)
        owner = play if self._setup.shared else play * len(self._ranks) + rank
        for source, tier in self._tiers[rank // self._settings.dp].items():
            loaded[source] = tier.exchange(owner, job.ids, held, job.name)
            held += loaded[source]
        return loaded

    def _spend(self, began: float, causes: dict[Limit, float]) -> None:
        seconds = max(0, min(now(), self._closes) - max(began, self._opened))
        self.busy_s += seconds * (1 - causes.get(Limit.LINK, 0))
        for cause, share in causes.items():
            self.spent_s[cause] += seconds * share
