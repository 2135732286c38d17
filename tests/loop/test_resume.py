"""A turn across a pause or a crash, on SQLite. Each life has a new runtime, agent and model."""

import subprocess
import sys

import anyio
import pytest

from agentkit import ChatMessage, ContextOverflow, Runtime, SessionPaused, tool
from agentkit.testing import FunctionModel, ScriptedModel
from agentkit_loop import LoopAgent, Skill
from tests.loop.script import SAM, add, batch, call, offered, sent, started, stored
from tests.loop.test_output import Order
from tests.support import bank

PAY = call("pay", cents=5)


@pytest.fixture(params=["shared", "apart"])
def stores(request, tmp_path):
    url = f"sqlite:///{tmp_path}/apart.db?synchronous=normal"
    return {"sessions": url, "memory": url} if request.param == "apart" else {}


async def approved(runtime, run_id):
    for item in await runtime.pending():
        await runtime.approve(item.id)
    return await runtime.resume(run_id)


async def test_a_paused_turn_goes_on_elsewhere_and_nothing_happens_twice(reopened, stores):
    (pay, paid), counted, steps = bank(approval=True), [], []
    count = tool(lambda: counted.append(1), name="count")
    options = {"skills": [Skill("refunds", "Refund", "Ask why.", tools=[pay])], **stores}
    options |= {"tools": [count], "on_step": lambda step: steps.append(step.number)}
    first = batch(call("load_skill", name="refunds"), call("remember", key="pet", value="a cat"))
    async with reopened() as runtime:
        agent = await started(runtime, "Hello.", first, batch(call("count"), PAY), **options)
        await agent.run("Hi.", **SAM)
        paused = await agent.run("Refund.", **SAM)
        before = agent.model.requests[-1]
        assert isinstance((await agent.run("Hello?", **SAM)).error, SessionPaused)
        await agent.memory.update({"pet": "a dog"}, user_id="sam")
    async with reopened() as runtime:
        agent = await started(runtime, "Paid.", "Bye.", **options)
        assert (await approved(runtime, paused.run_id)).output == "Paid."
        [after] = agent.model.requests
        assert (after.system, after.tools) == (before.system, before.tools)
        assert after.messages[:-3] == before.messages and sent(agent)[-2:] == ["null", "paid 5"]
        await agent.run("Thanks.", **SAM)
        assert await stored(agent) == [*sent(agent), "Bye."] and len(sent(agent)) == 11
        assert [fact.value for fact in await agent.memory.list(user_id="sam")] == ["a dog"]
        assert not await runtime.store.list("waiting")
    assert (paid, counted, steps) == ([5], [1], [1, 1, 2, 3, 1]) and "pay" in offered(agent)


async def test_history_and_the_output_type_survive_a_pause_and_a_rejection(reopened):
    pay, paid = bank(approval=True)
    async with reopened() as runtime:
        agent = await started(runtime, PAY, tools=[pay], output_type=Order)
        paused = await agent.run("Pay.", history=[ChatMessage("user", "Hi.")])
    async with reopened() as runtime:
        agent = await started(runtime, "no", '{"cents": 1}', tools=[pay], output_type=Order)
        await runtime.reject(paused.pending[0].id, reason="Too much.")
        assert (await runtime.resume(paused.run_id)).unwrap() == Order(cents=1)
    async with reopened() as runtime:
        await started(runtime, tools=[pay], output_type=Order)
        assert (await runtime.resume(paused.run_id)).unwrap() == Order(cents=1)
    assert sent(agent)[:2] == ["Hi.", "Pay."] and "Too much." in sent(agent)[3] and paid == []


async def test_a_delegates_typed_answer_is_the_same_on_a_replay(reopened):
    pay, _ = bank(approval=True)

    async def life(*replies):
        inner = LoopAgent("inner", model=ScriptedModel(['{"cents": 5}']), output_type=Order)
        return await started(runtime, *replies, tools=[pay, inner.as_tool()])

    async with reopened() as runtime:
        paused = await (await life(call("inner", prompt="How much?"), PAY)).run("go", **SAM)
    async with reopened() as runtime:
        agent = await life("Paid.")
        assert (await approved(runtime, paused.run_id)).ok
    assert sent(agent) == ["go", "", '{"cents":5}', "", "paid 5"]


async def test_a_pause_inside_a_delegate_resumes_both_turns(reopened, stores):
    pay, paid = bank(approval=True)

    async def life(inner_replies, *replies):
        inner = LoopAgent("inner", model=ScriptedModel(inner_replies), tools=[pay], **stores)
        await runtime.start(inner)
        return inner, await started(runtime, *replies, tools=[inner.as_tool()], **stores)

    async with reopened() as runtime:
        _, agent = await life([PAY], call("inner", prompt="Pay."))
        paused = await agent.run("go", **SAM)
    async with reopened() as runtime:
        inner, agent = await life(["Paid."], "Done.")
        assert (await approved(runtime, paused.run_id)).output == "Done." and paid == [5]
        assert await stored(inner) == ["Pay.", "", "paid 5", "Paid."]
        assert await stored(agent) == ["go", "", "Paid.", "Done."]


@pytest.mark.parametrize("window", [1000, None])
async def test_a_compaction_before_a_pause_is_not_made_again(reopened, stores, window):
    (pay, paid), summaries = bank(approval=True), []

    def reply(request):
        if request.system.startswith("Summarise"):
            summaries.append(request)
            return "a summary"
        if request.estimate_tokens() > 800:
            raise ContextOverflow("too long")
        return PAY if request.messages[-1].text.startswith("pay") else request.messages[0].text[-9:]

    def helper():
        model = FunctionModel(reply, context_window=window)
        return LoopAgent("helper", model=model, tools=[pay], builtins=False, **stores)

    async with reopened() as runtime:
        await runtime.start(agent := helper())
        await agent.run("x" * 2400, **SAM)
        paused = await agent.run("pay " + "y" * 800, **SAM)
    async with reopened() as runtime:
        await runtime.start(agent := helper())
        assert (await approved(runtime, paused.run_id)).output == "a summary"
        assert (await agent.run("next", **SAM)).output == "a summary"
        assert len(await stored(agent)) == 8
    assert len(summaries) == 1 and paid == [5]


async def test_a_cancelled_pause_frees_its_session_and_keeps_its_turn(reopened, stores):
    tools = [add, bank(approval=True)[0]]
    async with reopened() as runtime:
        agent = await started(runtime, batch(call("add", a=1, b=2), PAY), tools=tools, **stores)
        paused = await agent.run("go", **SAM)
    async with reopened() as runtime:
        agent = await started(runtime, "ok", tools=tools, **stores)
        await runtime.cancel(paused.run_id)
        assert (await agent.run("never mind", **SAM)).ok
        assert sent(agent)[:3] == ["go", "", "3"] and len(await stored(agent)) == 6


async def test_a_session_that_is_deleted_during_a_pause_stays_erased(reopened, stores):
    pay, _ = bank(approval=True)
    async with reopened() as runtime:
        agent = await started(runtime, "ok", PAY, "Paid.", tools=[pay], **stores)
        await agent.run("a secret", **SAM)
        paused = await agent.run("Pay.", **SAM)
        await agent.sessions.delete("s", user_id="sam")
        assert (await approved(runtime, paused.run_id)).ok
        assert await stored(agent) == [*sent(agent), "Paid."] == ["Pay.", "", "paid 5", "Paid."]


async def test_a_turn_that_a_shutdown_interrupts_is_recovered(reopened, stores):
    began = anyio.Event()

    @tool(idempotent=True)
    async def fetch() -> str:
        if not began.is_set():
            began.set()
            await anyio.sleep_forever()
        return "a page"

    async with reopened() as runtime:
        runtime.submit(await started(runtime, call("fetch"), tools=[fetch], **stores), "go", **SAM)
        await began.wait()
    async with reopened() as runtime:
        agent = await started(runtime, "Read.", tools=[fetch], **stores)
        assert [result.output for result in await runtime.recover()] == ["Read."]
        assert await stored(agent) == ["go", "", "a page", "Read."]


DYING = """
import anyio, os, sys
from agentkit import Runtime
from tests.loop.script import SAM, call, started

async def pay(cents: int):
    os._exit(9)

async def main():
    async with Runtime(store=sys.argv[1], lease=1) as runtime:
        agent = await started(runtime, "Hello.", call("pay", cents=5), tools=[pay])
        await agent.run("Hi.", **SAM)
        await agent.run("Pay.", run_id="r", **SAM)

anyio.run(main)
"""


async def test_after_a_crash_the_session_is_sendable_and_the_call_is_in_doubt(tmp_path, request):
    url, (pay, paid) = f"sqlite:///{tmp_path}/a.db?synchronous=normal", bank()
    died = subprocess.run([sys.executable, "-c", DYING, url], cwd=request.config.rootpath)
    assert died.returncode == 9
    async with Runtime(store=url, lease=1) as runtime:
        agent = await started(runtime, "Yes.", "Paid.", "Bye.", tools=[pay])
        await agent.run("There?", **SAM)
        assert sent(agent) == ["Hi.", "Hello.", "There?"]
        [item] = (await runtime.resume("r")).pending
        await runtime.resolve(item.id, "it was paid")
        assert (await runtime.resume("r")).ok and (item.kind, paid) == ("in_doubt", [])
        await agent.run("Thanks.", **SAM)
    assert sent(agent)[2:] == ["There?", "Yes.", "Pay.", "", "it was paid", "Paid.", "Thanks."]
