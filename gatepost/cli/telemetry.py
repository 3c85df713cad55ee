"""Serving Prometheus metrics and exporting OpenTelemetry spans."""

import os
from contextlib import ExitStack

from gatepost.cli.errors import exit_with_error

METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


def serve_metrics(host: str, port: int) -> str:
    """Start the metrics server in a thread, and return its URL."""
    from prometheus_client import REGISTRY, CollectorRegistry, multiprocess, start_http_server

    registry = REGISTRY
    if METRICS_DIRECTORY_VARIABLE in os.environ:
        multiprocess.MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        exit_with_error(f"Cannot serve metrics on {host} port {port} (--metrics-port): {error.strerror}")
    return f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"


def export_spans(service_name: str) -> ExitStack:
    """Configure OTLP export if an `OTEL_*` variable names an endpoint and no tracer provider is set.

    Returns a context manager whose exit flushes the spans and stops the export.
    """
    stack = ExitStack()
    if not (os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return stack
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        exit_with_error("OTEL_EXPORTER_OTLP_ENDPOINT requires the telemetry extra: install gatepost[telemetry]")
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        os.environ.setdefault("OTEL_SERVICE_NAME", service_name)
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        stack.callback(provider.shutdown)
    return stack
