"""vLLM's cache groups: their hit rules, and their buffers as views with a page in each row."""

from typing import Any, NamedTuple

import torch
from vllm.v1.core.kv_cache_utils import is_mamba_prefix_caching_group, resolve_dcp_kv_block_size
from vllm.v1.kv_cache_interface import group_kernel_blocks

from ...errors import BadInput


class Group(NamedTuple):
    id: int
    tokens: int  # in a block
    window: int  # as in `Space`
    mamba: bool


def groups(config: Any, cache_config: Any) -> list[Group]:
    """The groups that a hit must restore. vLLM rebuilds the rest, as it does after its own hits."""
    found = []
    for number, group in enumerate(cache_config.kv_cache_groups):
        tokens = resolve_dcp_kv_block_size(
            group, config.parallel_config.decode_context_parallel_size
        )
        if group.host_resident or not group.enable_kv_transfer:
            raise refusal(group, "vLLM keeps it out of transfers")
        if group.prefix_cacheable:
            reach = _reach(group)
            found.append(Group(number, tokens, -(-reach // tokens), _manager(group) == "Mamba"))
    if not found:
        raise BadInput("this model has no KV cache that kvstore could keep")
    return found


def _manager(group: Any) -> str:
    return str(group.manager_cls.__name__).removesuffix("Manager")


def _reach(group: Any) -> int:
    """How many of a hit's last tokens it needs, or 0 for all."""
    match _manager(group):
        case "FullAttention":
            return 0
        case "SlidingWindow" | "DFlashSlidingWindow":
            return max(int(group.sliding_window_reach), 1)
        case "ChunkedLocalAttention":
            return int(group.manager_config.params.attention_chunk_size)
        case "Mamba" if is_mamba_prefix_caching_group(group):
            return 1
        case "Mamba":
            raise refusal(group, "Mamba state is kept only with --enable-prefix-caching")
    raise refusal(group, f"it does not know the hit rule of {group.manager_cls.__name__}")


def views(cache_config: Any, caches: dict[str, Any]) -> list[dict[str, torch.Tensor]]:
    """For each group, this worker's caches. A layer that reads another's cache is left out."""
    found: list[dict[str, torch.Tensor]] = []
    for group in cache_config.kv_cache_groups:
        distinct: dict[object, tuple[str, torch.Tensor]] = {}
        for name, spec in group.kv_cache_specs.items() if group.prefix_cacheable else ():
            if not (spec.has_layer_views and isinstance(caches.get(name), torch.Tensor)):
                raise refusal(group, f"{name} is not registered as a tensor of blocks")
            view = group_kernel_blocks(caches[name], cache_config.num_blocks)
            if (size := view[0].nbytes) < spec.unpadded_page_size_bytes:
                raise refusal(group, f"{name} shows only {size:,} bytes of each block")
            distinct.setdefault(_place(caches[name]), (name, view))
        found.append(dict(distinct.values()))
    grouped = {name for group in cache_config.kv_cache_groups for name in group.kv_cache_specs}
    places = {_place(caches[name]) for name in grouped & caches.keys()}
    for name in caches.keys() - grouped:
        if _place(caches[name]) not in places:
            raise BadInput(f"kvstore cannot save the cache of {name}: it is in no group")
    return found


def _place(cache: Any) -> object:
    return (cache.data_ptr(), cache.shape) if isinstance(cache, torch.Tensor) else id(cache)


def refusal(group: Any, cause: str) -> BadInput:
    name = next(iter(group.kv_cache_specs), "another stage's layers")
    return BadInput(f"kvstore cannot save the cache group of {name}: {cause}")
