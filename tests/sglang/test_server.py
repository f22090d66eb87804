"""The real server, with the real daemon."""

import itertools
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bench.network import loopback_only

from ..engines import (
    SMOLLM2,
    adapter,
    check_a_stall_costs_one_wait_and_restarts_cost_no_token,
    check_hits_are_exact_and_zeros_are_not,
    check_the_pool_answers_as_hbm_does,
    flush,
    free_port,
    long_prompt,
    prompt,
    round_trip,
    settled,
    tiny,
    zero_the_pool,
)
from ..support import eventually
from .server import Aborted, SGLang

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("mode", ["layerwise", "hicache"])
def test_a_killed_server_answers_from_the_pool_sooner(node, tmp_path, mode, capsys):
    node.start("512MiB")
    tokens, answers = long_prompt(2000), []
    for _ in range(2):
        with SGLang(SMOLLM2, node, tmp_path, mode=mode) as server:
            server.ask(tokens[:-21:-1])  # SGLang compiles its hash function for the first page
            answers.append(server.ask(tokens))
            settled(node, 126)
    cold, warm = answers
    with capsys.disabled():
        print(f"\nSGLang, {mode}: first token in {cold.seconds:.2f} s, then {warm.seconds:.2f} s")
    assert (cold.from_pool, warm.from_pool) == (0, 1984) and warm.equals(cold)
    eventually(lambda: not node.status().clients)


class TestLlama:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, class_node, tmp_path_factory):
        folder = tmp_path_factory.mktemp("llama")
        model = tiny("llama", folder / "model")
        with SGLang(
            model, class_node.start("64MiB"), folder, "--max-running-requests", 4
        ) as server:
            yield server

    @pytest.fixture
    def node(self, class_node):
        return class_node

    @pytest.fixture
    def server(self, started, node):
        started.forget()
        flush(node)
        return started

    def test_hits_are_exact(self, server, node):
        check_hits_are_exact_and_zeros_are_not(server, node)
        assert server.metric("sglang:linker_load_tokens_total") >= 672

    def test_generated_tokens_and_tails_beyond_an_hbm_hit_load(self, server):
        first = prompt(1, 300)
        second = [*first, *server.ask(first, 40).tokens, *prompt(2, 100)]
        server.forget()
        cold = server.ask(second)
        server.forget()
        server.ask(first[:161])
        warm = server.ask(second)
        assert (cold.from_pool, warm.from_pool) == (336, 432 - 160) and warm.equals(cold)

    def test_requests_that_load_in_one_batch_get_their_own_pages(self, server, node):
        prompts = [prompt(3, 64) + prompt(seed, 100 + 37 * seed) for seed in range(8)]
        cold = [server.ask(each) for each in prompts]
        server.forget()
        with ThreadPoolExecutor(8) as threads:
            warm = list(threads.map(server.ask, prompts))
        assert all(b.from_pool and b.equals(a) for a, b in zip(cold, warm, strict=True))
        settled(node, 1)

    def test_salts_and_extra_keys_miss_each_other(self, server):
        tokens, fields = (
            prompt(4, 200),
            [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}],
        )
        assert [server.ask(tokens, **each).from_pool for each in fields] == [0] * 4
        server.forget()
        assert [server.ask(tokens, **each).from_pool for each in fields] == [192] * 4

    def test_a_head_that_left_the_pool_but_not_hbm_is_stored_again(self, server, node):
        head = prompt(5, 320)
        server.ask([*head, 7], 1)
        settled(node, 20)
        flush(node)
        cold, warm = round_trip(server, head + prompt(6, 100))
        assert warm.from_pool == 416 and warm.equals(cold)

    def test_a_hit_that_is_never_loaded_is_let_go(self, server, node):
        tokens = prompt(7, 2500)
        server.ask(tokens)
        server.forget()
        with ThreadPoolExecutor(2) as threads:  # the first leaves no room for the second
            threads.submit(server.ask, prompt(8, 2000), 2000, rid="running")
            eventually(lambda: node.status().pages > 156 + 120)
            threads.submit(server.ask, tokens, rid="waiting")
            eventually(lambda: node.status().leased_pages >= 156)
            for rid in "waiting", "running":
                server.call("/abort_request", {"rid": rid})
        settled(node, 156)

    @pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
    def test_it_outlives_the_daemon_and_finds_the_next(self, server, node, fault):
        prompts = [prompt(seed, 400) for seed in range(10, 18)]
        cold = [server.ask(each) for each in prompts]
        server.forget()
        warnings = server.log.read_text().count("kvstore misses for now")
        with ThreadPoolExecutor(2) as threads:
            answers = threads.map(server.ask, prompts)
            during = [next(answers)]
            node.daemon.send_signal(fault)
            during += answers
        assert during[0].from_pool and not during[-1].from_pool
        assert all(b.equals(a) for a, b in zip(cold, during, strict=True))
        server.forget()
        assert server.log.read_text().count("kvstore misses for now") == warnings + 1
        node.kill()
        node.start("64MiB")
        back = server.ask(prompts[-1])
        assert back.from_pool == 384 and back.equals(cold[-1])

    def test_a_stalled_daemon_and_restarts_in_mid_traffic(self, server, node):
        check_a_stall_costs_one_wait_and_restarts_cost_no_token(server, node)

    @pytest.mark.parametrize(
        "seed, fields",
        [
            (1, {}),
            (2, {"weight_version": "2"}),
            (3, {"weight_version": "2"}),
            (4, {"flush_cache": False}),
        ],
    )
    def test_new_weights_miss_the_old_pages(self, server, node, tmp_path, seed, fields):
        tokens = prompt(20, 200)
        old = server.ask(tokens)
        server.forget()
        update = {"model_path": tiny("llama", tmp_path, seed), **fields}
        assert json.loads(server.call("/update_weights_from_disk", update))["success"]
        new = server.ask(tokens)
        assert not new.from_pool and not new.equals(old)
        server.forget()
        assert round_trip(server, tokens)[1].from_pool == 192
        assert server.ask(tokens).equals(new) and len(node.status().spaces) > 1


def test_prefetch_mode_with_a_daemon_that_outlives_its_server(node, tmp_path):
    model = tiny("llama", tmp_path / "model")
    with SGLang(model, node, tmp_path, mode="prefetch", size="64MiB") as server:
        daemon = psutil.Process(int(re.search(r"pages, pid (\d+)", server.log.read_text())[1]))
        node.children.append(daemon)
        assert daemon not in psutil.Process(server.process.pid).children(recursive=True)
        check_hits_are_exact_and_zeros_are_not(server, node)
    assert node.status().capacity_bytes == 64 * 2**20


@pytest.mark.parametrize("mode", ["layerwise", "hicache"])
def test_mla_is_stored_once_at_any_tp_size(node, tmp_path, mode):
    model, used = tiny("mla", tmp_path / "model"), []
    node.start("128MiB")
    with SGLang(model, node, tmp_path, mode=mode) as server:
        cold = server.ask(prompt(1, 700))
        server.forget()
        used.append(node.status().used_bytes)
    with SGLang(model, node, tmp_path, "--tp-size", 2, mode=mode, ranks=2) as server:
        warm = server.ask(prompt(1, 700))
        assert warm.from_pool == 688 and warm.equals(cold)
        server.forget()
        used.append(node.status().used_bytes)
        server.ask(prompt(2, 700))
        server.forget()
        used.append(node.status().used_bytes / 2)
        check_hits_are_exact_and_zeros_are_not(server, node)
    assert used == [44 * 16 * 4 * 576 * 4] * 3


def test_ranks_agree_when_one_of_them_fails(node, tmp_path):
    model, fault = tiny("llama", tmp_path / "model"), tmp_path / "fault"
    with SGLang(model, node.start("64MiB"), tmp_path, "--tp-size", 2, ranks=2) as server:
        check_hits_are_exact_and_zeros_are_not(server, node)
        tokens = prompt(1, 300)
        cold = server.ask(tokens)
        server.forget()
        fault.write_text("match_all")
        assert (answer := server.ask(tokens)).equals(cold) and not answer.from_pool
        server.forget()
        fault.write_text("load")
        with pytest.raises(Aborted):
            server.ask(tokens)
        fault.write_text("store")
        cold, warm = round_trip(server, prompt(2, 300))
        assert warm.equals(cold) and not warm.from_pool
        fault.unlink()
        server.forget()
        update = {"model_path": tiny("llama", tmp_path / "new", 1)}
        assert json.loads(server.call("/update_weights_from_disk", update))["success"]
        cold, warm = round_trip(server, tokens)
        assert (cold.from_pool, warm.from_pool) == (0, 288) and warm.equals(cold)
        assert len({space.namespace for space in settled(node, 1).spaces}) == 2


@pytest.mark.parametrize("mode", ["layerwise", "hicache"])
def test_a_sliding_window_hybrid(node, tmp_path, mode):
    model = tiny("gemma2", tmp_path / "model")
    with SGLang(model, node.start("64MiB"), tmp_path, mode=mode) as server:
        check_hits_are_exact_and_zeros_are_not(server, node)
        server.ask(prompt(1, 300))
        server.forget()
        assert len(node.status().spaces) == 2


def test_pipeline_stages_through_the_storage_backend(node, tmp_path):
    model = tiny("llama", tmp_path / "model")
    node.start("64MiB")
    with SGLang(model, node, tmp_path, "--pp-size", 2, mode="hicache", ranks=2) as server:
        check_hits_are_exact_and_zeros_are_not(server, node)


@pytest.mark.parametrize(
    "kind, ranks", [("llama", "--dp-size 2"), ("mla", "--tp-size 2 --attn-dp-size 2")]
)
def test_dp_ranks_hit_each_others_pages(node, tmp_path, kind, ranks):
    model, tokens = tiny(kind, tmp_path / "model"), prompt(1, 300)
    with SGLang(model, node.start("64MiB"), tmp_path, *ranks.split(), ranks=2) as server:
        cold = server.ask(tokens, routed_dp_rank=0)
        settled(node, 18)
        warm = server.ask(tokens, routed_dp_rank=1)
    assert warm.from_pool == 288 and warm.equals(cold)


def test_an_adapter_that_was_replaced_misses(node, tmp_path):
    model, tokens, answers = tiny("llama", tmp_path / "model"), prompt(1, 300), []
    node.start("64MiB")
    for seed in 1, 2:
        paths = "--lora-paths", f"a={adapter(tmp_path / 'adapter', seed)}"
        with SGLang(model, node, tmp_path, *paths, "--lora-backend", "torch_native") as server:
            assert not server.ask(tokens).from_pool
            cold, warm = round_trip(server, tokens, lora_path="a")
            assert (cold.from_pool, warm.from_pool) == (0, 288) and warm.equals(cold)
            answers.append(cold)
    assert not answers[0].equals(answers[1])


@pytest.mark.skipif(os.geteuid(), reason="its network namespace needs root")
def test_the_prefill_server_of_a_disaggregated_pair(node, tmp_path):
    model, port, rooms = tiny("llama", tmp_path / "model"), free_port(), itertools.count(1)
    roles = "--disaggregation-transfer-backend", "mooncake_tcp", "--disaggregation-mode"
    node.start("64MiB")
    prefill = SGLang(
        model, node, tmp_path, *roles, "prefill", "--disaggregation-bootstrap-port", port
    )
    decode = SGLang(model, node, tmp_path, *roles, "decode", mode=None)

    def ask(tokens):
        room = {
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": port,
            "bootstrap_room": next(rooms),
        }
        with ThreadPoolExecutor(2) as threads:
            first, whole = threads.map(lambda each: each.ask(tokens, **room), (prefill, decode))
        prefill.forget()
        return whole._replace(from_pool=first.from_pool)

    with loopback_only(), prefill, decode:
        cold, warm = ask(prompt(1, 700)), ask(prompt(1, 700))
        assert (cold.from_pool, warm.from_pool) == (0, 688) and warm.equals(cold)
        zero_the_pool(node)
        assert not ask(prompt(1, 700)).equals(cold)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gemma2", "mla", "qwen3.5"])
def test_models_in_bf16_on_a_gpu(node, tmp_path, kind):
    options = "--dtype bfloat16 --disable-prefill-cuda-graph"
    if kind == "qwen3.5":
        options += """ --page-size 64 --max-mamba-cache-size 32 --max-running-requests 4
            --linear-attn-backend triton --linear-attn-prefill-backend triton"""
    model = tiny(kind, tmp_path / "model")
    with SGLang(model, node.start("512MiB"), tmp_path, *options.split()) as server:
        check_the_pool_answers_as_hbm_does(server, node)
