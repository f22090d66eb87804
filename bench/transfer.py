"""Loads (from the lookup to done) and stores, against one contiguous copy and the peers

By default: every model's shape, at 64, 4,096, 141,824 and 1M tokens where that is under 10 GiB. On
a CPU, at 64 and 8,192 tokens.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from . import contest
from .buffers import PlainCopy
from .common import Row, beside, named_medians
from .contender import Contender
from .contest import OURS, Contest, Figures, Results
from .shapes import FUSED, LONG, MILLION, MODELS, SHORT, Case, Shape


def measure(rounds: int, contender: Contender, case: Case) -> Figures:
    def store() -> Figures:
        keys, source, target = contender.keys(case.pages), buffers.slots(), buffers.slots()
        buffers.fill()
        contender.prepare()
        baseline = plain.seconds(load=False)
        began, wait = time.perf_counter(), contender.store(keys, source)
        started = time.perf_counter() - began
        wait()
        took = time.perf_counter() - began
        buffers.wipe()
        contender.settle(keys)
        contender.fetch(keys, target)
        buffers.check(source, target)
        return {"plain store": baseline, "store": took, "start store": started}

    def load(keys: Any, source: Any) -> Figures:
        target = buffers.slots()
        buffers.wipe()
        baseline = plain.seconds(load=True)
        began = time.perf_counter()
        with contender.hit(keys) as hit:
            matched, loading = time.perf_counter(), contender.load(hit, target)
            started = time.perf_counter() - matched
            loading.wait()
            took = time.perf_counter() - began
        buffers.check(source, target)
        return {
            "plain load": baseline,
            "load": took,
            "start load": started,
            "match": matched - began,
        }

    with contender.attached(case) as buffers:
        plain = PlainCopy(case.bytes, contender.device)
        figures = named_medians([store() for _ in range(rounds + 1)])
        keys, source = contender.session()
        figures |= named_medians([load(keys, source) for _ in range(rounds + 1)])
        with contender.hit(keys) as hit:
            return figures | contender.placement(hit)


def judge(device: str, case: Case, results: Results) -> Iterator[Row]:
    ours, pieces = results[OURS], case.shape.groups[0].pieces
    least, lead = None, 1
    if device != "cpu":
        least = 0.93 if case.tokens > SHORT else None
    elif case.bytes >= 2**27:  # far more than the CPU's caches hold
        least = 0.8 if min(pieces) >= 2**16 else 0.5 if min(pieces) >= 4096 else None
        lead = 2 if {*pieces} in ({8192}, {73_728}) else 1
    for way in "load", "store":
        yield from contest.rate_rows(case, results, way, least, lead)
        times = contest.ms(results, f"start {way}")
        yield beside(f"{case}: ms to start a {way}", times, "ms", times[OURS], most=1)
    if case.tokens <= SHORT:
        times = {"plain copy": ours["plain load"] * 1e3} | contest.ms(results, "load")
        most = 1.15 if device != "cpu" and case.tokens == SHORT else None
        ratio = ours["load"] / ours["plain load"]
        yield beside(
            f"{case}: time of a short load, against its bytes'", times, "ms", ratio, most=most
        )
    else:
        detail = f"{case.pages:,} pages lie in {ours['runs']:,} runs"
        yield Row(f"{case}: pages in the median page's run", detail, ours["run"])
        if packed := results.get("kvstore-pack"):
            gain = packed["plain load"] / packed["load"]
            yield Row(f"{case}: packed load, against a plain copy", "", gain, least=1.15)
            yield Row(f"{case}: share of pages that packed", "", packed["packed"], least=0.99)


@contest.shape_option
@contest.tokens_option
@contest.device_option
@contest.rounds_option(5)
@contest.contest_options
def run(
    models: tuple[Shape, ...], tokens: tuple[int, ...], device: str, rounds: int, **options: Any
) -> Iterator[Row]:
    gpu = device != "cpu"
    lengths = tokens or ((64, SHORT, LONG, MILLION) if gpu else (64, 8192))
    cases = [Case.of(s, n) for s in models or MODELS + [FUSED] * (not gpu) for n in lengths]
    cases = [case for case in cases if tokens or case.bytes < 10 * 2**30 or case.tokens == 64]
    return Contest(device, **options).rows(partial(measure, rounds), cases, partial(judge, device))
