"""Reads from the disk and cluster tiers, beside fio, LMCache and Mooncake's own get.

Ours is `cache.match(keys, wait=...)` on a real daemon whose DRAM has lost the pages, from the call
until all are leased. The others are bare reads into memory. Every contender reads once a round.
"""

import json
import mmap
import os
import select
import shutil
import subprocess
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import click
import numpy as np

from kvstore.keys import Keys
from kvstore.sizes import size
from kvstore.space import RAW, Space
from kvstore.tiers import cluster, disk_files
from kvstore.tiers.checks import full_names
from kvstore.tiers.disk import MAX_SEGMENT, Disk
from tests.cluster.mooncake import ADDRESS, Mooncake
from tests.support import Node, chain
from tests.tiers import Engine, start

from . import peers, shapes
from .common import Row, beside, named_medians, seconds
from .network import loopback_only

ROUNDS = 5
PARTS = ["disk", "cluster", "opening"]
Timers = dict[str, Callable[[], float]]  # each reads all the pages, and returns the seconds


class Ours:
    def __init__(self, stack: ExitStack, page_bytes: int, pages: int, *options: object) -> None:
        pool = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvstore-"))
        node = stack.enter_context(closing(Node(Path(pool))))
        start(node, *options, size=str(2 * pages * page_bytes))
        self.engine = stack.enter_context(Engine(node.path, page_bytes=page_bytes, slots=pages))
        self.keys = chain("bench", pages)
        self.engine.store(self.keys)
        self.engine.written(pages)

    def read(self) -> float:
        self.engine.push_out()
        hits, cache = [], self.engine.cache
        took = seconds(lambda: hits.append(cache.match(self.keys, wait=60)))
        with hits[0] as hit:
            assert len(hit) == len(self.keys)
        return took


def fio(files: list[Path]) -> float:
    """The better of two queues of sequential direct reads, of the tier's own files."""
    command = ["fio", "--readonly", "--output-format=json", "--rw=read", "--direct=1"]
    command += ["--ioengine=libaio", "--file_service_type=sequential", "--thread"]
    command += ["--filename=" + ":".join(str(file).replace(":", r"\:") for file in files)]
    command += ["--name=a", "--bs=1M", "--iodepth=16"]
    command += ["--name=b", "--bs=4M", "--iodepth=2", "--stonewall"]
    huge = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # pages, as the others have
    jobs = json.loads(subprocess.check_output(command, env=huge))["jobs"]
    return sum(file.stat().st_size for file in files) / max(j["read"]["bw_bytes"] for j in jobs)


def forget(folder: Path) -> None:
    """Drop its files from the page cache."""
    os.sync()
    for file in folder.iterdir():
        with file.open() as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def lmcache(stack: ExitStack, library: Path, folder: Path, rows: Any) -> Timers:
    """Its native file backend, with a file for each 256 tokens, and a cold page cache."""
    import_module("torch")  # whose libraries it links to
    spec = spec_from_file_location("lmcache_fs", library)
    spec.loader.exec_module(module := module_from_spec(spec))
    chunks = [row.data for row in rows]
    names = [f"model@00000000@0@{i:064x}" for i in range(len(chunks))]

    def done(client: Any, submit: Callable[..., object]) -> None:
        submit(names, chunks)
        while not (results := client.drain_completions()):
            select.select([client.event_fd()], [], [])
        assert results[0][1] and all(results[0][3] or ()), results

    def read(client: Any) -> float:
        forget(folder)
        return seconds(lambda: done(client, client.submit_batch_get))

    plain, direct = (
        stack.enter_context(closing(module.LMCacheFSClient(str(folder), 4, "", each, 0, 256, 0)))
        for each in (False, True)
    )
    done(direct, direct.submit_batch_set)
    return {"LMCache": lambda: read(plain), "LMCache with O_DIRECT": lambda: read(direct)}


def mooncake(stack: ExitStack, space: Space, keys: Any) -> Timers:
    """The same objects, each into one buffer, with the same settings."""
    store = stack.enter_context(closing(cluster.join(ADDRESS, 0, "127.0.0.1", "tcp")))
    names = cluster.objects(space, RAW, full_names(space, Keys.pack(keys)))
    rows = memory(len(names), space.room + 64)
    assert not store.register_buffer(rows.ctypes.data, rows.nbytes)
    sizes = [rows.shape[1]] * len(rows)

    def get() -> None:
        buffers = (rows.ctypes.data + rows.shape[1] * np.arange(len(rows))).tolist()
        assert min(store.batch_get_into(names, buffers, sizes)) > 0

    return {"Mooncake": lambda: seconds(get)}


def memory(rows: int, row_bytes: int) -> Any:
    pages = mmap.mmap(-1, rows * row_bytes, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(pages, np.uint8)[:] = 1
    return np.frombuffer(pages, np.uint8).reshape(rows, row_bytes)


def rates(ours: Ours, others: Timers, total: int) -> dict[str, float]:
    timers = {"kvstore": ours.read, **others}
    rounds = [
        {who: total / 1e9 / read() for who, read in timers.items()} for _ in range(ROUNDS + 1)
    ]
    assert ours.engine.load(ours.keys)[0] == len(ours.keys)
    return named_medians(rounds)


def from_disk(case: shapes.Case, place: Path, library: Path | None) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place)))
        options = "--disk", folder / "ours", "--disk-size", max(2**34, 2 * case.bytes)
        ours = Ours(stack, case.shape.bytes(1), case.pages, *options)
        others: Timers = {"fio": lambda: fio(sorted(folder.glob("ours/*.pages")))}
        if library:
            rows = memory(chunks := case.tokens // 256, case.bytes // chunks)
            others |= lmcache(stack, library, folder / "lmcache", rows)
        found = rates(ours, others, case.bytes)
    ours, disk = found["kvstore"], found["fio"]
    yield beside(f"{case}: disk, to fio", found, "GB/s", ours / disk, least=0.8)
    for who in [*found][2:]:  # twice as fast, if the disk allows it
        least, both = 2 if 2 * found[who] <= disk else None, {"kvstore": ours, who: found[who]}
        yield beside(f"{case}: disk, to {who}", both, "GB/s", ours / found[who], least=least)


def opening(place: Path) -> Iterator[Row]:
    """The entries of a full 2 TiB of 320 KiB pages, with a cold page cache and no pages."""
    segments, pages = 2**41 // MAX_SEGMENT, MAX_SEGMENT // (320 * 2**10)
    entries, random = np.ones(pages, disk_files.ENTRY), np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=place) as folder:
        with closing(Disk(np.zeros(1, np.uint8), folder, 2**30)) as disk:
            disk.flush("other")
        for number in range(1, segments + 1):
            entries["name"] = random.integers(2**64, size=pages, dtype=np.uint64)
            entries.tofile(Path(folder, disk_files.KEYS.format(number)))
            Path(folder, disk_files.PAGES.format(number)).touch()
        forget(Path(folder))
        tracemalloc.start()
        disks = []
        took = seconds(lambda: disks.append(Disk(np.zeros(1, np.uint8), folder, 2**30)))
        kept, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        disks[0].close()
    detail = f"{segments * pages:,} pages; {kept / 2**20:.0f} MiB, and {most / 2**20:.0f} at most"
    yield Row("2 TiB: seconds to open", detail, took)


def from_cluster(case: shapes.Case) -> Iterator[Row]:
    with Mooncake() as nodes, ExitStack() as stack:
        nodes.peer(case.bytes * 5 // 4)
        options = "--cluster", ADDRESS, "--cluster-memory", 0
        ours = Ours(stack, case.shape.bytes(1), case.pages, *options)
        found = rates(ours, mooncake(stack, ours.engine.space, ours.keys), case.bytes)
    ratio = found["kvstore"] / found["Mooncake"]
    yield beside(f"{case}: cluster, to Mooncake", found, "GB/s", ratio, least=0.9)


@click.option("--only", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--shape", "models", type=shapes.shape, multiple=True, default=["mla", "gqa16"])
@click.option("--prefix-size", type=size, default="512MiB", help="It takes five times the memory.")
@click.option("--disk", type=Path, default="/var/tmp", help="A directory on the disk to measure.")
@peers.folder_option
def run(
    parts: list[str], models: list[shapes.Shape], prefix_size: int, disk: Path, folder: Path
) -> Iterator[Row]:
    library = next(peers.environment(folder, "lmcache").glob("lmcache/lmcache_fs.*.so"), None)
    needs = {"fio": shutil.which("fio"), "LMCache": library, "Mooncake": find_spec("mooncake")}
    for name in (name for name, there in needs.items() if not there):
        click.echo(f"{name} is not installed, and is left out; see docs/tiers.md", err=True)
    chunks = [shapes.Case.of(shape, 256) for shape in models]
    cases = [each._replace(pages=each.pages * max(prefix_size // each.bytes, 1)) for each in chunks]
    for case in cases if "disk" in parts and needs["fio"] else ():
        yield from from_disk(case, disk, library)
    if "cluster" in parts and needs["Mooncake"]:
        with loopback_only():  # just one, as Mooncake's threads stay in the first
            for case in cases:
                yield from from_cluster(case)
    if "opening" in parts:
        yield from opening(disk)
