"""SGLang: the linker's lookup, and the storage backend beside SGLang's own on one host pool"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import tests.sglang.conftest  # noqa: F401 (what SGLang needs on a CPU, before its import)
from kvstore.replay.daemon import temporary_pool
from tests.sglang import pools

from .common import Row, medians, new_keys, seconds
from .network import loopback_only

CONTEXT = 2218  # pages of 64 tokens
BATCH, ROUNDS = 128, 6  # SGLang reads and writes 128 pages in a call
SEGMENT = 5 * 2**30
MASTER = "127.0.0.1:50051"


def hex_keys(count: int) -> list[str]:
    return [key.tobytes().hex() for key in new_keys(count)]


def linker_lookup() -> Iterator[Row]:
    from sglang.srt.mem_cache.hicache_storage import PoolTransfer

    with (
        temporary_pool(2**30) as pool,
        closing(pools.linker(pools.mha(layers=1, pages=CONTEXT, heads=1), pool)) as linker,
    ):
        rounds = []
        for i in range(40):
            transfers = [PoolTransfer("kv", None, torch.arange(CONTEXT * 64), hex_keys(CONTEXT))]
            linker.offload(transfers)
            linker.reset()
            rounds.append([seconds(lambda: linker.lookup(f"{i}", transfers)) for _ in "ab"])  # noqa: B023
            assert linker.lookup(f"{i}", transfers)[-1] == CONTEXT
    first, again = (1e3 * each for each in medians(rounds))
    yield Row("linker, lookup of 142K tokens", "ms, key conversion included", first, most=1)
    yield Row("linker, the same again", "ms", again)


def hold_segment(ready: Any) -> None:
    """Mooncake's memory in a process of its own, where it outlives an engine as the pool does."""
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    assert not store.setup("127.0.0.1", "P2PHANDSHAKE", SEGMENT, 2**24, "tcp", "", MASTER)
    ready.set()
    time.sleep(3600)


def backend(name: str, host: Any, stack: ExitStack) -> Any:
    from sglang.srt.mem_cache.hicache_storage import HiCacheFile
    from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import MooncakeStore

    from kvstore.connectors.sglang.storage import KVStoreStorage

    if name == "kvstore":
        pool = stack.enter_context(temporary_pool(SEGMENT))
        return KVStoreStorage(pools.storage_config(host, pool=pool, weights="bench"))
    if name == "file":
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        return HiCacheFile(pools.storage_config(host), folder)
    program = next(Path(sys.prefix).glob("lib/*/site-packages/mooncake/mooncake_master"))
    master = subprocess.Popen([program, "--rpc_address=127.0.0.1"], stderr=subprocess.DEVNULL)
    stack.callback(master.wait)
    stack.callback(master.kill)
    time.sleep(2)
    if apart := name == "Mooncake":
        context = multiprocessing.get_context("spawn")
        holder = context.Process(target=hold_segment, args=[ready := context.Event()])
        holder.start()
        stack.callback(holder.kill)
        assert ready.wait(120)
    options = {"local_hostname": "127.0.0.1", "metadata_server": "P2PHANDSHAKE", "protocol": "tcp"}
    options |= {"master_server_address": MASTER, "global_segment_size": 0 if apart else SEGMENT}
    return MooncakeStore(pools.storage_config(host, **options), host)


def measure(name: str, host: Any) -> list[float]:
    """Seconds for a lookup, a get and a set, called as SGLang's controller calls them."""
    from sglang.srt.managers.cache_controller import HiCacheController as Controller

    copying = name == "file"  # which has no zero-copy calls
    get = Controller._generic_page_get if copying else Controller._page_get_zero_copy
    put = Controller._generic_page_set if copying else Controller._page_set_zero_copy
    request = SimpleNamespace(request_id="", is_terminated=lambda: False)
    data, rounds, chain = host.kv_buffer.view(torch.uint8), [], []
    pages = torch.randperm(host.size // 64)[:BATCH]
    slots = (pages[:, None] * 64 + torch.arange(64)).flatten()
    with ExitStack() as stack:
        storage = backend(name, host, stack)
        stack.enter_context(closing(storage)).register_mem_pool_host(host)
        controller = SimpleNamespace(storage_backend=storage, storage_host_pool=host, page_size=64)

        def timed(call: Callable[..., Any], wanted: object, *args: Any) -> float:
            began, result = time.perf_counter(), call(*args)
            took = time.perf_counter() - began
            assert result == wanted, f"{name} returned {result}"
            return took

        for i in range(2 * ROUNDS):
            if i == ROUNDS:  # the first rounds only touch the backend's memory
                time.sleep(11 if "Mooncake" in name else 0)  # until its read leases end
                storage.clear()
                rounds, chain = [], []
            chain += (keys := hex_keys(BATCH))
            data.view(torch.int64).random_()
            wanted = host.get_data_page(slots[-64]).clone()
            stored = timed(put, True, controller, keys, slots)
            data.zero_()
            rounds.append([timed(get, BATCH, controller, request, keys, slots), stored])
            assert torch.equal(
                host.get_data_page(slots[-64]).view(torch.uint8), wanted.view(torch.uint8)
            )
        asked = [[timed(storage.batch_exists, len(chain), chain)] for _ in range(50)]
    return medians(asked) + medians(rounds)


def run() -> Iterator[Row]:
    with loopback_only():
        yield from _run()


def _run() -> Iterator[Row]:
    os.environ.update(MC_STORE_MEMCPY="1", GLOG_minloglevel="3", MC_LOG_LEVEL="ERROR")
    pools.publish()
    yield from linker_lookup()
    for shape, device in {
        "MLA": pools.mla(layers=61, pages=BATCH),
        "GQA": pools.mha(layers=80, pages=BATCH, heads=1, width=128),
    }.items():
        host = pools.host(device, "page_first")
        names = "kvstore", "file", "Mooncake", "Mooncake in the engine"
        ours, *peers = times = [measure(name, host) for name in names]
        size = host.get_data_page(0).nbytes * BATCH
        for i, what in enumerate([f"lookup of {BATCH * ROUNDS} pages", "get", "set"]):
            shown = [
                f"{size / each[i] / 1e9:.1f}" if i else f"{each[i] * 1e3:.2f}" for each in times
            ]
            detail = ", ".join(map(" ".join, zip(names, shown, strict=True)))
            best = min(each[i] for each in peers)
            yield Row(
                f"{shape}, {what}", f"{detail} {'GB/s' if i else 'ms'}", best / ours[i], least=2
            )
