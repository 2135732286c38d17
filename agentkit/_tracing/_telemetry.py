"""Spans and metrics for one runtime. With no provider set, none are made at all."""

import os
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from agentkit._values._usage import Usage

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_IDLE = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
_TRACE, _METRICS = vars(trace), metrics.get_meter_provider.__globals__
_HIDDEN = object()  # this version of the API keeps its provider elsewhere
_OPERATION = "gen_ai.operation.name"
_METRIC_LABELS = (
    _OPERATION,
    "gen_ai.provider.name",
    "gen_ai.request.model",
    "gen_ai.agent.name",
    "gen_ai.workflow.name",
    "gen_ai.tool.name",
)
_DURATIONS = {
    "chat": "gen_ai.client.operation.duration",
    "embeddings": "gen_ai.client.operation.duration",
    "invoke_agent": "gen_ai.invoke_agent.duration",
    "invoke_workflow": "gen_ai.invoke_workflow.duration",
    "execute_tool": "gen_ai.execute_tool.duration",
}
_SECONDS = [0.01 * 2**n for n in range(14)]
_TOKENS = [4.0**n for n in range(14)]


class Telemetry:
    """A tracer and the instruments of a meter."""

    def __init__(self, tracers: trace.TracerProvider, meters: metrics.MeterProvider | None) -> None:
        self.tracer = tracers.get_tracer("agentkit")
        self.capture = os.environ.get(_CAPTURE, "").upper() in (
            "SPAN_ONLY",
            "SPAN_AND_EVENT",
            "TRUE",
        )
        self.durations: dict[str, metrics.Histogram] = {}
        if meters is not None:
            meter = meters.get_meter("agentkit")
            self.durations = {
                operation: meter.create_histogram(
                    name, unit="s", explicit_bucket_boundaries_advisory=_SECONDS
                )
                for operation, name in _DURATIONS.items()
            }
            self.tokens = meter.create_histogram(
                "gen_ai.client.token.usage",
                unit="{token}",
                explicit_bucket_boundaries_advisory=_TOKENS,
            )
            self.cost = meter.create_counter("agentkit.cost", unit="USD")


class TelemetrySource:
    """Finds the providers in force, since an app may set its own after making the runtime."""

    def __init__(
        self, tracers: trace.TracerProvider | None, meters: metrics.MeterProvider | None
    ) -> None:
        self._given = tracers, meters
        self._globally: tuple[object, object] | None = None
        self._seen: tuple[object, object] | None = None
        self._telemetry: Telemetry | None = None

    def current(self) -> Telemetry | None:
        # Asking for an unset provider searches the environment, which costs a twentieth of a run.
        globally = _TRACE.get("_TRACER_PROVIDER", _HIDDEN), _METRICS.get("_METER_PROVIDER", _HIDDEN)
        if globally == self._globally:
            return self._telemetry
        self._globally = None if _HIDDEN in globally else globally
        tracers = self._given[0] or trace.get_tracer_provider()
        meters = self._given[1] or metrics.get_meter_provider()
        if (tracers, meters) != self._seen:
            self._seen = tracers, meters
            # The API's placeholder provider has no public name.
            measuring = not type(meters).__module__.startswith("opentelemetry.metrics")
            idle = isinstance(tracers, _IDLE) and not measuring
            self._telemetry = None if idle else Telemetry(tracers, meters if measuring else None)
        return self._telemetry


class OperationSpan:
    """A current span, and the duration metric of its `gen_ai.operation.name`.

    No attribute may be None: see `present`.
    """

    __slots__ = ("_attributes", "_began", "_telemetry", "_token", "error", "span")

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
        self._telemetry = telemetry
        self._attributes = attributes
        self._began = time.perf_counter()
        self.error: str | None = None
        above, links = None, None
        if parent is not None:
            above = parent_context(parent)
        elif link is not None:
            above = context.Context()
            links = [trace.Link(trace.get_current_span(parent_context(link)).get_span_context())]
        self.span = telemetry.tracer.start_span(name, above, kind, self._attributes, links)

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
        durations = self._telemetry.durations
        if durations and (duration := durations.get(self._attributes.get(_OPERATION, ""))):
            duration.record(time.perf_counter() - self._began, self._labels())

    def fail(self, error: BaseException) -> None:
        self.error = type(error).__qualname__
        self.span.set_attribute("error.type", self.error)
        self.span.set_status(StatusCode.ERROR, str(error)[:1000])
        self.span.record_exception(error)

    def measure(self, usage: Usage) -> None:
        if self._telemetry.durations:
            labels = self._labels()
            for side, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
                self._telemetry.tokens.record(count, labels | {"gen_ai.token.type": side})
            self._telemetry.cost.add(usage.usd, labels)

    def _labels(self) -> dict[str, Any]:
        labels = {key: self._attributes[key] for key in _METRIC_LABELS if key in self._attributes}
        return labels if self.error is None else labels | {"error.type": self.error}


class _Untraced:
    __slots__ = ()

    def __enter__(self) -> Span:
        return trace.INVALID_SPAN

    def __exit__(self, *_: object) -> None:
        return None


UNTRACED = _Untraced()


def parent_context(traceparent: str) -> context.Context:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract({"traceparent": traceparent})
