"""`A2AAgent`, against our own server and against one that is made of the SDK's parts alone."""

import socket
from contextlib import asynccontextmanager

import anyio
import pytest
from a2a import types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from agentkit import (
    Budget,
    BudgetExceeded,
    File,
    FunctionAgent,
    Image,
    MemoryStore,
    OutcomeUnknown,
    Policy,
    PolicyDenied,
    Runtime,
    RunTimeout,
    Task,
    ToolError,
    UsageError,
)
from agentkit_a2a import A2AAgent
from tests.http.agents import asker, clerk, echo, historian, waiter
from tests.http.serving import listening, serving, token


def outside(client, name, by="sam", **options):
    return A2AAgent(f"{client.url}/a2a/{name}", name="outside", headers=token(by), **options)


class Executor(AgentExecutor):
    async def execute(self, context, queue):
        prompt = context.get_user_input()
        updater = TaskUpdater(queue, context.task_id, context.context_id)
        if prompt == "message":
            await queue.enqueue_event(
                updater.new_agent_message([types.Part(text="Only a message.")])
            )
            return
        if context.current_task is None:
            status = types.TaskStatus(state=types.TaskState.TASK_STATE_SUBMITTED)
            await queue.enqueue_event(
                types.Task(id=context.task_id, context_id=context.context_id, status=status)
            )
        if prompt == "ask":
            await updater.requires_input(
                updater.new_agent_message([types.Part(text="Which city?")])
            )
        elif prompt == "fail":
            await updater.reject(updater.new_agent_message([types.Part(text="Not today.")]))
        else:
            await updater.add_artifact([types.Part(text="You said ")], artifact_id="a")
            await updater.add_artifact([types.Part(text=prompt)], artifact_id="a", append=True)
            await updater.complete()

    async def cancel(self, context, queue):
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def foreign_server(endpoint=None, address=None):
    app = Starlette()
    async with listening(app) as url:
        interface = types.AgentInterface(
            url=address or url, protocol_binding="JSONRPC", protocol_version="1.0"
        )
        card = types.AgentCard(name="foreign", supported_interfaces=[interface])
        handler = DefaultRequestHandler(Executor(), InMemoryTaskStore(), card)
        app.routes.extend(create_agent_card_routes(card))
        app.routes.extend(
            [Route("/", endpoint, methods=["POST"])]
            if endpoint
            else create_jsonrpc_routes(handler, "/")
        )
        yield url


@pytest.mark.parametrize(
    ("prompt", "output"), [("hi", "You said hi"), ("message", "Only a message.")]
)
async def test_the_output_of_a_foreign_agent_is_untrusted(prompt, output):
    async with foreign_server() as url:
        result = await A2AAgent(url, name="foreign").run(prompt)
    assert (result.unwrap(), result.trust) == (output, "untrusted")


async def test_a_foreign_agents_question_pauses_the_run_and_its_refusal_fails_it():
    async with foreign_server() as url, Runtime() as runtime:
        await runtime.start(agent := A2AAgent(url))
        [item] = (await agent.run("ask", run_id="r")).pending
        assert (item.kind, item.arguments["question"]) == ("external", "Which city?")
        await runtime.resolve(item.id, "Oslo")
        assert (await runtime.resume("r")).unwrap() == "You said Oslo"
        refused = await agent.run("fail")
    assert isinstance(refused.error, ToolError) and "Not today." in str(refused.error)
    assert refused.trust == "untrusted"


async def test_data_is_passed_both_ways():
    async def total(task, ctx):
        return {"sum": sum(task.data["numbers"])}

    async with serving(FunctionAgent(total)) as client:
        result = await outside(client, "total").run(Task("", data={"numbers": [1, 2]}))
    assert repr(result.unwrap()) == "{'sum': 3}"


async def test_each_session_of_each_user_is_its_own_conversation():
    async with serving(historian()) as client:
        agent = outside(client, "historian")
        outputs = [
            (await agent.run(prompt, user_id=user, session_id="s")).unwrap()
            for user, prompt in (("ann", "one"), ("bob", "two"), ("ann", "three"))
        ]
    assert outputs == ["one", "two", "one|one|three"]


async def test_a_resumed_run_waits_for_the_same_task(tmp_path):
    store = f"sqlite:///{tmp_path}/caller.db"
    async with serving(waiter()) as client:
        async with Runtime(store=store) as runtime:
            await runtime.submit(outside(client, "waiter"), "go", run_id="r")
            while not any(
                c.status == "completed" for c in (await runtime.inspect("r")).result.calls
            ):
                await anyio.sleep(0.01)
        [task] = await client.runtime.runs()
        await client.runtime.signal(task.run_id, "go", "done")
        async with Runtime(store=store) as runtime:
            await runtime.start(outside(client, "waiter"))
            assert (await runtime.resume("r")).unwrap() == "done"
        assert len(await client.runtime.runs()) == 1
    assert b"Bearer" not in b"".join(path.read_bytes() for path in tmp_path.glob("caller.db*"))


@pytest.mark.parametrize("how", ["cancel", "deadline"])
async def test_the_outside_task_is_cancelled_with_our_run(how):
    scope = None

    async def call(task, ctx):
        nonlocal scope
        with anyio.CancelScope() as scope:
            return await ctx.delegate(agent, "go")

    async with serving(waiter()) as client, Runtime() as runtime:
        agent = outside(client, "waiter")
        handle = await runtime.submit(FunctionAgent(call), "go")
        while not any(
            c.status == "completed" for c in (await runtime.inspect(handle.run_id)).result.calls
        ):
            await anyio.sleep(0.01)
        if how == "cancel":
            handle.cancel()
        else:
            scope.deadline = anyio.current_time()
        await handle.result()
        assert [run.status for run in await client.runtime.runs()] == ["cancelled"]


async def test_a_server_that_never_answers_meets_the_timeout():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        agent = A2AAgent(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)
        assert isinstance((await agent.run("hi")).error, RunTimeout)


async def test_reported_usage_and_the_price_of_a_task_count_against_the_budget():
    async def spend(task, ctx):
        ctx.charge(tokens=70, usd=0.25)

    async def twice(task, ctx):
        for prompt in ("one", "two"):
            (await ctx.delegate(agent, prompt)).unwrap()

    async with serving(FunctionAgent(spend)) as client:
        agent = outside(client, "spend", usd_per_task=1)
        result = await FunctionAgent(twice).run("go", budget=Budget(usd=1.1))
        assert len(await client.runtime.runs()) == 1
    assert isinstance(result.error, BudgetExceeded)
    assert (result.usage.total_tokens, result.usage.usd) == (70, 1.25)


@pytest.mark.parametrize(
    "policy", [Policy(allowed_domains=["partner.test"]), Policy(forbidden_tools=["a2a_send"])]
)
async def test_a_policy_keeps_the_task_from_being_sent(policy):
    async with serving(echo()) as client:
        result = await outside(client, "echo").run("hi", policy=policy)
        assert isinstance(result.error, PolicyDenied) and await client.runtime.runs() == []


async def test_the_outside_run_continues_our_trace(spans):
    async with (
        serving(echo(), runtime=Runtime(tracer_provider=spans.provider)) as client,
        Runtime(tracer_provider=spans.provider) as runtime,
    ):
        await runtime.start(agent := outside(client, "echo"))
        result = await agent.run("hi")
    [served] = [span for span in spans() if span.name == "invoke_agent echo"]
    assert f"{served.context.trace_id:032x}" == result.trace_id


@pytest.mark.parametrize(("action", "refunds"), [("approve", [5]), ("reject", [])])
async def test_an_outside_approval_needs_an_operator_here_too(action, refunds):
    theirs = clerk()
    async with serving(theirs) as client, Runtime() as runtime:
        await runtime.start(agent := outside(client, "clerk", by="root"))
        [item] = (await agent.run("Refund me.", run_id="r")).pending
        assert (item.kind, item.arguments["arguments"]) == ("escalation", {"cents": 5})
        await getattr(runtime, action)(item.id)
        assert (await runtime.resume("r")).ok
    assert theirs.refunds == refunds


async def test_a_question_of_our_own_server_is_passed_to_the_user():
    async with serving(asker()) as client, Runtime() as runtime:
        await runtime.start(agent := outside(client, "asker"))
        [item] = (await agent.run("Pick.", run_id="r")).pending
        await runtime.resolve(item.id, "red")
        assert (await runtime.resume("r")).unwrap() == "You chose red."


async def test_a_refusal_is_an_ordinary_failure():
    async with serving(echo()) as client:
        error = (await outside(client, "echo", by="nobody").run("hi")).error
    assert type(error) is ToolError and "401" in str(error)
    assert type((await outside(client, "echo").run("hi")).error) is ToolError  # It has stopped.


async def test_a_card_cannot_send_the_task_to_another_server():
    async with serving(echo()) as client, foreign_server(address=f"{client.url}/a2a/echo") as url:
        result = await A2AAgent(url, headers=token("sam")).run("hi")
        assert "names no address" in str(result.error) and await client.runtime.runs() == []


async def endless():
    while True:
        yield b" " * 2**20
        await anyio.sleep(0)


@pytest.mark.parametrize(
    "reply",
    [
        lambda: JSONResponse({}, 500),
        lambda: JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {"task": 5}}),
        lambda: StreamingResponse(endless()),
    ],
    ids=["crash", "nonsense", "endless"],
)
async def test_a_message_that_gets_no_proper_reply_has_an_unknown_outcome(reply):
    async def endpoint(request):
        return reply()

    async with foreign_server(endpoint) as url:
        result = await A2AAgent(url).run("hi")
    assert isinstance(result.error, OutcomeUnknown) or result.pending[0].kind == "in_doubt"


@pytest.mark.parametrize(
    "url", ["partner.test", "ftp://partner.test", "https://me:pw@partner.test"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(UsageError):
        A2AAgent(url)


@pytest.mark.parametrize("usd", [-1, float("inf"), float("nan")])
def test_a_bad_price_is_refused(usd):
    with pytest.raises(UsageError, match="usd_per_task must be 0 or more"):
        A2AAgent("https://partner.test", usd_per_task=usd)


async def test_files_are_passed_both_ways(store_url):
    async def shout(task, ctx):
        loud = [File.from_bytes(f.data.upper(), f.media_type, name=f.name) for f in task.files]
        return ["Here.", *loud, link]

    link = {"url": "https://files.test/a.pdf", "name": "a.pdf", "media_type": "application/pdf"}
    task = Task("Shout.", files=[File.from_bytes(b"hello", "text/plain", name="a.txt")])
    async with serving(FunctionAgent(shout), runtime=Runtime(store=store_url)) as client:
        output = (await outside(client, "shout").run(task)).unwrap()
    assert output == [
        "Here.",
        File.from_bytes(b"HELLO", "text/plain", name="a.txt").to_data(),
        link,
    ]


async def test_a_server_that_is_away_for_a_while_is_asked_again_and_gets_no_second_message():
    methods = []

    async def endpoint(request):
        call = await request.json()
        methods.append(call["method"])
        if len(methods) in (2, 3):
            return JSONResponse({}, 503)
        state = "TASK_STATE_WORKING" if len(methods) == 1 else "TASK_STATE_COMPLETED"
        task = {"id": "t", "status": {"state": state}}
        result = {"task": task} if len(methods) == 1 else task
        return JSONResponse({"jsonrpc": "2.0", "id": call["id"], "result": result})

    async with foreign_server(endpoint) as url:
        assert (await A2AAgent(url).run("hi")).ok
    assert methods == ["SendMessage", "GetTask", "GetTask", "GetTask"]


def working_and_then(respond):
    """An endpoint that accepts a message, and answers each later call with `respond()`."""

    async def endpoint(request):
        call = await request.json()
        endpoint.methods.append(call["method"])
        if call["method"] != "SendMessage":
            return respond()
        task = {"id": "t", "status": {"state": "TASK_STATE_WORKING"}}
        return JSONResponse({"jsonrpc": "2.0", "id": call["id"], "result": {"task": task}})

    endpoint.methods = []
    return endpoint


@pytest.mark.parametrize("status", [404, 503])
async def test_a_task_that_the_server_has_lost_has_an_unknown_outcome(status, monkeypatch):
    monkeypatch.setattr("agentkit_a2a._client._MAX_OUTAGE", 0.05)
    endpoint = working_and_then(lambda: JSONResponse({}, status))
    async with foreign_server(endpoint) as url:
        result = await A2AAgent(url).run("hi")
    assert isinstance(result.error, OutcomeUnknown) and f"status {status}" in str(result.error)
    assert (endpoint.methods.count("SendMessage"), endpoint.methods[-1]) == (1, "CancelTask")


async def test_a_compressed_reply_is_refused_unread():
    headers = {"content-encoding": "gzip"}
    async with foreign_server(working_and_then(lambda: JSONResponse({}, 200, headers))) as url:
        assert "compressed its reply" in str((await A2AAgent(url).run("hi")).error)


async def test_a_person_can_supply_the_answer_to_a_message_that_a_crash_cut_off():
    store, arrived, closed = MemoryStore(), anyio.Event(), anyio.Event()

    async def endpoint(request):
        assert not arrived.is_set()
        arrived.set()
        await closed.wait()
        return JSONResponse({}, 500)

    async with foreign_server(endpoint) as url:
        async with Runtime(store=store) as runtime:
            await runtime.submit(A2AAgent(url), "hi", run_id="r")
            await arrived.wait()
        closed.set()
        async with Runtime(store=store) as runtime:
            await runtime.start(A2AAgent(url))
            [item] = (await runtime.resume("r")).pending
            await runtime.resolve(item.id, "It said hello.")
            assert (await runtime.resume("r")).unwrap() == "It said hello."


async def test_an_approval_with_edited_arguments_is_not_passed_on_as_a_plain_one():
    theirs = clerk()
    async with serving(theirs) as client, Runtime() as runtime:
        await runtime.start(agent := outside(client, "clerk", by="root"))
        [item] = (await agent.run("Refund me.", run_id="r")).pending
        await runtime.approve(item.id, arguments=item.arguments | {"arguments": {"cents": 1}})
        assert "cannot be edited" in str((await runtime.resume("r")).error)
        assert [run.status for run in await client.runtime.runs()] == ["cancelled"]
    assert theirs.refunds == []


async def test_an_embedded_image_is_sent_as_a_file():
    async def look(task, ctx):
        return [[file.media_type, file.data.decode()] for file in task.files]

    task = Task("Look.", images=[Image("data:image/png;base64,cGl4ZWxz")])
    async with serving(FunctionAgent(look)) as client:
        assert (await outside(client, "look").run(task)).unwrap() == [["image/png", "pixels"]]
