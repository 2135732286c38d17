"""The console's files and data routes."""

import pytest

from agentkit import FunctionAgent, Runtime, StoreError, TraceStore, UsageError
from agentkit.plugin import Panel, hookimpl
from agentkit_http import create_app
from tests.console.agents import all_designs, refunder, submit
from tests.http.serving import authenticate, serving, token
from tests.support import ASK, metered

OPERATOR, OUTSIDER, ROOT = token("operator"), token("outsider"), token("root")
READS = ["session", "agents", "agent?name=clerk", "workload", "usage?since=0&seconds=1&periods=1"]


async def get(client, path, headers=OPERATOR):
    reply = await client.get(f"/console/api/{path}", headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def test_the_files_have_a_strict_policy_and_are_small():
    async with serving() as client:
        paths = ["", "/static/console.js", "/static/console.css", "/static/icon.svg"]
        replies = [await client.get(f"/console{path}", headers=token("nobody")) for path in paths]
        cached = await client.get("/console", headers={"if-none-match": replies[0].headers["etag"]})
        assert (await client.get("/console/static/__init__.py")).status_code == 404
        assert "Permission is hereby" in (await client.get("/console/static/licences.txt")).text
    for reply in replies:
        policy = reply.headers["content-security-policy"]
        assert reply.is_success and "default-src 'none'" in policy and "unsafe" not in policy
    assert sum(reply.num_bytes_downloaded for reply in replies) < 300_000
    assert cached.status_code == 304


async def test_the_data_is_for_operators_of_the_tenant_only():
    async with serving(agent := refunder()) as client:
        await get(client, "session")
        item = (await submit(client, agent, user_id="sam")).pending[0]
        own = [f"item?id={item.id}", f"run?id={item.run_id}", f"steps?id={item.run_id}"]
        for name, status in [("nobody", 401), ("sam", 403)]:
            for path in READS + own:
                reply = await client.get(f"/console/api/{path}", headers=token(name))
                assert reply.status_code == status, path
            reply = await client.post("/console/api/panel", json={}, headers=token(name))
            assert reply.status_code == status
        for path in own:
            await get(client, path)
            assert (await client.get(f"/console/api/{path}", headers=OUTSIDER)).status_code == 404


async def test_usage_and_schedules_are_those_of_the_tenant(store_url):
    async def think(prompt, ctx):
        await ctx.call_model(metered(100, name="small"), ASK)

    async with serving(agent := FunctionAgent(think), runtime=Runtime(store=store_url)) as client:
        since = (await get(client, "session"))["now"] - 1500
        for tenant_id in ("acme", "acme", "other"):
            await submit(client, agent, tenant_id=tenant_id)
        await client.runtime.schedule("nightly", agent, "go", every=86_400, tenant_id="acme")
        for headers, calls, schedules in [(OPERATOR, 2, 1), (OUTSIDER, 1, 0), (ROOT, 3, 1)]:
            report = await get(client, f"usage?since={since}&seconds=1000&periods=3", headers)
            assert [period["calls"] for period in report["periods"]] == [0, calls, 0]
            assert report["models"]["small"]["input_tokens"] == 90 * calls
            assert len((await get(client, "workload", headers))["schedules"]) == schedules


async def test_an_operator_of_a_tenant_gets_no_panel_with_the_data_of_others():
    async with serving(*(agents := all_designs())) as client:
        details = await get(client, "agent?name=refunds")
        run = await submit(client, agents[0], "collect my parcel")

        async def read(agent, title, headers, text=""):
            body = {"agent": agent, "title": title, "text": text}
            return await client.post("/console/api/panel", json=body, headers=headers)

        assert [panel["title"] for panel in details["panels"]] == ["Plans"]
        assert (await read("refunds", "Beliefs", OPERATOR)).status_code == 404
        assert (await read("couriers", "Bids", OPERATOR)).status_code == 404
        for text in ("", run.session_id):
            assert "bike comes" in (await read("desk", "Board", OPERATOR, text)).text
            assert (await read("desk", "Board", OUTSIDER, text)).json()["rows"] == []
        assert "bike" in (await read("couriers", "Bids", ROOT)).text
        assert (await read(agents[-1].name, "Tasks", ROOT)).json()["rows"] == []
        await client.runtime.erase(tenant_id="acme")
        assert (await read("couriers", "Bids", ROOT)).json()["rows"] == []


async def test_any_plugin_can_supply_panels_and_a_bad_one_does_no_harm():
    class Plugin:
        @hookimpl
        def register_panels(self, agent):
            endless = ({"number": n, "thing": object(), "text": "x" * 9000} for n in range(10**9))
            return [Panel("Endless", lambda query: endless), Panel("Broken", lambda query: 1 / 0)]

    async with serving(refunder(), runtime=Runtime(plugins=[Plugin()])) as client:
        endless, broken = [
            await client.post(
                "/console/api/panel", json={"agent": "clerk", "title": t}, headers=ROOT
            )
            for t in ("Endless", "Broken")
        ]
    rows = endless.json()["rows"]
    assert (len(rows), endless.json()["is_cut_short"]) == (200, True)
    assert rows[0]["thing"].startswith("<object") and rows[0]["text"].endswith("[cut short]")
    assert broken.status_code == 500 and "ZeroDivisionError" in broken.json()["detail"]


async def test_a_trace_times_a_run_that_records_no_events_and_shows_no_other_run(tmp_path):
    traces = TraceStore(tmp_path / "traces.db")
    provider, agent = traces.tracer_provider(), refunder()
    async with serving(agent, runtime=Runtime(tracer_provider=provider), traces=traces) as client:
        await get(client, "session")
        with provider.get_tracer("test").start_as_current_span("batch"):
            results = [
                await agent.run("go", tenant_id=tenant_id, approver=lambda item: True)
                for tenant_id in ("acme", "other")
            ]
        tree = await get(client, f"steps?id={results[0].run_id}")
    provider.shutdown()
    assert results[0].trace_id == results[1].trace_id and tree["source"] == "trace"
    assert [row["name"] for row in tree["spans"]] == ["invoke_agent clerk", "execute_tool refund"]
    assert all(row["duration"] > 0 for row in tree["spans"])


@pytest.mark.parametrize(("text", "status"), [(" ", 422), ("bikes", 503)])
async def test_a_panel_says_that_it_lacks_its_input_or_its_store(text, status):
    def search(query):
        raise StoreError("The store is away.")

    class Plugin:
        @hookimpl
        def register_panels(self, agent):
            return [Panel("Search", search, input_label="Words", needs_input=True)]

    async with serving(refunder(), runtime=Runtime(plugins=[Plugin()])) as client:
        body = {"agent": "clerk", "title": "Search", "text": text}
        reply = await client.post("/console/api/panel", json=body, headers=ROOT)
    assert (reply.status_code, "away" in reply.text) == (status, False)


def test_a_path_is_not_taken_for_a_trace_store():
    with pytest.raises(UsageError, match="traces must be a TraceStore, but got 'traces.db'"):
        create_app(Runtime(), agents=[], authenticate=authenticate, traces="traces.db")
