"""Avoidable recompute under the learned eviction, against leaf-first LRU and Belady

These are counts from a real pool on a virtual clock. With traces it takes several minutes.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import click
import numpy as np

from kvstore.replay import reading, synthetic
from kvstore.replay.traces import Trace

from .common import Row, beside
from .traffic import HOUR, Model, Player, Sglang, Vllm, Workload, lanes, session, then

SIZES = 0.25, 0.5, 0.75, 1  # of the pool, in working sets
TARGETS = 0.72, 0.85, 0.95, 0.87
HINTED, NO_WORSE, COMBINED = 0.72, 1.02, 0.5
PACKING = 1.29  # docs/packing.md
UNIT = "% of pages"
ENGINES = {
    "SGLang": (Sglang, Model()),
    "SGLang, window layers": (Sglang, Model(window=16)),
    "SGLang, Mamba layers": (Sglang, Model(window=1, state_bytes=1024)),
    "vLLM, two shards": (Vllm, Model(shards=2)),
    "vLLM, two ranks write one copy": (Vllm, Model(split=2)),
    "vLLM, window layers": (Vllm, Model(window=16)),
    "vLLM, Mamba layers": (Vllm, Model(window=1, state_bytes=1024)),
}


@cache
def waste(work: Workload, size: float, eviction: str, engine: type = Player, **how: Any) -> float:
    return 100 * work.avoidable(engine(work, size * work.ideal[1], eviction, **how).play())


def compare(
    name: str, work: Workload, size: float, most: float = NO_WORSE, hints: bool = False, **how: Any
) -> Row:
    lru, ours = waste(work, size, "lru", **how), waste(work, size, "density", hints=hints, **how)
    figures = {"density": ours, "LRU": lru}
    if not how:
        figures["Belady"] = 100 * work.avoidable(work.belady(int(size * work.ideal[1]))[0])
    what = f"{size} working sets: {name}{', with hints' * hints}"
    return beside(what, figures, UNIT, ours / lru if lru else 1 + ours, most=most)


def combined(work: Workload) -> Iterator[Row]:
    """Packing is modelled, as a pool of that many times the pages."""
    sizes = *SIZES, 1.25, 1.5, 2
    curve = np.log([max(waste(work, size, "lru"), 1e-3) for size in sizes])
    for size in SIZES:
        lru, ours = waste(work, size, "lru"), waste(work, size * PACKING, "density", hints=True)
        what = f"{size} working sets: packed (modelled), with hints"
        yield beside(what, {"density": ours, "raw LRU": lru}, UNIT, ours / lru, most=COMBINED)
        equal = np.interp(-np.log(max(ours, 1e-3)), -curve, sizes)
        detail = f"raw LRU needs {equal:.2f} for that hit rate"
        yield Row(f"{what}, share of DRAM saved", detail, 1 - size / equal)


def changes(agents: list[Trace], servers: list[Trace]) -> Iterator[Row]:
    """Each change comes after an hour, and what follows is measured at once."""
    before = lanes(agents, HOUR)
    faster = [call._replace(time=call.time / 5) for call in lanes(agents[::-1], 1.5 * HOUR)]
    cases = {"agents, then five times as fast": (before, faster, 0.3 * HOUR)}
    for server in servers:
        cases[f"agents, then {server.name}"] = before, session(server), HOUR / 3
    for server in servers[:1]:
        cases[f"{server.name}, then agents"] = session(server), before, HOUR
    for name, (first, second, seconds) in cases.items():
        yield compare(name, Workload(then(first, HOUR, second), HOUR, HOUR + seconds), 0.5)


def short(traces: list[Trace], hours: float = 2, shared: int = 0) -> Workload:
    return Workload(lanes(traces, hours * HOUR), HOUR / 2, hours * HOUR, shared)


def read(path: Path | None) -> list[Trace]:
    return [*reading.read(reading.find([path]).items())] if path else []


FOLDER = click.Path(exists=True, path_type=Path)


@click.option("--traces", type=FOLDER, envvar="TRACES", help="WEKA and Mooncake traces.")
@click.option("--other-traces", type=FOLDER, help="More WEKA sessions, to be no worse than LRU on.")
def run(traces: Path | None = None, other_traces: Path | None = None) -> Iterator[Row]:
    given = read(traces)
    agents, servers = ([each for each in given if each.timed == timed] for timed in (False, True))
    if agents:
        sample = Workload(lanes(agents, 6 * HOUR), HOUR, 6 * HOUR)
        yield from (compare("agents", sample, *each) for each in zip(SIZES, TARGETS, strict=True))
        yield from (compare("agents", sample, size, HINTED, hints=True) for size in SIZES)
    for server in servers:
        work = Workload(session(server))
        yield from (compare(server.name, work, size) for size in (0.25, 0.5, 1))
    if others := read(other_traces):
        work = short(others)
        for hints in False, True:
            yield from (compare("other agents", work, size, hints=hints) for size in (0.5, 1))
    yield compare("generated", short([*synthetic.generate(0)]), 0.5)
    if agents:
        yield compare("restarts", short(agents), 0.5, restart_s=600)
        yield from changes(agents, servers)
        work = short(agents, 1.25, shared=synthetic.SHARED_BLOCKS)
        for name, (engine, model) in ENGINES.items():
            yield compare(name, work, 0.5, hints=True, engine=engine, model=model)
        yield from combined(sample)
