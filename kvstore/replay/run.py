"""One run: a scenario on the modelled engine, with or without a real pool."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from math import gcd
from typing import Any

from ..errors import BadInput
from .clock import VirtualLoop
from .daemon import temporary_pool
from .dram import PAGE_BYTES, Dram
from .engine import Engine
from .profile import Profile
from .scenario import Player, Scenario, Served
from .traces import Trace, percentiles


def page_size_of(traces: list[Trace]) -> int:
    return gcd(*(trace.block_size for trace in traces))


def pool_pages(traces: list[Trace], scenario: Scenario, pool_tokens: int) -> int:
    """The pages that the daemon needs: a whole replay cannot store more than its traces have."""
    page_size = page_size_of(traces)
    if pool_tokens < page_size:
        raise BadInput(f"a pool of {pool_tokens} tokens cannot hold a page of {page_size}")
    if scenario.duration is None:
        pool_tokens = min(pool_tokens, sum(t.block_count * t.block_size for t in traces))
    return max(1, pool_tokens // page_size)


def run(
    traces: list[Trace],
    scenario: Scenario,
    profile: Profile,
    hbm_tokens: int,
    pages: int | None,
    advance: Callable[[float], object],
) -> dict[str, Any]:
    """An entry of the result's `runs`. `pages` is the pool's size, or None for no pool."""
    page_size, dram = page_size_of(traces), None
    with ExitStack() as stack:
        if pages:
            longest = max(r.input_tokens for trace in traces for r in trace.requests) // page_size
            dram = Dram(stack.enter_context(temporary_pool(pages * PAGE_BYTES, pages)), longest)
            stack.enter_context(dram.cache)
        engine = Engine(profile, page_size, hbm_tokens, dram)
        runner = stack.enter_context(asyncio.Runner(loop_factory=VirtualLoop))
        served = runner.run(_play(engine, Player(scenario, engine.serve, advance), traces))
    sources = {name: sum(getattr(s, name) for s in served) for name in ("hbm", "dram", "recompute")}
    return {
        "setup": "pool" if dram else "no-pool",
        "concurrency": scenario.concurrency,
        "requests": len(served),
        "input_tokens": sum(sources.values()),
        "tokens_from": sources,
        "ttft_s": percentiles(each.ttft_s for each in served),
        "timing": "modelled",
        "pages_verified": dram.pages_verified if dram else 0,
        "pages_wrong": dram.pages_wrong if dram else 0,
    }


async def _play(engine: Engine, player: Player, traces: list[Trace]) -> list[Served]:
    tasks = asyncio.create_task(engine.run()), asyncio.create_task(player.play(traces))
    (first, *_), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    first.result()  # the engine ends only by failing
    return tasks[1].result()
