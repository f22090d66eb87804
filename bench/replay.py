"""The replayer: an hour at concurrency 64, ten times the traces, and 256 live lanes on one core"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from .common import Row

ROOMY = ["--hbm-tokens", "8000000"]  # a less crowded engine serves more requests in the hour
BLOCKS = 142_000 // 64


class Cost(NamedTuple):
    runs: list[dict[str, Any]]
    seconds: float
    peak_gib: float  # with its daemon
    cpu_s: float


def replay(*options: object, one_core: bool = False) -> Cost:
    command = [sys.executable, "-m", "kvstore", "replay", "--json", *map(str, options)]
    began, peak, cpu = time.perf_counter(), 0, 0.0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if one_core:
            process.cpu_affinity(process.cpu_affinity()[:1])
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
                cpu = sum(process.cpu_times()[:2])
            time.sleep(0.05)
        runs = json.load(process.stdout)["runs"]
    return Cost(runs, time.perf_counter() - began, peak / 2**30, cpu)


def write_sessions(folder: str, count: int) -> None:
    """Of 20 requests, with 142K tokens in, 200 to 600 out, and pauses of up to 2 s."""
    draw = random.Random(0)
    for name in range(count):
        calls = [
            {
                "t": i + draw.random(),
                "in": 64 * (BLOCKS + i),
                "out": draw.randint(200, 600),
                "hash_ids": [*range(BLOCKS + i)],
            }
            for i in range(20)
        ]
        Path(folder, f"{name}.json").write_text(json.dumps({"requests": calls}))


def hours() -> Iterator[Row]:
    given = os.environ.get("TRACES")
    for name, paths in [("generated", [])] + ([("traces", [given])] if given else []):
        for case, options in (name, []), (f"{name}, 8M tokens of HBM", ROOMY):
            cost = replay("--concurrency=64", *paths, *options)
            detail = " + ".join(f"{entry['requests']:,}" for entry in cost.runs) + " requests"
            yield Row(f"{case}: seconds", detail, cost.seconds, most=30)
            yield Row(f"{case}: peak GiB", "with its daemon", cost.peak_gib, most=2)


def growth() -> Iterator[Row]:
    costs = []
    for count in 30, 300:
        with tempfile.TemporaryDirectory() as folder:
            write_sessions(folder, count)
            costs.append(replay(folder, "--whole", "--pool-tokens=4000000"))
    for what, field, most in ("time", "seconds", 10), ("memory", "peak_gib", 1.25):
        few, many = (getattr(cost, field) for cost in costs)
        detail = f"{few:.3g} to {many:.3g} {field.removeprefix('peak_')}"
        yield Row(f"ten times the traces: {what}", detail, many / few, most=most)


def client() -> Iterator[Row]:
    mock, pipe = [sys.executable, "-m", "tests.mock_engine"], subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        psutil.Popen(mock, stdin=pipe, stdout=pipe, text=True) as server,
    ):
        server.cpu_affinity(server.cpu_affinity()[-1:])
        write_sessions(folder, 16)
        options = "--url", server.stdout.readline().strip(), "--concurrency=256", "--warmup=1"
        cost = replay(folder, *options, "--duration=30", "--api-key-env=NONE", one_core=True)
    (run,) = cost.runs
    load = (
        f"{run['requests'] / 30:.0f} requests and {run['output_tokens_per_s']:,.0f} tokens a second"
    )
    yield Row("256 live lanes: success rate", load, run["success_rate"], least=1)
    lag = {name: seconds * 1000 for name, seconds in run["client_lag_s"].items()}
    used = f"p99 {lag['p99']:.0f} ms, on {cost.cpu_s / cost.seconds:.0%} of a core"
    yield Row("256 live lanes: p90 lag, ms", used, lag["p90"], most=10)


def run() -> Iterator[Row]:
    for part in hours, growth, client:
        yield from part()
