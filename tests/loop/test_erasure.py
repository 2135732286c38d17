"""`Runtime.erase` and `Runtime.prune` reach sessions and memory."""

import shutil
from pathlib import Path

import anyio
import pytest

from agentkit import MemoryStore, Runtime, tool
from agentkit.testing import FakeClock, FunctionModel
from agentkit_loop import LoopAgent
from tests.conversations.helpers import stored_text
from tests.loop.script import SAM, by_position, call, looping, started, stored
from tests.support import bank

OWNERS = [(None, "sam"), (None, "samuel"), ("acme", "sam"), ("acme", "kim"), ("acme2", "sam")]


@pytest.mark.parametrize("is_separate", [False, True])
@pytest.mark.parametrize(
    ("tenant", "user", "gone"), [(None, "sam", {0}), ("acme", "sam", {2}), ("acme", None, {2, 3})]
)
async def test_erasing_deletes_exactly_the_owners_data(runtime, is_separate, tenant, user, gone):
    other = MemoryStore()
    options = {"sessions": other, "memory": other} if is_separate else {}
    model = by_position(call("pay", cents=1), "done")
    agent = LoopAgent("helper", model=model, tools=[bank(approval=True)[0]], **options)
    await runtime.start(agent)
    for number, (tenant_id, user_id) in enumerate(OWNERS):
        ids, secret = {"tenant_id": tenant_id, "user_id": user_id}, f"secret-{number}"
        await agent.memory.update({"name": secret}, **ids)
        await agent.run(secret, session_id="done", approver=lambda item: True, **ids)
        assert (await agent.run(secret, session_id="paused", **ids)).status == "paused"
    await runtime.erase(tenant_id=tenant, user_id=user)
    left = await stored_text(runtime.store) + await stored_text(other)
    assert {number for number in range(5) if f"secret-{number}" not in left} == gone
    for number, (tenant_id, user_id) in enumerate(OWNERS):
        sessions = await agent.sessions.list(tenant_id=tenant_id, user_id=user_id)
        assert len(sessions) == (0 if number in gone else 2)


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_turn_that_is_running_during_the_erasure_leaves_nothing(elsewhere):
    began, may_end, store = anyio.Event(), anyio.Event(), MemoryStore()

    @tool
    async def wait() -> str:
        began.set()
        await may_end.wait()
        return "ok"

    async with Runtime(store=store) as runtime, Runtime(store=store) as other:
        handle = await runtime.submit(looping(call("wait"), "done", tools=[wait]), "secret", **SAM)
        await began.wait()
        await (other if elsewhere else runtime).erase(user_id="sam")
        may_end.set()
        assert not (await handle.result()).ok
    assert "secret" not in await stored_text(store)


async def test_erasing_covers_what_the_first_release_stored(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "crash" / "paused1.db", tmp_path / "agents.db")
    async with Runtime(store=f"sqlite:///{tmp_path}/agents.db") as runtime:
        prefixes = ("session/", "waiting-session/", "memory/", "memory-head/")
        keys = [entry.key for entry in await runtime.store.list("")]
        owned = [key for key in keys if key.startswith(prefixes) and key.split("/")[2] != "!"]
        assert owned
        for tenant, user in {tuple(key.split("/")[1:3]) for key in owned}:
            await runtime.erase(tenant_id=None if tenant == "!" else tenant, user_id=user)
        assert not set(owned) & {entry.key for entry in await runtime.store.list("")}


async def test_pruning_deletes_idle_sessions_that_have_no_open_run(store_url):
    def reply(request):
        return call("pay", cents=1) if request.messages[-1].text == "pay" else "ok"

    agent = LoopAgent("helper", model=FunctionModel(reply), tools=[bank(approval=True)[0]])
    with FakeClock() as clock:
        async with Runtime(store=store_url) as runtime:
            await runtime.start(agent)
            for session_id in ("idle", "open", "recent"):
                await agent.run("hi", user_id="sam", session_id=session_id)
            await agent.run("pay", user_id="sam", session_id="open")
            await runtime.cancel((await agent.run("pay", user_id="sam", session_id="cut")).run_id)
            await clock.advance(1000)
            await agent.run("hi", user_id="sam", session_id="recent")
            await runtime.prune(older_than=500)
            assert len(await agent.sessions.list(user_id="sam")) == 4
            await runtime.prune(older_than=500, sessions=True)
            assert {s.id for s in await agent.sessions.list(user_id="sam")} == {"open", "recent"}


async def test_erasing_and_pruning_read_beyond_the_first_page(runtime, monkeypatch):
    monkeypatch.setattr("agentkit._ports._store.PAGE_SIZE", 2)
    monkeypatch.setattr("agentkit_loop._erasure._RUNS_PER_PAGE", 2)

    def reply(request):
        return call("pay", cents=1) if request.messages[-1].text == "pay" else "ok"

    agent = LoopAgent("helper", model=FunctionModel(reply), tools=[bank(approval=True)[0]])
    await runtime.start(agent)
    for number in range(5):
        await agent.run("hi", user_id="sam", session_id=f"s{number}")
    await runtime.erase(user_id="sam")
    assert await agent.sessions.list(user_id="sam") == []

    await agent.run("hi", user_id="sam", session_id="s")
    await agent.run("pay", user_id="sam", session_id="s")
    for number in range(5):  # Their runs are newer, and their sessions have the same id.
        await agent.run("hi", user_id=f"user{number}", session_id="s")
    await runtime.prune(older_than=0, sessions=True)
    assert [entry.key.split("/")[2] for entry in await runtime.store.list("session/")] == ["sam"]


async def test_a_pruned_session_begins_afresh_and_memory_stays(runtime):
    agent = await started(runtime, "a1", "a2")
    await agent.memory.update({"name": "Sam"}, user_id="sam")
    await agent.run("q1", **SAM)
    await runtime.prune(older_than=0, sessions=True)
    await agent.run("q2", **SAM)
    assert await stored(agent) == ["q2", "a2"] and "Sam" in agent.model.requests[-1].system
