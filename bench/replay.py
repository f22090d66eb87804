"""An hour's replay at concurrency 64, both setups in one command"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from .common import Row

ROOMY = ["--hbm-tokens", "8000000"]  # a less crowded engine serves more requests in the hour


def replay(name: str, *options: str) -> Iterator[Row]:
    command = [sys.executable, "-m", "kvstore", "replay", "--json", "--concurrency=64", *options]
    began = time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children())))
            time.sleep(0.05)
        runs = json.load(process.stdout)["runs"]
    detail = " + ".join(f"{entry['requests']:,}" for entry in runs) + " requests"
    yield Row(f"{name}: seconds", detail, time.perf_counter() - began, most=30)
    yield Row(f"{name}: peak GiB", "with its daemon", peak / 2**30, most=2)


def run() -> Iterator[Row]:
    given = os.environ.get("TRACES")
    for name, paths in [("generated", [])] + ([("traces", [given])] if given else []):
        yield from replay(name, *paths)
        yield from replay(f"{name}, 8M tokens of HBM", *paths, *ROOMY)
