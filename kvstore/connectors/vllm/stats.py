"""The connector's figures, in vLLM's log and among its Prometheus metrics."""

from collections import Counter
from typing import Any

from prometheus_client import Counter as PrometheusCounter
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

FIGURES = {
    "lookups": "Requests that were admitted after a lookup in the pool.",
    "hits": "Those that loaded some tokens from it.",
    "hit_tokens": "Tokens loaded from the pool.",
    "failed_loads": "Loads that failed, counted on each worker.",
    "loaded_bytes": "Bytes loaded, summed over workers.",
    "load_seconds": "Time from a load's start to its end, summed over workers.",
    "stored_bytes": "Bytes copied to the pool, summed over workers.",
    "store_seconds": "Time from a save's start to its end, summed over workers.",
}


class Stats(KVConnectorStats):
    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, float]:
        return {f"kvstore_{name}": round(value, 4) for name, value in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labels: list[str], engines: dict[int, Any]) -> None:
        super().__init__(config, types, labels, engines)
        self._counters = {}
        for name, text in FIGURES.items():
            counter = types[PrometheusCounter](f"vllm:kvstore_{name}", text, labelnames=labels)
            self._counters[name] = {i: counter.labels(*values) for i, values in engines.items()}

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            self._counters[name][engine_idx].inc(value)
