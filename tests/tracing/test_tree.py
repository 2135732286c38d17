import re

from agentkit import Context, Price, Runtime, ToolError, TracedSpan, TraceStore, format_trace
from tests.support import ASK, agent, metered


def span(name, parent=None):
    times = {"started_at": 0, "duration": None}
    return TracedSpan(
        trace_id="t", span_id=name, parent_id=parent, name=name, error=None, attributes={}, **times
    )


async def test_a_tree_has_costs_and_reasons_and_tells_an_error_once(spans, tmp_path):
    async def jam():
        raise ToolError("Jammed\x1b[0m\nagain.")

    @agent("desk", tools=[jam])
    async def desk(ctx: Context):
        with ctx.span("route", {"agentkit.reason": "It is the only one."}):
            await ctx.call_model(metered(1200, price=Price(1, 1), name="small"), ASK)
        await ctx.call_tool("jam", {})

    spans.provider.add_span_processor(traces := TraceStore(tmp_path / "traces.db"))
    async with Runtime(tracer_provider=spans.provider) as runtime:
        await runtime.start(desk)
        result = await desk.run("go")

    tree = format_trace(spans())
    assert re.sub(r"  [\d.]+ m?s", "", tree).splitlines() == [
        "invoke_agent desk  1,200 tokens  $0.001200  [failed]",
        "├─ route",
        "│  │    It is the only one.",
        "│  └─ chat small  1,200 tokens  $0.001200",
        "└─ execute_tool jam  [failed]",
        "        ToolError: Jammed\\x1b[0m\\nagain.",
    ]
    assert format_trace(traces.trace(result.trace_id)) == tree


def test_a_span_whose_parent_is_elsewhere_is_a_root_and_depth_is_no_limit():
    lines = format_trace(span(str(n), str(n - 1)) for n in range(1200)).splitlines()
    assert (len(lines), lines[0], lines[1]) == (1200, "0  [unfinished]", "└─ 1  [unfinished]")
