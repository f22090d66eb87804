"""One run: a scenario on the modelled engine, with or without a real pool."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from math import gcd
from typing import Any

from ..errors import BadInput
from ..sizes import size_text
from .clock import VirtualLoop
from .daemon import temporary_pool
from .dram import PAGE_BYTES, Dram
from .engine import Engine
from .profile import Profile
from .scenario import Player, Scenario, Served
from .traces import Trace, percentiles


def page_size_of(traces: list[Trace]) -> int:
    return gcd(*(trace.block_size for trace in traces))


def pool_pages(traces: list[Trace], scenario: Scenario, profile: Profile, pool_tokens: int) -> int:
    """The pool's pages, or fewer if the run could never store that many."""
    page_size = page_size_of(traces)
    if pool_tokens < page_size:
        least = size_text(page_size * profile.pool_bytes_per_token)
        raise BadInput(f"the pool cannot hold a page of {page_size} tokens, which takes {least}")
    tokens = {trace: trace.block_count * trace.block_size for trace in traces}
    most: float = sum(tokens.values())
    if scenario.duration is not None:  # what the window can prefill, and the plays at its two ends
        longest = max((tokens[trace] for trace in traces if not trace.timed), default=0)
        most += 2 * scenario.concurrency * longest
        most += scenario.duration * profile.flops_per_s / profile.flops_per_token
    return max(1, int(min(pool_tokens, most)) // page_size)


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
