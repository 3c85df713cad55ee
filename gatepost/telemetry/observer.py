"""Timing a request and its steps, and reporting them to the log, the metrics and the tracer, where enabled."""

from collections.abc import Callable, Mapping
from importlib import import_module
from logging import INFO
from time import perf_counter
from typing import Any, Self

from opentelemetry import context, propagate, trace

from gatepost.auth.identity import Identity
from gatepost.telemetry.records import CallRecord, log_record, logger

_SPAN_KINDS = {"call": trace.SpanKind.SERVER, "provider": trace.SpanKind.INTERNAL, "upstream": trace.SpanKind.CLIENT}
_NON_ERROR_OUTCOMES = ("ok", "input_required", "cancelled")


class Observer:
    def __init__(self, metrics: bool) -> None:
        self.record_writer: Callable[[CallRecord], None] | None = None
        """If set, receives each record instead of `logging`."""
        self.tracer: trace.Tracer | None = None
        self.metrics: Any = None
        self._last_tracer_check = -1.0
        self.is_timing_steps = metrics
        """Whether metrics or a tracer record providers and upstream calls."""
        if metrics:
            try:
                self.metrics = import_module("gatepost.telemetry.metrics")
            except ImportError:
                raise ValueError("Metrics require the telemetry extra: install gatepost[telemetry]") from None

    def is_enabled(self) -> bool:
        # Poll once per second: an app may configure tracing after startup, and the lookup is too slow for each call.
        if self.tracer is None and (now := perf_counter()) > self._last_tracer_check + 1:
            self._last_tracer_check = now
            if not isinstance(trace.get_tracer_provider(), (trace.ProxyTracerProvider, trace.NoOpTracerProvider)):
                self.tracer, self.is_timing_steps = trace.get_tracer("gatepost"), True
        return bool(self.record_writer or self.metrics or self.tracer or logger.isEnabledFor(INFO))

    def record_call(self, record: CallRecord, known_name: str = "") -> None:
        """`known_name` is the name of a registered handler, or empty, so that a client cannot create label values."""
        self._write_record(record)
        if self.metrics:
            self.metrics.count_call(record, known_name)

    def record_rejection(
        self, reason: str, identity: Identity | None = None, *details: Any, seconds: float = 0
    ) -> None:
        """`details` are the request's ID, method and name, if known."""
        record = CallRecord(reason, seconds, identity, *details)
        self._write_record(record)
        if self.metrics:
            self.metrics.count_rejection(record)

    def start_step(self, kind: str, name: str) -> TimedStep:
        return TimedStep(self, kind, name)

    def _write_record(self, record: CallRecord) -> None:
        if self.record_writer:
            self.record_writer(record)
        elif logger.isEnabledFor(INFO):
            log_record(record)


class TimedStep:
    """A timer and a span, both started on construction. Inside `with`, the span is the current span."""

    __slots__ = ("_context_token", "_kind", "_metrics", "_name", "_start_time", "span")

    def __init__(self, observer: Observer, kind: str, name: str, carrier: Mapping[str, Any] | None = None) -> None:
        self._metrics, self._kind, self._name, self._start_time = observer.metrics, kind, name, perf_counter()
        self.span: trace.Span | None = None
        if observer.tracer:
            parent = propagate.extract(carrier) if carrier else None
            self.span = observer.tracer.start_span(
                name if kind == "call" else f"{kind} {name}", parent, _SPAN_KINDS[kind]
            )

    def __enter__(self) -> Self:
        if self.span:
            self._context_token = context.attach(trace.set_span_in_context(self.span))
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.span:
            context.detach(self._context_token)

    def inject_trace_context(self, carrier: dict[str, Any]) -> None:
        """Write this span's trace context to `carrier`, making it the parent of the upstream's spans."""
        if self.span:
            propagate.inject(carrier, trace.set_span_in_context(self.span))

    def end(self, outcome: str) -> None:
        if self._metrics and self._kind != "call":
            self._metrics.count_step(self._kind, self._name, outcome, perf_counter() - self._start_time)
        if self.span:
            self.span.set_attribute("gatepost.outcome", outcome)
            if outcome not in _NON_ERROR_OUTCOMES:  # no description, since an error message could contain arguments
                self.span.set_status(trace.StatusCode.ERROR)
            self.span.end()
