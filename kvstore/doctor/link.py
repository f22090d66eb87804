"""The GPU's checks: registering an arena, and the rate of loads beside a pinned copy."""

import shutil
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from ..directory import DEFAULT_POOL
from ..keys import page_keys
from ..pool.files import available_memory
from ..replay.daemon import temporary_pool
from ..sizes import size_text
from ..transfer.cache import Cache
from .finding import Finding, verdict

PAGES, LAYERS, PIECE, ROUNDS = 896, 8, 73_728, 5  # 504 MiB of MLA pages
SLOW_LINK = 20e9  # bytes a second: below PCIe 4 x16
SLOW_LOAD = 0.6  # of a pinned copy
SLOW_ATTACH = 20 * 2**30  # bytes a second, after a second for the rest of an attach


def devices() -> list[str]:
    if not find_spec("torch"):
        return []
    import torch

    return [f"cuda:{i}" for i in range(torch.cuda.device_count())]


def link(device: str) -> Finding:
    """Stores and loads in a pool of its own, so that no page of a live pool is evicted."""
    import torch

    size = LAYERS * PAGES * PIECE
    free = [shutil.disk_usage(Path(DEFAULT_POOL).parent).free, available_memory() // 2]
    free += [torch.cuda.mem_get_info(device)[0]] if device != "cpu" else []
    if min(free) < 2 * size:  # or it would crowd the engines
        need = f"{size_text(2 * size)} free on the GPU and in /dev/shm, and twice that in memory"
        return Finding("skip", f"a measurement needs {need}")
    host = torch.empty(LAYERS, PAGES, PIECE, dtype=torch.uint8, pin_memory=device != "cpu")
    host.view(torch.int64).random_()
    buffers, keys, slots = host.to(device, copy=True), page_keys(range(PAGES), 1), range(PAGES)
    with (
        temporary_pool(size, PAGES) as pool,
        Cache(list(buffers), "doctor", pool, timeout=30) as cache,
    ):
        cache.store(keys, slots).wait()
        plain = min(_seconds(lambda: buffers.copy_(host)) for _ in range(ROUNDS))
        buffers.zero_()
        with cache.match(keys) as hit:
            ours = min(_seconds(lambda: cache.load(hit, slots).wait()) for _ in range(ROUNDS))
    if not torch.equal(buffers.cpu(), host):
        return Finding("fail", "a load gave other bytes than were stored", "do not serve from it")
    return rates(size / ours, size / plain)


def rates(ours: float, plain: float) -> Finding:
    found = f"loads run at {ours / 1e9:.1f} GB/s, and a pinned copy at {plain / 1e9:.1f}"
    if plain < SLOW_LINK:
        fix = "check the PCIe generation and width (nvidia-smi -q), and that nothing else copies"
        return Finding("warn", found, fix)
    fix = "measure on an idle GPU; if it stays slow, see to huge pages, NUMA and iommu=pt"
    return verdict(ours >= SLOW_LOAD * plain, found, fix)


def registration(device: str, pool: Path) -> Finding:
    """Attaches to the real pool as an engine does, and neither looks up nor stores."""
    import torch

    layers = [torch.zeros(1, 16, dtype=torch.uint8, device=device)]
    with temporary_pool(2**20, 1) as trial:  # compiles the kernel, which is not to be timed
        Cache(layers, "doctor", trial, timeout=30).close()
    began = time.perf_counter()
    with Cache(layers, "doctor", pool, timeout=30) as cache:
        took, size = time.perf_counter() - began, cache.client.connection.header.capacity
    found = f"attached to {size_text(size)} in {took:.2f} s, {size / took / 2**30:.1f} GiB/s"
    return verdict(took < 1 + size / SLOW_ATTACH, found, "make the pool anew, in huge pages")


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
