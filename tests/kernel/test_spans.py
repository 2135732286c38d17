import os
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.trace import SpanKind, StatusCode

from agentkit import ModelResponse, Price, Runtime, Usage, tool
from agentkit.testing import FunctionModel
from tests.support import ASK, agent, bank, metered


def worker(pay=None, **options):
    model = metered(100, name="m", price=Price(1000, 1000))

    @agent(tools=[pay or bank()[0]], **options)
    async def work(ctx):
        await ctx.call_model(model, ASK)
        return await ctx.call_tool("pay", {"cents": 4711})

    return work


async def run(spans, worker, **options):
    async with Runtime(tracer_provider=spans.provider, **options) as runtime:
        await runtime.start(worker)
        return await worker.run("private prompt", session_id="s")


async def test_a_run_has_genai_spans_with_tokens_cost_and_its_configuration(spans):
    result = await run(spans, made := worker(version="1.2.3"))
    chat, pay, root = spans()
    assert [span.name for span in spans()] == ["chat m", "execute_tool pay", "invoke_agent worker"]
    assert chat.parent.span_id == pay.parent.span_id == root.context.span_id
    assert (chat.kind, result.trace_id) == (SpanKind.CLIENT, f"{root.context.trace_id:032x}")
    expected = {
        "gen_ai.usage.input_tokens": 90,
        "gen_ai.usage.output_tokens": 10,
        "agentkit.cost_usd": 0.1,
    }
    assert expected.items() <= chat.attributes.items()
    expected = {
        "gen_ai.agent.version": "1.2.3",
        "gen_ai.conversation.id": "s",
        "agentkit.agent.snapshot_id": made.snapshot_id,
        "agentkit.total.cost_usd": 0.1,
    }
    assert expected.items() <= root.attributes.items()
    assert worker(snapshot_id="v7").snapshot_id == "v7"
    assert worker().snapshot_id == worker().snapshot_id != worker(timeout=5).snapshot_id


@pytest.mark.parametrize("setting", ["", "NO_CONTENT", "SPAN_ONLY"])
async def test_prompts_and_arguments_are_there_only_on_opt_in(spans, monkeypatch, setting):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", setting)
    await run(spans, worker())
    text = str([dict(span.attributes) for span in spans()])
    found = [word in text for word in ("private prompt", "hello", 'cents":4711', "answer 1")]
    assert found == [setting == "SPAN_ONLY"] * 4


async def test_a_failure_marks_its_spans_with_the_traceback(spans):
    await run(spans, worker(tool(lambda cents: 1 / 0, name="pay")))
    for span in spans()[1:]:
        assert (span.status.status_code, span.attributes["error.type"]) == (
            StatusCode.ERROR,
            "ToolCrashed",
        )
    assert "ZeroDivisionError" in spans()[1].events[0].attributes["exception.stacktrace"]


async def test_a_resumed_run_continues_its_trace_and_counts_nothing_twice(spans, store_url):
    async with Runtime(store=store_url, tracer_provider=spans.provider) as runtime:
        await runtime.start(made := worker(bank(approval=True)[0]))
        paused = await made.run("go")
        await runtime.approve(paused.pending[0].id)
        results = [await runtime.resume(paused.run_id) for _ in range(2)]
    assert (
        {result.trace_id for result in results}
        == {f"{s.context.trace_id:032x}" for s in spans()}
        == {paused.trace_id}
    )
    assert [span.name for span in spans()].count("chat m") == 1
    assert all(span.status.status_code != StatusCode.ERROR for span in spans())


async def test_metrics_are_recorded(spans):
    reader = InMemoryMetricReader()
    await run(spans, worker(), meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    found = {
        m.name: m.data.data_points
        for m in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    }
    tokens = {
        point.attributes["gen_ai.token.type"]: point.sum
        for point in found.pop("gen_ai.client.token.usage")
    }
    assert (tokens, found.pop("agentkit.cost")[0].value) == ({"input": 90, "output": 10}, 0.1)
    assert sorted(found) == [
        f"gen_ai.{name}.duration" for name in ("client.operation", "execute_tool", "invoke_agent")
    ]


def python(code, **env):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    done = subprocess.run(
        [sys.executable, "-c", code], env=clean | env, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


PROGRAM = """
import agentkit
from agentkit.testing import ScriptedModel

async def greeter(ctx):
    await ctx.call_model(ScriptedModel(["hi"]), agentkit.ModelRequest())
"""


def test_configure_tracing_exports_real_otlp_over_http():
    bodies = {}

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        printed = python(
            PROGRAM
            + "agentkit.configure_tracing()\n"
            + "print(agentkit.FunctionAgent(greeter).run_sync('go').trace_id)",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
            OTEL_SERVICE_NAME="shop",
            OTEL_METRICS_EXPORTER="otlp",
        )
        server.shutdown()
    [resource] = ExportTraceServiceRequest.FromString(bodies["/v1/traces"]).resource_spans
    assert {a.key: a.value.string_value for a in resource.resource.attributes}[
        "service.name"
    ] == "shop"
    assert [(span.name, span.trace_id.hex()) for span in resource.scope_spans[0].spans] == [
        ("chat scripted", printed.strip()),
        ("invoke_agent greeter", printed.strip()),
    ]
    [resource] = ExportMetricsServiceRequest.FromString(bodies["/v1/metrics"]).resource_metrics
    assert "gen_ai.client.token.usage" in {
        m.name for scope in resource.scope_metrics for m in scope.metrics
    }


def test_an_apps_own_provider_is_used_and_never_replaced():
    printed = python(
        PROGRAM
        + """
import logging, sys
from opentelemetry import trace
agent = agentkit.FunctionAgent(greeter)
provider = type(trace.get_tracer_provider()).__name__
print(agent.run_sync("go").trace_id, provider, logging.root.handlers)
print(sorted({"numpy", "httpx", "jsonschema", "opentelemetry.sdk.trace"} & set(sys.modules)))

from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(mine := TracerProvider())
print(agentkit.configure_tracing() is mine, len(agent.run_sync("go").trace_id))
"""
    )
    assert printed.splitlines() == ["None ProxyTracerProvider []", "[]", "True 32"]


async def test_spans_carry_the_ids_the_settings_and_what_the_provider_said(spans):
    usage = Usage(9, 4, cache_read_tokens=5, reasoning_tokens=2)
    said = ModelResponse("hi", usage=usage, finish_reason="stop", id="r1", model="m-2")

    @agent()
    async def asker(ctx):
        await ctx.call_model(FunctionModel(lambda _: said), replace(ASK, temperature=0.0))

    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(asker)
        await asker.run("go", user_id="u", tenant_id="t", audit_id="a")
    chat, root = (span.attributes for span in spans())
    expected = {
        "gen_ai.request.temperature": 0.0,
        "gen_ai.response.id": "r1",
        "gen_ai.response.model": "m-2",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.cache_read.input_tokens": 5,
        "gen_ai.usage.reasoning.output_tokens": 2,
    }
    assert expected.items() <= chat.items()
    assert [root[key] for key in ("user.id", "agentkit.tenant.id", "agentkit.audit.id")] == [*"uta"]
    assert None not in [*chat.values(), *root.values()]
