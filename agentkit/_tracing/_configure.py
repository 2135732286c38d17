"""OTLP export in one call."""

import os
from typing import TYPE_CHECKING

from opentelemetry import metrics, trace

from agentkit._tracing._spans import unseeded_ids
from agentkit._values._errors import UsageError
from agentkit._values._extras import require

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_EXPORTERS = "opentelemetry.exporter.otlp.proto.http"


def configure_tracing(*, service_name: str | None = None) -> "TracerProvider":
    """Export spans over OTLP/HTTP, as the standard `OTEL_*` variables say.

    Metrics are exported too if `OTEL_METRICS_EXPORTER=otlp` or a metrics endpoint is set, since
    most trace backends refuse them. A provider that is already set is returned as it is.
    """
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    existing = trace.get_tracer_provider()
    if not isinstance(existing, trace.ProxyTracerProvider):
        return existing  # type: ignore[return-value]
    env = os.environ.get
    protocol = env("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or env("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in (None, "", "http/protobuf"):
        raise UsageError(
            f"configure_tracing() speaks http/protobuf, not {protocol}. "
            "For another protocol, set a tracer provider of your own, and agentkit will use it."
        )
    resource = Resource.create({"service.name": service_name} if service_name else {})
    provider = TracerProvider(resource=resource, id_generator=unseeded_ids())
    if env("OTEL_TRACES_EXPORTER") != "none":
        exporter = require(f"{_EXPORTERS}.trace_exporter", extra="otel").OTLPSpanExporter()
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    wanted = env(
        "OTEL_METRICS_EXPORTER", "otlp" if env("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT") else ""
    )
    if wanted == "otlp":
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

        if not isinstance(metrics.get_meter_provider(), MeterProvider):
            exporter = require(f"{_EXPORTERS}.metric_exporter", extra="otel").OTLPMetricExporter()
            reader = PeriodicExportingMetricReader(exporter)
            metrics.set_meter_provider(MeterProvider([reader], resource))
    return provider
