"""Event streams, and clients that leave, lag or come back."""

from contextlib import AsyncExitStack

import anyio

from agentkit import FunctionAgent, MemoryStore, Runtime
from agentkit_loop import LoopAgent
from tests.http.agents import HaltingModel, clerk, echo, waiter
from tests.http.serving import serving, token
from tests.outages import Unsteady


async def test_a_client_can_reconnect_after_any_event():
    async with serving(clerk()) as client:
        run_id = await client.start("clerk")
        item_id = await client.question(run_id)
        await client.post(f"/v1/pending/{item_id}/approve", headers=token("operator"))
        events = await client.events(run_id)
        for seen, event in enumerate(events[:-1], 1):
            assert await client.events(run_id, after=event["id"]) == events[seen:]
        url, last = f"/v1/runs/{run_id}/events", events[-1]["id"]
        assert (await client.get(url, headers={"last-event-id": str(last)})).status_code == 204
        assert (await client.get(f"{url}?after={last - 1}")).text.startswith(f"id: {last}\n")
        assert (await client.get(url, headers={"last-event-id": "soon"})).status_code == 422


async def test_a_client_leaves_one_server_and_gets_the_rest_from_another(tmp_path):
    store, model = f"sqlite:///{tmp_path}/agents.db", HaltingModel()
    async with (
        serving(LoopAgent("writer", model=model), runtime=Runtime(store=store)) as first,
        serving(runtime=Runtime(store=store)) as second,
    ):
        run_id = await first.start("writer")
        events = await first.events(run_id, until="text")
        async with second.watch(run_id, after=events[-1]["id"]) as rest:
            model.proceed.set()
            events += [event async for event in rest]
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert "".join(event.get("text", "") for event in events) == events[-1]["result"]["output"]
    assert events[-1]["result"]["status"] == "completed"


async def test_an_idle_stream_gets_keep_alives():
    async with serving(waiter(), keep_alive=0.01) as client:
        run_id = await client.start("waiter")
        async with client.stream("GET", f"/v1/runs/{run_id}/events?after=3") as reply:
            lines = reply.aiter_lines()
            assert [await anext(lines) for _ in range(4)] == [": keep-alive", ""] * 2
        assert reply.headers["x-accel-buffering"] == "no"


async def test_a_client_that_reads_nothing_does_not_hold_up_its_run():
    proceed = anyio.Event()

    async def page(number: int) -> str:
        return "x" * 500_000

    async def flood(task, ctx):
        await proceed.wait()
        for number in range(60):  # This is more than the sockets of both sides can buffer.
            await ctx.call_tool("page", {"number": number})

    async with serving(FunctionAgent(flood, tools=[page])) as client:
        run_id = await client.start("flood")
        async with client.watch(run_id) as unread:
            proceed.set()
            assert (await client.runtime.wait(run_id, timeout=60)).ok
            assert sum([event["type"] == "tool_result" async for event in unread]) == 60


async def test_a_caller_past_the_limit_of_streams_gets_429_until_one_closes():
    async with serving(waiter(), echo(), max_streams=2) as client:
        run_id, done = await client.start("waiter"), await client.start("echo")
        async with AsyncExitStack() as streams:
            for _ in range(2):
                await streams.enter_async_context(client.watch(run_id))
            refused = await client.get(f"/v1/runs/{done}/events")
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert (await client.result(done, by="operator"))["output"] == "GO"
        with anyio.fail_after(60):
            while (await client.get(f"/v1/runs/{done}/events")).status_code == 429:
                await anyio.sleep(0.01)
        assert (await client.get(f"/v1/runs/{run_id}")).json()["status"] == "paused"


async def test_a_stream_ends_when_its_run_is_erased():
    async with serving(waiter()) as client:
        run_id = await client.start("waiter")
        async with client.watch(run_id) as events:
            await client.runtime.erase(tenant_id="acme", user_id="sam")
            assert all([event["run_id"] == run_id async for event in events])
        assert (await client.get(f"/v1/runs/{run_id}/events")).status_code == 404


async def test_a_stream_ends_cleanly_when_the_store_fails_and_can_be_opened_again(caplog):
    store = Unsteady(MemoryStore())
    async with serving(echo(), runtime=Runtime(store=store), max_streams=1) as client:
        run_id = await client.start("echo")
        await client.runtime.idle()
        store.fail("list", "events/")
        async with client.watch(run_id) as events:
            assert [event async for event in events] == []
        assert (await client.result(run_id))["output"] == "GO"
    assert "An event stream was closed because the store failed" in caplog.text
