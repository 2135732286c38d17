"""`Runtime.erase` and `Runtime.prune` reach all that an orchestrator stores."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from agentkit import FunctionAgent, Runtime, StoreError
from agentkit.plugin import digest, key_parts
from agentkit.testing import FakeClock
from agentkit_blackboard import Board, Contract, Orchestrator
from tests.blackboard.desk import OFF_TOPIC, Shop, billing, desk_of, shipping

NAMESPACES = ["board", "notes", "episodes", "corrections", "audit", "procedures", "cases"]
SHARED = ["shared-procedures", "shared-cases"]
SAM, KIM = {"tenant_id": "acme", "user_id": "sam"}, {"tenant_id": "acme", "user_id": "sam/2"}
ELSEWHERE = [{"tenant_id": "acme0", "user_id": "sam"}, {"user_id": "sam"}, {}]
DAY = timedelta(days=1)


async def stored(runtime):
    """Return the orchestrators' values by key."""
    entries = [e for name in NAMESPACES + SHARED for e in await runtime.store.list(name + "/")]
    return {entry.key: entry.value for entry in entries}


async def start_desks(runtime):
    options = {"contracts": Contract(), "signing_keys": "k" * 16, "embedder": "lexical"}
    desks = [
        Orchestrator(name, agents=[Shop().agent], procedures=True, procedure_scope=scope, **options)
        for name, scope in [("desk", "user"), ("desk-2", "tenant")]
    ]
    for desk in desks:
        await runtime.start(desk)
    return desks


async def use(desks, ids):
    for desk in desks:
        assert (await desk.run("refund order A7", session_id="s", **ids)).ok
        await desk.experience(**ids).note("The back door is open")
        await desk.correct("billing", OFF_TOPIC, **ids)


async def test_erasing_a_user_deletes_their_data_and_nobody_elses(runtime):
    desks = await start_desks(runtime)
    for ids in (KIM, *ELSEWHERE):
        await use(desks, ids)
    others = await stored(runtime)
    await use(desks, SAM)
    added = await stored(runtime)
    assert {key_parts(key)[0] for key in added.keys() - others.keys()} == set(NAMESPACES)

    await runtime.erase(**SAM)
    left = await stored(runtime)
    shared = {key for key in left if key.startswith("shared-") and "/acme/" in key}
    assert {k: v for k, v in left.items() if k not in shared} == {
        k: v for k, v in others.items() if k not in shared
    }
    assert digest("sam") in json.dumps([added[key] for key in shared])
    assert digest("sam") not in json.dumps([left[key] for key in shared])
    assert await runtime.store.read("board/desk/acme/sam/s") == []
    await use(desks, KIM)


async def test_erasing_a_tenant_deletes_its_users_and_what_they_share(runtime):
    desks = await start_desks(runtime)
    for ids in ELSEWHERE:
        await use(desks, ids)
    others = await stored(runtime)
    for ids in (SAM, KIM, {"tenant_id": "acme"}):
        await use(desks, ids)
    await runtime.erase(tenant_id="acme")
    assert await stored(runtime) == others


async def test_an_erasure_that_is_interrupted_at_any_commit_can_be_run_again(monkeypatch):
    async with Runtime() as runtime:
        await use(await start_desks(runtime), SAM)
        commit, attempts = runtime.store.commit, 0

        while await stored(runtime):
            attempts += 1
            allowed = iter(range(attempts))

            async def failing(writes, allowed=allowed):
                if next(allowed, None) is None:
                    raise StoreError("The store is down.")
                return await commit(writes)

            with monkeypatch.context() as patch:
                patch.setattr(runtime.store, "commit", failing)
                try:
                    await runtime.erase(tenant_id="acme")
                except StoreError:
                    continue
            assert await stored(runtime) == {}
        assert attempts > 3


async def test_another_process_searches_only_what_was_stored_after_the_erasure(tmp_path):
    url = f"sqlite:///{tmp_path}/agents.db"
    async with Runtime(store=url) as serving, Runtime(store=url) as erasing:
        await serving.start(desk := desk_of(billing()))
        experience = desk.experience(**SAM)
        await experience.note("The back door is open", "The dog bites")
        assert len(await experience.notes("door dog")) == 2
        await erasing.erase(**SAM)
        await experience.note("Ring twice")
        assert await experience.notes("door dog") == []
        assert [note.text for note in await experience.notes("ring")] == ["Ring twice"]


async def test_pruning_deletes_idle_boards_and_keeps_memory(runtime):
    await runtime.start(desk := desk_of(billing(), shipping()))
    with FakeClock() as clock:
        for session in ("idle", "busy"):
            await desk.run("refund my order", session_id=session, **SAM)
        await clock.advance(2 * DAY)
        await desk.run("yes", session_id="busy", **SAM)
        before = await stored(runtime)
        await runtime.prune(older_than=DAY)
        assert await stored(runtime) == before
        await runtime.prune(older_than=DAY, sessions=True)
    assert await stored(runtime) == {k: v for k, v in before.items() if "/idle" not in k}
    assert await desk.board("idle", **SAM).read() == []
    assert len(await desk.board("busy", **SAM).read()) == 4
    assert (await desk.run("where is my parcel", session_id="idle", **SAM)).ok


@pytest.mark.parametrize("is_delegate", [False, True])
async def test_pruning_keeps_the_board_of_an_open_run(runtime, is_delegate):
    async def wait(ctx):
        await ctx.wait_for_signal("go")
        return len(await Board(ctx).read())

    async def front(task, ctx):
        return await ctx.delegate(desk, task, session_id="open")

    desk = desk_of(billing(wait), shipping())
    await runtime.start(desk)
    await runtime.start(agent := FunctionAgent(front))
    with FakeClock() as clock:
        await desk.run("where is my parcel", session_id="idle", **SAM)
        entry, session = (agent, "outer") if is_delegate else (desk, "open")
        paused = await entry.run("refund my order", session_id=session, **SAM)
        await clock.advance(2 * DAY)
        await runtime.prune(older_than=DAY, sessions=True)
        assert await desk.board("idle", **SAM).read() == []
        await runtime.signal(paused.run_id, "go")
        assert (await runtime.wait(paused.run_id)).output == 1


async def test_pruning_deletes_the_boards_that_release_0_1_stored(tmp_path):
    shutil.copy(Path(__file__).parent.parent / "crash" / "paused1.db", tmp_path / "agents.db")
    async with Runtime(store=f"sqlite:///{tmp_path}/agents.db") as runtime:
        with FakeClock() as clock:
            await clock.advance(36500 * DAY)
            await runtime.prune(older_than=DAY, sessions=True)
            assert await runtime.store.list("board/")
            for run in await runtime.runs(status="paused", roots_only=True):
                await runtime.cancel(run.run_id)
            await runtime.prune(older_than=DAY, sessions=True)
        assert await runtime.store.list("board/") == []
