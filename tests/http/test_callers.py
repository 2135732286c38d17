"""Who may see and do what."""

import json
import re

import anyio
import httpx
import pytest

from agentkit import Capability, FunctionAgent, Runtime, UsageError, tool
from agentkit_bdi import BDIAgent
from agentkit_http import Caller
from tests.http.agents import asker, clerk, echo, flaky, historian, shop, waiter
from tests.http.serving import serving, token, until

CALLERS = ("anonymous", "sam", "kim", "namesake", "operator", "outsider", "root")
NEW_RUN = {"agent": "echo", "prompt": "hi"}
OUTPUT = {"output": "red"}


def agui(**fields):
    messages = [{"id": "m", "role": "user", "content": "hi"}]
    return {"threadId": "t", "runId": "r", "messages": messages, **fields}


def a2a(task_id=""):
    parts = [{"text": "yes"}]
    return {"message": {"messageId": "m", "role": "ROLE_USER", "parts": parts, "taskId": task_id}}


RPC_CALL = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": a2a()}


def resume(item):
    return agui(resume=[{"interruptId": item, "status": "resolved", "payload": True}])


# Everything belongs to sam, of the tenant acme. kim is another user of acme, and the namesake is a
# sam who has no tenant. The operator is acme's, the outsider another tenant's, and root has none.
# fmt: off
TABLE = [
    #                                                     anon  sam  kim name oper outs root
    ("GET /healthz", None,                                (200, 200, 200, 200, 200, 200, 200)),
    ("GET /openapi.json", None,                           (200, 200, 200, 200, 200, 200, 200)),
    ("GET /v1/agents", None,                              (401, 200, 200, 200, 200, 200, 200)),
    ("POST /v1/runs", NEW_RUN,                            (401, 202, 202, 202, 202, 202, 202)),
    ("POST /v1/runs", NEW_RUN | {"agent": "internal"},    (401, 404, 404, 404, 202, 202, 202)),
    ("GET /v1/runs", None,                                (401, 200, 200, 200, 200, 200, 200)),
    ("GET /v1/runs?after={done}", None,                   (401, 200, 404, 404, 200, 404, 200)),
    ("GET /v1/runs/{done}", None,                         (401, 200, 404, 404, 200, 404, 200)),
    ("GET /v1/runs/{done}/events", None,                  (401, 200, 404, 404, 200, 404, 200)),
    ("POST /v1/runs/{waiting}/cancel", None,              (401, 200, 404, 404, 200, 404, 200)),
    ("POST /v1/runs/{waiting}/signals/go", None,          (401, 403, 404, 404, 200, 404, 200)),
    ("POST /v1/runs/{failed}/retry", None,                (401, 403, 404, 404, 202, 404, 202)),
    ("POST /v1/runs/{undoable}/cancel", None,             (401, 403, 404, 404, 200, 404, 200)),
    ("GET /v1/pending", None,                             (401, 200, 200, 200, 200, 200, 200)),
    ("GET /v1/pending?after={approval}", None,            (401, 200, 404, 404, 200, 404, 200)),
    ("POST /v1/pending/{approval}/approve", None,         (401, 403, 404, 404, 200, 404, 200)),
    ("POST /v1/pending/{approval}/reject", None,          (401, 403, 404, 404, 200, 404, 200)),
    ("POST /v1/pending/{escalation}/approve", None,       (401, 403, 404, 404, 200, 404, 200)),
    ("POST /v1/pending/{external}/resolve", OUTPUT,       (401, 200, 404, 404, 200, 404, 200)),
    ("POST /v1/pending/{external}/reject", None,          (401, 200, 404, 404, 200, 404, 200)),
    ("POST /agui/echo", agui(),                           (401, 200, 200, 200, 200, 200, 200)),
    ("POST /agui/internal", agui(),                       (401, 404, 404, 404, 200, 200, 200)),
    ("POST /agui/clerk", resume("{approval}"),            (401, 403, 404, 404, 200, 404, 200)),
    ("POST /agui/asker", resume("{external}"),            (401, 200, 404, 404, 200, 404, 200)),
    ("GET /a2a/echo/.well-known/agent-card.json", None,   (401, 200, 200, 200, 200, 200, 200)),
    ("POST /a2a/echo", RPC_CALL,                          (401, 200, 200, 200, 200, 200, 200)),
    ("POST /a2a/internal", RPC_CALL,                      (401, 404, 404, 404, 200, 200, 200)),
    ("POST /a2a/echo/message:send", a2a(),                (401, 200, 200, 200, 200, 200, 200)),
    ("POST /a2a/clerk/message:send", a2a("{asking}"),     (401, 403, 404, 404, 200, 404, 200)),
    ("GET /a2a/echo/tasks/{done}", None,                  (401, 200, 404, 404, 200, 404, 200)),
    ("POST /a2a/waiter/tasks/{waiting}:cancel", None,     (401, 200, 404, 404, 200, 404, 200)),
]
# fmt: on


def escalator():
    async def escalate(task, ctx):
        return bool(await ctx.ask("May I?"))

    return FunctionAgent(escalate, name="escalator")


class Things(dict):
    """Makes a new run or item of sam's when its id is first looked up."""

    RUNS = {"done": "echo", "waiting": "waiter", "asking": "clerk"}
    RUNS |= {"failed": "flaky", "undoable": "shop"}
    ITEMS = {"approval": "clerk", "external": "asker", "escalation": "escalator"}

    async def fill_in(self, client, text):
        for name, agent in (self.RUNS | self.ITEMS).items():
            if f"{{{name}}}" in text:
                if name not in self:
                    run_id = await client.start(agent)
                    self[name] = await client.question(run_id) if name in self.ITEMS else run_id
                    await client.runtime.idle()
                text = text.replace(f"{{{name}}}", self[name])
        return text


@pytest.mark.parametrize(("route", "body", "expected"), TABLE, ids=[row[0] for row in TABLE])
async def test_each_route_answers_each_caller_as_the_table_says(route, body, expected):
    (method, path), statuses = route.split(), []
    async with serving(echo(), waiter(), clerk(), asker(), escalator(), flaky(), shop()) as client:
        await client.runtime.start(FunctionAgent(lambda prompt: prompt, name="internal"))
        for caller in CALLERS:
            things = Things()
            url = await things.fill_in(client, path)
            content = body and await things.fill_in(client, json.dumps(body))
            before = await state_of(client.runtime)
            headers = token(caller) | {"content-type": "application/json", "a2a-version": "1.0"}
            reply = await client.request(method, url, content=content, headers=headers)
            statuses.append(reply.status_code)
            if reply.is_error:
                assert await state_of(client.runtime) == before
    assert dict(zip(CALLERS, statuses, strict=True)) == dict(zip(CALLERS, expected, strict=True))


async def state_of(runtime):
    await runtime.idle()
    return [(run.run_id, run.status) for run in await runtime.runs()], await runtime.pending()


async def test_the_table_has_every_route_of_the_openapi_document():
    async with serving() as client:
        paths = (await client.get("/openapi.json")).json()["paths"]
    for path, methods in paths.items():
        for method in methods:
            pattern = method.upper() + " " + re.sub(r"{\w+}", "[^/]+", path)
            assert any(re.fullmatch(pattern, row[0]) for row in TABLE), pattern


async def test_each_caller_lists_only_what_is_theirs(store_url):
    async with serving(clerk(), runtime=Runtime(store=store_url)) as client:
        owners = {await client.start("clerk", by=name): name for name in CALLERS[1:]}
        for run_id, name in owners.items():
            await client.question(run_id, by=name)

        async def listed(path, caller):
            found, query = set(), {"limit": 1}
            while query.get("after", True):
                page = (
                    await client.get(
                        httpx.URL(path).copy_merge_params(query), headers=token(caller)
                    )
                ).json()
                found |= {owners[each["run_id"]] for each in page["items"]}
                query["after"] = page["next"]
            return found

        for path in ("/v1/runs", "/v1/pending"):
            for caller in ("sam", "kim", "namesake", "outsider"):
                assert await listed(path, caller) == {caller}
            assert await listed(path, "operator") == {"sam", "kim", "operator"}
            assert await listed(path, "root") == set(CALLERS[1:])
            assert await listed(f"{path}?user_id=kim", "operator") == {"kim"}
            assert await listed(f"{path}?user_id=kim", "sam") == set()
            assert await listed(f"{path}?tenant_id=acme", "namesake") == set()
            assert await listed(f"{path}?tenant_id=acme", "outsider") == set()


async def test_chosen_ids_collide_with_no_other_user_and_not_with_the_application():
    agent = historian()
    async with serving(agent) as client:
        await client.runtime.start(agent)
        await agent.run("private", run_id="x", session_id="x", user_id="sam", tenant_id="acme")
        sams = await client.start("historian", "one", run_id="x", session_id="x")
        result = await client.result(sams)
        kims = await client.start(
            "historian", "two", run_id=sams, session_id=result["session_id"], by="kim"
        )
        assert result["output"] == "one"
        assert (await client.result(kims, by="kim"))["output"] == "two"
        assert len({"x", sams, kims}) == 3


@pytest.mark.parametrize(
    "field", ["user_id", "tenant_id", "operator", "budget", "policy", "model", "trust", "timeout"]
)
async def test_a_client_cannot_set_the_options_of_its_run(field):
    async with serving(echo()) as client:
        reply = await client.post("/v1/runs", json=NEW_RUN | {field: "x"})
        assert (reply.status_code, reply.json()["fields"][0]["field"]) == (422, field)
        assert await client.runtime.runs() == []


async def test_may_answer_decides_for_each_caller_and_item():
    async def may_answer(caller, item):
        return not caller.operator and item.arguments["cents"] < 10

    agent = clerk()
    async with serving(agent, may_answer=may_answer) as client:
        run_id = await client.start("clerk")
        url = f"/v1/pending/{await client.question(run_id)}/approve"
        replies = [await client.post(url, headers=token(by)) for by in ("kim", "operator", "sam")]
        await client.result(run_id)
    assert ([reply.status_code for reply in replies], agent.refunds) == ([404, 403, 200], [5])


async def test_a_user_starts_only_the_declared_goals_of_a_bdi_agent():
    agent = BDIAgent("bank", capabilities=[Capability("balance")])

    @agent.plan("balance")
    async def balance(it):
        return 10

    @agent.plan("wire")
    async def wire(it):
        return "wired"

    async with serving(agent) as client:
        refused = await client.post("/v1/runs", json={"agent": "bank", "prompt": "wire"})
        assert (refused.status_code, await client.runtime.runs()) == (403, [])
        assert (await client.result(await client.start("bank", "balance")))["output"] == 10
        run_id = await client.start("bank", "wire", by="root")
        assert (await client.result(run_id, by="root"))["output"] == "wired"


async def everything_about(client, run_id, caller):
    paths = (f"/v1/runs/{run_id}/events", f"/v1/runs/{run_id}", "/v1/runs")
    return "".join([(await client.get(path, headers=token(caller))).text for path in paths])


@pytest.mark.parametrize("where", ["tool", "agent"])
async def test_a_user_gets_only_the_safe_message_of_an_error(where):
    async def connect() -> None:
        raise RuntimeError("password=hunter2")

    async def work(task, ctx):
        await (ctx.call_tool("connect") if where == "tool" else connect())

    async with serving(FunctionAgent(work, tools=[connect])) as client:
        run_id = await client.start("work")
        seen = await everything_about(client, run_id, "sam")
        seen += (await client.post("/agui/work", json=agui())).text
        assert "RuntimeError" in seen and "hunter2" not in seen
        seen = await everything_about(client, run_id, "operator")
        assert "hunter2" in seen and "Traceback" not in seen


@pytest.mark.parametrize("is_remote", [False, True])
async def test_a_user_sees_no_tool_call_of_a_delegate(is_remote):
    @tool
    async def credit_score() -> int:
        return 650

    async def check(task, ctx):
        return await ctx.call_tool("credit_score") > 600

    async def front(task, ctx):
        helper = ctx.runtime.remote("check") if is_remote else checker
        return (await ctx.delegate(helper, "go")).unwrap()

    checker = FunctionAgent(check, tools=[credit_score])
    async with serving(FunctionAgent(front)) as client:
        await client.runtime.start(checker)
        run_id = await client.start("front")
        assert "credit_score" not in await everything_about(client, run_id, "sam")
        assert "credit_score" not in (await client.post("/agui/front", json=agui())).text
        assert "credit_score" in await everything_about(client, run_id, "operator")
        for child in await client.runtime.runs(agent="check"):
            assert (await client.get(f"/v1/runs/{child.run_id}")).status_code == 404


@pytest.mark.parametrize(
    "fields", [{}, {"tenant_id": "acme"}, {"user_id": ""}, {"user_id": 7}, {"operator": "false"}]
)
def test_a_caller_needs_a_user_or_must_be_an_operator(fields):
    with pytest.raises(UsageError):
        Caller(**fields)


async def test_an_authenticate_function_that_returns_something_else_lets_nobody_in(caplog):
    async with serving(echo(), authenticate=lambda request: True) as client:
        assert (await client.get("/v1/runs")).status_code == 500
    assert "must return a Caller or None" in caplog.text


@pytest.mark.parametrize("is_child_paused", [False, True])
async def test_a_user_cannot_cancel_to_undo_the_call_of_a_child_run(is_child_paused):
    async def front(task, ctx):
        return await ctx.delegate(ctx.runtime.remote("shop"), "go")

    child = shop(wait=None if is_child_paused else anyio.sleep_forever)
    async with serving(FunctionAgent(front, undo_on_failure=True)) as client:
        await client.runtime.start(child)
        run_id = await client.start("front")
        await until(lambda: child.ledger)
        if is_child_paused:
            await client.runtime.idle()
        assert (await client.post(f"/v1/runs/{run_id}/cancel")).status_code == 403
        assert child.ledger == ["charge"]
        await client.post(f"/v1/runs/{run_id}/cancel", headers=token("operator"))
        await client.result(run_id)
    assert child.ledger == ["charge", "refund"]
