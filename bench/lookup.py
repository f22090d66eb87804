"""A lookup with its lease, against a bare ZeroMQ round trip with the same keys, and the peers

Pages are cut to 128 bytes, so that kvstore's pool holds a million of them.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import click

from . import contest, echo
from .common import Row, beside, named_medians
from .contender import Contender
from .contest import OURS, Contest, Figures, Results
from .shapes import MILLION, SHAPES, Case, Shape

PIECE, PROMPTS = 128, 8  # prompts take turns, as one alone would stay in the CPU's caches
LEADS = {"mooncake": 2, "lmcache": 10}
FULL = 2200  # pages, from which the targets hold


def measure(rounds: int, contender: Contender, case: Case) -> Figures:
    def once(keys: Any) -> Figures:
        baseline, began = bare(), time.perf_counter()
        with contender.hit(keys):
            took = time.perf_counter() - began
        with contender.match(unknown):  # waits for the release, which is the server's work too
            return {"bare": baseline, "lookup": took}

    with (
        contender.attached(case) as buffers,
        echo.server() as address,
        echo.client(address, case.pages) as bare,
    ):
        (keys, source), unknown = contender.session(), contender.keys(1)
        prompts = [keys] + [contender.keys(case.pages) for _ in range(min(rounds, PROMPTS - 1))]
        for keys in prompts[1:]:
            contender.grow(keys, source)
        figures = named_medians([once(prompts[i % len(prompts)]) for i in range(rounds + 1)])
        buffers.wipe()
        contender.fetch(keys, target := buffers.slots())
        buffers.check(source, target)
    return figures


def judge(case: Case, results: Results) -> Iterator[Row]:
    name, full = f"{case.shape.name}, {case.pages:,} pages", case.pages >= FULL
    times, bare = contest.ms(results, "lookup"), results[OURS]["bare"] * 1e3
    ours = {OURS: times.pop(OURS)}
    what, figures = f"{name}: time, against a bare round trip", {"bare": bare} | ours
    yield beside(what, figures, "ms", ours[OURS] / bare, most=4 if full else None)
    for peer, took in times.items():
        what, least = f"{name}: times as fast as {peer}", LEADS.get(peer) if full else None
        yield beside(what, ours | {peer: took}, "ms", took / ours[OURS], least=least)


@contest.shape_option
@click.option(
    "--pages",
    type=click.IntRange(1, MILLION // 16),
    multiple=True,
    default=[4, FULL, 16_000],
    help="In a lookup. Repeatable.",
)
@contest.rounds_option(100)
@contest.contest_options
def run(
    models: tuple[Shape, ...], pages: tuple[int, ...], rounds: int, **options: Any
) -> Iterator[Row]:
    cases = [Case(shape.shrunk(PIECE), n) for shape in models or [SHAPES["mla"]] for n in pages]
    rivals = Contest("cpu", **options)
    return rivals.rows(partial(measure, rounds), cases, judge, MILLION * PIECE, 2 * PROMPTS)
