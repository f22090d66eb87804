"""The real server, with the real daemon."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..engines import (
    SMOLLM2,
    adapter,
    check_a_stall_costs_one_wait_and_restarts_cost_no_token,
    check_hits_are_exact_and_zeros_are_not,
    check_the_pool_answers_as_hbm_does,
    flush,
    long_prompt,
    prompt,
    round_trip,
    settled,
    tiny,
)
from ..sglang.server import SGLang
from ..support import eventually
from .server import VLLM, config

pytestmark = pytest.mark.timeout(600)


def test_a_killed_server_answers_from_the_pool_sooner_in_both_modes(node, tmp_path, capsys):
    node.start("512MiB")
    tokens, answers = long_prompt(2000), {}
    for run, mode in enumerate(["async", "async", "layerwise"]):
        with VLLM(SMOLLM2, config(node.path, mode), tmp_path) as server:
            server.ask(tokens[:-9:-1])
            answers[mode if run else "computed"] = server.ask(tokens)
            settled(node, 62)
    with capsys.disabled():
        print("\nvLLM, first token:", {name: f"{a.seconds:.2f} s" for name, a in answers.items()})
    cold, *warm = answers.values()
    assert not cold.from_pool and all(each.from_pool == 1984 and each.equals(cold) for each in warm)
    eventually(lambda: not node.status().clients)


class TestLlama:
    """Its 16 blocks hold two requests of 240 tokens, so a third preempts one."""

    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, class_node, tmp_path_factory):
        folder = tmp_path_factory.mktemp("llama")
        model, connector = tiny("llama", folder / "model"), config(class_node.start("64MiB").path)
        small = "--max-model-len", 256, "--num-gpu-blocks-override", 17
        with VLLM(model, connector, folder, *small) as server:
            yield server

    @pytest.fixture
    def node(self, class_node):
        return class_node

    @pytest.fixture
    def server(self, started, node):
        started.rpc("init_delay", "0.02")
        started.forget()
        flush(node)
        return started

    def test_generated_tokens_and_tails_beyond_an_hbm_hit_load(self, server):
        first = prompt(1, 100)
        second = [*first, *server.ask(first, 40).tokens, *prompt(2, 60)]
        server.forget()
        cold = server.ask(second)
        server.forget()
        server.ask(first[:65])
        warm = server.ask(second)
        assert cold.from_pool == 128 and warm.equals(cold)
        assert server.sources == {"hbm": 64, "dram": 128, "other": 0, "recompute": 8}

    def test_figures_reach_its_metrics_and_its_log(self, server):
        names = [f"vllm:kvstore_{n}_total" for n in ("hit_tokens", "loaded_bytes", "stored_bytes")]
        before = [server.metric(name) for name in names]
        round_trip(server, prompt(3, 100))
        wanted = [a + b for a, b in zip(before, (96, 96 * 2048, 96 * 2048), strict=True)]
        eventually(lambda: [server.metric(name) for name in names] == wanted)
        assert server.metric("vllm:kvstore_load_seconds_total") > 0
        eventually(lambda: "kvstore_loaded_bytes=" in server.log.read_text())

    def test_salts_miss_each_other(self, server):
        tokens, fields = prompt(4, 100), [{}, {"cache_salt": "a"}, {"cache_salt": "b"}]
        assert [server.ask(tokens, 1, **each).from_pool for each in fields] == [0] * 3
        server.forget()
        assert [server.ask(tokens, 1, **each).from_pool for each in fields] == [96] * 3

    def test_preemption_during_slow_saves(self, server, node):
        prompts = [prompt(seed, 150) for seed in range(3)]
        alone = [server.ask(each, 50) for each in prompts]
        server.forget()
        flush(node)
        server.rpc("init_delay", "0.3")
        before = server.metric("vllm:num_preemptions_total")
        for _ in range(2):  # the second time, from the pages that the first saved
            with ThreadPoolExecutor(3) as threads:
                together = list(threads.map(lambda each: server.ask(each, 50), prompts))
            assert all(b.equals(a) for a, b in zip(alone, together, strict=True))
            server.forget()
        assert server.metric("vllm:num_preemptions_total") > before
        assert all(each.from_pool for each in together)
        settled(node, 18)

    def test_aborts_in_mid_transfer(self, server, node):
        cold = server.ask(tokens := prompt(5, 200))
        server.forget()
        server.rpc("init_delay", "1.5")
        for each in tokens, prompt(6, 200):  # a load, then a save
            body = {"model": "m", "prompt": each, "max_tokens": 50, "stream": True}
            with server.open("/v1/completions", body):
                eventually(lambda: node.status().leased_pages)
            assert server.ask(prompt(7, 10), 1).tokens
            settled(node, 6)
        server.forget()
        assert server.ask(tokens).equals(cold)

    @pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
    def test_it_outlives_the_daemon_and_finds_the_next(self, server, node, fault):
        prompts = [prompt(seed, 100) for seed in range(10, 14)]
        cold = [server.ask(each, 2) for each in prompts]
        server.forget()
        server.rpc("init_delay", "1")
        with ThreadPoolExecutor(1) as threads:
            answers = threads.map(lambda each: server.ask(each, 2), prompts)
            eventually(lambda: node.status().leased_pages)
            node.daemon.send_signal(fault)
            during = list(answers)
        assert [each.from_pool for each in during] == [96, 0, 0, 0]
        assert all(b.equals(a) for a, b in zip(cold, during, strict=True))
        server.forget()
        node.kill()
        node.start("64MiB")
        back = server.ask(prompts[-1], 2)
        assert back.from_pool == 96 and back.equals(cold[-1])

    def test_a_stalled_daemon_and_restarts_in_mid_traffic(self, server, node):
        check_a_stall_costs_one_wait_and_restarts_cost_no_token(server, node)

    def test_sglang_uses_the_same_daemon_meanwhile(self, server, node, tmp_path):
        model, tokens = server.log.with_name("model"), prompt(8, 200)
        python = os.environ["SGLANG_PYTHON"]
        with (
            SGLang(model, node, tmp_path, python=python) as other,
            ThreadPoolExecutor(2) as threads,
        ):
            both = list(threads.map(lambda each: round_trip(each, tokens), (server, other)))
        for cold, warm in both:
            assert (cold.from_pool, warm.from_pool) == (0, 192) and warm.equals(cold)
        assert len({space.namespace for space in node.status().spaces}) == 2

    @pytest.mark.parametrize("path", ["/reset_prefix_cache?reset_external=true", "/sleep"])
    def test_a_reset_forgets_the_pools_pages_and_wipes_none(self, server, node, path):
        cold = server.ask(tokens := prompt(9, 100))
        server.call(path, {})
        server.call("/wake_up", {})
        again, warm = round_trip(server, tokens)
        assert (again.from_pool, warm.from_pool) == (0, 96) and warm.equals(cold)
        assert settled(node, 6).pages == 6

    def test_new_weights_miss_the_old_pages(self, server):
        old = server.ask(tokens := prompt(20, 100))
        server.rpc("sync_params")
        server.ask(tokens)  # from the old weights' blocks in HBM, which it saves again
        server.forget()
        cold, warm = round_trip(server, tokens)
        assert (cold.from_pool, warm.from_pool) == (0, 96)
        assert warm.equals(cold) and not cold.equals(old)


def test_mla_is_stored_once_and_tp_1_hits_what_tp_2_stored(node, tmp_path):
    model, tokens = tiny("mla", tmp_path / "model"), prompt(1, 300)
    connector = config(node.start("128MiB").path, "layerwise")
    with VLLM(model, connector, tmp_path, "--tensor-parallel-size", 2) as server:
        check_hits_are_exact_and_zeros_are_not(server, node)
        cold = server.ask(tokens)
        server.forget()
    assert node.status().used_bytes == 304 * 4 * 576 * 4
    with VLLM(model, connector, tmp_path) as server:
        warm = server.ask(tokens)
    assert warm.from_pool == 288 and warm.equals(cold)


@pytest.mark.parametrize("ranks", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_a_sliding_window_hybrid_on_two_ranks(node, tmp_path, ranks):
    model, connector = tiny("gemma3", tmp_path / "model"), config(node.start("64MiB").path)
    with VLLM(model, connector, tmp_path, ranks, 2) as server:
        check_hits_are_exact_and_zeros_are_not(server, node)
        server.ask(prompt(1, 100))
        eventually(lambda: len(node.status().spaces) == 4)


def test_dp_ranks_hit_each_others_pages(node, tmp_path):
    model, connector = tiny("llama", tmp_path / "model"), config(node.start("64MiB").path)
    with VLLM(
        model, connector, tmp_path, "--data-parallel-size", 2, "--api-server-count", 1
    ) as server:
        server.headers["X-data-parallel-rank"] = "0"
        cold = server.ask(tokens := prompt(1, 300))
        settled(node, 9)
        server.headers["X-data-parallel-rank"] = "1"
        warm = server.ask(tokens)
    assert warm.from_pool == 288 and warm.equals(cold)


def test_adapters_as_a_child_of_multi_connector(node, tmp_path):
    model, path = tiny("llama", tmp_path / "model"), adapter(tmp_path / "adapter", 1)
    multi = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    multi["kv_connector_extra_config"] = {"connectors": [config(node.start("64MiB").path)]}
    tokens = prompt(1, 100)
    with VLLM(model, multi, tmp_path, "--enable-lora", "--lora-modules", f"a={path}") as server:
        check_hits_are_exact_and_zeros_are_not(server, node)
        assert server.metric("vllm:kvstore_hit_tokens_total") == 2 * 672
        answers = [server.ask(tokens)]
        for seed in 1, 2:
            cold, warm = round_trip(server, tokens, model="a")
            assert (cold.from_pool, warm.from_pool) == (0, 96) and warm.equals(cold)
            assert not cold.equals(answers[-1])
            answers.append(cold)
            adapter(tmp_path / "adapter", seed + 1)
            replace = {"lora_name": "a", "lora_path": path, "load_inplace": True}
            server.call("/v1/load_lora_adapter", replace)
            server.forget()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gemma3", "qwen3.5", "draft_model", "ngram_gpu"])
def test_hybrids_and_speculation_on_a_gpu(node, tmp_path, kind):
    options = ["--dtype", "bfloat16"]
    if kind == "qwen3.5":
        options += [
            "--gdn-prefill-backend",
            "triton",
            "--enable-prefix-caching",
            "--max-num-seqs",
            4,
        ]
    elif kind != "gemma3":
        draft = {"model": tiny("llama", tmp_path / "draft"), "attention_backend": "TRITON_ATTN"}
        how = draft if kind == "draft_model" else {"prompt_lookup_max": 3}
        how |= {"method": kind, "num_speculative_tokens": 3}
        kind, options = "llama", ["--speculative-config", json.dumps(how)]
    model, connector = tiny(kind, tmp_path / "model"), config(node.start("512MiB").path)
    with VLLM(model, connector, tmp_path, *options) as server:
        check_the_pool_answers_as_hbm_does(server, node)
