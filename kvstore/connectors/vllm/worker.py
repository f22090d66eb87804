"""A worker's half: it runs the scheduler's loads and saves."""

import logging
import re
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.core.kv_cache_planning import kv_cache_groups_tp_replicas

from ...errors import BadInput
from ...transfer.cache import Cache
from ...transfer.operations import Load, Store
from ..engines import finish, survived
from ..settings import Settings
from .engine import facts
from .groups import groups, views
from .messages import Done, Hello, LoadJob, Step

log = logging.getLogger("kvstore")

UNNAMED = "unnamed"  # each step brings the namespace


@dataclass(eq=False)
class Loading:
    jobs: list[LoadJob]
    loads: list[Load]
    started: bool  # all of them
    landed: bool  # the scheduler has been told so, or need not be


class Worker:
    def __init__(self, config: Any, cache_config: Any, settings: Settings, layerwise: bool) -> None:
        self._config, self._cache_config, self._layerwise = config, cache_config, layerwise
        self._groups, self._client = groups(config, cache_config), settings.connect()
        self._settings = settings
        self._exchange: Any = None
        if settings.split and config.parallel_config.enable_elastic_ep:
            raise BadInput('kvstore\'s "split" setting does not work with --enable-elastic-ep')
        self._caches: dict[int, tuple[Cache, tuple[int, int]]] = {}
        self._loads: list[Loading] = []
        self._saves: list[tuple[int, list[Store]]] = []
        self._awaited: list[Load] = []  # by this step's forward
        self._layers: dict[str, int] = {}
        self._last = 0
        self._unhooked: set[int] = set()  # layers whose hook has never been called
        self._sound = True  # no forward has run on blocks that failed to load
        self.done = Done([], [])
        self.bad_blocks: set[int] = set()
        self.counts: dict[str, float] = defaultdict(int)

    def attach(self, caches: dict[str, Any]) -> None:
        self.detach()
        ranks, found = self._config.parallel_config, views(self._cache_config, caches)
        size, spread = ranks.tensor_parallel_size, ranks.decode_context_parallel_size
        modules = self._config.compilation_config.static_forward_context
        self._layers = _positions([name for group in found for name in group])
        if self._layerwise:
            _check_hooks(self._layers, modules)
        self._unhooked = set(self._layers.values())
        self._last = max(self._layers.values(), default=0)
        device = next((each.device for group in found for each in group.values()), "cpu")
        self._exchange = self._exchange or self._settings.exchange(size, device)
        for group in self._groups:
            if not (tensors := found[group.id]):
                continue  # its layers are on other pipeline stages
            described = self._cache_config.kv_cache_groups[group.id]
            copies = kv_cache_groups_tp_replicas([described], size, spread)
            part, copy = divmod(get_tensor_model_parallel_rank(), copies)
            names = sorted(tensors, key=lambda name: (self._layers[name], name))
            layers: list[list[Any]] = [[] for _ in range(self._last + 1)]
            for name in names:
                layers[self._layers[name]].append(tensors[name])
            formats = [_format(described.kv_cache_specs[name], modules.get(name)) for name in names]
            interleave = spread > 1 and (spread, ranks.cp_kv_cache_interleave_size)
            shard = part, size // copies, interleave, names, formats
            cache = Cache(
                layers,
                UNNAMED,
                self._client,
                shard=shard,
                page_size=group.tokens,
                window=group.window,
                exchange=self._exchange if copies == size else None,
                dma=self._settings.dma,
                pack=self._settings.pack,
            )
            self._caches[group.id] = cache, (copy, copies)

    def hello(self) -> Hello:
        spaces = [cache.space for cache, _ in self._caches.values()]
        return Hello(self._client.connection.header.id, facts(self._config), spaces)

    def load(self, step: Step) -> None:
        """Loads that one forward waits for go as one. Others go apart, to end when they can."""
        for number in step.exchanges:  # on every rank in this step, and in this order
            for entry in self._loads:
                for load in entry.loads if entry.jobs[0].number == number else ():
                    load.wait_layer(self._last)
        if step.loads:
            self._name(step)
            for jobs in [step.loads] if self._layerwise else ([job] for job in step.loads):
                self._start(jobs)
            self._wait(self._last if self._unhooked else 0)

    def reached(self, name: str) -> None:
        """A layer's attention is next. The next layer's indexer has no hook, so wait for it too."""
        if (layer := self._layers.get(name)) is not None:
            self._unhooked.discard(layer)
            self._wait(min(layer + 1, self._last))

    def save(self, step: Step) -> None:
        """Call it after the forward, which the copies then follow."""
        self._wait(self._last)
        if not self._sound:
            finish(self._awaited, "load")  # so that this step's output reports the failure
        self._awaited = []
        for job in step.saves:
            self._name(step)
            self._saves.append((job.number, stores := []))
            for pages in job.pages:
                if pages.group in self._caches and self._sound:
                    cache, split = self._caches[pages.group]
                    with survived("store"):
                        store = cache.store(
                            pages.keys, pages.blocks, parent=pages.parent, split=split
                        )
                        stores.append(store)

    def poll(self) -> Any:
        results = KVConnectorTransferResults()
        for entry in self._loads[:]:
            jobs, loads, started = entry.jobs, entry.loads, entry.started
            if not entry.landed and all(load.landed() for load in loads):
                entry.landed = True
                self.done.landed.append(jobs[0].number)
            if not (entry.landed and all(load.done() for load in loads)):
                continue
            self._loads.remove(entry)
            failed = not (finish(loads, "load") and started)
            self.counts["load_seconds"] += max((load.seconds for load in loads), default=0)
            self.counts["failed_loads"] += failed * len(jobs)
            self.done.jobs += [job.number for job in jobs]
            if not self._layerwise:
                results.finished_recving.add(jobs[0].request)
                results.failed_recving.update([jobs[0].request] * failed)
            elif failed:
                self.bad_blocks.update(
                    b for job in jobs for ids in job.blocks.values() for b in ids
                )
        while self._saves and all(store.done() for store in self._saves[0][1]):
            number, stores = self._saves.pop(0)
            self.done.jobs.append(number)
            finish(stores, "store")
            self.counts["stored_bytes"] += sum(store.bytes for store in stores)
            self.counts["store_seconds"] += max((s.seconds for s in stores), default=0)
        return results

    def drain(self) -> None:
        finish([store for _, stores in self._saves for store in stores], "store")
        finish([load for each in self._loads for load in each.loads], "load")

    def detach(self) -> None:
        while self._caches:
            self._caches.popitem()[1][0].close()

    def close(self) -> None:
        self.detach()
        self._client.close()

    def _name(self, step: Step) -> None:
        for cache, _ in self._caches.values():
            cache.namespace = step.namespace

    def _start(self, jobs: list[LoadJob]) -> None:
        """Each cache is asked to load even after a failure, as other ranks may await its vote."""
        loads, hits = [], []
        with ExitStack() as leases:
            with survived("load"):
                hits = [leases.enter_context(self._client.redeem(job.ticket)) for job in jobs]
            for number, (cache, _) in self._caches.items():
                blocks, parts = [job.blocks[number] for job in jobs], []
                with survived("load"):
                    parts = [
                        h.last(cache.space, len(b)) for h, b in zip(hits, blocks, strict=False)
                    ]
                with survived("load"):
                    loads.append(cache.load(parts, [block for each in blocks for block in each]))
        self.counts["loaded_bytes"] += sum(load.bytes for load in loads)
        started = len(loads) == len(self._caches)
        if self._layerwise and not started:  # queued steps build on this one
            self._sound = False
            log.error("kvstore saves nothing more from this worker: a layer-wise load failed")
        self._loads.append(Loading(jobs, loads, started, self._layerwise or not self._exchange))
        self._awaited = loads if self._layerwise else []

    def _wait(self, layer: int) -> None:
        for load in self._awaited:
            load.wait_layer(layer)


def _positions(names: list[str]) -> dict[str, int]:
    """Each cache's place in the forward. Those of one layer of the model have the same."""
    numbers = {name: [int(n) for n in re.findall(r"\b\d+\b", name)] for name in names}
    places = {key: i for i, key in enumerate(sorted({tuple(n) for n in numbers.values()}))}
    return {name: places[tuple(n)] for name, n in numbers.items()}


def _check_hooks(layers: dict[str, int], modules: dict[str, Any]) -> None:
    hooked = {
        at for n, at in layers.items() if isinstance(modules.get(n), Attention | MLAAttention)
    }
    for name, at in layers.items():
        if at not in hooked:
            raise BadInput(
                f"{name} ({type(modules.get(name)).__name__}) does not wait for layer-wise loads; "
                'leave kvstore\'s "layerwise" setting out for this model'
            )


def _format(spec: Any, module: Any) -> tuple[str, ...]:
    """What decides a page's bytes beyond its shape."""
    backend = module.get_attn_backend().__name__ if module is not None else ""
    kinds = (getattr(spec, name, "") for name in ("kv_quant_mode", "cache_dtype_str"))
    return type(spec).__name__, backend, *map(str, kinds)
