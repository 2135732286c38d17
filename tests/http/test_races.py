"""Requests that meet a run which is deleted, cancelled or of another agent."""

import pytest

from agentkit import MemoryStore, Runtime, UsageError
from tests.http.agents import clerk, echo, waiter
from tests.http.serving import events_in, serving, token
from tests.http.test_agui import answer, post, request
from tests.outages import Unsteady


async def test_a_stream_ends_when_its_run_is_erased_and_the_run_frees_its_place():
    async with serving(waiter(), max_open_runs=1) as client:
        run_id = await client.start("waiter")
        async with client.watch(run_id) as events:
            while (await anext(events))["type"] != "paused":
                pass
            await client.runtime.erase(tenant_id="acme")
            rest = [event async for event in events]
        assert all(event["type"] == "result" for event in rest)
        assert (await client.get(f"/v1/runs/{run_id}/events")).status_code == 404
        await client.start("waiter")


async def test_an_agui_stream_reports_that_its_run_was_cancelled():
    async with (
        serving(waiter()) as client,
        client.stream("POST", "/agui/waiter", json=request(("user", "Go."))) as reply,
    ):
        events = events_in(reply)
        await anext(events)
        [run] = await client.runtime.runs()
        await client.runtime.cancel(run.run_id)
        [last] = [event async for event in events]
    assert (last["type"], last["outcome"]["type"]) == ("RUN_FINISHED", "cancelled")


async def test_an_agui_answer_cannot_reach_the_run_of_another_agent():
    theirs = clerk()
    async with serving(theirs, echo(), may_answer=lambda caller, item: True) as client:
        finished = (await post(client, "clerk", request(("user", "Go."))))[-1]
        [interrupt] = finished["outcome"]["interrupts"]
        reply = await client.post("/agui/echo", json=request(resume=answer(interrupt, True)))
        assert (reply.status_code, len(await client.runtime.pending())) == (409, 1)
    assert theirs.refunds == []


@pytest.mark.parametrize(
    ("path", "field"), [("go?key=", "key"), ("x" * 2000, "name")], ids=["key", "name"]
)
async def test_a_bad_signal_names_the_field_that_is_wrong(path, field):
    async with serving(waiter(), runtime=Runtime(store=MemoryStore())) as client:
        run_id = await client.start("waiter")
        reply = await client.post(f"/v1/runs/{run_id}/signals/{path}", headers=token("root"))
    assert (reply.status_code, reply.json()["fields"][0]["field"]) == (422, field)


async def test_a_server_does_not_start_without_a_token(monkeypatch):
    monkeypatch.setenv("AGENTKIT_TOKEN", " ")
    async with Runtime() as runtime:
        await runtime.start(echo())
        with pytest.raises(UsageError, match="needs a token"):
            await runtime.serve("http", address="127.0.0.1:0")


@pytest.mark.parametrize(
    ("agents", "address", "says"),
    [([], "127.0.0.1:0", "no agent to serve"), ([echo], None, "needs an address")],
)
async def test_a_server_does_not_start_without_an_agent_or_an_address(agents, address, says):
    async with Runtime() as runtime:
        await runtime.start(*(make() for make in agents))
        with pytest.raises(UsageError, match=says):
            await runtime.serve("http", address=address)


async def test_an_item_that_is_erased_while_it_is_being_answered_gets_404():
    async def erase_first(caller, item):
        await client.runtime.erase(tenant_id="acme")
        return True

    async with serving(agent := clerk(), may_answer=erase_first) as client:
        paused = await client.runtime.submit(agent, "go", user_id="sam", tenant_id="acme").result()
        reply = await client.post(f"/v1/pending/{paused.pending[0].id}/approve")
    assert (reply.status_code, agent.refunds) == (404, [])
    assert "pending item" in reply.json()["detail"]


async def test_a_run_id_that_another_server_takes_first_for_another_task_gets_409():
    store = Unsteady(MemoryStore())
    async with (
        serving(echo(), runtime=Runtime(store=store)) as client,
        serving(echo(), runtime=Runtime(store=store.store)) as rival,
    ):

        async def take_the_id():
            await rival.result(await rival.start("echo", "first", run_id="r"))

        store.before("commit", "run/", take_the_id)
        body = {"agent": "echo", "prompt": "second", "run_id": "r"}
        reply = await client.post("/v1/runs", json=body)
        assert (reply.status_code, "Choose a new one" in reply.text) == (409, True)
        assert (await client.result("r"))["output"] == "FIRST"
