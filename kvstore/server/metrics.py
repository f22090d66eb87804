"""Prometheus metrics and a health check, served by threads of their own."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, make_wsgi_app
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from .. import protocol as p
from ..errors import BadInput

LATENCIES = (5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 1)
AGES = [*(str(4.0**i) for i in range(8)), "+Inf"]
GAUGES = {
    "capacity_bytes": "The arena's size.",
    "used_bytes": "The part of the arena that holds or awaits pages.",
    "pages": "Stored pages.",
    "max_pages": "Page records.",
    "leased_pages": "Pages that a client holds.",
    "leases": "Hits and reservations that clients hold.",
    "clients": "Attached clients.",
}
BY_NAMESPACE = {
    "pages": "Stored pages.",
    "used_bytes": "Arena that holds or awaits its pages.",
    "quota_bytes": "The quota that it counts against.",
}


class Metrics(Collector):
    """status: gives nothing if the daemon is stuck."""

    def __init__(self, host: str, port: int, status: Callable[[], p.Status | None]) -> None:
        self._status, registry = status, CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._latency = Histogram(
            "kvstore_request_seconds",
            "The daemon's time to answer a request.",
            ["request"],
            buckets=LATENCIES,
            registry=registry,
        )
        self._scrape = make_wsgi_app(registry)

        class Server(ThreadingWSGIServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        try:
            self._server = make_server(host, port, self._route, Server, _Quiet)
        except OSError as error:
            raise BadInput(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
        self.port = self._server.server_port

    def start(self) -> None:
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def observe(self, request: str, seconds: float) -> None:
        self._latency.labels(request).observe(seconds)

    def _route(self, environ: dict[str, Any], start: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            return list(self._scrape(environ, start))
        verdict = "404 Not Found"
        if environ["PATH_INFO"] == "/health":
            verdict = "200 OK" if self._status() else "503 Service Unavailable"
        start(verdict, [("Content-Type", "text/plain")])
        return [f"{verdict}\n".encode()]

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("kvstore_up", "Whether it serves requests.", status is not None)
        if status is None:
            return
        for name, text in GAUGES.items():
            yield GaugeMetricFamily(f"kvstore_{name}", text, getattr(status, name))
        yield CounterMetricFamily(
            "kvstore_compacted_bytes", "Bytes moved within the arena.", status.moved_bytes
        )
        yield from _namespaces(status.namespaces)
        tiers = {(tier.name,): tier.up for tier in status.tiers}
        yield _family(GaugeMetricFamily, "tier_up", "Whether it answers.", ["tier"], tiers)
        counts = {(t.name, name): n for t in status.tiers for name, n in t.counts.items()}
        text = "A tier's own figures, since its process started."
        yield _family(GaugeMetricFamily, "tier", text, ["tier", "figure"], counts)


def _namespaces(namespaces: list[p.NamespaceStatus]) -> Iterator[Metric]:
    label = ["namespace"]
    for name, text in BY_NAMESPACE.items():
        values = {(each.namespace,): getattr(each, name) for each in namespaces}
        yield _family(GaugeMetricFamily, f"namespace_{name}", text, label, values)
    for name, text in p.COUNTERS.items():
        values = {(each.namespace,): each.counts[name] for each in namespaces}
        yield _family(CounterMetricFamily, name, text, label, values)
    text = "How long each evicted page had been idle. Its count is the evictions."
    ages = HistogramMetricFamily("kvstore_eviction_age_seconds", text, labels=label)
    for each in namespaces:
        buckets = [*zip(AGES, accumulate(each.evicted_by_age), strict=True)]
        ages.add_metric([each.namespace], buckets, each.evicted_age_s)
    yield ages


def _family(kind: Any, name: str, text: str, labels: list[str], values: dict[Any, Any]) -> Metric:
    family = kind(f"kvstore_{name}", text, labels=labels)
    for each, value in values.items():
        if value is not None:
            family.add_metric(each, value)
    metric: Metric = family
    return metric


class _Quiet(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are no news."""
