"""SGLang's device pools, as views with a page in each row."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.hybrid_cache.linker_pool_assembler import (
    resolve_hybrid_device_pool_group,
)
from sglang.srt.runtime_context import get_parallel

from ...errors import BadInput

KV, SWA, MAMBA = "kv", "swa", "mamba"  # the tree's pools, each with its own slots


class Buffer(NamedTuple):
    source: str  # the tree's pool whose slots it uses
    replicated: bool
    layer: int  # the first layer whose wait must cover it
    pages: torch.Tensor


def buffers(params: Any, components: Any) -> list[Buffer]:
    """Everything that a hit must restore."""
    allocator, page = params.token_to_kv_pool_allocator, params.page_size
    pool = allocator.get_kvcache()
    if get_parallel().attn_dcp_size > 1:
        raise BadInput("kvstore does not support --dcp-size")
    drafts = params.sidecar_draft_device_pools
    if type(pool).__name__ == "DeepSeekV4TokenToKVPool":
        found = list(_resolved(pool, params, components))
    else:
        found = list(_attention(pool, page))
        drafts = (*params.mtp_draft_device_pools, *drafts)
    extra = [buffer for draft in drafts for buffer in _attention(draft, page)]
    if any(component.name == "MAMBA" for component in components):
        state = allocator.state
        if state.ckpt_pool is not None or state.short_conv_pool.enabled or state.ngram_pool.enabled:
            raise _refusal(state.pool, "it has int8 checkpoints or side states")
        found += _mamba(state.pool, state.layer_map)
        for draft in params.mtp_draft_mamba_pools:
            extra += _mamba(draft, {i: i for i in range(draft.num_mamba_layers)})
    last = max(buffer.layer for buffer in found)  # a draft runs after the whole target
    return found + [buffer._replace(layer=last) for buffer in extra]


def _attention(
    pool: Any, page: int, source: str = KV, layers: Mapping[int, int] | None = None
) -> Iterator[Buffer]:
    """`layers` gives the model's layer for each of the pool's, if they are not the same."""
    kind = type(pool).__name__  # a subclass may keep more, or keep it otherwise
    if kind == "SWAKVPool":
        window = KV if getattr(pool, "swa_uses_full_indices", False) else SWA
        for part, sliding in (pool.full_kv_pool, False), (pool.swa_kv_pool, True):
            ours = {i: at for at, (i, is_swa) in pool.layers_mapping.items() if is_swa == sliding}
            yield from _attention(part, page, window if sliding else KV, ours)
        return
    if kind == "HybridLinearKVPool":
        ours = {i: at for at, i in pool.full_attention_layer_id_mapping.items()}
        yield from _attention(pool.full_kv_pool, page, KV, ours)
        return
    if kind == "MHATokenToKVPool":
        source = SWA if pool.follows_target_swa_ids else source
        tokens = 1 if pool.use_hnd or pool.kv_cache_layout == "vectorized_5d" else page
        parts = [(pool.k_buffer, tokens), (pool.v_buffer, tokens)]
    elif kind == "MLATokenToKVPool":
        parts = [(pool.kv_buffer, page)]
    elif kind == "DSATokenToKVPool":
        parts = [(pool.kv_buffer, page), (pool.index_k_with_scale_buffer, 1)]
        if pool.index_k_fp4:
            parts.append((pool.index_key_cache.scale_buffer, 1))
    else:
        raise _refusal(pool, "this kind of pool is unknown to it")
    if pool.page_size != page:
        raise _refusal(pool, f"its pages have {pool.page_size} tokens, and the tree's {page}")
    known = sum(tensor.nbytes for tensors, _ in parts for tensor in tensors)
    if (more := int(torch.tensor(pool.get_kv_size_bytes()).sum()) - known) > 0:
        raise _refusal(pool, f"it has {more:,} bytes beside its KV, such as scales")
    for tensors, rows in parts:
        for i, tensor in enumerate(tensors):
            if tensor.numel():  # a layer that shares another's state has an empty one
                replicated = kind != "MHATokenToKVPool"
                yield Buffer(source, replicated, layers[i] if layers else i, _paged(tensor, rows))


def _mamba(pool: Any, layers: Mapping[int, int]) -> Iterator[Buffer]:
    if type(pool).__name__ != "MambaPool":
        raise _refusal(pool, "this kind of pool is unknown to it")
    for state in pool.mamba_cache.temporal, *pool.mamba_cache.conv:
        if state.numel():
            yield from (Buffer(MAMBA, False, at, state[i]) for at, i in layers.items())


def _resolved(pool: Any, params: Any, components: Any) -> Iterator[Buffer]:
    """SGLang's own account of a pool, packed drafts included."""
    try:
        group = resolve_hybrid_device_pool_group(
            kvcache=pool, page_size=params.page_size, params=params, components=components
        )
    except ValueError as error:
        raise _refusal(pool, str(error)) from None
    for entry in group.entries:
        for layer, mapped in entry.layer_mapping.items():
            for component in entry.components:
                for i in [mapped] if isinstance(mapped, int) else mapped:
                    pages = _paged(component[i], entry._row_span)
                    yield Buffer(str(entry.indices_from_pool), group.rank_replicated, layer, pages)


def _paged(tensor: Any, rows: int) -> Any:
    return tensor[: len(tensor) // rows * rows].unflatten(0, (-1, rows))


def _refusal(pool: Any, cause: str) -> BadInput:
    return BadInput(
        f"the kvstore linker cannot save {type(pool).__name__} whole: {cause}; "
        "try the storage backend: kvstore args sglang --mode hicache"
    )
