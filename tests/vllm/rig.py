"""vLLM's real scheduler, cache planning and buffers, around a forward that only checks bytes.

The forward fills each block from the tokens up to its end, and first checks every block that real
attention would read. So a wrong page fails in the step that uses it.
"""

import itertools
import time
import zlib
from unittest.mock import patch

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils as utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, MambaSpec, MLAAttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from ..engines import DEVICE
from .server import config

full, sliding = (
    managers.FullAttentionManager.layer_config,
    managers.SlidingWindowManager.layer_config,
)


def attention(tokens=32, dtype=torch.bfloat16):
    return AttentionSpec(tokens, num_kv_heads=2, head_size=16, dtype=dtype)


def latent(tokens, width, dtype=torch.uint8, **options):
    return MLAAttentionSpec(
        tokens, num_kv_heads=1, max_tp_shards=1, head_size=width, dtype=dtype, **options
    )


def gqa(tokens=32, **options):
    return {f"layers.{i}.attn": full(attention(tokens, **options)) for i in range(3)}


def dsa():
    indexers = {f"layers.{i}.indexer": full(latent(32, 132)) for i in (0, 2)}
    return {f"layers.{i}.attn": full(latent(32, 656)) for i in range(3)} | indexers


def windows():
    chunked = managers.ChunkedLocalAttentionManager.layer_config
    return {
        "layers.0.attn": full(attention()),
        "layers.1.attn": sliding(attention(), sliding_window=70),
        "layers.2.attn": chunked(attention(), attention_chunk_size=128),
    }


def mamba(cached=True):
    state = MambaSpec(
        32, shapes=((8, 3), (4, 250)), dtypes=(torch.float32,) * 2, page_size_padded=4096
    )
    layer = managers.MambaManager.layer_config(state, enable_prefix_caching=cached)
    return {"layers.0.mixer": layer, "layers.1.attn": full(attention()), "layers.2.mixer": layer}


def v4():
    padded, layers = {"alignment": 576}, {}
    for i, ratio in enumerate([4, 128, 4]):
        main = latent(256, 584, tokens_per_state=ratio, model_version="deepseek_v4", **padded)
        state = latent(*((4, 2048) if ratio == 4 else (8, 1024)), torch.float32, **padded)
        layers[f"layers.{i}.attn"] = full(main)
        layers[f"layers.{i}.swa"] = sliding(latent(64, 584, **padded), sliding_window=128)
        layers[f"layers.{i}.state"] = sliding(state, sliding_window=8 if ratio == 4 else 128)
        if ratio == 4:
            layers[f"layers.{i}.indexer"] = full(latent(256, 132, tokens_per_state=4, **padded))
    return layers


class Rig:
    def __init__(
        self, model, pool, layers, layout="LBNHC", ranks=1, blocks=400, connector=None, **options
    ):
        connector = connector or config(pool)
        for each in connector["kv_connector_extra_config"].get("connectors", [connector]):
            each["kv_connector_extra_config"]["weights"] = "test"
        options = {"max_model_len": 4096, "max_num_batched_tokens": 512, "block_size": 32} | options
        self.config = cfg = EngineArgs(
            model,
            skip_tokenizer_init=True,
            enforce_eager=True,
            kv_transfer_config=KVTransferConfig(**connector),
            num_gpu_blocks_override=blocks,
            **options,
        ).create_engine_config()
        cfg.parallel_config.tensor_parallel_size = ranks  # all in this process, on one device
        cfg.cache_config.kv_cache_layout = layout
        every = [layers] * ranks
        groups = planning.get_global_kv_cache_groups(cfg, every)
        self.plan, plans = planning.plan_kv_cache(cfg, every, [2**33] * ranks, groups)
        cfg.cache_config.num_gpu_blocks = self.plan.num_blocks
        sizes = utils.resolve_kv_cache_block_sizes(self.plan, cfg)
        self.plan.hash_block_size = sizes[1]
        self.plan.cache_hit_alignment_tokens = sizes[0]
        function = get_hash_fn_by_name(cfg.cache_config.prefix_caching_hash_algo)
        utils.init_none_hash(function)
        self._hasher = utils.get_request_block_hasher(sizes[1], function)
        self.caches = [
            allocate_kv_cache(p, torch.device(DEVICE), KVCacheLayout[layout]) for p in plans
        ]
        self.workers = []
        for rank, (plan, caches) in enumerate(zip(plans, self.caches, strict=True)):
            worker = KVConnectorFactory.create_connector(cfg, KVConnectorRole.WORKER, plan)
            self.workers.append(worker)
            with patch(
                "kvstore.connectors.vllm.worker.get_tensor_model_parallel_rank", rank.__int__
            ):
                worker.register_kv_caches(caches)
        self.scheduler = Scheduler(cfg, self.plan, StructuredOutputManager(cfg), *sizes)
        hellos = {(0, rank): w.get_handshake_metadata() for rank, w in enumerate(self.workers)}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(hellos)
        self._aggregator, self._names = KVOutputAggregator(ranks), itertools.count()
        self.replies, self.checked = {}, True

    def request(self, tokens, new=1, **fields):
        sampling = SamplingParams(max_tokens=new, ignore_eos=True)
        name = str(next(self._names))
        return Request(name, tokens, sampling, None, block_hasher=self._hasher, **fields)

    def add(self, *args, **fields):
        self.scheduler.add_request(request := self.request(*args, **fields))
        return request

    def ask(self, *args, **fields):
        """Run one request, and return how many of its tokens came from the pool."""
        request = self.add(*args, **fields)
        self.finish()
        return self.replies[request.request_id]["kvstore_tokens_from"]["dram"]

    def finish(self):
        deadline = time.monotonic() + 60
        while self.scheduler.has_requests():
            assert time.monotonic() < deadline
            self.step()

    def forget(self):
        assert self.scheduler.reset_prefix_cache()
        self.finish()
        for cache in (each for caches in self.caches for each in caches.values()):
            cache.zero_()

    def step(self):
        plan = self.scheduler.schedule()
        outputs = [self._work(rank, plan) for rank in range(len(self.workers))]
        done = self.scheduler.update_from_output(plan, self._aggregator.aggregate(outputs))
        for reply in (each for batch in done.values() for each in batch.outputs):
            assert str(reply.finish_reason) != "error"
            self.replies[reply.request_id] = reply.kv_transfer_params

    def close(self):
        for connector in self.scheduler.connector, *self.workers:
            connector.shutdown()

    def _work(self, rank, plan):
        worker, names = self.workers[rank], list(plan.num_scheduled_tokens)
        worker.handle_preemptions(plan.kv_connector_metadata)
        worker.bind_connector_metadata(plan.kv_connector_metadata)
        worker.start_load_kv(None)
        for layer in sorted(self.caches[rank], key=lambda n: (n.split(".")[1], n.endswith("attn"))):
            for name in names * self.checked:
                self._forward(
                    rank, layer, self.scheduler.requests[name], plan.num_scheduled_tokens[name]
                )
        worker.wait_for_save()
        results = worker.get_transfer_results(plan.finished_req_ids)
        transfers = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        sampled = [[] if self.scheduler.requests[name].is_prefill_chunk else [7] for name in names]
        return ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=sampled,
            kv_connector_output=transfers,
        )

    def _forward(self, rank, layer, request, count):
        if layer.endswith("attn"):
            self.workers[rank].wait_for_layer_load(layer)
        number, group = next(
            (i, g) for i, g in enumerate(self.plan.kv_cache_groups) if layer in g.kv_cache_specs
        )
        keeper = self.scheduler.kv_cache_manager
        table, size = keeper.get_block_ids(request.request_id)[number], group.block_size
        cache, end = self.caches[rank][layer], request.num_computed_tokens
        start, tokens = end - count, np.array(request.all_token_ids[:end])
        shard = 0 if isinstance(group.kv_cache_specs[layer], MLAAttentionSpec) else rank

        def content(stop):
            seed = zlib.crc32(tokens[:stop].tobytes() + f"{layer}{shard}".encode())
            shape = cache[0].view(torch.uint8).shape
            return torch.from_numpy(
                np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
            ).to(DEVICE)

        skipped = keeper.coordinator.single_type_managers[number].get_num_skipped_tokens(start)
        for i in range(max(skipped, 0) // size, start // size):
            assert torch.equal(cache[table[i]].view(torch.uint8), content((i + 1) * size)), (
                "wrong page"
            )
        last = (end - 1) // size
        for i in range(last if utils.is_mamba_group(group) else start // size, last + 1):
            cache[table[i]].view(torch.uint8).copy_(content(min((i + 1) * size, end)))
