"""Prometheus metrics. They are read from the ledger at each scrape, so the read path does nothing for them."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tiercache._dashboard.observer import Observer
from tiercache._engine.activity import Activity

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_JOBS = 16


def exposition(observer: Observer, activity: Activity, status: dict[str, Any]) -> bytes:
    return generate_latest(_Collector(observer, activity, status))


def _family(name: str, text: str, values: float | Mapping[Any, float], *labels: str) -> Metric:
    """Build one metric. `values` is keyed by the label's value, or by a tuple if there are several labels."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tiercache_{name}", text, labels=labels)
    for key, value in (values if isinstance(values, Mapping) else {(): values}).items():
        family.add_metric([key] if isinstance(key, str) else key, value)
    return family


@dataclass(eq=False)
class _Collector(Collector):
    observer: Observer
    activity: Activity
    status: dict[str, Any]

    def collect(self) -> Iterator[Metric]:
        yield from self._ledger()
        yield from self._jobs()
        yield from self._stores()
        yield from self._peers()
        for name, text in (("used_bytes", "Bytes that each tier holds."), ("limit_bytes", "Each tier's limit.")):
            yield _family(f"tier_{name}", text, {tier: self.status[tier][name] for tier in ("ram", "disk")}, "tier")
        yield _family("uptime_seconds", "How long the daemon has run.", self.status["uptime_seconds"])
        yield _family("cpu_seconds_total", "The daemon's CPU time.", time.process_time())

    def _ledger(self) -> Iterator[Metric]:
        used = self.observer.totals.all
        summary = used.summary(with_peers="peers" in self.status)
        requests = {"get": used.get, "head": used.head, "list": used.list, "put": used.put}
        yield _family("served_bytes_total", "Bytes read by clients, by their source.", summary["served_bytes"], "tier")
        yield _family("served_reads_total", "Reads by clients, by their source.", summary["served_reads"], "tier")
        yield _family("origin_requests_total", "Requests to the stores, retries included.", requests, "operation")
        yield _family("origin_bytes_total", "Bytes fetched from the stores.", used.bytes)
        yield _family("unread_bytes_total", "Prefetched bytes that nobody read.", used.unread_bytes)
        yield _family("corrupt_reads_total", "Disk reads that failed and were fetched again.", used.corrupt_reads)
        yield _family("cost_usd_total", "Dollars spent at the stores, from list prices.", used.cost_usd)
        yield _family("baseline_usd_total", "Dollars if each read went straight to the store.", used.baseline_usd)
        yield _family("guessed_requests_total", "Requests whose price is a guess.", used.guessed_requests)

    def _peers(self) -> Iterator[Metric]:
        if not (peers := self.status.get("peers")):
            return
        used, left_out = self.observer.totals.all, len(peers["left_out"])
        traffic = {"received": used.peer_received_bytes, "sent": used.peer_sent_bytes}
        members = {"in_use": peers["members"] - left_out, "left_out": left_out}
        yield _family("peer_bytes_total", "Bytes that passed between this node and its peers.", traffic, "direction")
        yield _family("peer_failures_total", "Times that a peer did not serve this node.", peers["failures"], "kind")
        yield _family("peer_refused_total", "Connections that did not prove the secret.", peers["refused"])
        yield _family("peer_members", "The nodes that this one knows of, itself included.", members, "state")

    def _jobs(self) -> Iterator[Metric]:
        """Yield the recent jobs' metrics. Their label is `job_name`, since Prometheus gives every target a `job`."""
        names = self.observer.jobs()[:MAX_JOBS]
        costs = {name: self.observer.rising_cost_usd(name) for name in names}
        loaders = {name: self.activity.jobs[name].total for name in names if name in self.activity.jobs}
        seconds = {name: total.seconds for name, total in loaders.items()}
        waits = {(name, cause): wait for name, total in loaders.items() for cause, wait in total.waits.items()}
        yield _family("job_cost_usd_total", "Dollars spent by each recent job.", costs, "job_name")
        yield _family("job_loader_seconds_total", "Time that a job read, over all ranks.", seconds, "job_name")
        yield _family("job_wait_seconds_total", "Time that a job waited for data.", waits, "job_name", "cause")
        stalls = {name: self.activity.jobs[name].stalled_seconds(time.time()) for name in loaders}
        yield _family("job_stalled_seconds", "How long a job's present wait for the store is.", stalls, "job_name")

    def _stores(self) -> Iterator[Metric]:
        views = {view.health.endpoint: view for view in self.observer.stores.views()}
        healths = {endpoint: view.health for endpoint, view in views.items()}
        errors = {(name, kind): count for name, one in healths.items() for kind, count in one.failures.items()}
        yield _family("store_errors_total", "Requests that failed or were throttled.", errors, "endpoint", "kind")
        answers = {name: sum(one.latency_counts) for name, one in healths.items()}
        yield _family("store_answers_total", "Requests that a store answered.", answers, "endpoint")
        seconds = {name: one.latency_sum_seconds for name, one in healths.items()}
        yield _family("store_latency_seconds_total", "Time until the last byte of those answers.", seconds, "endpoint")
        tails = {name: view.tail_seconds for name, view in views.items() if view.tail_seconds is not None}
        yield _family("store_tail_latency_seconds", "What 99% of the last minute's took at most.", tails, "endpoint")
        silences = {name: view.silent_seconds for name, view in views.items()}
        yield _family("store_silent_seconds", "How long requests have waited with no answer.", silences, "endpoint")
