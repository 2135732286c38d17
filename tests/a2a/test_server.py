"""Our agents, as the SDK's own client sees them."""

import sys
from contextlib import aclosing

import anyio
import pytest
from a2a import types
from a2a.client import A2ACardResolver, A2AClientError, ClientConfig, ClientFactory
from a2a.types import Part, TaskState
from a2a.utils import errors
from fastapi import FastAPI

from agentkit import Capability, FunctionAgent, MemoryStore, Runtime
from agentkit_a2a._parts import data_of, data_part
from agentkit_http import create_app
from agentkit_loop import LoopAgent
from tests.http.agents import HaltingModel, asker, clerk, echo, historian, waiter
from tests.http.serving import Client, authenticate, listening, serving, token
from tests.outages import Unsteady


class Peer:
    def __init__(self, client, binding):
        self._client, self._binding = client, binding

    async def connect(self, agent, **options):
        card = await A2ACardResolver(
            self._client, f"{self._client.url}/a2a/{agent}"
        ).get_agent_card()
        config = ClientConfig(
            httpx_client=self._client, supported_protocol_bindings=[self._binding], **options
        )
        return ClientFactory(config).create(card)

    async def send(self, agent, *parts, polling=False, **ids):
        sdk = await self.connect(agent, streaming=False, polling=polling)
        [reply] = [each async for each in sdk.send_message(request(*parts, **ids))]
        return reply.task


@pytest.fixture(params=["JSONRPC", "HTTP+JSON"])
def peer(request):
    return lambda client: Peer(client, request.param)


def request(*parts, **ids):
    parts = [Part(text=part) if isinstance(part, str) else part for part in parts]
    message = types.Message(message_id="m1", role=types.Role.ROLE_USER, parts=parts, **ids)
    return types.SendMessageRequest(message=message)


def text_of(task):
    return "".join(part.text for artifact in task.artifacts for part in artifact.parts)


async def test_the_card_describes_the_agent_at_the_address_where_it_is_mounted():
    agent = FunctionAgent(
        lambda prompt: prompt, name="team/red fox", capabilities=[Capability("copy")]
    )
    outer = FastAPI()
    async with Runtime() as runtime:
        outer.mount("/api", create_app(runtime, agents=[agent], authenticate=authenticate))
        async with listening(outer) as url, Client(f"{url}/api") as client:
            path = "/a2a/team/red%20fox/.well-known/agent-card.json"
            reply = await client.get(path)
            again = await client.get(path, headers={"if-none-match": reply.headers["etag"]})
            assert text_of(await Peer(client, "JSONRPC").send("team/red%20fox", "hi")) == "hi"
    card = reply.json()
    assert {each["url"] for each in card["supportedInterfaces"]} == {
        f"{url}/api/a2a/team/red%20fox"
    }
    assert ([skill["id"] for skill in card["skills"]], again.status_code) == (["copy"], 304)


async def test_a_task_is_a_run_and_a_context_is_a_session(peer):
    async with serving(historian()) as client:
        first = await peer(client).send("historian", "one")
        second = await peer(client).send("historian", "two", context_id=first.context_id)
        chosen = await peer(client).send("historian", "three", context_id="mine")
        run = (await client.get(f"/v1/runs/{second.id}")).json()
    assert (second.status.state, text_of(second)) == (TaskState.TASK_STATE_COMPLETED, "one|one|two")
    assert (chosen.context_id, text_of(chosen)) == ("mine", "three")
    assert (run["user_id"], run["output"]) == ("sam", "one|one|two")


async def test_data_goes_both_ways_and_the_agent_sees_the_message_id(peer):
    async def mirror(task, ctx):
        return {"got": repr(task.data), "id": ctx.metadata["a2a"]["message_id"], "big": 2**70}

    async with serving(FunctionAgent(mirror)) as client:
        task = await peer(client).send("mirror", data_part({"n": 2}))
    output = data_of(task.artifacts[0].parts[0].data)
    assert output == {"got": "{'n': 2}", "id": "m1", "big": str(2**70)}


async def test_text_is_streamed_as_it_is_written(peer):
    model, replies = HaltingModel(), []
    async with serving(LoopAgent("writer", model=model)) as client:
        async for reply in (await peer(client).connect("writer")).send_message(request("Write.")):
            replies.append(reply)
            if reply.HasField("artifact_update"):
                model.proceed.set()
    chunks = [reply.artifact_update for reply in replies[1:-1]]
    assert [(chunk.artifact.parts[0].text, chunk.append, chunk.last_chunk) for chunk in chunks] == [
        ("The first half, ", False, False),
        ("and the second.", True, False),
        ("", True, True),
    ]
    assert replies[0].task.status.state == TaskState.TASK_STATE_WORKING
    assert replies[-1].status_update.status.state == TaskState.TASK_STATE_COMPLETED


async def test_a_dropped_stream_leaves_the_task_for_a_subscriber(peer):
    model = HaltingModel()
    async with serving(LoopAgent("writer", model=model)) as client:
        sdk = await peer(client).connect("writer")
        async with aclosing(sdk.send_message(request("Write."))) as replies:
            task_id = (await anext(replies)).task.id
        async for reply in sdk.subscribe(types.SubscribeToTaskRequest(id=task_id)):  # noqa: B007
            model.proceed.set()
    assert reply.status_update.status.state == TaskState.TASK_STATE_COMPLETED


async def test_a_task_that_needs_input_survives_a_restart(peer, tmp_path):
    store = f"sqlite:///{tmp_path}/agents.db"
    async with serving(asker(), runtime=Runtime(store=store)) as client:
        task = await peer(client).send("asker", "Pick.")
    assert task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED
    async with serving(asker(), runtime=Runtime(store=store)) as client:
        task = await peer(client).send("asker", "red", task_id=task.id)
        with pytest.raises(errors.UnsupportedOperationError):
            await peer(client).send("asker", "blue", task_id=task.id)
    assert text_of(task) == "You chose red."
    assert [message.parts[0].text for message in task.history[::2]] == ["Pick.", "red"]


async def test_only_a_clear_answer_from_an_operator_approves(peer):
    agent = clerk()
    async with serving(agent) as client:
        task = await peer(client).send("clerk", "Refund me.")
        assert data_of(task.status.message.parts[1].data)["pending"][0]["tool"] == "refund"
        with pytest.raises(A2AClientError, match="403"):
            await peer(client).send("clerk", "yes", task_id=task.id)
        client.headers.update(token("operator"))
        with pytest.raises(errors.InvalidParamsError):
            await peer(client).send("clerk", "not yet", task_id=task.id)
        assert agent.refunds == []
        task = await peer(client).send("clerk", data_part({"approved": True}), task_id=task.id)
    assert (text_of(task), agent.refunds) == ("Refunded 5.", [5])


@pytest.mark.parametrize("caller", ["kim", "namesake", "outsider"])
async def test_another_callers_task_does_not_exist(peer, caller):
    async with serving(asker(), echo()) as client:
        task = await peer(client).send("asker", "Pick.")
        with pytest.raises(errors.TaskNotFoundError):
            await (await peer(client).connect("echo")).get_task(types.GetTaskRequest(id=task.id))
        client.headers.update(token(caller))
        sdk = await peer(client).connect("asker")
        for attempt in (
            sdk.get_task(types.GetTaskRequest(id=task.id)),
            sdk.cancel_task(types.CancelTaskRequest(id=task.id)),
            anext(sdk.subscribe(types.SubscribeToTaskRequest(id=task.id))),
            peer(client).send("asker", "red", task_id=task.id),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
        assert not (await sdk.list_tasks(types.ListTasksRequest())).tasks
        assert len(await client.runtime.pending()) == 1


async def test_tasks_are_cancelled_and_listed(peer):
    async with serving(waiter()) as client:
        ids = [(await peer(client).send("waiter", "go", polling=True)).id for _ in range(3)]
        sdk, cancel = await peer(client).connect("waiter"), types.CancelTaskRequest(id=ids[0])
        assert (await sdk.cancel_task(cancel)).status.state == TaskState.TASK_STATE_CANCELED
        with pytest.raises(errors.TaskNotCancelableError):
            await sdk.cancel_task(cancel)
        first = await sdk.list_tasks(types.ListTasksRequest(page_size=2))
        rest = await sdk.list_tasks(types.ListTasksRequest(page_token=first.next_page_token))
        working = await sdk.list_tasks(types.ListTasksRequest(status=TaskState.TASK_STATE_WORKING))
    assert sorted(task.id for task in [*first.tasks, *rest.tasks]) == sorted(ids)
    assert (first.total_size, rest.next_page_token) == (3, "")
    assert {task.id for task in working.tasks} == set(ids[1:])


async def test_a_failed_task_has_only_the_safe_message(peer):
    def crash(prompt: str):
        raise RuntimeError("password=hunter2")

    async with serving(FunctionAgent(crash)) as client:
        task = await peer(client).send("crash", "go")
    assert task.status.state == TaskState.TASK_STATE_FAILED
    assert task.status.message.parts[0].text == "RuntimeError" and "hunter2" not in str(task)


async def test_limits_and_outages_keep_their_http_status():
    store = Unsteady(MemoryStore())
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "go"}]}
    params = {"message": message, "configuration": {"returnImmediately": True}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
    limits = {"max_open_runs": 1, "max_body_size": 1000}
    async with serving(waiter(), runtime=Runtime(store=store), **limits) as client:
        client.headers["a2a-version"] = "1.0"
        replies = [await client.post("/a2a/waiter", json=call) for _ in range(2)]
        replies.append(await client.post("/a2a/waiter", json=call | {"id": "x" * 1000}))
        replies.append(await client.post("/a2a/waiter", content=b"{}"))
        await client.runtime.idle()
        store.down = True
        replies.append(await client.get("/a2a/waiter/tasks"))
        store.down = False
    assert [reply.status_code for reply in replies] == [200, 429, 413, 415, 503]
    assert "away" not in replies[-1].text


async def test_a_client_that_stops_waiting_frees_its_stream_and_leaves_its_task():
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "go"}]}
    async with serving(waiter(), echo(), max_streams=1) as client:
        client.headers["a2a-version"] = "1.0"

        async def send(agent):
            return await client.post(f"/a2a/{agent}/message:send", json={"message": message})

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send, "waiter")
            while not await client.runtime.runs(status="paused"):
                await anyio.sleep(0.01)
            assert (await send("echo")).status_code == 429
            tasks.cancel_scope.cancel()
        while (await send("echo")).status_code == 429:
            await anyio.sleep(0.01)
        assert len(await client.runtime.runs(status="paused")) == 1


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        ([], errors.InvalidParamsError),
        ([" "], errors.InvalidParamsError),
        ([data_part([1])], errors.InvalidParamsError),
        ([Part(url="https://files.test/a.pdf")], errors.ContentTypeNotSupportedError),
    ],
)
async def test_a_message_that_is_no_task_is_refused(peer, parts, error):
    async with serving(echo()) as client:
        with pytest.raises(error):
            await peer(client).send("echo", *parts)
        assert await client.runtime.runs() == []


async def test_what_the_protocol_allows_but_this_server_does_not_is_refused_by_name(peer):
    async with serving(echo(), asker()) as client:
        done, asked = [await peer(client).send(name, "hi") for name in ("echo", "asker")]
        sdk = await peer(client).connect("echo", streaming=True)
        with pytest.raises(errors.UnsupportedOperationError, match="has ended"):
            await anext(sdk.subscribe(types.SubscribeToTaskRequest(id=done.id)))
        with pytest.raises(errors.InvalidParamsError, match="page token"):
            await sdk.list_tasks(types.ListTasksRequest(page_token="nonsense"))
        with pytest.raises(errors.InvalidParamsError, match="contextId"):
            await peer(client).send("asker", "red", task_id=asked.id, context_id="another")
        with pytest.raises(errors.InvalidParamsError, match="at most 256"):
            await peer(client).send("echo", "hi", context_id="x" * 257)
        assert (len(await client.runtime.runs()), len(await client.runtime.pending())) == (2, 1)


async def test_a_file_with_a_malformed_type_answers_nothing(peer):
    async with serving(asker()) as client:
        task = await peer(client).send("asker", "Pick.")
        with pytest.raises(errors.InvalidParamsError, match="'red'"):
            await peer(client).send("asker", Part(raw=b"x", media_type="red"), task_id=task.id)
        assert len(await client.runtime.pending()) == 1


async def test_a_request_that_the_server_does_not_take_gets_the_protocols_error():
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "go"}]}
    async with serving(echo()) as client:
        client.headers["a2a-version"] = "1.0"
        push = {"taskPushNotificationConfig": {"url": client.url}}
        for method, params, code in [
            ("GetExtendedAgentCard", {}, -32004),
            ("ListTaskPushNotificationConfigs", {"taskId": "t"}, -32003),
            ("SendMessage", {"message": message, "configuration": push}, -32003),
            ("SendMessage", {"message": message | {"role": "ROLE_AGENT"}}, -32602),
        ]:
            call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            assert (await client.post("/a2a/echo", json=call)).json()["error"]["code"] == code
        assert (await client.post("/a2a/echo/message:send", content=b"{}")).status_code == 415
        assert (await client.get("/a2a/echo/nothing")).status_code == 404
        assert await client.runtime.runs() == []


async def test_a_server_without_the_sdk_names_the_extra_and_serves_the_rest(monkeypatch):
    monkeypatch.setitem(sys.modules, "a2a", None)
    async with serving(echo()) as client:
        reply = await client.get("/a2a/echo/.well-known/agent-card.json")
        assert (reply.status_code, "the extra 'a2a'" in reply.text) == (404, True)
        assert (await client.result(await client.start("echo")))["output"] == "GO"
