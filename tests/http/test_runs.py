"""The run API, as one user sees it."""

import anyio
import pytest
from fastapi import FastAPI

from agentkit import Budget, FunctionAgent, Policy, Runtime, UsageError
from agentkit_http import Caller, create_app
from tests.http.agents import asker, clerk, echo, flaky, historian, reader, waiter
from tests.http.serving import Client, authenticate, listening, serving, token

OPERATOR = token("operator")


async def test_a_run_is_started_followed_approved_and_read(store_url):
    agent = clerk()
    async with serving(agent, runtime=Runtime(store=store_url)) as client:
        run_id = await client.start("clerk")
        item_id = await client.question(run_id)
        [item] = (await client.get("/v1/pending")).json()["items"]
        assert (item["id"], item["tool"], item["arguments"]) == (item_id, "refund", {"cents": 5})
        reply = await client.post(f"/v1/pending/{item_id}/approve", headers=OPERATOR)
        assert reply.json()["decision"]["by"] == "olga"
        events = await client.events(run_id)
        run = (await client.get(f"/v1/runs/{run_id}")).json()
        listed = (await client.get("/v1/runs")).json()
    assert [event["type"] for event in events] == [
        *("run_started", "agent_started", "tool_call", "paused", "tool_result", "text"),
        *("agent_finished", "result"),
    ]
    assert (run["status"], run["output"], agent.refunds) == ("completed", "Refunded 5.", [5])
    assert [each["run_id"] for each in listed["items"]] == [run_id]


async def test_an_approval_can_edit_the_arguments_and_is_given_only_once():
    agent = clerk()
    async with serving(agent) as client:
        run_id = await client.start("clerk")
        url = f"/v1/pending/{await client.question(run_id)}/approve"
        bad = await client.post(url, json={"arguments": {"cents": "many"}}, headers=OPERATOR)
        assert (bad.status_code, bad.json()["fields"][0]["field"]) == (422, "arguments")
        assert (
            await client.post(url, json={"arguments": {"cents": 3}}, headers=OPERATOR)
        ).is_success
        assert (await client.post(url, headers=OPERATOR)).status_code == 409
        await client.result(run_id)
    assert agent.refunds == [3]


async def test_the_reason_of_a_rejection_reaches_the_agent():
    agent = clerk()
    async with serving(agent) as client:
        run_id = await client.start("clerk")
        url = f"/v1/pending/{await client.question(run_id)}/reject"
        await client.post(url, json={"reason": "Too late"}, headers=OPERATOR)
        assert "Too late" in (await client.result(run_id))["output"]
    assert agent.refunds == []


async def test_a_user_supplies_the_output_of_an_external_tool():
    async with serving(asker()) as client:
        run_id = await client.start("asker")
        url = f"/v1/pending/{await client.question(run_id)}"
        assert (await client.post(f"{url}/approve")).status_code == 409
        await client.post(f"{url}/resolve", json={"output": "red"})
        assert (await client.result(run_id))["output"] == "You chose red."


async def test_an_answer_resumes_a_run_that_the_application_began(store_url):
    agent = clerk()
    async with serving(agent, runtime=Runtime(store=store_url)) as client:
        await client.runtime.start(agent)
        paused = await agent.run("go", run_id="orders/7", tenant_id="acme")
        await client.post(f"/v1/pending/{paused.pending[0].id}/approve", headers=OPERATOR)
        await client.runtime.idle()
        run = (await client.get("/v1/runs/orders%2F7", headers=OPERATOR)).json()
        events = await client.get("/v1/runs/orders%2F7/events", headers=OPERATOR)
    assert (run["status"], agent.refunds, events.status_code) == ("completed", [5], 409)


@pytest.mark.parametrize("payload", [{"by": "van"}, "text", 0, None])
async def test_the_body_of_a_signal_is_its_payload(payload):
    async with serving(waiter()) as client:
        run_id = await client.start("waiter")
        url = f"/v1/runs/{run_id}/signals/go"
        assert (await client.post(url, json=payload, headers=OPERATOR)).is_success
        assert (await client.result(run_id))["output"] == payload
        assert (await client.post(url, headers=OPERATOR)).status_code == 404


async def test_a_signal_with_a_repeated_key_is_ignored():
    async with serving(waiter()) as client:
        run_id = await client.start("waiter")
        for _ in range(2):
            await client.post(f"/v1/runs/{run_id}/signals/other?key=evt_1", headers=OPERATOR)
        assert len((await client.runtime.inspect(run_id)).signals) == 1


async def test_cancelling_ends_the_stream_with_a_result():
    async with serving(waiter()) as client:
        run_id = await client.start("waiter")
        replies = [(await client.post(f"/v1/runs/{run_id}/cancel")).json() for _ in range(2)]
        assert replies == [{"cancelled": True}, {"cancelled": False}]
        assert (await client.result(run_id))["error"]["type"] == "RunCancelled"
        assert (await client.get(f"/v1/runs/{run_id}")).json()["status"] == "cancelled"


async def test_a_request_with_a_run_id_can_be_repeated_at_any_time(store_url):
    calls, proceed = [], anyio.Event()

    async def work(prompt: str):
        calls.append(prompt)
        await proceed.wait()

    async with serving(FunctionAgent(work), runtime=Runtime(store=store_url)) as client:
        ids = set()

        async def start():
            ids.add(await client.start("work", run_id="first"))

        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(start)
        await start()
        proceed.set()
        await client.result("first")
        await start()
        other = await client.post(
            "/v1/runs", json={"agent": "work", "prompt": "x", "run_id": "first"}
        )
    assert (len(ids), calls, other.status_code) == (1, ["go"], 409)


@pytest.mark.parametrize("chosen", [None, "chat"])
async def test_a_session_is_continued_by_the_id_in_the_reply(chosen):
    async with serving(historian()) as client:
        body = {"agent": "historian", "prompt": "one", "session_id": chosen}
        first = (await client.post("/v1/runs", json=body)).json()
        await client.result(first["run_id"])
        second = await client.start("historian", "two", session_id=first["session_id"])
        assert (await client.result(second))["output"] == "one|one|two"
        listed = await client.get("/v1/runs", params={"session_id": chosen or first["session_id"]})
        assert len(listed.json()["items"]) == 2


async def test_runs_are_listed_in_pages_and_by_filter():
    async with serving(echo(), waiter()) as client:
        ids = [await client.start("echo") for _ in range(3)]
        waiting = await client.start("waiter")
        await client.runtime.idle()
        first = (await client.get("/v1/runs?agent=echo&limit=2")).json()
        second = (await client.get(f"/v1/runs?agent=echo&limit=2&after={first['next']}")).json()
        paused = (await client.get("/v1/runs?waiting_for=signal")).json()
    assert [run["run_id"] for run in first["items"] + second["items"]] == ids[::-1]
    assert second["next"] is None
    assert [(run["run_id"], run["status"]) for run in paused["items"]] == [(waiting, "paused")]


async def test_a_run_gets_its_data_and_the_budget_and_policy_of_its_caller():
    async def report(task, ctx):
        return [task.data, ctx.user_id, ctx.tenant_id, [budget.tokens for budget in ctx.budgets]]

    policy = Policy(forbidden_tools=["refund"])
    caller = Caller(user_id="u", tenant_id="t", budget=Budget(tokens=900_000), policy=policy)
    agent = clerk()
    async with serving(FunctionAgent(report), agent, authenticate=lambda request: caller) as client:
        result = await client.result(await client.start("report", data={"n": 1}))
        assert result["output"] == [{"n": 1}, "u", "t", [900_000]]
        assert (await client.result(await client.start("clerk")))["status"] == "completed"
    assert agent.refunds == []


async def test_a_failed_run_is_retried_once_and_its_user_can_follow_the_retry(store_url):
    async with serving(flaky(), runtime=Runtime(store=store_url)) as client:
        run_id = await client.start("flaky")
        assert (await client.result(run_id))["error"] == {
            "type": "ToolError",
            "message": "Not now.",
        }
        replies = [await client.post(f"/v1/runs/{run_id}/retry", headers=OPERATOR) for _ in "12"]
        [new_id] = {reply.json()["run_id"] for reply in replies}
        assert (await client.result(new_id))["output"] == "fetched"
        assert (await client.get(f"/v1/runs/{run_id}")).json()["retried_as"] == new_id
        assert (await client.post(f"/v1/runs/{new_id}/retry", headers=OPERATOR)).status_code == 409


async def test_files_reach_the_agent(store_url):
    files = [{"data": "aGVsbG8=", "media_type": "text/plain", "name": "a.txt"}]
    async with serving(reader(), runtime=Runtime(store=store_url)) as client:
        run_id = await client.start("reader", "", files=files, run_id="r")
        assert (await client.result(run_id))["output"] == "a.txt text/plain hello"
        assert await client.start("reader", "", files=files, run_id="r") == run_id


async def test_a_traceparent_continues_into_the_run(spans):
    trace_id, span_id = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    async with serving(echo(), runtime=Runtime(tracer_provider=spans.provider)) as client:
        client.headers["traceparent"] = f"00-{trace_id}-{span_id}-01"
        assert (await client.result(await client.start("echo")))["trace_id"] == trace_id
        client.headers["traceparent"] = "nonsense"
        assert (await client.result(await client.start("echo")))["trace_id"] != trace_id
    assert f"{spans()[0].parent.span_id:016x}" == span_id


async def test_the_app_can_be_mounted_under_any_path():
    outer = FastAPI()
    async with Runtime() as runtime:
        outer.mount("/api/ai", create_app(runtime, agents=[echo()], authenticate=authenticate))
        async with listening(outer) as url, Client(f"{url}/api/ai") as client:
            assert (await client.result(await client.start("echo")))["output"] == "GO"
            assert (await client.get("/openapi.json")).json()["servers"] == [{"url": "/api/ai"}]


async def test_an_app_that_runs_alone_opens_and_closes_its_runtime():
    runtime = Runtime()
    app = create_app(runtime, agents=[echo()], authenticate=authenticate)
    async with listening(app) as url, Client(url) as client:
        assert (await client.get("/healthz")).status_code == 503
    async with listening(app, lifespan="on") as url, Client(url) as client:
        assert (await client.get("/healthz")).json() == {"status": "ok"}
        assert (await client.result(await client.start("echo")))["output"] == "GO"
    assert not runtime.is_open


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"authenticate": None}, "authenticate must be a function"),
        ({"agents": ["echo"]}, "a list of agents"),
        ({"agents": [echo(), echo()]}, "Two of the agents"),
        ({"allow_origins": "https://app.test"}, "takes a list"),
        ({"allow_origins": ["https://app.test/"]}, "is not an origin"),
        ({"max_streams": 0}, "max_streams must be"),
        ({"keep_alive": 0}, "keep_alive must be"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        create_app(Runtime(), **{"agents": [], "authenticate": authenticate, **options})
