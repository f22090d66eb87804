"""The real server: loads that ranks split, the disk tier, hints and KV events."""

import json

import msgspec
import pytest
import zmq

from ..engines import (
    check_hits_are_exact_and_zeros_are_not,
    counts,
    flush,
    prompt,
    round_trip,
    tiny,
)
from ..support import eventually
from ..tiers import destroy
from .server import VLLM, config

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("mode", ["async", "layerwise"])
def test_two_ranks_read_one_copy_between_them(node, tmp_path, mode):
    model, connector = tiny("mla", tmp_path / "model"), config(node.start("128MiB").path, mode)
    connector["kv_connector_extra_config"]["split"] = 2**20
    connector["kv_load_failure_policy"], token_bytes = "recompute", 4 * 576 * 4
    with VLLM(model, connector, tmp_path, "--tensor-parallel-size", 2) as server:
        check_hits_are_exact_and_zeros_are_not(server, node)
        eventually(lambda: counts(node)["loaded_bytes"] == 2 * 672 * token_bytes)
        cold, warm = round_trip(server, prompt(1, 100))  # too small to split
        assert warm.from_pool == 96 and warm.equals(cold)
        eventually(lambda: counts(node)["loaded_bytes"] == 2 * (672 + 96) * token_bytes)
        cold, warm = round_trip(server, tokens := prompt(2, 310))
        assert warm.from_pool == 304 and warm.equals(cold)
        server.forget()
        server.rpc("init_lost_hits")
        assert server.ask(tokens).equals(cold)
        eventually(lambda: server.metric("vllm:kvstore_failed_loads_total"))


def test_routers_hear_what_the_pool_holds_and_a_new_pool_is_warm_from_disk(node, tmp_path):
    model, tokens = tiny("llama", tmp_path / "model"), prompt(1, 300)
    disk, address = (
        ("--disk", tmp_path / "disk", "--disk-size", "64MiB"),
        f"ipc://{tmp_path}/events",
    )
    connector = config(node.start("64MiB", *disk).path)
    connector["kv_connector_extra_config"]["prefill_tokens_per_s"] = 10
    events = json.dumps({"enable_kv_cache_events": True, "endpoint": address})
    heard = {"GPU": {}, "CPU": {}}

    def hear():
        while router.poll(0):
            for event in msgspec.msgpack.decode(router.recv_multipart()[-1])[1]:
                held = heard.get(event.get("medium"))
                for i, name in enumerate(event.get("block_hashes", ())):
                    if event["type"] == "BlockRemoved":
                        del held[name]
                        continue
                    parent = [event["parent_block_hash"], *event["block_hashes"]][i]
                    held[name] = parent, event["token_ids"][32 * i :][:32]
        return heard["CPU"]

    with (
        zmq.Context() as context,
        context.socket(zmq.SUB) as router,
        VLLM(model, connector, tmp_path, "--kv-events-config", events) as server,
    ):
        router.subscribe(b"")
        router.connect(address)
        server.ask(prompt(2, 10))
        server.ask(prompt(3, 100))
        eventually(lambda: len(hear()) == 3)
        assert heard["CPU"] == heard["GPU"]
        flush(node)
        eventually(lambda: server.ask(prompt(2, 10), 1) and not hear())
        cold = server.ask(tokens, 40)
        eventually(lambda: len(hear()) == 10)
        assert heard["CPU"].items() < heard["GPU"].items()
        eventually(lambda: counts(node)["hints"] == counts(node)["lookups"])
        eventually(lambda: node.status().tiers[0].counts["put_bytes"] >= 10 * 32 * 2048)
    destroy(node)
    node.start("64MiB", *disk)
    with VLLM(model, connector, tmp_path) as server:
        assert server.ask(tokens, 40).equals(cold)
        assert server.sources == {"hbm": 0, "dram": 0, "disk": 288, "other": 0, "recompute": 12}
