"""vLLM: what the connector costs its real scheduler and a worker"""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing

import tests.vllm.conftest  # noqa: F401 (what vLLM needs on a CPU, before its import)
from kvstore.replay.daemon import temporary_pool
from tests.engines import prompt, tiny
from tests.vllm import rig

from .common import Row, medians, seconds

CONTEXT = 141_953


def lookups(model: str, pool: str, ranks: int) -> Iterator[Row]:
    """Each rank of a GQA model has a space of its own, and one request looks them all up."""
    layers = {"layers.0.attn": rig.full(rig.attention(64))}
    sizes = {"block_size": 64, "max_model_len": 2**18, "max_num_batched_tokens": 2**18}
    with closing(rig.Rig(model, pool, layers, ranks=ranks, blocks=5000, **sizes)) as engine:
        engine.checked, rounds = False, []
        ask = engine.scheduler.connector.get_num_new_matched_tokens
        for seed in range(20):
            engine.ask(tokens := prompt(seed, CONTEXT))
            request = engine.request(tokens)
            rounds.append([seconds(lambda: ask(request, 0)) for _ in range(3)][::2])  # noqa: B023
            assert ask(request, 0)[0] == CONTEXT - 1
            engine.scheduler.connector.request_finished(request, ())
    first, again = medians(rounds)
    yield Row(f"first lookup of 142K tokens, shards: {ranks}", "ms", first * 1e3, most=1)
    yield Row("the same again", "us", again * 1e6)


def idle_step(model: str, pool: str, running: int) -> Row:
    sizes = {"block_size": 64, "max_num_seqs": 256, "max_num_batched_tokens": 2**16}
    with closing(rig.Rig(model, pool, rig.gqa(64), blocks=1000, **sizes)) as engine:
        engine.checked, scheduler, worker = False, engine.scheduler, engine.workers[0]
        for seed in range(running):
            engine.add(prompt(seed, 65), 60)
        for _ in range(3):
            engine.step()
            worker.unregister_kv_caches()  # waits for the saves
        plan, connector, rounds = scheduler.connector.build_connector_meta, scheduler.connector, []

        def step(output: object) -> None:
            worker.handle_preemptions(meta := plan(output))
            worker.bind_connector_metadata(meta)
            worker.start_load_kv(None)
            worker.wait_for_save()
            worker.get_transfer_results(set())
            worker.get_block_ids_with_load_errors()
            worker.build_connector_worker_meta()
            for each in worker, connector:
                each.get_kv_connector_stats()
            assert not (meta.loads or meta.saves or connector.has_pending_push_work())

        connector.build_connector_meta = lambda o: (
            rounds.append([seconds(lambda: step(o))]) or plan(o)
        )
        for _ in range(30):
            engine.step()
    return Row(
        f"a step with nothing to move, {running} running", "us", medians(rounds)[0] * 1e6, most=50
    )


def run() -> Iterator[Row]:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as model, temporary_pool(2**30, 2**18) as pool:
        tiny("llama", model, max_position_embeddings=2**18, num_attention_heads=8)
        for ranks in 1, 2, 8:
            yield from lookups(model, pool, ranks)
        for running in 1, 32, 256:
            yield idle_step(model, pool, running)
