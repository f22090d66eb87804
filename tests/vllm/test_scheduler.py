"""The connector under vLLM's real scheduler, for what cannot run or be timed right on a CPU."""

import logging
import random
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.request import RequestStatus

from kvstore import BadInput, Cache, Client
from kvstore.connectors.vllm import worker
from kvstore.transfer.operations import PoolLoad

from ..engines import adapter, prompt, settled, tiny, zero_the_pool
from ..plugins import delay
from ..support import eventually
from . import rig
from .server import config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model, pool):
    with ExitStack() as stack:

        def engine(layers, *args, path=pool, **options):
            return stack.enter_context(closing(rig.Rig(model, path, layers, *args, **options)))

        yield engine


@pytest.fixture
def slow(monkeypatch):
    monkeypatch.setattr(delay, "seconds", 0.02)


@pytest.fixture
def hooked(monkeypatch):
    """The rig's layers are no modules, but its forward calls the hooks."""
    monkeypatch.setattr(worker, "_check_hooks", lambda *args: None)


LAYOUTS = ["LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


@pytest.mark.parametrize(
    "layers, layout",
    [
        *[(rig.gqa, layout) for layout in LAYOUTS],
        (rig.dsa, "LBNHC"),
        (rig.dsa, "BLHNC"),
        (rig.windows, "LBNHC"),
        (rig.mamba, "LBNHC"),
        (rig.v4, "BLHNC"),
    ],
)
def test_every_cache_comes_back(start, running, layers, layout):
    size = {"block_size": 256, "blocks": 600} if layers is rig.v4 else {}
    engine, tokens = start(layers(), layout, ranks=2, **size), prompt(1, 2310)
    assert engine.ask(tokens) == 0
    engine.forget()
    assert engine.ask([*tokens, *prompt(2, 300)]) == 2304
    engine.forget()
    engine.ask(tokens[:520])
    assert engine.ask(tokens) == 2304 - 512
    engine.forget()
    settled(running, 1)
    zero_the_pool(running)
    with pytest.raises(AssertionError, match="wrong page"):
        engine.ask(tokens)


def test_replicated_pages_are_split_between_ranks_and_shared_between_tp_sizes(start, running):
    two, one, tokens = start(rig.dsa(), ranks=2), start(rig.dsa()), prompt(1, 513)
    two.ask(tokens)
    page = 32 * (3 * 656 + 2 * 132)
    assert [each.get_kv_connector_stats().data["stored_bytes"] for each in two.workers] == [
        8 * page
    ] * 2
    assert running.status().used_bytes == 16 * page and one.ask(tokens) == 512
    assert "stored_bytes" not in one.workers[0].get_kv_connector_stats().data


def test_another_dtype_layout_tp_size_or_override_misses(start):
    tokens = prompt(1, 100)
    assert [start(rig.gqa()).ask(tokens) for _ in range(2)] == [0, 96]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
    others = [
        start(rig.gqa(dtype=torch.float16)),
        start(rig.gqa(), "LBHNC"),
        start(rig.gqa(), ranks=2),
        start(rig.gqa(), hf_overrides=rope),
    ]
    assert [each.ask(tokens) for each in others] == [0] * 4


@pytest.mark.parametrize("layers", [rig.mamba, rig.windows])
def test_the_next_turn_loads_what_was_generated(start, layers):
    engine = start(layers())
    first = engine.add(prompt(1, 100), 200)
    engine.finish()
    engine.forget()
    assert engine.ask([*first.all_token_ids, *prompt(2, 50)]) == 288


def test_it_works_without_vllms_own_prefix_cache(start):
    engine = start(rig.gqa(), enable_prefix_caching=False)
    assert [engine.ask(prompt(1, 100)) for _ in range(2)] == [0, 96]


def test_another_image_misses(start):
    engine, tokens = start(rig.gqa()), prompt(1, 100)

    def promised(image):
        feature = MultiModalFeatureSpec(None, "image", image, PlaceholderRange(5, 10))
        request = engine.request(tokens, mm_features=[feature])
        return request, engine.scheduler.connector.get_num_new_matched_tokens(request, 0)[0]

    plain = engine.add(tokens)
    plain.block_hashes[:] = promised("cat")[0].block_hashes  # the rig has no encoder
    engine.finish()
    assert (promised("cat")[1], promised("dog")[1]) == (96, 0)


def test_an_adapter_from_before_the_start_is_known_by_its_files(start, tmp_path, monkeypatch):
    monkeypatch.setattr("kvstore.connectors.vllm.engine.started", time.time)
    answers = []
    for seed in 1, 1, 2:
        lora = LoRARequest("a", 1, adapter(tmp_path, seed))
        answers.append(start(rig.gqa()).ask(prompt(1, 100), lora_request=lora))
    assert answers == [0, 96, 0]


@pytest.mark.parametrize(
    "layers, mode", [(rig.windows, "async"), (rig.mamba, "async"), (rig.dsa, "layerwise")]
)
def test_preemptions_aborts_and_resets_during_slow_copies(start, node, slow, hooked, layers, mode):
    connector = config(node.start("2MiB").path, mode)
    blocks = 45 if layers is rig.windows else 25
    engine = start(layers(), blocks=blocks, ranks=2, max_model_len=400, connector=connector)
    chance, requests = random.Random(0), []
    for _ in range(500):
        live = [each for each in requests if not each.is_finished()]
        if len(live) < 6 and chance.random() < 0.3:
            tokens = prompt(chance.randrange(12), chance.randrange(40, 300))
            requests.append(engine.add(tokens, chance.randrange(1, 90)))
        if live and chance.random() < 0.03:
            engine.scheduler.finish_requests(
                chance.choice(live).request_id, RequestStatus.FINISHED_ABORTED
            )
        loading = engine.scheduler._kv_transfer_req_ids or engine.scheduler.kv_holding_waiting
        if chance.random() < 0.02 and not loading:  # which vLLM cannot reset
            engine.scheduler.reset_prefix_cache(reset_running_requests=True)
        engine.step()
    engine.finish()
    assert any(each.num_preemptions for each in requests)
    assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == blocks - 1
    assert settled(node, 1).hit_pages


def test_a_layerwise_forward_starts_before_its_load_ends(start, pool, hooked, monkeypatch):
    engine, waits = start(rig.dsa(), connector=config(pool, "layerwise")), []
    engine.ask(tokens := prompt(1, 100))
    engine.forget()
    monkeypatch.setattr(PoolLoad, "wait_layer", lambda load, at: (waits.append(at), load.wait()))
    assert engine.ask(tokens) == 96 and waits[:3] == [0, 1, 2]


def test_a_head_that_left_the_pool_but_not_hbm_is_stored_again(start, pool):
    engine, tokens = start(rig.gqa()), prompt(1, 300)
    engine.ask(tokens[:200])
    with Client(pool) as client:
        client.flush()
    engine.ask(tokens)
    engine.forget()
    assert engine.ask(tokens) == 288


def test_waiting_requests_hold_one_lease_each_within_a_budget(start, node, monkeypatch):
    engine = start(rig.gqa(), path=node.start("1MiB").path)
    connector, prompts = engine.scheduler.connector, [prompt(seed, 8 * 32 + 1) for seed in range(8)]
    for each in prompts:
        engine.ask(each)
    waiting = [engine.request(each) for each in prompts]
    for request in waiting:
        assert connector.get_num_new_matched_tokens(request, 0) == (256, True)
    eventually(lambda: node.status().leased_pages == 16)
    monkeypatch.setattr("kvstore.connectors.holds.FRESH_S", 1000)
    monkeypatch.setattr(Client, "match_all", None)
    assert connector.get_num_new_matched_tokens(waiting[-1], 64) == (192, True)
    for request in waiting:
        connector.request_finished_all_groups(request, ())
    settled(node, 64)


def test_a_full_pool_costs_only_hits(start, node):
    engine, tokens = start(rig.gqa(), path=node.start("64KiB").path), prompt(1, 500)
    engine.ask(tokens)
    engine.forget()
    assert engine.ask(tokens) == 5 * 32


@pytest.mark.parametrize("mode", ["async", "layerwise"])
def test_requests_finish_when_every_load_fails(start, pool, running, hooked, monkeypatch, mode):
    connector = config(pool, mode) | {"kv_load_failure_policy": "recompute"}
    engine, tokens = start(rig.gqa(), connector=connector), prompt(1, 100)
    engine.ask(tokens)
    engine.forget()
    monkeypatch.setattr(Cache, "load", None)
    engine.checked = False  # that forward's output is thrown away
    engine.ask(tokens + prompt(2, 100))
    assert engine.workers[0].get_kv_connector_stats().data["failed_loads"] == 1
    assert settled(running, 3).pages == (3 if mode == "layerwise" else 6)


def test_the_losing_child_of_multi_connector_stays_silent(start, pool, node, running, monkeypatch):
    children = [config(pool), config(node.start().path)]
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    engine = start(
        rig.gqa(), connector=multi | {"kv_connector_extra_config": {"connectors": children}}
    )
    loser, finish = engine.scheduler.connector.sub_connectors[1], []
    original = loser.request_finished_all_groups
    monkeypatch.setattr(  # two of ours would clash in the reply
        loser, "request_finished_all_groups", lambda *a: (finish.append(original(*a)[1]), None)
    )
    engine.ask(tokens := prompt(1, 100))
    engine.forget()
    assert engine.ask(tokens) == 96
    assert finish[-1] == {"kvstore_tokens_from": {"hbm": 0, "dram": 0, "other": 96, "recompute": 4}}
    assert settled(node, 3).pages == settled(running, 3).pages == 3


def test_start_up_errors_name_their_cause(start, pool, node, caplog, monkeypatch):
    with pytest.raises(BadInput, match=r"layers\.0\.mixer: .*--enable-prefix-caching"):
        start(rig.mamba(cached=False))
    with pytest.raises(BadInput, match=r"layers\.0\.mixer .* does not wait for layer-wise loads"):
        start(rig.mamba(), connector=config(pool, "layerwise"))
    with pytest.raises(BadInput, match="may depend on later ones"):
        whole = {"enable_chunked_prefill": False, "max_num_batched_tokens": 4096}
        start(rig.gqa(), enable_prefix_caching=False, **whole)
    with pytest.raises(BadInput, match="RSWAManager"):
        start({"layers.0.attn": managers.RSWAManager.layer_config(rig.attention(), rswa_window=64)})
    with pytest.raises(BadInput, match="unknown field `layer_wise`"):
        start(
            rig.gqa(), connector=config(pool) | {"kv_connector_extra_config": {"layer_wise": True}}
        )
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    logging.getLogger("kvstore").addHandler(caplog.handler)
    engine = start(rig.gqa(), prefix_caching_hash_algo="xxhash")
    logging.getLogger("kvstore").removeHandler(caplog.handler)
    assert "will not survive a restart" in caplog.text
    engine.ask(tokens := prompt(1, 100))
    engine.forget()
    assert engine.ask(tokens) == 96
    with pytest.raises(BadInput, match="stray: it is in no group"):
        engine.workers[0].register_kv_caches(engine.caches[0] | {"stray": torch.zeros(9)})
    elsewhere = replace(engine.workers[0].get_handshake_metadata(), pool="another")
    with pytest.raises(BadInput, match="on one node"):
        engine.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): elsewhere})


@pytest.mark.parametrize("layers", [rig.gqa, rig.windows])
def test_vllm_may_take_less_than_was_promised(start, running, monkeypatch, layers):
    engine, tokens = start(layers()), prompt(1, 300)
    engine.ask(tokens)
    engine.forget()
    connector = engine.scheduler.connector
    promise = connector.get_num_new_matched_tokens
    monkeypatch.setattr(
        connector, "get_num_new_matched_tokens", lambda *a: (promise(*a)[0] - 64, True)
    )
    assert engine.ask(tokens) == 288 - 64
    settled(running, 9)


def test_a_producer_only_saves_and_a_consumer_only_loads(start, pool):
    producer, consumer = (
        start(rig.gqa(), connector=config(pool) | {"kv_role": role})
        for role in ("kv_producer", "kv_consumer")
    )
    answers = []
    for engine in consumer, consumer, producer, producer, consumer:
        answers.append(engine.ask(prompt(1, 100)))
        engine.forget()
    assert answers == [0, 0, 0, 0, 96]
