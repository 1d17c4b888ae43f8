"""What Prometheus reads."""

import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tiletune.autotune.store.stats.summaries import Summary

_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5)


class WinnerCounts(Collector):
    """The overview's counts. A kernel that a replaced database lacks leaves no series behind."""

    def __init__(self) -> None:
        self.summaries: Sequence[Summary] = ()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["kernel", "device", "state"]
        gauge = GaugeMetricFamily("tiletune_winners", "Shapes, by their winner's state.", labels=labels)
        for each in self.summaries:
            for state in ("tuned", "stale", "slower", "broken", "unchecked"):
                gauge.add_metric([each.kernel, each.device, state], getattr(each, state))
        yield gauge


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Histogram(
            "tiletune_http_request_duration_seconds",
            "Requests, by route and status.",
            ["route", "status"],
            buckets=_BUCKETS_S,
            registry=self.registry,
        )
        self.lookups = Counter(
            "tiletune_lookups",
            "Look-ups, by match: exact, nearest or none.",
            ["match"],
            registry=self.registry,
        )
        self.winners = WinnerCounts()
        self.registry.register(self.winners)
        self.runs = Gauge("tiletune_runs", "Runs, by state.", ["state"], registry=self.registry)
        self.workers = Gauge("tiletune_workers", "Workers that are alive.", registry=self.registry)


class Meter:
    """Times each request under its route's pattern, so that what clients send makes no new series."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app = app
        self.requests = metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, noting)
        finally:
            if scope["type"] == "http":
                route = getattr(scope.get("route"), "path", "other")
                self.requests.labels(route, status).observe(time.perf_counter() - started)
