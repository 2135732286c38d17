"""Sets up OpenTelemetry's exporters from the standard environment variables."""

import os
import warnings
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace

from agentkit._tracing._spans import unseeded_id_generator
from agentkit._values._errors import UsageError
from agentkit._values._extras import require

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider

_OTLP_PACKAGE = "opentelemetry.exporter.otlp.proto.http"
_OTLP_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}


def configure_tracing(*, service_name: str | None = None) -> "TracerProvider":
    """Set the global tracer provider, and export spans as the `OTEL_*` variables say.

    `OTEL_TRACES_EXPORTER` is a comma-separated list of `otlp` (the default, over HTTP), `console`,
    `none`, or the names of other installed exporters. Metrics are exported only if
    `OTEL_METRICS_EXPORTER` or a metrics endpoint is set, because most trace backends refuse them.

    Args:
        service_name: The name of this program in traces. The default is `OTEL_SERVICE_NAME`.

    Returns:
        The tracer provider. If one was already set, it is returned, and nothing is changed.

    Raises:
        UsageError: The variables ask for OTLP over a protocol other than `http/protobuf`.
        MissingExtra: OTLP is wanted, and the `otel` extra is not installed.
    """
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    existing = trace.get_tracer_provider()
    if not isinstance(existing, trace.ProxyTracerProvider):
        return existing  # type: ignore[return-value]
    # A provider can be set only once, so whatever may fail comes first.
    span_exporters = _exporters("traces", default="otlp")
    has_metrics_endpoint = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT")
    metric_exporters = _exporters("metrics", default="otlp" if has_metrics_endpoint else "none")

    resource = Resource.create({"service.name": service_name} if service_name else {})
    provider = TracerProvider(resource=resource, id_generator=unseeded_id_generator())
    for exporter in span_exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    if metric_exporters:
        _set_meter_provider(metric_exporters, resource)
    return provider


def _set_meter_provider(exporters: list[Any], resource: "Resource") -> None:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

    if isinstance(metrics.get_meter_provider(), MeterProvider):
        return
    # An exporter that the backend pulls from, as Prometheus does, is already a reader.
    readers = [
        each if isinstance(each, MetricReader) else PeriodicExportingMetricReader(each)
        for each in exporters
    ]
    metrics.set_meter_provider(MeterProvider(readers, resource))


def _exporters(signal: str, *, default: str) -> list[Any]:
    """Make the exporters that the environment lists for `signal`, "traces" or "metrics"."""
    from importlib.metadata import entry_points

    variable = f"OTEL_{signal.upper()}_EXPORTER"
    listed = os.environ.get(variable, "").strip().lower() or default
    exporters = []
    for name in dict.fromkeys(name.strip() for name in listed.split(",")):
        if name in ("", "none"):
            continue
        if name == "otlp":
            exporters.append(_otlp_exporter(signal))
        elif installed := entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
            exporters.append(installed[name].load()())
        else:
            warnings.warn(
                f"{variable} lists {name!r}, which is left out because no such exporter is "
                "installed. Install its package, or use otlp, console or none.",
                stacklevel=3,
            )
    return exporters


def _otlp_exporter(signal: str) -> Any:
    protocol = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if protocol and protocol.strip().lower() != "http/protobuf":
        raise UsageError(
            f"configure_tracing() exports {signal} over http/protobuf, but the environment asks "
            f"for {protocol}. For that protocol, set a provider of your own, which agentkit uses."
        )
    module, name = _OTLP_EXPORTERS[signal]
    return getattr(require(f"{_OTLP_PACKAGE}.{module}", extra="otel"), name)()
