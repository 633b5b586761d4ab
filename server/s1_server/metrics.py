"""The Prometheus metrics. No label holds anything that a client sent.

Calls are counted as they end. Everything else is read from the engines' own counts at a scrape.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from s1.enums import by_short_name
from s1.v1 import decision_pb2 as pb

EngineInfo = pb.GetServerInfoResponse

_STAGES = ("prepare", "queue", "model", "total")
_SECONDS = [m * 10.0**e for e in range(-4, 2) for m in (1, 1.5, 2, 3, 5, 7)]
_ROWS = [*(2**power for power in range(4, 14)), math.inf]

# A metric whose name ends in _total is a counter, and any other is a gauge.
_ENGINE_METRICS: dict[str, tuple[str, Callable[[EngineInfo], float]]] = {
    "s1_cache_hits_total": ("States found in the cache", lambda i: i.cache.hits),
    "s1_cache_misses_total": ("States that had to be computed", lambda i: i.cache.misses),
    "s1_cache_evictions_total": ("States dropped to make room", lambda i: i.cache.evictions),
    "s1_cache_bytes": ("Device memory of the cached states", lambda i: i.cache.bytes),
    "s1_graph_hits_total": ("Passes served by a CUDA graph", lambda i: i.graphs.replays),
    "s1_graph_gate_failures_total": (
        "Layouts whose replay differed from eager",
        lambda i: i.graphs.gate_failures,
    ),
    "s1_gpu_memory_bytes": ("What PyTorch holds on the GPU", lambda i: i.device_memory_bytes),
}
_LABELLED_ENGINE_COUNTERS: dict[str, tuple[str, str, Callable[[EngineInfo], Mapping[str, int]]]] = {
    "s1_graph_fallbacks_total": (
        "Passes served eagerly",
        "reason",
        lambda i: dict.fromkeys(by_short_name(pb.EagerReason), 0) | dict(i.graphs.eager_runs),
    ),
    "s1_records_total": ("Records given to subscribers", "kind", lambda i: i.telemetry.records),
    "s1_missed_records_total": (
        "Records that subscribers missed",
        "reason",
        lambda i: i.telemetry.missed_records,
    ),
}


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()  # Servers in one process must not share a registry.
        ProcessCollector(registry=self._registry)
        self._calls = Counter(
            "s1_requests",
            "Calls that have ended",
            ["transport", "method", "status"],
            registry=self._registry,
        )
        seconds = Histogram(
            "s1_request_seconds",
            "Time that answered requests spent in each stage",
            ["stage"],
            buckets=[round(bound, 5) for bound in _SECONDS],
            registry=self._registry,
        )
        self._by_field = {f"{stage}_ms": seconds.labels(stage) for stage in _STAGES}

    def count_call(self, transport: str, method: str, status: str) -> None:
        self._calls.labels(transport, method, status).inc()

    def observe(self, timing: pb.Timing) -> None:
        for field, histogram in self._by_field.items():
            histogram.observe(getattr(timing, field) / 1000)

    def render(self, snapshot: Collector) -> bytes:
        return generate_latest(self._registry) + generate_latest(snapshot)


@dataclass
class Snapshot(Collector):
    infos: Mapping[str, EngineInfo]  # Prometheus ignores a local engine's empty `replica` label.
    queue: pb.QueueInfo
    subscribers: int
    lost_replicas: int

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("s1_engines", "Engines that are serving", len(self.infos))
        yield CounterMetricFamily("s1_replicas_lost_total", "Replicas lost", self.lost_replicas)
        yield GaugeMetricFamily("s1_queue_requests", "Requests in flight", self.queue.requests)
        yield GaugeMetricFamily("s1_queue_bytes", "Their size as sent", self.queue.bytes)
        yield GaugeMetricFamily("s1_subscribers", "Open streams of records", self.subscribers)
        for name, (meaning, read) in _ENGINE_METRICS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, meaning, labels=["replica"])
            for replica, info in self.infos.items():
                family.add_metric([replica], read(info))
            yield family
        for name, (meaning, label, read_all) in _LABELLED_ENGINE_COUNTERS.items():
            family = CounterMetricFamily(name, meaning, labels=["replica", label])
            for replica, info in self.infos.items():
                for value, count in read_all(info).items():
                    family.add_metric([replica, value], count)
            yield family
        yield self._step_rows()

    def _step_rows(self) -> Metric:
        family = HistogramMetricFamily("s1_step_rows", "Tokens in a step", labels=["replica"])
        for replica, info in self.infos.items():
            steps = info.steps.by_rows.items()
            buckets = [
                (floatToGoString(bound), sum(count for rows, count in steps if rows <= bound))
                for bound in _ROWS
            ]
            family.add_metric([replica], buckets, info.steps.rows)
        return family
