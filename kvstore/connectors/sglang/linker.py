"""The linker: from HBM to the pool and back, with no host tier between."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    OffsetLayerCounter,
    UnifiedCacheLinker,
    UnifiedCacheLinkerWrapper,
)
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_parallel

from ...errors import BadInput
from ...hit import Hit
from ...space import Space
from ...transfer.cache import Cache
from ...transfer.operations import Load, Store
from ..engines import around, finish, reason, survived
from ..holds import Holds
from ..patience import patient_lookup
from ..settings import Settings
from . import engine
from .buffers import KV, MAMBA, buffers

PATIENCE_S = 5  # SGLang does not say when it gives up on a hit
RECENT = 4096
ASKERS = 64  # requests that wait for lower tiers at a time

Transfers = dict[str, Any]  # SGLang's `PoolTransfer` for each of the tree's pools


class Group(NamedTuple):
    source: str
    cache: Cache
    split: tuple[int, int]


class Node(NamedTuple):
    """A node of SGLang's tree. It and its ancestors keep their slots while it is offloaded."""

    tree: Any
    id: Any

    def parent_key(self) -> bytes | None:
        parent = self.tree.tree_core.collect_path_info([self.id])[0][-1].parent_id
        key = self.tree.get_last_hash_value(parent)
        return bytes.fromhex(key) if key else None

    def head(self) -> tuple[list[str], torch.Tensor]:
        return self.tree.get_prefix_hash_values(self.id), self.tree.path_device_indices(self.id)


@dataclass
class Offload:
    stores: list[tuple[Group, Store]]
    node: Node | None  # none once its head has been seen to
    started: bool = False


class LayerCounter:
    """What SGLang's pools call before they read a layer. On a GPU only the stream waits."""

    def __init__(self, num_layers: int) -> None:
        self.num_layers, self.consumer_index = num_layers, -1
        self.batches: dict[int, list[Load]] = {}

    def set_consumer(self, index: int) -> None:
        self.consumer_index = index

    def wait_until(self, threshold: int) -> None:
        for load in self.batches.get(self.consumer_index, ()):
            load.wait_layer(min(threshold, self.num_layers - 1))


class KVStoreLinker(UnifiedCacheLinker):
    """Ranks must answer `load` and `offload` alike, so both always accept. A failure shows in
    `finish_layer_wise_loading` and `pop_completed_offload`, whose results SGLang combines."""

    node: Node | None = None  # the one that is being offloaded

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Any,
        extra_config: dict[str, Any] | None = None,
        forward_stream: Any = None,
    ) -> None:
        settings, found = Settings.parse(extra_config), buffers(params, components)
        self._sources = {buffer.source for buffer in found}
        self.pools = dict.fromkeys([*self._sources, "draft"])  # the pools that wait for layers
        if KV not in self._sources:
            raise BadInput("the kvstore linker needs a model with some full-attention layers")
        self.forward_stream, self._page = forward_stream, params.page_size
        self.layer_done_counter = LayerCounter(max(buffer.layer for buffer in found) + 1)
        self._device = torch.get_device_module(found[0].pages.device)
        self._gate = self._device.Stream()
        self._client, self._identity = settings.connect(), engine.identity(settings.weights)
        self._rate = settings.prefill_tokens_per_s
        self._exchange = settings.exchange(engine.copies(), found[0].pages.device)
        layers: dict[tuple[str, bool], list[list[torch.Tensor]]] = defaultdict(
            lambda: [[] for _ in range(self.layer_done_counter.num_layers)]
        )
        for buffer in found:
            layers[buffer.source, buffer.replicated][buffer.layer].append(buffer.pages)
        self._groups = [
            Group(
                source,
                Cache(
                    tensors,
                    self._identity.namespace,
                    self._client,
                    shard=(source, engine.shard(replicated)),
                    page_size=self._page,
                    window=int(source != KV),  # each lookup says how many pages
                    exchange=self._exchange if replicated else None,
                    dma=settings.dma,
                    pack=settings.pack,
                ),
                engine.split(replicated),
            )
            for (source, replicated), tensors in layers.items()
        ]
        self._holds = Holds(self._client, get_parallel().tp_size * get_parallel().dp_size)
        self._rids: dict[str, str] = {}  # by first key, since a prefetch does not name its request
        self._queued: dict[str, tuple[Hit | None, Transfers]] = {}
        self._batch, self._failed = -1, set[int]()
        self._offloads: deque[Offload] = deque()
        self._waiter = ThreadPoolExecutor(1, "kvstore-prefetch")
        self._askers = ThreadPoolExecutor(ASKERS, "kvstore-lookup")
        self._closed = threading.Event()
        threading.Thread(target=self._let_go, name="kvstore-holds", daemon=True).start()

    def draft_layer_counter(self) -> Any:
        return OffsetLayerCounter(self.layer_done_counter, self.layer_done_counter.num_layers - 1)

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        with survived("lookup"):
            spaces, keys, windows = self._question(_by_name(transfers), rid)
            if self.load_mode == "prefetch":  # which leases for itself, and may fail
                lengths = self._client.lookup(spaces, engine.pack(keys), rid, windows)
            else:
                question = self._identity.namespace, keys[0], keys[-1]
                hold = self._holds.ask(rid, question, spaces, lambda: engine.pack(keys), windows)
                lengths = hold.lengths
            return list(lengths.tolist())
        return []

    def submit_lookup(
        self, rid: str, transfers: list[Any], peer_hint: str | None = None
    ) -> Future[list[int]]:
        """In prefetch mode, where a request can wait for lower tiers while others run."""
        spaces, keys, windows = self._question(_by_name(transfers), rid)
        question = spaces, engine.pack(keys), rid, windows
        return self._askers.submit(
            lambda: patient_lookup(self._client, self._rate, *question).tolist()
        )

    def finished(self, request: Any) -> None:
        with survived("hint"):
            stop = getattr(request.finished_reason, "matched", None)
            self._client.finished(request.rid, reason(stop), len(request.output_ids))

    def load(self, rid: str, transfers: list[Any]) -> bool:
        by_name, hold, hit = _by_name(transfers), self._holds.take(rid), None
        with survived("load"):
            held = hold and len(hold.hit) == len(by_name[KV].keys)
            hit = hold.hit if hold and held else self._match(by_name, rid)
        self._queued[rid] = hit, by_name
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        hit, transfers = self._queued.pop(rid, (None, None))
        if hit:
            hit.release()
        return transfers is not None

    def start_layer_wise_loading(self) -> int:
        queued, self._queued = [*self._queued.values()], {}
        if not queued:
            return -1
        self._batch += 1
        self.layer_done_counter.batches[self._batch], whole = self._start(queued, split=True)
        if not whole:
            self._failed.add(self._batch)
        return self._batch

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        """A started load cannot fail, so it is enough that all later work on the GPU follows it."""
        counter = self.layer_done_counter
        loads = counter.batches.pop(counter_index, [])
        for stream in self.forward_stream, None:
            with self._device.stream(stream):
                for load in loads:
                    load.wait_layer(counter.num_layers - 1)
        if counter_index in self._failed:
            self._failed.remove(counter_index)
            finish(loads, "load")  # their slots are about to be freed
            return False
        return bool(loads)

    def prefetch(self, transfers: list[Any]) -> Future[bool] | None:
        by_name = _by_name(transfers)
        if not (hit := self._match(by_name, self._rids.get(by_name[KV].keys[0], ""))):
            return None
        (loads, whole), done = self._start([(hit, by_name)], split=False), Future[bool]()
        done.set_running_or_notify_cancel()  # so that it is done only when the writes have stopped

        def wait() -> None:
            landed = finish(loads, "load") and whole
            self.total_prefetch_reqs += 1
            self.total_prefetch_tokens += len(by_name[KV].keys) * self._page
            self.total_prefetch_busy_us += int(max((x.seconds for x in loads), default=0) * 1e6)
            done.set_result(landed)

        self._waiter.submit(wait)
        return done

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        self._offloads.append(offload := Offload([], self.node))
        with survived("store"):
            self._spaces()
            by_name, parent = _by_name(transfers), self.node and self.node.parent_key()
            slots = {name: self._slots(name, each.device_indices) for name, each in by_name.items()}
            with self._after_engine():
                for group in self._groups:
                    if transfer := by_name.get(group.source):
                        store = group.cache.store(
                            engine.pack(transfer.keys),
                            slots[group.source],
                            parent=parent if group.source == KV else None,
                            split=group.split,
                            trusted=True,
                        )
                        offload.stores.append((group, store))
            offload.started = True
        return True

    def num_completed_offloads(self) -> int:
        for count, offload in enumerate(self._offloads):
            if offload.node and all(store.done() for _, store in offload.stores):
                with survived("store"):
                    self._store_head(offload)
            if offload.node or not all(store.done() for _, store in offload.stores):
                return count
        return len(self._offloads)

    def pop_completed_offload(self) -> bool:
        offload, whole = self._offloads.popleft(), 0
        for _, store in offload.stores:
            with survived("store"):
                whole += store.wait() == store.pages
        return offload.started and whole == len(offload.stores)

    def reset(self) -> None:
        """Other servers use the pool too, so it keeps its pages."""
        while self._offloads:
            self.pop_completed_offload()
        for index in list(self.layer_done_counter.batches):
            self.finish_layer_wise_loading(index)
        self._waiter.submit(int).result()
        self._device.synchronize()
        self._queued.clear()
        self._holds.clear()

    def close(self) -> None:
        if not self._closed.is_set():
            self.reset()
            self._closed.set()
            self._waiter.shutdown()
            self._askers.shutdown(wait=False, cancel_futures=True)
            for group in self._groups:
                group.cache.close()
            self._client.close()

    def _let_go(self) -> None:
        while not self._closed.wait(1):
            self._holds.age(PATIENCE_S)

    def _spaces(self) -> list[Space]:
        for group in self._groups:
            group.cache.namespace = self._identity.namespace
        return [group.cache.space for group in self._groups]

    def _question(self, transfers: Transfers, rid: str) -> tuple[list[Space], list[str], list[int]]:
        self._rids[transfers[KV].keys[0]] = rid
        if len(self._rids) > RECENT:
            del self._rids[next(iter(self._rids))]
        windows = [0 if g.source == KV else len(transfers[g.source].keys) for g in self._groups]
        return self._spaces(), transfers[KV].keys, windows

    def _match(self, transfers: Transfers, rid: str) -> Hit | None:
        spaces, keys, windows = self._question(transfers, rid)
        hit = self._client.match(spaces, engine.pack(keys), rid or None, windows)
        return hit if len(hit) == len(keys) else None

    def _slots(self, source: str, indices: torch.Tensor) -> torch.Tensor:
        """SGLang gives a slot for each token, in aligned pages, or one for a whole state."""
        tokens = 1 if source == MAMBA else self._page
        return indices.reshape(-1)[::tokens] // tokens

    @contextmanager
    def _after_engine(self) -> Iterator[None]:
        """Copies that start in here follow both the scheduler's stream and the model's."""
        self.record_transfer_ready().wait(self._gate)
        with self._device.stream(self._gate):
            yield

    def _start(
        self, queued: list[tuple[Hit | None, Transfers]], split: bool
    ) -> tuple[list[Load], bool]:
        """The loads, and whether all started. A hit that was not loaded in time may have left the
        pool. Each group is asked to load all the same, since other ranks may await its vote."""
        hits, loads = [hit for hit, _ in queued if hit], []
        for group in self._groups:
            # A rank that cannot even vote had better die than leave the others waiting.
            with nullcontext() if split and self._exchange else survived("load"):
                indices = (each[group.source].device_indices for _, each in queued)
                slots = torch.cat([self._slots(group.source, each) for each in indices])
                with self._after_engine(), survived("load"):
                    loads.append(group.cache.load(hits, slots, trusted=True, split=split))
        for hit in hits:
            hit.release()
        return loads, len(loads) == len(self._groups)

    def _store_head(self, offload: Offload) -> None:
        """SGLang offers a node once, but the pool may have evicted it since. One rank stores it
        again: ranks that split the work could disagree on whether it is needed."""
        node, offload.node = offload.node, None
        groups = [g for g, store in offload.stores if store.parent_gone and g.split[0] == 0]
        if node and groups:
            keys, indices = node.head()
            keys += node.tree.tree_core.get_hash_values(node.id)[:1]  # links the node to its head
            slots = self._slots(KV, indices)[: len(keys)]
            with self._after_engine():
                for group in groups:
                    store = group.cache.store(engine.pack(keys), slots, trusted=True)
                    offload.stores.append((group, store))


def _by_name(transfers: list[Any]) -> Transfers:
    return {str(transfer.name): transfer for transfer in transfers}


@around(UnifiedCacheLinkerWrapper, "_offload_node")  # transfers do not say what precedes them
def _(offload: Callable[..., None], wrapper: Any, node_id: Any, transfers: list[Any]) -> None:
    if isinstance(wrapper.cache_linker, KVStoreLinker):
        wrapper.cache_linker.node = Node(wrapper.cache, node_id)
    offload(wrapper, node_id, transfers)


@around(UnifiedRadixCache, "claim_kv_row")  # a linker is not told how a request has ended
def _(claim: Callable[..., bool], tree: Any, req: Any) -> bool:
    linker = tree.linker and tree.linker.cache_linker
    if isinstance(linker, KVStoreLinker) and req.finished():
        linker.finished(req)
    return claim(tree, req)
