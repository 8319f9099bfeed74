"""Prometheus metrics at /metrics and a health check at /healthz, on a port of their own."""

from __future__ import annotations

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from sparkloom_protos.errors import SetupError, SparkloomError, StoreError
from sparkloom_server.config import PREFIX, Config
from sparkloom_server.coordinator.jobs.registry import Jobs
from sparkloom_server.coordinator.ops.hosts import Hosts
from sparkloom_server.coordinator.spark.cluster import Cluster
from sparkloom_server.coordinator.tenancy.namespace import Namespaces
from sparkloom_server.coordinator.tenancy.receipts import OTHER_MODELS

_CALLS = prometheus_client.Counter("sparkloom_calls", "Calls, by kind and by outcome.", ["kind", "outcome"])
_SECONDS = prometheus_client.Histogram(
    "sparkloom_call_seconds", "The coordinator's time for a call.", ["kind"]
)
# It has no labels, so it is there at zero before the first fault, and `increase` sees that one.
_FAULTS = prometheus_client.Counter("sparkloom_call_faults", "Calls that failed by a bug or by the store.")
_RECENT_SECONDS = 3600
# By the attribute of Predicted that each shows.
_PREDICTION_COUNTERS = {
    "rows": ("sparkloom_prediction_rows", "Rows that models were given, with those that failed or were cut."),
    "failed_rows": ("sparkloom_prediction_failed_rows", "Rows that got no prediction."),
    "truncated_rows": ("sparkloom_prediction_truncated_rows", "Rows that were cut to a model's length."),
    "seconds": ("sparkloom_prediction_seconds", "The time that models took for their rows."),
}


@contextmanager
def measured(kind: str) -> Iterator[None]:
    began, outcome = time.perf_counter(), "ok"
    try:
        yield
    except Exception as error:
        outcome = type(error).__name__
        if isinstance(error, StoreError) or not isinstance(error, SparkloomError):
            _FAULTS.inc()
        raise
    finally:
        _CALLS.labels(kind, outcome).inc()
        _SECONDS.labels(kind).observe(time.perf_counter() - began)


class Gauges(prometheus_client.registry.Collector):
    def __init__(self, cluster: Cluster, jobs: Jobs) -> None:
        self._cluster = cluster
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("sparkloom_slots", "Tasks that can run at once.", self._cluster.slots)
        yield GaugeMetricFamily("sparkloom_slots_busy", "Tasks that are running.", self._cluster.busy_slots)
        jobs = GaugeMetricFamily("sparkloom_jobs", "Jobs, by tenant and status.", labels=["tenant", "status"])
        ended = GaugeMetricFamily(
            "sparkloom_jobs_ended_last_hour", "Jobs that ended in the last hour.", labels=["tenant", "status"]
        )
        every, recent = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        since = time.time() - _RECENT_SECONDS
        for job in self._jobs.every():
            record = job.record
            # Only an unfinished job can be in the queue, and asking that takes its lock.
            every[record.owner, record.status if record.finished else self._jobs.status(job)] += 1
            if record.finished_at and record.finished_at > since:
                recent[record.owner, record.status] += 1
        for family, counts in ((jobs, every), (ended, recent)):
            for labels, count in counts.items():
                family.add_metric(labels, count)
            yield family
        held = GaugeMetricFamily("sparkloom_slots_held", "Slots given to running jobs.", labels=["tenant"])
        for tenant, slots in self._jobs.admission.slots_held().items():
            held.add_metric([tenant], slots)
        yield held
        waited = self._jobs.admission.longest_wait()
        yield GaugeMetricFamily("sparkloom_queue_wait_seconds", "The longest wait in the queue now.", waited)


class Predictions(prometheus_client.registry.Collector):
    """From memory. The counters are the stored totals, so a restart does not reset them."""

    def __init__(self, namespaces: Namespaces, hosts: Hosts) -> None:
        self._namespaces = namespaces
        self._hosts = hosts

    def collect(self) -> Iterator[Metric]:
        totals = [each.receipts.latest for each in self._namespaces.loaded()]
        for amount, (name, meaning) in _PREDICTION_COUNTERS.items():
            family = CounterMetricFamily(name, meaning, labels=["tenant", "model", "source"])
            for latest in totals:
                for source, models in (("query", latest.in_queries), ("job", latest.in_jobs)):
                    # That sum grows by old rows, which would pass for new ones.
                    for model in models.keys() - {OTHER_MODELS}:
                        family.add_metric([latest.tenant, model, source], getattr(models[model], amount))
            yield family
        labels = ["host", "tenant", "model", "device"]
        loaded = GaugeMetricFamily("sparkloom_loaded_models", "Processes that hold a model.", labels=labels)
        for each in self._hosts.loaded():
            loaded.add_metric([getattr(each, label) for label in labels], each.copies)
        yield loaded


def serve(config: Config, trouble: Callable[[], str]) -> None:
    """`trouble` says what keeps the server from working, or nothing."""

    class Pages(prometheus_client.MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path == "/healthz":
                reason = trouble()
                self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK)
                self.send_header("Content-Type", "text/plain; charset=utf-8")
                self.end_headers()
                self.wfile.write(f"{reason or 'ok'}\n".encode())
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

    class Listener(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in config.metrics_host else socket.AF_INET

        def handle_error(self, *_: Any) -> None:
            """A scraper that hangs up is not worth a traceback."""

    try:
        listener = Listener((config.metrics_host, config.metrics_port), Pages)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {config.metrics_host}:{config.metrics_port} ({error.strerror}). Choose "
            f"another {PREFIX}metricsPort."
        ) from None
    healthy = prometheus_client.Gauge("sparkloom_healthy", "1 while /healthz answers 200, and otherwise 0.")
    healthy.set_function(lambda: not trouble())
    threading.Thread(target=listener.serve_forever, daemon=True).start()
