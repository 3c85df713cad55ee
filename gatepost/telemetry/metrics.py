"""Prometheus metrics. Importing this module registers them, once per process."""

from typing import Any

from prometheus_client import Counter, Histogram

from gatepost.telemetry.records import CallRecord

MAX_SERIES = 2000
"""The cardinality limit of each metric, since upstreams choose their tools' names. Further names become `other`."""
_DURATION_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, 300)


class _SeriesCache(dict[tuple[str, ...], Any]):
    """A metric's children, keyed by label values. The first label is the one that `MAX_SERIES` bounds."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def __missing__(self, labels: tuple[str, ...]) -> Any:
        if len(self) >= MAX_SERIES:
            return self._metric.labels("other", *labels[1:])
        return self.setdefault(labels, self._metric.labels(*labels))


def _create_histogram(name: str, description: str, *labels: str) -> _SeriesCache:
    return _SeriesCache(Histogram(f"gatepost_{name}_duration_seconds", description, labels, buckets=_DURATION_BUCKETS))


_call_durations = _create_histogram("call", "Duration of dispatched requests", "name", "method", "outcome")
_step_durations = {
    "provider": _create_histogram("provider", "Time to resolve a provider", "name", "outcome"),
    "upstream": _create_histogram("upstream", "Duration of upstream calls", "name", "outcome"),
}
_rejections = _SeriesCache(Counter("gatepost_refusals", "Requests that were rejected", ["reason"]))
_cancellations = Counter("gatepost_cancellations", "Requests that were cancelled")


def count_call(record: CallRecord, known_name: str) -> None:
    _call_durations[known_name, record.method or "", record.outcome].observe(record.seconds)
    if record.outcome == "cancelled":
        _cancellations.inc()


def count_rejection(record: CallRecord) -> None:
    _rejections[record.outcome,].inc()


def count_step(kind: str, name: str, outcome: str, seconds: float) -> None:
    _step_durations[kind][name, outcome].observe(seconds)
