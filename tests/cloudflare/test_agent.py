"""Sessions and memory on KV."""

from agentkit import Runtime, StoreError, ToolCall, tool
from agentkit.testing import ScriptedModel
from agentkit_loop import LoopAgent
from tests.cloudflare.server import Refusal
from tests.support import bank

SAM = {"user_id": "sam@example.org", "session_id": "a chat"}


def on(store, *replies, **options):
    model = ScriptedModel(replies)
    return LoopAgent("helper", model=model, sessions=store, memory=store, **options)


def sent(agent):
    return [message.text for message in agent.model.requests[-1].messages]


async def test_a_session_and_a_fact_reach_another_process_and_can_be_erased(kv, connect):
    kv.lag = 60
    one = on(connect(), ToolCall("c", "remember", '{"key":"pet","value":"a cat"}'), "ok", "sure")
    await one.run("I have a cat", **SAM)
    await one.run("still there?", **SAM)
    assert sent(one) == ["I have a cat", "", "Remembered.", "ok", "still there?"]

    kv.now += 60
    other = on(connect(), ToolCall("c", "recall", '{"query":"cat"}'), "yes", "hi", "who?")
    await other.run("my pet?", **SAM)
    assert sent(other)[:6] == [*sent(one), "sure"] and "a cat" in sent(other)[-1]
    await other.run("new chat", user_id=SAM["user_id"])
    assert "pet: a cat" in other.model.requests[-1].system
    await other.run("me too", **SAM | {"user_id": "eve"})
    assert sent(other) == ["me too"] and other.model.requests[-1].system == ""

    for user in SAM["user_id"], "eve":
        for session in await other.sessions.list(user_id=user):
            assert await other.sessions.delete(session.id, user_id=user)
    assert await other.memory.clear(user_id=SAM["user_id"]) == 1
    assert kv.held == {}


async def test_a_turn_that_was_unseen_for_a_while_joins_the_session_with_its_trust(kv, connect):
    @tool(untrusted=True)
    async def browse() -> str:
        return "a page"

    one = on(connect(), "1", "3", "4")
    other = on(connect(), ToolCall("c", "browse"), "2", tools=[browse])
    await one.run("first", **SAM)
    kv.now, kv.lag = 200, 60
    await other.run("second", **SAM)
    kv.now += 2
    assert (await one.run("third", **SAM)).trust == "trusted"
    assert sent(one) == ["first", "1", "third"]
    kv.now += 60
    assert (await one.run("fourth", **SAM)).trust == "untrusted"
    assert sent(one) == ["first", "1", "second", "", "a page", "2", "third", "3", "fourth"]


async def test_a_turn_that_pauses_is_stored_once(kv, tmp_path):
    kv.lag, url = 60, "cloudflare-kv://acc/ns"
    pay, paid = bank(approval=True)
    async with Runtime(store=f"sqlite:///{tmp_path}/runs.db") as runtime:
        await runtime.start(agent := on(url, ToolCall("c", "pay", '{"cents":5}'), tools=[pay]))
        paused = await agent.run("pay", **SAM)
    async with Runtime(store=f"sqlite:///{tmp_path}/runs.db") as runtime:
        await runtime.start(agent := on(url, "done", tools=[pay]))
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).output == "done" and paid == [5]
        messages = await agent.sessions.messages("a chat", user_id=SAM["user_id"])
    assert [message.text for message in messages] == ["pay", "", "paid 5", "done"]


async def test_an_outage_fails_the_turn_and_spoils_nothing(kv, store):
    agent = on(store, "1", "2")
    await agent.run("first", **SAM)
    kv.script += [Refusal(503, "down").reply] * 4
    assert isinstance((await agent.run("lost", **SAM)).error, StoreError)
    assert (await agent.run("second", **SAM)).ok and sent(agent) == ["first", "1", "second"]


async def test_a_turn_takes_five_calls_or_six_when_the_user_has_facts(kv, store):
    agent = on(store, *"abcd")
    await agent.memory.update({"pet": "a cat"}, user_id="with")
    for user, calls in ("without", 5), ("with", 6):
        await agent.run("first", user_id=user, session_id="s")
        kv.calls.clear()
        await agent.run("second", user_id=user, session_id="s")
        assert len(kv.calls) == calls


def test_one_store_serves_calls_from_sync_code(kv):
    agent = on("cloudflare-kv://acc/ns", "1", "2")
    agent.run_sync("first", **SAM)
    assert agent.run_sync("second", **SAM).ok and sent(agent) == ["first", "1", "second"]
