"""The service's status, and the gateway's own counts, for Prometheus."""

import math
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily as Total
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from inferd.tools.gateway.engines import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
STATES = ("idle", "loading", "ready", "restarting", "failed")

# From 63 µs to 34 s. Each is an edge of the workers' finer buckets, so the counts are exact.
_BOUNDS = [(2**power - 1) / 1e6 for power in range(6, 26)]
_MIDDLE = 2 ** (-1 / 16)  # of a worker's bucket, from its upper edge

_PER_ENGINE: Sequence[tuple[type[Total] | type[Gauge], str, str]] = (
    (Total, "requests", "Requests that the engine has answered, for all its clients."),
    (Total, "errors", "Requests that the engine has answered with an error."),
    (Total, "restarts", "Workers that were replaced."),
    (Total, "superseded", "Requests that `latest_only` has dropped for newer ones."),
    (Gauge, "streams", "Streams that are running."),
    (Gauge, "queued", "Calls that wait for a worker."),
    (Gauge, "sessions", "Open sessions."),
    (Gauge, "memory_bytes", "The memory of its workers, with its files if they are in memory."),
    (Total, "cpu_seconds", "The CPU time of its workers."),
)


class Metrics(Collector):
    def __init__(self) -> None:
        self._status: Status | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.responses = Counter(
            "inferd_gateway_responses", "HTTP responses.", ["code"], registry=self._registry
        )
        self.latency = Histogram(
            "inferd_gateway_latency_seconds",
            "Successful inferences, from the request's head to the response.",
            ["engine"],
            registry=self._registry,
            buckets=_BOUNDS,
        )

    def render(self, status: Status | None) -> bytes:
        """`status` is None if the service does not answer."""
        self._status = status
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield Gauge("inferd_up", "Whether the service answers.", status is not None)
        healthy = status is not None and status["healthy"]
        yield Gauge("inferd_healthy", "Whether it answers, and its status is healthy.", healthy)
        if status is not None:
            restarts, buffers = status["server"]["restarts"], status["buffers"]
            yield Total("inferd_server_restarts", "Restarts of the server.", restarts)
            yield Gauge("inferd_buffers", "Live buffers.", buffers["live"])
            yield Gauge("inferd_buffer_bytes", "The size of the live buffers.", buffers["bytes"])
            yield Gauge("inferd_memory_bytes", "The memory of the whole service.", status["memory"])
            yield Total("inferd_cpu_seconds", "Its CPU time.", status["cpu_seconds"])
            yield from _engines(status["engines"])


def _engines(engines: Status) -> Iterator[Metric]:
    for kind, key, text in _PER_ENGINE:
        family = kind(f"inferd_engine_{key}", text, labels=["engine"])
        for name, engine in engines.items():
            family.add_metric([name], engine[key.removesuffix("_bytes")])
        yield family
    states = Gauge("inferd_engine_state", "1 for the present state.", labels=["engine", "state"])
    workers = Gauge("inferd_engine_workers", "Workers that are ready.", labels=["engine"])
    for name, engine in engines.items():
        for state in STATES:
            states.add_metric([name, state], engine["state"] == state)
        workers.add_metric([name], sum(each["state"] == "ready" for each in engine["workers"]))
    yield from (states, workers)
    yield _histogram(engines, "latency", "From arrival at a worker to answer.")
    yield _histogram(engines, "first_chunk", "From a stream's arrival to its first chunk.")


def _histogram(engines: Status, key: str, text: str) -> Metric:
    family = HistogramMetricFamily(f"inferd_engine_{key}_seconds", text, labels=["engine"])
    for name, engine in engines.items():
        fine = engine[key]["buckets"]
        coarse = [
            (str(bound).replace("inf", "+Inf"), sum(n for edge, n in fine if edge <= bound))
            for bound in (*_BOUNDS, math.inf)
        ]
        family.add_metric([name], coarse, sum(edge * _MIDDLE * n for edge, n in fine))
    return family
