"""The linker on SGLang's real pool objects, called as its tree calls it."""

import logging
from contextlib import ExitStack, closing

import pytest
import torch
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.hicache_storage import PoolTransfer

from kvstore import BadInput, Cache, Unavailable
from kvstore.connectors import engines

from ..engines import DEVICE
from ..support import chain, eventually
from . import pools


@pytest.fixture
def attach():
    pools.publish()
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(pools.linker(*args, **options)))


def transfers(linker, keys, pages=None, window=2):
    """What the tree sends for `keys`, which lie in `pages`."""
    found, size = [], linker._page
    for name in sorted(linker._sources):
        count = {"kv": len(keys), "swa": window, "mamba": 1}[name]
        slots = None if pages is None else torch.tensor(pages[-count:])
        if pages is not None and name != "mamba":
            slots = (slots[:, None] * size + torch.arange(size)).flatten()
        slots = None if pages is None else slots.to(DEVICE)
        found.append(PoolTransfer(name, device_indices=slots, keys=keys[-count:]))
    return found


def offload(linker, sent):
    assert linker.offload(sent)
    eventually(linker.num_completed_offloads)
    return linker.pop_completed_offload()


def load(linker, keys, pages):
    assert linker.load("r", transfers(linker, keys, pages))
    index, counter = linker.start_layer_wise_loading(), linker.layer_done_counter
    counter.set_consumer(index)
    for layer in 0, 0, counter.num_layers - 1:
        counter.wait_until(layer)
    return linker.finish_layer_wise_loading(index)


def rows(tensors, tokens=1):
    """Bytes, with a page in each row."""
    whole = (t[: len(t) // tokens * tokens] for t in tensors if t.numel())
    return [t.view(len(t) // tokens, -1).view(torch.uint8) for t in whole]


def state_of(pool):
    """Each buffer, and how many of a hit's last pages it must get back. Not by our own account."""
    if hasattr(pool, "c4_kv_pool"):
        sizes = pool.c4_kv_pool, pool.c128_kv_pool
        every = rows([t for each in sizes if each for t in each.kv_buffer])
        every += rows(pool.c4_indexer_kv_pool.index_k_with_scale_buffer if pool.c4_kv_pool else [])
        states = [s for s in pool.compress_state_pools + pool.indexer_compress_state_pools if s]
        last = rows(pool.swa_kv_pool.kv_buffer)
        last += [rows([s.kv_score_buffer.kv_score], s.ring_size)[0] for s in states if s.ratio == 4]
        return [(t, 5) for t in every] + [(t, 2) for t in last]
    if hasattr(pool, "swa_kv_pool"):
        return state_of(pool.full_kv_pool) + [(t, 2) for t, _ in state_of(pool.swa_kv_pool)]
    if hasattr(pool, "mamba_pool"):
        state = pool.mamba_pool.mamba_cache
        return state_of(pool.full_kv_pool) + [
            (t, 1) for t in rows([*state.temporal, *state.conv[0]])
        ]
    if hasattr(pool, "k_buffer"):
        return [(t, 5) for t in rows(pool.k_buffer + pool.v_buffer, 1 if pool.use_hnd else 64)]
    found = rows(pool.kv_buffer, 64) + rows(getattr(pool, "index_k_with_scale_buffer", []))
    return [(t, 5) for t in found]


MODELS = {
    "gqa": lambda: (pools.mha(), (), ()),
    "gqa, heads first": lambda: (pools.mha(kv_cache_layout="hnd"), (), ()),
    "gqa with an eagle draft": lambda: (pools.mha(), (), [pools.mha(layers=1, heads=4)]),
    "mla with a gqa draft": lambda: (pools.mla(), (), [pools.mha(layers=5)]),
    "dsa with mtp": lambda: (pools.dsa(), [pools.dsa(1)], ()),
    "dsa with shared indexers": lambda: (pools.dsa(skip_topk_layers=[False, True, False]), (), ()),
    "sliding window": lambda: (pools.swa(), (), [pools.swa()]),
    "mamba and gqa": lambda: (pools.hybrid(), [pools.mha(layers=1)], ()),
    "mamba and mla": lambda: (
        pools.hybrid(use_mla=True, kv_lora_rank=512, qk_rope_head_dim=64),
        (),
        (),
    ),
    "v4": lambda: (pools.v4(), (), ()),
    "v4 with mtp": lambda: (pools.v4(), [pools.v4([0], is_draft_worker=True)], ()),
}


@pytest.mark.parametrize("model", MODELS)
def test_every_buffer_comes_back(attach, pool, model):
    target, packed, sidecar = MODELS[model]()
    linker, keys = attach(target, pool, packed, sidecar), pools.keys(1, 5)
    state = [each for part in (target, *packed, *sidecar) for each in state_of(part)]
    before = [tensor.random_(1, 256).clone() for tensor, _ in state]
    source, destination = [3, 1, 4, 5, 9], [2, 7, 1, 8, 6]
    assert offload(linker, transfers(linker, keys, source))
    for tensor, _ in state:
        tensor.zero_()
    assert linker.lookup("r", transfers(linker, keys))[-1] == 5 and load(linker, keys, destination)
    for (tensor, count), old in zip(state, before, strict=True):
        assert torch.equal(tensor[destination[-count:]], old[source[-count:]])
        assert tensor.any(dim=1).sum() == count


def test_mla_ranks_split_the_writes_and_gqa_ranks_do_not(attach, pool, running):
    linkers, keys = [], pools.keys(1, 8)
    for rank in range(4):
        pools.publish(rank, 4)
        linkers.append(attach(pools.dsa(), pool, (), [pools.mha()]))
    for done, linker in enumerate(linkers, 1):
        assert offload(linker, transfers(linker, keys, range(8)))
        assert running.status().pages == done * (2 + 8)
    assert linkers[0].lookup("r", transfers(linkers[0], keys))[-1] == 8


@pytest.mark.parametrize("cp", [1, 4])
def test_ranks_split_only_with_those_on_their_node(attach, pool, running, cp):
    for rank in 2, 3:
        pools.publish(rank, 4, nnodes=2, attn_cp_size=cp)
        linker = attach(pools.mla(), pool)
        assert offload(linker, transfers(linker, pools.keys(1, 8), range(8)))
    assert [space.pages for space in running.status().spaces] == [8]


def test_kv_of_another_dtype_misses(attach, pool):
    ours, other = (attach(pools.mha(dtype), pool) for dtype in (torch.bfloat16, torch.float16))
    assert offload(ours, transfers(ours, keys := pools.keys(1, 3), range(3)))
    assert ours.lookup("r", transfers(ours, keys)) == [1, 2, 3]
    assert other.lookup("r", transfers(ours, keys)) == []


def test_a_hit_ends_only_where_every_pool_has_its_state(attach, pool):
    linker, keys = attach(pools.hybrid(), pool), pools.keys(1, 6)
    assert offload(linker, transfers(linker, keys, range(6))[:1])
    assert linker.lookup("none", transfers(linker, keys)) == []
    for end in 1, 3:
        assert offload(linker, transfers(linker, keys[:end], range(end)))
    assert linker.lookup("r", transfers(linker, keys)) == [1, 3]
    assert linker.lookup("r", transfers(linker, keys[:2])) == [1]  # another rank had {1, 2}


def test_a_promised_hit_loads_after_pressure_and_the_daemons_death(attach, node):
    device = pools.mha()
    linker, keys = attach(device, node.start("1MiB").path), pools.keys(1, 4)
    wanted = device.k_buffer[2].normal_()[: 4 * 64].clone()
    assert offload(linker, transfers(linker, keys, range(4)))
    assert linker.lookup("r", transfers(linker, keys))[-1] == 4
    device.k_buffer[2].zero_()
    for seed in range(2, 20):
        assert offload(linker, transfers(linker, pools.keys(seed, 8), range(8)))
    assert node.status().evicted_pages > 100
    node.kill()
    assert load(linker, keys, range(4)) and torch.equal(device.k_buffer[2][: 4 * 64], wanted)
    assert linker.lookup("r", transfers(linker, keys)) == []
    assert not offload(linker, transfers(linker, keys, range(4)))


def test_tails_are_evicted_before_heads(attach, node):
    linker, keys = attach(pools.mha(), node.start("1MiB").path), pools.keys(1, 16)
    assert offload(linker, transfers(linker, keys, range(16)))
    with Cache([torch.zeros(32, 24576, dtype=torch.uint8)], "other", node.path) as cache:
        cache.store(chain("a", 32), range(32)).wait()
    assert linker.lookup("r", transfers(linker, keys)) == list(range(1, 11))


def test_waiting_requests_lease_a_quarter_of_the_pool_at_most(attach, node):
    linker = attach(pools.mha(), node.start("1MiB").path)
    for seed in range(10):
        assert offload(linker, transfers(linker, pools.keys(seed, 4), range(4)))
    for seed in range(10):
        assert linker.lookup(str(seed), transfers(linker, pools.keys(seed, 4)))[-1] == 4
    eventually(lambda: node.status().leased_pages == 8)
    assert load(linker, pools.keys(0, 4), range(4))  # one that was let go is looked up again
    linker.reset()
    eventually(lambda: node.status().leased_pages == 0)
    assert node.status().pages == 40


def test_nothing_raises_into_the_scheduler(attach, pool):
    linker, wrong = attach(pools.mha(), pool), ["not a key"]
    assert linker.lookup("r", transfers(linker, wrong)) == []
    assert not load(linker, wrong, [1]) and not offload(linker, transfers(linker, wrong, [1]))


def test_start_up_errors_name_their_cause(attach, pool, node, caplog, monkeypatch):
    four_bits = memory_pool.MHATokenToKVPoolFP4(
        1024, 64, torch.float4_e2m1fn_x2, 2, 32, 2, **pools.ON_DEVICE
    )
    with pytest.raises(BadInput, match="cannot save MHATokenToKVPoolFP4"):
        attach(four_bits, pool)
    scaled = pools.mha()
    scaled.k_scale_buffer = scaled.v_scale_buffer = [torch.zeros(9)]
    with pytest.raises(BadInput, match="MHATokenToKVPool whole: it has 72 bytes beside its KV"):
        attach(pools.mla(), pool, (), [scaled])
    with pytest.raises(BadInput, match="unknown field `sise`"):
        attach(pools.mha(), pool, sise="1GiB")
    with pytest.raises(Unavailable, match="kvstore-server --size"):
        attach(pools.mha(), node.path)
    monkeypatch.setitem(engines.TESTED, "sglang", "0.9")
    with caplog.at_level(logging.WARNING):
        engines.engine_version("sglang")
    assert "tested with sglang 0.9, and this is 1.0.1" in caplog.text


@pytest.mark.gpu
def test_copies_follow_the_models_stream_and_the_scheduler_never_waits(attach, pool):
    device, model = pools.mha(), torch.cuda.Stream()
    linker, values = attach(device, pool, stream=model), device.v_buffer[2][: 4 * 64]

    def forward(value):
        with torch.cuda.stream(model):
            torch.cuda._sleep(10**9)
            values.fill_(value)
            return model.record_event()

    for seed in 1, 2:  # a kernel's first use may wait for the GPU, as it is loaded
        keys = pools.keys(seed, 4)
        sent = transfers(linker, keys, range(4))
        busy = forward(seed)
        assert linker.offload(sent)
        waited = busy.query()
        eventually(linker.num_completed_offloads)
        assert linker.pop_completed_offload() and linker.lookup("r", sent)[-1] == 4
        busy = forward(0)
        assert linker.load("r", sent)
        assert linker.finish_layer_wise_loading(linker.start_layer_wise_loading())
        waited |= busy.query()
        with torch.cuda.stream(model):
            assert (values == seed).all()
    assert not waited
