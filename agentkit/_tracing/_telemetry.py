"""Spans and metrics for one runtime. If no provider is set, none are made."""

import os
import time
from collections.abc import Mapping
from contextlib import nullcontext
from types import TracebackType
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from agentkit._values._usage import Usage

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURE_MODES = ("SPAN_ONLY", "SPAN_AND_EVENT", "TRUE")
_OPERATION = "gen_ai.operation.name"
_METRIC_LABELS = (
    _OPERATION,
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.agent.name",
    "gen_ai.workflow.name",
    "gen_ai.tool.name",
)
_DURATION_METRICS = {
    "chat": "gen_ai.client.operation.duration",
    "embeddings": "gen_ai.client.operation.duration",
    "invoke_agent": "gen_ai.invoke_agent.duration",
    "invoke_workflow": "gen_ai.invoke_workflow.duration",
    "execute_tool": "gen_ai.execute_tool.duration",
}
_DURATION_BUCKETS = [0.01 * 2**n for n in range(14)]
_TOKEN_BUCKETS = [4.0**n for n in range(14)]
_MAX_ERROR_CHARS = 1000

UNTRACED = nullcontext(trace.INVALID_SPAN)
"""Stands in for an `OperationSpan` when tracing is off."""


class Instruments:
    """The histograms and counters that agentkit records in."""

    def __init__(self, meter: metrics.Meter) -> None:
        self._durations = {
            operation: meter.create_histogram(
                name, unit="s", explicit_bucket_boundaries_advisory=_DURATION_BUCKETS
            )
            for operation, name in _DURATION_METRICS.items()
        }
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            unit="{token}",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self._cost = meter.create_counter("agentkit.cost", unit="USD")

    def record_duration(self, seconds: float, labels: dict[str, Any]) -> None:
        """Record how long an operation took, if the conventions have a metric for its kind."""
        if (histogram := self._durations.get(labels.get(_OPERATION, ""))) is not None:
            histogram.record(seconds, labels)

    def record_usage(self, usage: Usage, labels: dict[str, Any]) -> None:
        """Record the tokens and the cost of a model call."""
        self._tokens.record(usage.input_tokens, labels | {"gen_ai.token.type": "input"})
        self._tokens.record(usage.output_tokens, labels | {"gen_ai.token.type": "output"})
        self._cost.add(usage.usd, labels)


class Telemetry:
    """What a run needs in order to make spans and record metrics.

    Attributes:
        tracer: Makes the spans.
        instruments: Records the metrics. It is None if there is no meter provider.
        capture: Whether prompts, answers, arguments and outputs may be put in spans.
    """

    def __init__(self, tracers: trace.TracerProvider, meters: metrics.MeterProvider | None) -> None:
        self.tracer = tracers.get_tracer("agentkit")
        self.instruments = None if meters is None else Instruments(meters.get_meter("agentkit"))
        self.capture = os.environ.get(_CAPTURE_VARIABLE, "").upper() in _CAPTURE_MODES


class TelemetrySource:
    """Finds the providers to use. A program may set the global ones after it makes a runtime.

    Args:
        tracers: The runtime's own tracer provider, or None for the global one.
        meters: The runtime's own meter provider, or None for the global one.
    """

    def __init__(
        self, tracers: trace.TracerProvider | None, meters: metrics.MeterProvider | None
    ) -> None:
        self._own_tracers = tracers
        self._own_meters = meters
        self._providers: tuple[object, object] | None = None
        self._telemetry: Telemetry | None = None
        self._placeholder_classes: list[type] | None = None

    def current(self) -> Telemetry | None:
        """Return the telemetry for a run that begins now, or None if nothing would be recorded."""
        # Asking for a provider that is not set searches the environment, which is slow. But nobody
        # can set a real one before its class is imported, so until then the last answer stands.
        classes: list[type] = [
            *trace.TracerProvider.__subclasses__(),
            *metrics.MeterProvider.__subclasses__(),
        ]
        if classes == self._placeholder_classes:
            return self._telemetry
        tracers = self._own_tracers or trace.get_tracer_provider()
        meters = self._own_meters or metrics.get_meter_provider()
        if (tracers, meters) != self._providers:
            self._telemetry = _make_telemetry(tracers, meters)
            self._providers = tracers, meters
            if all(map(_is_placeholder, classes)):
                self._placeholder_classes = classes
        return self._telemetry


def _is_placeholder(provider_class: type) -> bool:
    """Return whether a provider class belongs to OpenTelemetry's API, and so records nothing."""
    return provider_class.__module__.startswith(("opentelemetry.trace", "opentelemetry.metrics"))


def _make_telemetry(
    tracers: trace.TracerProvider, meters: metrics.MeterProvider
) -> Telemetry | None:
    tracing, measuring = not _is_placeholder(type(tracers)), not _is_placeholder(type(meters))
    return Telemetry(tracers, meters if measuring else None) if tracing or measuring else None


class OperationSpan:
    """A span that is current inside a `with` block, and whose duration is also a metric.

    Args:
        telemetry: Where the span and the metrics go.
        name: The span's name.
        attributes: The span's attributes, of which none may be None. See `without_none`.
        kind: The span's kind.
        parent: The `traceparent` header of the parent, if that is not the current span.
        link: A `traceparent` header. If there is no `parent`, the span begins a new trace, with a
            link to this one.

    Attributes:
        span: The OpenTelemetry span, which has already started.
    """

    def __init__(
        self,
        telemetry: Telemetry,
        name: str,
        attributes: Mapping[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
        *,
        parent: str | None = None,
        link: str | None = None,
    ) -> None:
        self._instruments = telemetry.instruments
        self._attributes = attributes
        self._started_at = time.perf_counter()
        self._error_type: str | None = None
        parent_context, links = None, None
        if parent is not None:
            parent_context = _context_of(parent)
        elif link is not None:
            parent_context = context.Context()
            links = [trace.Link(trace.get_current_span(_context_of(link)).get_span_context())]
        self.span = telemetry.tracer.start_span(name, parent_context, kind, attributes, links)

    def __enter__(self) -> Span:
        self._token = context.attach(trace.set_span_in_context(self.span))
        return self.span

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        context.detach(self._token)
        if isinstance(error, Exception):
            self.fail(error)
        elif error is not None:
            self.span.set_attribute("agentkit.interrupted", True)
        self.span.end()
        if self._instruments is not None:
            seconds = time.perf_counter() - self._started_at
            self._instruments.record_duration(seconds, self._labels())

    def fail(self, error: BaseException) -> None:
        """Mark the operation as failed. An exception that leaves the block does this by itself."""
        self._error_type = type(error).__qualname__
        self.span.set_attribute("error.type", self._error_type)
        self.span.set_status(StatusCode.ERROR, str(error)[:_MAX_ERROR_CHARS])
        self.span.record_exception(error)

    def measure(self, usage: Usage) -> None:
        """Add the tokens and the cost of a model call to the metrics."""
        if self._instruments is not None:
            self._instruments.record_usage(usage, self._labels())

    def _labels(self) -> dict[str, Any]:
        labels = {key: self._attributes[key] for key in _METRIC_LABELS if key in self._attributes}
        return labels if self._error_type is None else labels | {"error.type": self._error_type}


def _context_of(traceparent: str) -> context.Context:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract({"traceparent": traceparent})
