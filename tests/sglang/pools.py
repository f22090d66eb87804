"""SGLang's real pool objects, small, for models that cannot run on a CPU."""

from types import SimpleNamespace

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.server_args import ServerArgs

from kvstore import page_keys
from kvstore.connectors.sglang.linker import KVStoreLinker

from ..engines import DEVICE

PAGES = 16
ON_DEVICE = {"device": DEVICE, "enable_memory_saver": False}
common._cuda_host_register = lambda *args, **kwargs: None


def publish(rank=0, ranks=1, **args):
    """Make this process one rank of a server."""
    runtime_context.reset_context()
    runtime_context.publish(
        ServerArgs(model_path="dummy", device=DEVICE, tp_size=ranks, **args),
        role="scheduler",
        ranks=runtime_context.SpawnRanks(world_rank=rank),
    )


def keys(seed, count):
    return [key.tobytes().hex() for key in page_keys([seed] * count, 1)]


def mha(dtype=torch.bfloat16, layers=3, pages=PAGES, heads=2, width=16, **options):
    return memory_pool.MHATokenToKVPool(
        pages * 64, 64, dtype, heads, width, layers, **ON_DEVICE, **options
    )


def mla(layers=3, pages=PAGES):
    return memory_pool.MLATokenToKVPool(
        pages * 64, 64, torch.bfloat16, 512, 64, layers, **ON_DEVICE
    )


def dsa(layers=3, pages=PAGES, **options):
    return memory_pool.DSATokenToKVPool(
        pages * 64,
        64,
        512,
        torch.float8_e4m3fn,
        64,
        layers,
        index_head_dim=128,
        kv_cache_dim=656,
        **ON_DEVICE,
        **options,
    )


def swa():
    return SWAKVPool(PAGES * 64, PAGES * 64, 64, torch.bfloat16, 2, 16, [0, 2], [1], **ON_DEVICE)


def v4(ratios=(0, 4, 128, 4), **options):
    size = PAGES * 256
    return DeepSeekV4TokenToKVPool(
        max_num_reqs=2,
        swa_size=size,
        c4_size=size // 4,
        c128_size=size // 128,
        c4_state_pool_size=PAGES * 8,
        c128_state_pool_size=PAGES * 128,
        page_size=256,
        swa_page_size=256,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(ratios),
        compression_ratios=list(ratios),
        **ON_DEVICE,
        **options,
    )


def mamba(layers=(0, 2)):
    sizes = {"intermediate_size": 64, "num_heads": 4, "head_dim": 16, "state_size": 8}
    shape = Mamba2StateShape.create(tp_world_size=1, n_groups=1, conv_kernel=4, **sizes)
    return memory_pool.MambaPool(
        size=PAGES,
        spec_state_size=1,
        cache_params=Mamba2CacheParams(shape=shape, layers=list(layers)),
        mamba_layer_ids=list(layers),
        **ON_DEVICE,
    )


def hybrid(**options):
    return memory_pool.HybridLinearKVPool(
        PAGES * 64, torch.bfloat16, 64, 2, 16, [1, 3], mamba_pool=mamba(), **ON_DEVICE, **options
    )


def linker(pool, path, packed=(), sidecar=(), stream=None, **settings):
    components, state = {ComponentType.FULL}, None
    if hasattr(pool, "swa_kv_pool"):
        components.add(ComponentType.SWA)
    if hasattr(pool, "mamba_pool"):
        components.add(ComponentType.MAMBA)
        off = SimpleNamespace(enabled=False)
        state = SimpleNamespace(
            pool=pool.mamba_pool,
            layer_map={0: 0, 2: 1},
            ckpt_pool=None,
            short_conv_pool=off,
            ngram_pool=off,
        )
    params = SimpleNamespace(
        token_to_kv_pool_allocator=SimpleNamespace(get_kvcache=lambda: pool, state=state),
        page_size=pool.page_size,
        mtp_draft_device_pools=packed,
        sidecar_draft_device_pools=sidecar,
        mtp_draft_mamba_pools=(),
    )
    config = {"pool": str(path), "weights": "test", **settings}
    return KVStoreLinker(
        None, params, components=components, extra_config=config, forward_stream=stream
    )


def host(pool, layout):
    """HiCache's copy of an MHA or MLA pool."""
    info = pool.get_device_pool_infos()[0].buffer_info
    sizes = {"device_capacity_tokens": pool.size, "start_layer": 0, "end_layer": pool.layer_num}
    args = info, 1.01, 0, pool.page_size, layout, False
    if isinstance(pool, memory_pool.MLATokenToKVPool):
        return MLATokenToKVPoolHost(
            *args, target_layer_num=pool.layer_num, io_backend="direct", **sizes
        )
    return MHATokenToKVPoolHost(*args, io_backend="direct", **sizes)


def storage_config(host_pool, **extra):
    replicated = not isinstance(host_pool, MHATokenToKVPoolHost)
    page_first = host_pool.layout == "page_first"
    return HiCacheStorageConfig(
        0, 1, 0, 1, 0, 1, replicated, False, page_first, "m", extra_config=extra
    )
