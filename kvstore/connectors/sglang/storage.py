"""The storage backend: between HiCache's own host pools and ours."""

from typing import Any, NoReturn

import numpy as np
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransfer, PoolTransferResult

from ...errors import BadInput
from ..engines import survived
from ..settings import Settings
from . import engine
from .buffers import KV
from .host import HostPool

LOADER_KEYS = ("backend_name", "module_path", "class_name", "interface_v1")


class KVStoreStorage(HiCacheStorage):
    """SGLang calls it from three threads of its own. Nothing is leased between two calls: a read
    that finds fewer pages than the lookup did shortens the hit."""

    requires_rank_local_backup = True  # every rank gets every write, and takes its share

    def __init__(self, storage_config: Any, kwargs: Any = None) -> None:
        extra = storage_config.extra_config
        settings = Settings.parse({k: v for k, v in extra.items() if k not in LOADER_KEYS})
        extra["interface_v1"] = 1  # has SGLang use the zero-copy calls
        self._replicated = storage_config.is_rank_replicated
        self._client, self._identity = settings.connect(), engine.identity(settings.weights)
        self._pools: dict[str, HostPool] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name = str(host_pool_name)
        if name not in self._pools and type(host_pool).__name__ != "LogicalHostPool":  # no bytes
            pool = HostPool(name, host_pool, self._replicated, self._client, self._identity)
            self._pools[name] = pool

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: Any = None
    ) -> Any:
        with survived("lookup"):
            packed, found = engine.pack(keys), {}
            for transfer in PoolTransfer(KV), *(pool_transfers or ()):
                if transfer.name in self._pools or transfer.name != KV:
                    cache = self._pools[transfer.name].cache(transfer)
                    windows = [cache.space.window and max(len(transfer.keys or ()), 1)]
                    lengths = self._client.lookup([cache.space], packed, keys[-1], windows)
                    found[transfer.name] = lengths
                    if not (len(lengths) or windows[0]) and (parent := _parent(extra_info)):
                        cache.lookup([parent], keys[-1])  # the head is in use, so keep it
            common, *others = found.values()
            for lengths in others:
                common = np.intersect1d(common, lengths, assume_unique=True)
            longest = {name: int(lengths[-1]) for name, lengths in found.items() if len(lengths)}
            return PoolTransferResult(int(common.max(initial=0)), longest, common.tolist())
        return PoolTransferResult(0, {}, [])

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> Any:
        return self.batch_get_v2([PoolTransfer(KV, host_indices, keys=keys)], extra_info)[KV]

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> Any:
        return self.batch_set_v2([PoolTransfer(KV, host_indices, keys=keys)], extra_info)[KV]

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._move(transfers, "load", HostPool.load)

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        parent = _parent(extra_info)
        return self._move(transfers, "store", lambda pool, each: pool.store(each, parent))

    def _move(self, transfers: list[Any], what: str, move: Any) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            count, moved = len(transfer.keys or ()), 0
            with survived(what):
                empty = not count or (transfer.name == KV and KV not in self._pools)
                moved = count if empty else move(self._pools[transfer.name], transfer)
            results.setdefault(transfer.name, []).extend([True] * moved + [False] * (count - moved))
        return results

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def get(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BadInput("kvstore has only the zero-copy calls, batch_get_v1 and the like")

    set = batch_get = batch_set = get

    def clear(self) -> None:
        """On an operator's request: drop this model's pages, and no other's."""
        self._client.flush(self._identity.namespace)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        self._client.close()


def _parent(extra_info: Any) -> bytes | None:
    before = extra_info and extra_info.prefix_keys
    return bytes.fromhex(before[-1]) if before else None
