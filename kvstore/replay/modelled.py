"""One run on the modelled engine, in one of its setups."""

from contextlib import ExitStack, closing
from itertools import compress

import msgspec
import numpy as np

from ..errors import BadInput
from ..sizes import size_text
from . import metrics
from .clock import VirtualLoop, complete
from .dram import Dram, served
from .fleet import Fleet, Setup
from .player import Player
from .profile import Costs, Profile
from .results import Depth, Modelled, Run
from .workload import Workload

SETUPS = {
    "no-pool": Setup(pool=False),
    "host-cache": Setup(pool=False, host_cache=True),
    "pool": Setup(),
    "pool+tiers": Setup(lower_tiers=True),
}
FEATURES = {
    "without dedup": Setup(dedup=False),
    "without sharing across DP ranks": Setup(shared=False),
    "without layer-wise loading": Setup(layerwise=False),
    "without restart survival": Setup(durable=False),
}


class Model:
    def __init__(self, workload: Workload, settings: Modelled) -> None:
        self._workload, self._settings = workload, settings
        self._costs = Costs(msgspec.convert(settings.profile, Profile), settings.tp, settings.dp)
        if min(settings.pool_tokens) < (page := workload.page_size):
            least = size_text(page * self._costs.profile.kv_bytes_per_token)
            raise BadInput(f"the pool cannot hold a page of {page} tokens, which takes {least}")

    def setups(self, host_cache: bool) -> list[str]:
        apply = True, host_cache, True, self._settings.disk_tokens or self._settings.cluster_tokens
        return list(compress(SETUPS, apply))

    def features(self) -> list[str]:
        """Those that can make a difference in this scenario."""
        settings = self._settings
        apply = self._costs.copies > 1, settings.dp > 1, True, settings.restart_at_s is not None
        return list(compress(FEATURES, apply))

    def run(self, player: Player, name: str, pool_tokens: int | None = None) -> Run:
        """With the largest pool, unless another is given."""
        settings, costs, page_size = self._settings, self._costs, self._workload.page_size
        setup, tokens = (SETUPS | FEATURES)[name], pool_tokens or max(settings.pool_tokens)
        loop, pools = VirtualLoop(), list[Dram]()
        with closing(loop), ExitStack() as stack:

            def start(sizes: dict[str, float]) -> dict[str, Dram]:
                started = {}
                for source in filter(sizes.get, sizes):
                    room = min(sizes[source] * costs.profile.packing, self._most(player))
                    pages = (
                        max(1, int(room // page_size)),
                        self._workload.longest_prompt // page_size,
                    )
                    started[source] = stack.enter_context(
                        served(*pages, settings.eviction, loop.time)
                    )
                pools.extend(started.values())
                return started

            own = {
                "dram": tokens / (1 if setup.dedup else costs.copies) * setup.pool,
                "disk": settings.disk_tokens * setup.lower_tiers,
            }
            cluster = start({"remote": settings.cluster_tokens * setup.lower_tiers})
            tiers = [start(own) | cluster for _ in range(settings.nodes)]
            host_pages = int(tokens / costs.copies / costs.dp // page_size)
            fleet = Fleet(settings, costs, setup, page_size, tiers, host_pages)
            complete(fleet.play(player), lambda: loop)
        run = metrics.summarize(player, name, "modelled")
        run.pages_verified = sum(pool.pages_verified for pool in pools)
        run.pages_wrong = sum(pool.pages_wrong for pool in pools)
        if setup.pool or setup.host_cache:
            run.pool_tokens, run.pool_bytes = tokens, tokens * costs.profile.kv_bytes_per_token
        if run.requests:
            loaded = sum(run.tokens_from.get(source) or 0 for source in ("dram", "disk", "remote"))
            run.link_bytes = round(loaded * costs.gpu_bytes_per_token * costs.tp / fleet.packing)
            run.queue_depth = _queue_depth(run, player.opened_s)
            run.gpu_busy = fleet.busy_s / costs.dp / settings.nodes / run.window_s
            run.limit = max(fleet.spent_s, key=fleet.spent_s.__getitem__).value
        else:
            run.tokens_from = dict.fromkeys(run.tokens_from, 0)
        return metrics.judged(run, player.scenario.targets)

    def _most(self, player: Player) -> float:
        """The tokens that the run could ever store. A larger pool would only take memory."""
        entries, (profile, tp, dp) = self._workload.entries, self._costs
        most: float = sum(entry.distinct_tokens for entry in entries)
        if duration := player.scenario.duration_s:  # the plays at its two ends, and its prefills
            longest = max((e.distinct_tokens for e in entries if not e.timed), default=0)
            most += 2 * player.concurrency * longest
            most += duration * tp * profile.flops_per_s / profile.flops_per_token
        return most * dp * self._settings.nodes


def _queue_depth(run: Run, opened_s: float) -> Depth:
    waits = np.array([(r.sent_s, r.sent_s + (r.queue_s or 0)) for r in run.measured])
    enter, leave = np.sort(np.minimum(waits - opened_s, run.window_s), axis=0).T
    depths = np.arange(1, len(enter) + 1) - np.searchsorted(leave, enter, "right")
    return Depth(float((leave - enter).sum()) / run.window_s, max(0, int(depths.max())))
