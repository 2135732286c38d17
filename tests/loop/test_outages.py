"""A turn whose store fails, or whose run is gone."""

import anyio
import pytest

from agentkit import ChatMessage, MemoryStore, ModelResponse, Runtime, RunTimeout, StoreError, tool
from agentkit.testing import FunctionModel
from agentkit_loop import LoopAgent, Skill, load_skills
from tests.loop.script import SAM, batch, by_position, call, looping, results, sent, started, stored
from tests.outages import Unsteady, at_each_store_call, see_through
from tests.support import bank, jumping_clock


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
@pytest.mark.parametrize("apart", [False, True], ids=["one store", "sessions apart"])
async def test_whichever_store_call_fails_the_turn_is_stored_once(apart, landing):
    def reply(request):
        paid = request.messages[-1].role == "tool"
        return ModelResponse("done") if paid else batch(call("pay", cents=5))

    async def story(store):
        pay, paid = bank(approval=True)
        sessions = store if apart else None
        helper = LoopAgent("helper", model=FunctionModel(reply), tools=[pay], sessions=sessions)
        async with Runtime(store=MemoryStore() if apart else store) as runtime:
            await runtime.start(helper)
            await helper.run("hi", model=FunctionModel(lambda _: "hello"), **SAM)
            store.armed = True
            result = await see_through(runtime, lambda: helper.run("go", run_id="r", **SAM), paid)
            store.armed = False
            assert (result.error, result.output, paid) == (None, "done", [5])
            assert await stored(helper) == ["hi", "hello", "go", "", "paid 5", "done"]

    await at_each_store_call(story, landing=landing)


@jumping_clock
async def test_an_interrupted_turn_that_cannot_be_stored_keeps_its_error_and_frees_its_session():
    store = Unsteady(MemoryStore())

    async def hang():
        store.down = True
        await anyio.sleep_forever()

    helper = looping(call("hang"), "hello", tools=[hang], sessions=store)
    assert type((await helper.run("first", timeout=5, **SAM)).error) is RunTimeout
    store.down = False
    assert (await helper.run("second", **SAM)).output == "hello"
    assert await stored(helper) == ["second", "hello"]


@jumping_clock
async def test_a_turn_that_times_out_while_it_is_being_stored_is_stored_once():
    store = Unsteady(MemoryStore())
    store.before("commit", "", anyio.sleep_forever)
    helper = looping("hello", sessions=store)
    assert type((await helper.run("hi", timeout=5, **SAM)).error) is RunTimeout
    assert await stored(helper) == ["hi", "hello"]


async def test_a_paused_turn_whose_run_was_cancelled_and_pruned_frees_its_session():
    pay, paid = bank(approval=True)
    async with Runtime(store=(store := MemoryStore())) as runtime:
        await (await started(runtime, call("pay", cents=5), tools=[pay])).run(
            "pay", run_id="r", **SAM
        )
    async with Runtime(store=store) as runtime:
        await runtime.cancel("r")
        assert await runtime.prune(older_than=-1) == 1
        helper = await started(runtime, "hello")
        assert ((await helper.run("hi", **SAM)).output, paid) == ("hello", [])
        assert sent(helper)[0] == "pay"


async def test_a_history_with_an_unanswered_call_in_its_middle_is_made_sendable():
    history = [
        ChatMessage("user", "pay"),
        ChatMessage("assistant", "", tool_calls=[call("pay", cents=5)]),
        ChatMessage("user", "never mind"),
        ChatMessage("assistant", "fine"),
    ]
    await (helper := looping("hello")).run("hi", history=history)
    assert sent(helper)[3:] == ["never mind", "fine", "hi"]
    assert "unknown" in results(helper)[0].text


async def test_a_skill_file_that_cannot_be_read_is_a_result_that_says_why(tmp_path):
    (folder := tmp_path / "brand").mkdir()
    (folder / "SKILL.md").write_text("---\nname: brand\ndescription: Our look\n---\nBe blue.")
    (folder / "logo.png").write_bytes(b"\x89PNG\xff")
    reads = [call("read_skill_file", skill=name, path="logo.png") for name in ("brand", "bare")]
    skills = [*load_skills(tmp_path), Skill("bare", "Has no folder")]
    helper = looping(batch(*reads), "sorry", skills=skills)
    assert (await helper.run("show the logo")).output == "sorry"
    binary, bare = results(helper)
    assert "not UTF-8" in binary.text and "has no files" in bare.text


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
@pytest.mark.parametrize("apart", [False, True], ids=["one store", "memory apart"])
async def test_whichever_store_call_fails_no_memory_tool_is_said_to_have_failed(apart, landing):
    async def story(store):
        replies = call("remember", key="pet", value="a cat"), call("recall", query="cat")
        model = by_position(*replies, call("forget", key="pin"), "done")
        async with Runtime(store=MemoryStore() if apart else store) as runtime:
            await runtime.start(helper := LoopAgent("helper", model=model, memory=store))
            await helper.memory.update({"pin": "1234"}, user_id="sam")
            store.armed = True
            result = await see_through(runtime, lambda: helper.run("go", run_id="r", **SAM), [])
            store.armed = False
            assert (result.error, result.output) == (None, "done")
            recalled = '[{"key":"pet","value":"a cat"}]'
            assert (await stored(helper))[2::2] == ["Remembered.", recalled, "Forgotten."]
            assert [fact.key for fact in await helper.memory.list(user_id="sam")] == ["pet"]

    await at_each_store_call(story, landing=landing)


@jumping_clock
@pytest.mark.parametrize("landing", [False, True], ids=["refused", "reply lost"])
async def test_whichever_store_call_fails_a_tool_that_uses_sessions_and_memory_goes_on(landing):
    async def story(store):
        @tool(idempotent=True)
        async def tidy() -> str:
            await helper.sessions.list(user_id="eve")
            await helper.sessions.messages("old", user_id="eve")
            await helper.sessions.delete("old", user_id="eve")
            await helper.memory.update({"pet": "a cat", "pin": "1234"}, user_id="eve")
            await helper.memory.delete("pin", user_id="eve")
            [fact] = await helper.memory.list(user_id="eve")
            await helper.memory.clear(user_id="eve")
            return fact.value

        helper = LoopAgent("helper", model=by_position(call("tidy"), "done"), tools=[tidy])
        async with Runtime(store=store) as runtime:
            await runtime.start(helper)
            store.armed = True
            result = await see_through(runtime, lambda: helper.run("go", run_id="r", **SAM), [])
            store.armed = False
            assert (result.error, await stored(helper)) == (None, ["go", "", "a cat", "done"])

    await at_each_store_call(story, landing=landing)


async def test_outside_a_run_a_store_error_reaches_the_caller():
    store = Unsteady(MemoryStore())
    store.down = True
    with pytest.raises(StoreError):
        await looping(memory=store).memory.list(user_id="sam")


@jumping_clock
async def test_a_new_session_whose_facts_cannot_be_read_stays_open_and_then_gets_them():
    memory = Unsteady(MemoryStore())
    helper = looping(call("remember", key="drink", value="tea"), "noted", "hello", memory=memory)
    await helper.run("I like tea.", user_id="sam")
    memory.down = True
    assert type((await helper.run("hi", run_id="r", user_id="sam")).error) is StoreError
    memory.down = False
    assert (await helper.run("hi", run_id="r", user_id="sam")).output == "hello"
    assert "drink" in helper.model.requests[-1].system
