"""A long load beside back-to-back matrix products, beside stores, and ahead of a short load

By default: every model's shape at 141,824 tokens. On a CPU, at 4,096.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from . import contest
from .buffers import PlainCopy, Slots, finish
from .common import Row, beside, named_medians, seconds
from .contender import Contender
from .contest import OURS, Contest, Figures, Results
from .ours import Kvstore
from .shapes import LONG, MODELS, SHORT, Case, Shape

QUEUED = 16  # products ahead of the host, so that a thread that wakes late leaves no gap


@contextmanager
def repeating(work: Callable[[], object], warm_up: float) -> Iterator[None]:
    """Another thread does `work` again and again: from before the block until after it."""
    working, stop = threading.Event(), threading.Event()

    def repeat() -> None:
        began = time.perf_counter()
        try:
            while not stop.is_set():
                work()
                if time.perf_counter() - began > warm_up:
                    working.set()
            work()
        finally:
            working.set()

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(repeat)
        try:
            working.wait()
            yield
        finally:
            stop.set()
        future.result()


class Products:
    """Matrix products on a stream of their own, and the time at which each ended."""

    def __init__(self, device: str) -> None:
        gpu, self._backend = device != "cpu", torch.get_device_module(device)
        rows, width, dtype = (8192, 7168, torch.bfloat16) if gpu else (256, 256, torch.float32)
        self._a, self._b, self._out = (
            torch.randn(n, width, dtype=dtype, device=device) for n in (rows, width, rows)
        )
        finish(device)
        self.flops, self._depth = 2 * rows * width**2, QUEUED if gpu else 0
        self._stream, self._queue, self._ends = self._backend.Stream(), deque(), []

    def step(self) -> None:
        with self._backend.stream(self._stream):
            torch.mm(self._a, self._b, out=self._out)
            self._queue.append(event := self._backend.Event())
            event.record()
        if len(self._queue) > self._depth:
            self._queue.popleft().synchronize()
            self._ends.append(time.perf_counter())

    def rate(self, span: list[float]) -> float:
        """Products a second between two times."""
        first, last = np.interp(span, self._ends, range(len(self._ends)))
        return float(last - first) / (span[1] - span[0])


def span(work: Callable[[], object]) -> list[float]:
    began = time.perf_counter()
    return [began, began + seconds(work)]


def short_pages(case: Case) -> int:
    return max(min(SHORT // case.shape.page_size, case.pages // 16), 1)


def measure(rounds: int, contender: Contender, case: Case) -> Figures:
    def checked(timed: Callable[[Slots], Figures]) -> Figures:
        def once() -> Figures:
            buffers.wipe()
            figures = timed(target := buffers.slots())
            buffers.check(source, target)
            return figures

        return named_medians([once() for _ in range(rounds + 1)])

    def beside_products(target: Slots) -> Figures:
        products = Products(contender.device)
        with repeating(products.step, pause):
            alone = span(lambda: time.sleep(pause))
            copy = span(lambda: plain.seconds(load=True))
            load = span(lambda: contender.fetch(keys, target))
        torch.get_device_module(contender.device).synchronize()
        rate = products.rate(alone)
        return {
            "plain busy load": copy[1] - copy[0],
            "busy load": load[1] - load[0],
            "TFLOP/s": rate * products.flops / 1e12,
            "plain loss": 1 - products.rate(copy) / rate,
            "loss": 1 - products.rate(load) / rate,
        }

    def short_behind(target: Slots) -> Figures:
        idle = seconds(lambda: contender.fetch(short, spare))
        buffers.wipe()
        with contender.hit(keys) as hit:
            began, long = time.perf_counter(), contender.load(hit, target)
            behind = seconds(lambda: contender.fetch(short, spare))
            long.wait()
            took = time.perf_counter() - began
        buffers.check(spare, spare)
        return {"short alone": idle, "short behind": behind, "long ahead": took}

    def beside_stores(target: Slots) -> Figures:
        with contender.hit(keys) as hit:  # leased first, or the stores would evict it
            idle = seconds(lambda: contender.load(hit, target).wait())
            buffers.wipe()
            pages = 4 * len(spare[0])
            slots = [np.resize(s, g.pages(pages)) for s, g in zip(spare, groups, strict=True)]

            def store() -> None:
                contender.store(contender.keys(pages), slots)()

            half = seconds(store) / 2
            with repeating(store, 0):
                time.sleep(half)  # so that the load finds one under way
                busy = seconds(lambda: contender.load(hit, target).wait())
        return {"without stores": idle, "beside stores": busy}

    pause, groups = 0.03 if contender.device == "cpu" else 0.15, case.shape.groups
    with contender.attached(case, short_pages(case)) as buffers:
        plain = PlainCopy(case.bytes, contender.device)
        keys, source = contender.session()
        figures = checked(beside_products)
        if isinstance(contender, Kvstore):
            keys, source = contender.session()
            contender.grow(
                short := contender.keys(short_pages(case)), spare := buffers.spare_slots()
            )
            figures |= checked(short_behind) | checked(beside_stores)
    return figures


def judge(device: str, case: Case, results: Results) -> Iterator[Row]:
    """On a CPU the products, loads and stores share its cores, so their rates have no target."""
    ours, gpu = results[OURS], device != "cpu"
    yield from contest.rate_rows(case, results, "busy load", 0.85 if gpu else None)
    yield Row(f"{case}: TFLOP/s of the products alone", "", ours["TFLOP/s"])
    lost = {"plain copy": 100 * ours["plain loss"]} | contest.column(
        results, "loss", (100.0).__mul__
    )
    more = lost[OURS] - lost["plain copy"]
    what = f"{case}: % of the products lost, over a plain copy"
    yield beside(what, lost, "%", more, most=5 if gpu else None)

    times = {"alone": ours["short alone"] * 1e3, "the long one": ours["long ahead"] * 1e3}
    times |= contest.ms(results, "short behind")
    most = 0.5 if case.bytes >= 8 * case.shape.bytes(short_pages(case)) else None
    share = ours["short behind"] / ours["long ahead"]
    yield beside(f"{case}: a short load's time behind a long one", times, "ms", share, most=most)

    rates = {"no stores": case.bytes / ours["without stores"] / 1e9}
    rates |= contest.column(results, "beside stores", lambda took: case.bytes / took / 1e9)
    kept = rates[OURS] / rates["no stores"]
    yield beside(
        f"{case}: rate kept beside stores", rates, "GB/s", kept, least=0.85 if gpu else None
    )


@contest.shape_option
@contest.tokens_option
@contest.device_option
@contest.rounds_option(3)
@contest.contest_options
def run(
    models: tuple[Shape, ...], tokens: tuple[int, ...], device: str, rounds: int, **options: Any
) -> Iterator[Row]:
    lengths = tokens or [SHORT if device == "cpu" else LONG]
    cases = [Case.of(shape, n) for shape in models or MODELS for n in lengths]
    return Contest(device, **options).rows(partial(measure, rounds), cases, partial(judge, device))
