"""The real server: loads that ranks split, hints, and pages from another node."""

import json
import os

import pytest

from bench.network import loopback_only

from ..cluster.mooncake import ADDRESS, Mooncake
from ..engines import (
    check_hits_are_exact_and_zeros_are_not,
    counts,
    flags,
    prompt,
    round_trip,
    tiny,
)
from ..support import eventually
from .server import Aborted, SGLang

pytestmark = pytest.mark.timeout(600)


def linker(node, mode, **settings):
    *options, text = flags("sglang", node.path, "--mode", mode)
    config = json.loads(text)
    config["linker_extra_config"] |= settings
    return *options, json.dumps(config)


def test_two_ranks_read_one_copy_between_them(node, tmp_path):
    model, token_bytes = tiny("mla", tmp_path / "model"), 4 * 576 * 4
    options = *linker(node.start("128MiB"), "layerwise", split=2**20), "--page-size", 16
    with SGLang(model, node, tmp_path, *options, "--tp-size", 2, mode=None, ranks=2) as server:
        check_hits_are_exact_and_zeros_are_not(server, node)
        eventually(lambda: counts(node)["loaded_bytes"] == 2 * 672 * token_bytes)
        eventually(lambda: counts(node)["hints"] == 3)
        cold, warm = round_trip(server, tokens := prompt(2, 310))
        assert warm.from_pool == 304 and warm.equals(cold)
        server.forget()
        (tmp_path / "fault").write_text("_offsets")
        with pytest.raises(Aborted):
            server.ask(tokens)
        (tmp_path / "fault").unlink()
        server.forget()
        assert (warm := server.ask(tokens)).from_pool == 304 and warm.equals(cold)


@pytest.mark.skipif(os.geteuid(), reason="its network namespace needs root")
def test_a_prefix_that_another_node_computed_is_a_hit(node, second, tmp_path):
    model, tokens, answers = tiny("llama", tmp_path / "model"), prompt(1, 700), []
    with loopback_only(), Mooncake():
        for each, memory in (second, "32MiB"), (node, "0"):
            each.start("64MiB", "--cluster", ADDRESS, "--cluster-memory", memory)
            options = *linker(each, "prefetch", prefill_tokens_per_s=10), "--page-size", 16
            with SGLang(model, each, tmp_path, *options, mode=None) as server:
                answers.append(server.ask(tokens))
                eventually(lambda: second.status().tiers[0].counts["put_bytes"] >= 688 * 2048)
        cold, warm = answers
        assert (cold.from_pool, warm.from_pool) == (0, 688) and warm.equals(cold)
        assert counts(node)["remote_tokens"] == 688
