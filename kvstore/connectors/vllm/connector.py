"""vLLM's connector interface. The scheduler's instance has a `Planner`, a worker's a `Worker`."""

import logging
from contextlib import suppress
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ..settings import Settings
from .engine import check
from .messages import Done, Hello, Step
from .planner import Planner
from .stats import Metrics, Stats
from .worker import Worker

logging.getLogger("kvstore").parent = logging.getLogger("vllm")  # the only one with a handler


class VllmSettings(Settings, frozen=True):
    layerwise: bool = False


class KVStoreConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.HOST
    requires_kv_delivery = False
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        settings = VllmSettings.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        check(vllm_config)
        self._layerwise = settings.layerwise
        self._half: Planner | Worker
        if role == KVConnectorRole.SCHEDULER:
            self._half = self.kvstore_planner = Planner(vllm_config, kv_cache_config, settings)
        else:
            self._half = self._worker = Worker(
                vllm_config, kv_cache_config, settings, self._layerwise
            )

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return VllmSettings.parse(extra_config).layerwise

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        if not (counts := self._half.counts):
            return None
        stats = Stats({name: value for name, value in counts.items() if value})
        counts.clear()
        return stats

    def shutdown(self) -> None:
        self._half.close()

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Hello]) -> None:
        self.kvstore_planner.meet([metadata[rank] for rank in sorted(metadata)])

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self.kvstore_planner.bind(kv_cache_manager)

    def may_load_async(self, request: Any) -> bool:
        return not self._layerwise

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self.kvstore_planner.promise(request, num_computed_tokens)
        return tokens, bool(tokens) and not self._layerwise

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.kvstore_planner.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self.kvstore_planner.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if done := connector_output.kv_connector_worker_meta:
            self.kvstore_planner.finished(done)

    def take_events(self) -> list[Any]:
        return self.kvstore_planner.events.take() if self.kvstore_planner.events else []

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        tokens_from = self.kvstore_planner.forget(request)
        return False, {"kvstore_tokens_from": tokens_from} if tokens_from else None

    request_finished_all_groups = request_finished

    def has_pending_push_work(self) -> bool:
        return self.kvstore_planner.busy()

    def has_pending_block_frees(self) -> bool:
        return self.kvstore_planner.will_free_blocks()

    def reset_cache(self) -> bool:
        self.kvstore_planner.reset()
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.attach(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.drain()  # the buffers come back at the same addresses

    def get_handshake_metadata(self) -> Hello:
        return self._worker.hello()

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        if kv_connector_metadata.drain:
            self._worker.drain()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.load(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._layerwise:
            self._worker.reached(layer_name)

    def save_kv_layer(self, layer_name: str, *args: Any, **kwargs: Any) -> None:
        """Blocks are saved whole, after the forward."""

    def wait_for_save(self) -> None:
        self._worker.save(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.poll()

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._worker.bad_blocks = self._worker.bad_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> Done | None:
        if not ((done := self._worker.done).jobs or done.landed):
            return None
        self._worker.done = Done([], [])
        return done


with suppress(ValueError):  # MultiConnector finds a child's statistics only by a registered name
    KVConnectorFactory.register_connector(KVStoreConnector.__name__, __name__, "KVStoreConnector")
