"""The storage backend on HiCache's real host pools."""

from contextlib import ExitStack, closing

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolTransfer,
)
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost

from kvstore import BadInput
from kvstore.connectors.sglang.storage import KVStoreStorage

from . import pools

LAYOUTS = ["layer_first", "page_first", "page_first_direct"]
TRAILING = PoolHitPolicy.TRAILING_PAGES


@pytest.fixture
def attach(pool):
    def open_storage(kv, path=pool, **others):
        storage = KVStoreStorage(pools.storage_config(kv, pool=str(path), weights="test"), {})
        stack.enter_context(closing(storage)).register_mem_pool_host(kv)
        for name, each in {"kv": kv, **others}.items():
            storage.register_mem_host_pool_v2(each, name)
        return storage

    pools.publish()
    with ExitStack() as stack:
        yield open_storage


def slots(host, pages):
    return (torch.tensor(pages)[:, None] * host.page_size + torch.arange(host.page_size)).flatten()


def indexer(layout):
    info = pools.dsa().get_device_pool_infos()[1].buffer_info
    return DSAIndexerPoolHost(
        info,
        layer_mapping={i: i for i in range(3)},
        target_device_layer_num=3,
        num_host_pages=pools.PAGES,
        transfer_page_size=64,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.uint8,
        pin_memory=False,
        io_backend="direct",
    )


def mamba(layout):
    info = pools.mamba().get_device_pool_infos()[0].buffer_info
    return MambaPoolHost(info, 2, 0, device_capacity=pools.PAGES, pin_memory=False, layout=layout)


def v4(layout):
    buffers = pools.v4().c4_kv_pool.kv_buffer
    return DeepSeekV4PagedHostPool(
        "c4", buffers, buffers[0].shape[1], pools.PAGES, 256, layout, pin_memory=False
    )


def read(host, pages):
    return [host.get_data_page(page * host.page_size).view(torch.uint8).clone() for page in pages]


def write(host, pages, low, high):
    for page in pages:
        data = host.get_dummy_flat_data_page()
        data.view(torch.uint8).random_(low, high)
        host.set_from_flat_data_page(page * host.page_size, data)


HOSTS = [
    *[(lambda layout: pools.host(pools.mha(), layout), each) for each in (*LAYOUTS, "page_head")],
    *[(lambda layout: pools.host(pools.mla(), layout), each) for each in LAYOUTS],
    *[(make, each) for make in (indexer, v4) for each in LAYOUTS],
    *[(mamba, each) for each in LAYOUTS[1:]],
]


@pytest.mark.parametrize("make, layout", HOSTS)
def test_every_host_pool_and_layout_comes_back(attach, make, layout):
    storage, keys = attach(host := make(layout)), pools.keys(1, 4)
    write(host, range(10), 1, 128)
    wanted = read(host, [3, 1, 9])
    assert storage.batch_set_v1(keys[:3], slots(host, [3, 1, 9])) == [True] * 3
    write(host, range(10), 0, 1)
    assert storage.batch_exists(keys) == 3
    assert storage.batch_get_v1(keys, slots(host, [2, 7, 1, 8])) == [True] * 3 + [False]
    assert all(map(torch.equal, read(host, [2, 7, 1]), wanted))
    assert not any(page.any() for page in read(host, [0, 3, 4, 5, 6, 8, 9]))


def test_layouts_of_one_size_miss_each_other(attach):
    hosts = [pools.host(pools.mha(), layout) for layout in ("page_first", "page_first_direct")]
    ours, other = map(attach, hosts)
    assert ours.batch_set_v1(keys := pools.keys(1, 2), slots(hosts[0], [0, 1])) == [True] * 2
    assert (ours.batch_exists(keys), other.batch_exists(keys)) == (2, 0)


def test_a_missing_side_page_shortens_the_hit(attach):
    kv, side, keys = pools.host(pools.dsa(), "page_first"), indexer("page_first"), pools.keys(1, 5)
    storage = attach(kv, indexer=side)
    storage.batch_set_v1(keys, slots(kv, range(5)))
    storage.batch_set_v2(
        [PoolTransfer("indexer", slots(side, [0, 1, 3, 4]), keys=keys[:2] + keys[3:])]
    )
    found = storage.batch_exists_v2(keys, [PoolTransfer("indexer")])
    assert (found.kv_hit_pages, found.extra_pool_hit_pages) == (2, {"kv": 5, "indexer": 2})


def test_windows_beside_a_kv_pool_without_bytes(attach):
    full, window, keys = v4("page_first"), v4("page_first"), pools.keys(1, 8)
    storage = attach(LogicalHostPool(4096, 256), c4=full, swa=window)
    write(window, range(8), 1, 256)
    assert storage.batch_set_v1(keys, slots(full, range(8))) == [True] * 8
    storage.batch_set_v2([PoolTransfer("c4", slots(full, range(8)), keys=keys)])
    for pages in [0], [3, 4], [6]:
        sent = PoolTransfer("swa", slots(window, pages), None, [keys[i] for i in pages], TRAILING)
        assert storage.batch_set_v2([sent]) == {"swa": [True] * len(pages)}
    wanted = PoolTransfer("swa", slots(window, [10, 11]), None, keys[3:5], TRAILING)
    found = storage.batch_exists_v2(keys, [PoolTransfer("c4"), wanted])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (5, [1, 5])
    assert storage.batch_get_v2([wanted]) == {"swa": [True, True]}
    assert all(map(torch.equal, read(window, [10, 11]), read(window, [3, 4])))


def test_a_head_in_use_stays_though_sglang_never_sends_it(attach, node):
    host, keys = pools.host(pools.mha(), "page_first"), pools.keys(1, 9)
    storage = attach(host, node.start("1MiB").path)
    storage.batch_set_v1(keys[:8], slots(host, range(8)))
    for seed in range(2, 20):
        assert not storage.batch_exists(keys[8:], HiCacheStorageExtraInfo(keys[:8]))
        storage.batch_set_v1(pools.keys(seed, 8), slots(host, range(8)))
    assert storage.batch_exists(keys) == 8 and node.status().evicted_pages
    node.kill()
    assert storage.batch_exists(keys) == 0
    assert storage.batch_get_v1(keys[:1], slots(host, [0])) == [False]
    assert storage.batch_set_v1(keys[:1], slots(host, [0])) == [False]


def test_an_unknown_setting_is_an_error():
    with pytest.raises(BadInput, match="unknown field `poool`"):
        KVStoreStorage(pools.storage_config(LogicalHostPool(64, 64), poool="/x"))
