"""One of HiCache's host pools, as a `Cache`."""

import ctypes
import threading
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, l3_page_span
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from ...client import Client
from ...errors import BadInput
from ...transfer.cache import Cache
from ...transfer.mover import Ints
from ..identity import Identity
from . import engine

HAS_WINDOW = {PoolHitPolicy.ALL_PAGES: False, PoolHitPolicy.TRAILING_PAGES: True}


class HostPool:
    def __init__(
        self, name: str, pool: Any, replicated: bool, client: Client, identity: Identity
    ) -> None:
        replicated &= not isinstance(pool, MambaPoolHost | MHATokenToKVPoolHost)
        self._pool, self._client, self._identity = pool, client, identity
        self._span, self._split = l3_page_span(pool), engine.split(replicated)
        self._pieces = _pieces(pool, self._span)
        kind = type(pool).__name__, pool.layout, getattr(pool, "storage_format_tag", None)
        self._shard = name, kind, str(getattr(pool, "dtype", None)), engine.shard(replicated)
        self._caches: dict[bool, Cache] = {}
        self._guard = threading.Lock()
        self._cache(False)  # maps the arena now, and not in a request

    def cache(self, transfer: Any) -> Cache:
        """Only a transfer tells whether a hit needs all of this pool's pages, or the last ones."""
        return self._cache(HAS_WINDOW[transfer.hit_policy])

    def _cache(self, window: bool) -> Cache:
        with self._guard:
            namespace = self._identity.namespace
            if window not in self._caches:
                self._caches[window] = Cache(
                    [self._pieces], namespace, self._client, shard=self._shard, window=int(window)
                )
            self._caches[window].namespace = namespace
            return self._caches[window]

    def load(self, transfer: Any) -> int:
        """Returns how many leading pages arrived."""
        cache, slots = self.cache(transfer), self._slots(transfer)
        keys, name = engine.pack(transfer.keys), transfer.keys[-1]
        with self._client.match([cache.space], keys, name, windows=[0]) as hit:
            cache.load(hit, slots[: len(hit)]).wait()
        return len(hit)

    def store(self, transfer: Any, parent: bytes | None) -> int:
        """Returns all pages or none: this rank knows only how its own share went."""
        cache, keys = self.cache(transfer), engine.pack(transfer.keys)
        parent = None if cache.space.window else parent
        store = cache.store(keys, self._slots(transfer), parent=parent, split=self._split)
        return len(keys) if store.wait() == store.pages else 0

    def close(self) -> None:
        for cache in self._caches.values():
            cache.close()

    def _slots(self, transfer: Any) -> Ints:
        starts = transfer.host_indices.numpy()[:: self._span][: len(transfer.keys)]
        slots, off = np.divmod(starts, self._span)
        if off.any():
            raise BadInput(f"a host page of {transfer.name} does not start on a page boundary")
        return slots  # type: ignore[no-any-return]


def _pieces(pool: Any, span: int) -> list[Any]:
    """Views with a page in each row. In every layout, a page's pieces move by fixed strides."""
    pages = pool.size // span
    if isinstance(pool, DSAIndexerPoolHost) and pool.layout == "layer_first":  # has no zero-copy
        rows = pool.storage_pages_per_key
        layers = pool.index_k_with_scale_buffer[:, : pages * rows]
        return list(layers.unflatten(1, (pages, rows)))

    def page(number: int) -> tuple[Ints, Ints]:
        addresses, sizes = pool.get_page_buffer_meta(torch.arange(span) + number * span)
        return np.hstack(addresses), np.hstack(sizes)

    try:
        starts, sizes = page(0)
        strides = page(1)[0] - starts if pages > 1 else sizes
        if any((page(n)[0] != starts + n * strides).any() for n in (pages // 2, pages - 1)):
            raise ValueError("its pages do not lie at fixed strides")
    except (ValueError, NotImplementedError) as error:
        raise BadInput(f"kvstore cannot save {type(pool).__name__} whole: {error}") from None
    return [
        np.ndarray(
            (pages, size),
            np.uint8,
            (ctypes.c_char * ((pages - 1) * stride + size)).from_address(start),
            strides=(stride, 1),
        )
        for start, size, stride in np.stack([starts, sizes, strides], 1).tolist()
    ]
