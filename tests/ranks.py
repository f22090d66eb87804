"""Run by test_split.py: real ranks in groups of 2, 4 and 8, on gloo or with a GPU each."""

import json
import multiprocessing
import os
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from kvstore import BadInput, Cache, Error
from kvstore.transfer import mover, split

from .layouts import Buffers
from .support import chain, eventually

POOL, DAEMON, DEVICE, WORLD, LAYOUT = *sys.argv[1:4], int(sys.argv[4]), "mla"
KEYS = chain("split", 23)


def check(cache, target, pages, hit=None):
    """Loads into wiped slots of this rank's own, a layer at a time. Returns the pages it read."""
    slots = np.random.default_rng(dist.get_rank()).permutation(24)[:pages]
    source, expected = (Buffers(LAYOUT, DEVICE, seed) for seed in (0, 1))
    target.copy_slots(expected, range(24), range(24))
    load = cache.load((hit or cache.match(KEYS))[:pages], slots)
    expected.copy_slots(source, range(pages), slots)
    eventually(load.landed, 60)
    read = load.bytes / cache.space.page_bytes
    assert (target == expected) == load.done() == (read == pages) or pages == 1
    for layer in range(len(target.layers)):
        load.wait_layer(layer)
        assert torch.equal(target.storage[layer], expected.storage[layer])
    load.wait()
    assert load.done() and target == expected
    return read


def rank(number, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if DEVICE == "cuda":
        torch.cuda.set_device(number)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=WORLD)
    read, target, last = {}, Buffers(LAYOUT, DEVICE, seed=1), number == WORLD - 1
    for ranks in [n for n in (2, 4, 8) if n <= WORLD] or [1]:
        exchange = split.Exchange(ranks, DEVICE, least_bytes=2)
        cache = Cache(target.layers, "m", POOL, timeout=60, exchange=exchange)
        for pages in 1, 7, 23:
            read[f"{ranks} ranks, {pages} pages"] = check(cache, target, pages)
        exchange.memory = exchange.memory[: 2 * ranks * cache.space.page_bytes]
        read[f"{ranks} ranks, in rounds"] = check(cache, target, 23)

    if last:
        with pytest.raises(BadInput, match="0 pages in the hit"):
            cache.load(cache.match(chain("other", 23)), range(23))
    read["one rank lacks its hit"] = 0 if last else check(cache, target, 23)
    read["ranks differ"] = check(cache, target, 22 + number % 2)
    shard = Cache(target.layers, "m", POOL, timeout=60, shard=number % 2, exchange=exchange)
    read["shards differ"] = check(shard, target, 23)
    exchange.least_bytes = 8 * cache.space.page_bytes
    read["too small"] = check(cache, target, 7)
    hit = cache.match(KEYS)
    dist.barrier()
    if not number:
        os.kill(int(DAEMON), 9)
    dist.barrier()
    read["no daemon"] = check(cache, target, 23, hit)
    if WORLD > 1:
        load, exchange.gather = cache.load(hit, range(23)), lambda size: 1 / 0
        with pytest.raises(ZeroDivisionError):
            load.wait_layer(0)
        del exchange.gather
        with pytest.raises(Error, match="out of step"):
            load.wait()
    cache.close()
    os.write(1, json.dumps(read).encode() + b"\n")


torch.set_num_threads(1)
mover.GROUP_BYTES = 1  # so that each layer is exchanged alone
for part in None, 0, 1:
    with Cache(Buffers(LAYOUT, seed=0).layers, "m", POOL, shard=part, timeout=60) as writer:
        writer.store(KEYS, range(23)).wait()
fork = multiprocessing.get_context("fork")
processes = [fork.Process(target=rank, args=[i, f"{POOL}/.."], daemon=True) for i in range(WORLD)]
for process in processes:
    process.start()
while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
    time.sleep(0.01)
