"""Spans and exporters follow OpenTelemetry's conventions."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.trace import ProxyTracerProvider

from agentkit import (
    ChatMessage,
    Image,
    ModelRequest,
    Runtime,
    Text,
    ToolCall,
    UsageError,
    configure_tracing,
)
from agentkit.testing import ScriptedModel
from tests.support import ASK, agent


async def chat_attributes(spans, model, request):
    @agent()
    async def asker(ctx):
        await ctx.call_model(model, request)

    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(asker)
        (await asker.run("go")).unwrap()
    return spans()[0].attributes


@pytest.mark.parametrize(
    ("provider", "name"),
    [
        ("gemini", "gcp.gemini"),
        ("azure", "azure.ai.openai"),
        ("mistral", "mistral_ai"),
        ("groq", "groq"),
    ],
)
async def test_a_provider_has_its_conventional_name(spans, provider, name):
    model = ScriptedModel(["hi"])
    model.provider = provider
    assert (await chat_attributes(spans, model, ASK))["gen_ai.provider.name"] == name


async def test_captured_messages_follow_the_conventions(spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    url = "https://images.example/a.png"
    content = [Text("Look."), Image(url), Image.from_bytes(bytes(3000), "image/png")]
    request = ModelRequest(messages=[ChatMessage("user", content)])
    attributes = await chat_attributes(spans, ScriptedModel([ToolCall("1", "zoom")]), request)
    assert json.loads(attributes["gen_ai.input.messages"])[0]["parts"] == [
        {"type": "text", "content": "Look."},
        {"type": "uri", "modality": "image", "uri": url},
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "A" * 200},
    ]
    assert json.loads(attributes["gen_ai.output.messages"])[0]["finish_reason"] == "tool_call"


@pytest.fixture
def run_program():
    """Run code beside a collector, and return the process and the paths that it posted to."""
    paths = set()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            paths.add(self.path)
            self.send_response(200)
            self.end_headers()

    def run(code="agentkit.configure_tracing(); echo.run_sync('go')", **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        start = "import agentkit; echo = agentkit.FunctionAgent(lambda text: text, name='echo')\n"
        command = [sys.executable, "-c", start + code]
        done = subprocess.run(command, env=env | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done, paths

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield run
        server.shutdown()


def test_the_console_exporter_sends_nothing_whatever_the_protocol(run_program):
    done, paths = run_program(OTEL_TRACES_EXPORTER="console", OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
    assert (json.loads(done.stdout)["name"], paths) == ("invoke_agent echo", set())


def test_every_exporter_in_a_list_is_used_and_an_unknown_one_warns(run_program):
    done, paths = run_program(
        OTEL_TRACES_EXPORTER="Console, otlp,missing", OTEL_METRICS_EXPORTER="otlp,console"
    )
    assert paths == {"/v1/traces", "/v1/metrics"}
    assert "invoke_agent echo" in done.stdout and "gen_ai.invoke_agent.duration" in done.stdout
    assert "UserWarning: OTEL_TRACES_EXPORTER lists 'missing'" in done.stderr


def test_a_tracer_provider_that_is_set_after_the_first_run_is_used(run_program):
    done, _ = run_program("""
print(echo.run_sync("before the import").trace_id)
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

print(echo.run_sync("before").trace_id)
trace.set_tracer_provider(TracerProvider())
print(len(echo.run_sync("after").trace_id))
""")
    assert done.stdout.split() == ["None", "None", "32"]


def test_a_meter_provider_that_is_set_after_the_first_run_is_used(run_program):
    done, _ = run_program("""
echo.run_sync("before the import")
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

echo.run_sync("before")
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
echo.run_sync("after")
[metric] = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
print(metric.name, metric.data.data_points[0].count)
""")
    assert done.stdout.split() == ["gen_ai.invoke_agent.duration", "1"]


def test_configure_tracing_refuses_grpc_and_sets_no_provider(monkeypatch):
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", ProxyTracerProvider)
    monkeypatch.setattr("opentelemetry.trace.set_tracer_provider", pytest.fail)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    with pytest.raises(UsageError, match="the environment asks for grpc"):
        configure_tracing()
