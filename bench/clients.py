"""Many client processes: a small lookup's latency while others store, evict and load

Each reader looks up and leases a short prompt. Each writer stores a new turn, loads it back and
checks it. Both pause for random times. Pages are cut to 4 KiB, so the load is on the daemon.
"""

import gc
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from threading import BrokenBarrierError
from typing import Any, NamedTuple

import click
import numpy as np
import torch

from . import contest, echo
from .common import Row, beside
from .contender import Contender
from .contest import OURS, Contest, Figures, Results
from .ours import Kvstore
from .shapes import SHAPES, Case, Shape

PIECE = 4096
BARE_SHARE = 0.2  # of a reader's calls go to the baseline
SETTLE_S, PATIENCE_S = 0.2, 90


class Traffic(NamedTuple):
    clients: int
    writers: int
    lookups: float
    stores: float
    pages: int
    seconds: float


Samples = dict[str, list[float]]


def _read(contender: Contender, keys: Any, bare: Callable[[], float], seen: Samples) -> None:
    if contender.random.random() < BARE_SHARE:
        seen["bare"].append(bare())
        return
    began = time.perf_counter()
    with contender.match(keys) as hit:
        seen["lookup"].append(time.perf_counter() - began)
        seen["found"].append(hit is not None)


def _write(contender: Contender, seen: Samples) -> None:
    buffers = contender.buffers
    keys, source, target = contender.keys(buffers.case.pages), buffers.slots(), buffers.slots()
    buffers.fill()
    contender.store(keys, source)()
    buffers.wipe()
    with contender.match(keys) as hit:
        if hit is not None:
            contender.load(hit, target).wait()
            buffers.check(source, target)
            seen["kept"].append(True)


def _inherit(*shared: Any) -> None:
    global _shared
    _shared = shared


def _client(number: int) -> Samples:
    contender, case, traffic, address, barrier = _shared
    contender.random, writer = np.random.default_rng([2, number]), number < traffic.writers
    case = case if writer else case._replace(pages=traffic.pages)
    seen: Samples = defaultdict(list)
    try:
        with contender.attached(case) as buffers, echo.client(address, case.pages) as bare:
            buffers.fill()
            contender.grow(keys := contender.keys(case.pages), buffers.slots())
            act = partial(_write, contender) if writer else partial(_read, contender, keys, bare)
            rate = traffic.stores if writer else traffic.lookups / (1 - BARE_SHARE)
            for _ in range(2):  # a forked process faults on each page that it first writes to
                act(defaultdict(list))
                bare()
            barrier.wait()
            due = time.perf_counter() + SETTLE_S
            end = due + traffic.seconds
            while (due := due + contender.random.exponential(1 / rate)) < end > time.perf_counter():
                time.sleep(max(due - time.perf_counter(), 0))
                act(seen)
            barrier.wait()  # leaving is work, which others must not wait behind
    except BaseException:
        barrier.abort()
        raise
    return seen


def measure(traffic: Traffic, contender: Contender, case: Case) -> Figures:
    """Clients are forked, so that they share one import of torch."""
    torch.set_num_threads(1)
    if isinstance(contender, Kvstore):  # its pool starts full, so that every store evicts
        with contender.attached(case):
            contender.prepare()
    gc.freeze()  # or a collection in a client copies all the memory that it shares
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(traffic.clients, timeout=traffic.seconds + PATIENCE_S)
    with echo.server() as address:
        shared = contender, case, traffic, address, barrier
        with ProcessPoolExecutor(traffic.clients, context, _inherit, shared) as processes:
            futures = [processes.submit(_client, i) for i in range(traffic.clients)]
    for future in futures:  # the cause first, and not the barrier that it broke
        if not isinstance(future.exception(), BrokenBarrierError):
            future.result()
    names = "lookup", "bare", "found", "kept"
    seen = {name: [x for future in futures for x in future.result()[name]] for name in names}
    figures = {
        f"{name} p{q}": float(np.percentile(seen[name], q))
        for name in ("lookup", "bare")
        for q in (50, 99)
    }
    return figures | {
        "lookups": len(seen["lookup"]) / traffic.seconds,
        "found": sum(seen["found"]) / len(seen["found"]),
        "stores": sum(seen["kept"]) / traffic.seconds,
    }


def judge(traffic: Traffic, case: Case, results: Results) -> Iterator[Row]:
    name, ours = f"{case.shape.name}, {traffic.clients} clients", results[OURS]
    for q, most in (50, None), (99, 5):
        times = {"bare": ours[f"bare p{q}"] * 1e3} | contest.ms(results, f"lookup p{q}")
        yield beside(f"{name}: a lookup's p{q}, ms", times, "ms", times[OURS], most=most)
    for figure, what, unit, least in (
        ("lookups", "lookups served", "a second", None),
        ("found", "share of them that hit", "", 1),
        ("stores", "turns stored, loaded and checked", "a second", None),
    ):
        figures = contest.column(results, figure)
        yield beside(f"{name}: {what}", figures, unit, figures[OURS], least=least)


POSITIVE = click.FloatRange(0, min_open=True)


@click.option("--clients", type=click.IntRange(2, 256), default=64, help="Processes.")
@click.option("--writers", type=click.IntRange(1), help="Of those.  [default: a quarter]")
@click.option("--lookups", type=POSITIVE, default=5, help="A second, by each reader.")
@click.option("--stores", type=POSITIVE, default=2, help="A second, by each writer.")
@click.option("--pages", type=click.IntRange(1, 1024), default=16, help="In a lookup.")
@click.option("--tokens", type=click.IntRange(1, 2**20), default=3072, help="In a store.")
@click.option("--seconds", type=click.FloatRange(0.1, 60), default=10)
@contest.shape_option
@contest.contest_options
def run(models: tuple[Shape, ...], tokens: int, **options: Any) -> Iterator[Row]:
    traffic = Traffic(*map(options.pop, Traffic._fields))
    traffic = traffic._replace(writers=traffic.writers or max(traffic.clients // 4, 1))
    readers = traffic.clients - traffic.writers
    if readers * traffic.lookups * traffic.seconds < 100:
        raise click.UsageError(
            f"{max(readers, 0)} readers would make under 100 lookups, too few for a p99; "
            "give more --clients than --writers, or raise --lookups or --seconds"
        )
    cases = [Case.of(shape.shrunk(PIECE), tokens) for shape in models or [SHAPES["mla"]]]
    timed, verdict = partial(measure, traffic), partial(judge, traffic)
    return Contest("cpu", **options).rows(timed, cases, verdict, 2**27, traffic.clients, apart=True)
