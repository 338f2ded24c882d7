"""What /metrics shows. Requests are counted in plain lists, which Prometheus's client reads only when asked."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gruserve.api.held import HeldBytes
from gruserve.api.problems import STATUSES
from gruserve.catalog.catalog import Catalog
from gruserve.engine.scheduler import Observer
from gruserve.sessions.stores.base import Store

SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


class Buckets:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, accumulate(self._counts), strict=True)), self._sum)


class Meter:
    """The requests of one route. On a WebSocket, a request is a message."""

    def __init__(self) -> None:
        self.statuses: defaultdict[int, int] = defaultdict(int)
        self.seconds = Buckets(SECONDS)

    def count(self, status: int, seconds: float) -> None:
        self.statuses[status] += 1
        self.seconds.observe(seconds)


class Metrics(Collector, Observer):
    """The series for each model are families of their own, so that a query on the others gives one series as ever."""

    def __init__(self, store: Store, catalog: Catalog, held: HeldBytes, queue_depth: Callable[[], int]) -> None:
        self._store, self._catalog = store, catalog
        self._held = held
        self._queue_depth = queue_depth
        self._meters: dict[str, Meter] = {}
        self._rows = Buckets(ROWS)
        self._rows_by_model: defaultdict[str, Buckets] = defaultdict(lambda: Buckets(ROWS))
        self._by_model: defaultdict[tuple[str, str], Meter] = defaultdict(Meter)
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def ran(self, model: str, rows: int) -> None:
        self._rows.observe(rows)
        self._rows_by_model[model].observe(rows)

    def answered(self, model: str, kind: str, error: Exception | None, count: int, seconds: float) -> None:
        meter = self._by_model[model, kind]
        meter.statuses[200 if error is None else STATUSES.get(getattr(error, "code", ""), 500)] += count
        meter.seconds.observe(seconds, count)

    def meter(self, route: str) -> Meter:
        return self._meters.get(route) or self._meters.setdefault(route, Meter())

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("gruserve_requests", "Requests answered.", labels=["route", "status"])
        seconds = HistogramMetricFamily("gruserve_request_duration_seconds", "Latency of requests.", labels=["route"])
        for route, meter in self._meters.items():
            meter.seconds.add_to(seconds, [route])
            for status, count in meter.statuses.items():
                requests.add_metric([route, str(status)], count)
        rows = HistogramMetricFamily("gruserve_batch_size", "Rows in each run of a model.")
        self._rows.add_to(rows, [])
        store = self._store
        yield from (requests, seconds, rows, *self._of_models())
        yield GaugeMetricFamily(
            "gruserve_queue_depth", "Steps and predictions waiting or running.", self._queue_depth()
        )
        yield GaugeMetricFamily("gruserve_held_bytes", "Bytes held of large requests and replies.", self._held.total)
        yield GaugeMetricFamily("gruserve_live_sessions", "Live sessions in the store.", store.live)
        yield CounterMetricFamily("gruserve_expired_sessions", "Sessions that expired.", store.expired_total)
        yield CounterMetricFamily("gruserve_store_errors", "Failed calls to the session store.", store.errors_total)

    def _of_models(self) -> Iterator[Metric]:
        labels = ["model", "kind"]
        requests = CounterMetricFamily("gruserve_model_requests", "Steps and predictions.", labels=[*labels, "status"])
        seconds = HistogramMetricFamily("gruserve_model_duration_seconds", "From queueing to answer.", labels=labels)
        for key, meter in self._by_model.items():
            meter.seconds.add_to(seconds, key)
            for status, count in meter.statuses.items():
                requests.add_metric([*key, str(status)], count)
        rows = HistogramMetricFamily("gruserve_model_batch_size", "Rows in each run.", labels=["model"])
        for name, buckets in self._rows_by_model.items():
            buckets.add_to(rows, [name])
        served = GaugeMetricFamily("gruserve_model_info", "What is served.", labels=["model", "version", "device"])
        for model in self._catalog.models():
            served.add_metric([model.name, model.version, model.device], 1)
        faulty = GaugeMetricFamily("gruserve_model_error", "A model's newest files are not served.", labels=["model"])
        for name in self._catalog.problems():
            faulty.add_metric([name], 1)
        yield from (requests, seconds, rows, served, faulty)
