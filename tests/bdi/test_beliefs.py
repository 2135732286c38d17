import random
import subprocess
import sys

import anyio
import pytest

from agentkit import Conflict, DataError, Runtime, UsageError
from agentkit_bdi import ABSENT, BDIAgent, Belief, MemoryBeliefs, StoreBeliefs


@pytest.fixture(params=["in memory", "on a store"])
async def beliefs(request, tmp_path):
    if request.param == "in memory":
        yield MemoryBeliefs({"colour": "red"})
        return
    async with Runtime(store=f"sqlite:///{tmp_path}/b.db?synchronous=normal") as runtime:
        yield StoreBeliefs(runtime.store, "shop", {"colour": "red"})


async def test_beliefs_are_set_read_and_removed(beliefs):
    await beliefs.set("size", {"eu": 42}, source="clerk")
    assert (beliefs.get("size"), beliefs["colour"]) == ({"eu": 42}, "red")
    assert (beliefs.belief("size").source, beliefs.belief("colour").source) == ("clerk", "initial")
    assert [await beliefs.remove("colour"), await beliefs.remove("colour")] == [True, False]
    assert beliefs.get("colour", "none") == "none"
    with pytest.raises(KeyError):
        beliefs["colour"]


async def test_a_value_that_is_read_is_a_copy(beliefs):
    await beliefs.set("list", given := [1])
    given.append(2)
    beliefs.get("list").append(3)
    assert beliefs.get("list") == [1]


async def test_compare_and_set_is_deep_and_tells_absent_from_none(beliefs):
    assert not await beliefs.compare_and_set("k", None, 1)
    assert await beliefs.compare_and_set("k", ABSENT, None)
    assert not await beliefs.compare_and_set("k", ABSENT, 1)
    assert await beliefs.compare_and_set("k", None, {"a": [1, {"b": True}]})
    assert not await beliefs.compare_and_set("k", {"a": [1, {"b": 1}]}, 0)
    assert await beliefs.compare_and_set("k", {"a": (1, {"b": True})}, ABSENT)
    assert "k" not in beliefs


async def test_queries_by_prefix_and_predicate(beliefs):
    for key, value in {"room.b": 31, "room.a": 20, "roof": 50}.items():
        await beliefs.set(key, value)
    assert list(beliefs.query("room.")) == ["room.a", "room.b"]
    await beliefs.set("room.c", 40)
    await beliefs.remove("room.b")
    assert beliefs.query("roo", where=lambda key, value: value > 30) == {"roof": 50, "room.c": 40}


async def test_listeners_hear_of_each_change_until_they_stop(beliefs):
    heard = []
    stop = beliefs.watch(lambda change: heard.append((change.kind, change.key)))
    await beliefs.set("n", 1)
    await beliefs.update("n", lambda n: n + 1)
    await beliefs.remove("n")
    await beliefs.remove("n")
    stop()
    await beliefs.set("n", 1)
    assert heard == [("added", "n"), ("updated", "n"), ("removed", "n")]


async def test_concurrent_updates_all_count(beliefs):
    async with anyio.create_task_group() as tasks:
        for _ in range(150):
            tasks.start_soon(lambda: beliefs.update("n", lambda n: n + 1, default=0))
    assert beliefs["n"] == 150


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [("", 1, UsageError), ("k", object(), DataError), ("k", "x" * 5_000_000, DataError)],
    ids=["no key", "not JSON", "too large"],
)
async def test_what_cannot_be_stored_is_refused(beliefs, key, value, error):
    with pytest.raises(error):
        await beliefs.set(key, value)
    assert beliefs.query() == {"colour": "red"}


async def test_update_gives_up_after_100_attempts():
    async with Runtime() as runtime:
        attempts = []

        class Contended:
            def __getattr__(self, name):
                return getattr(runtime.store, name)

            async def commit(self, writes):
                await rival.set("n", len(attempts))
                return await runtime.store.commit(writes)

        rival = StoreBeliefs(runtime.store, "shop")
        with pytest.raises(Conflict):
            await StoreBeliefs(Contended(), "shop").update("n", attempts.append)
    assert len(attempts) == 100


COUNTER = """
import sys, anyio
from agentkit import Runtime
from agentkit_bdi import StoreBeliefs

async def main():
    async with Runtime(store=sys.argv[1]) as runtime:
        beliefs = StoreBeliefs(runtime.store, "shop")
        for _ in range(100):
            await beliefs.update("n", lambda n: n + 1, default=0)

anyio.run(main)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_updates_are_atomic_across_processes(tmp_path):
    url = f"sqlite:///{tmp_path}/b.db?synchronous=normal"
    async with Runtime(store=url) as runtime:
        await (beliefs := StoreBeliefs(runtime.store, "shop")).refresh()
        children = [subprocess.Popen([sys.executable, "-c", COUNTER, url]) for _ in range(3)]
        assert [child.wait() for child in children] == [0, 0, 0]
        await beliefs.refresh()
    assert beliefs["n"] == 300


async def test_an_agents_beliefs_outlive_it_on_a_durable_store(tmp_path):
    fired = []

    def make():
        agent = BDIAgent("shop", beliefs={"open": False, "note": "x"})
        agent.rule(lambda beliefs: beliefs.get("open"))(lambda it: fired.append(1))

        @agent.plan("open")
        async def open_up(it):
            await it.beliefs.set("open", True)
            await it.beliefs.remove("note")

        return agent

    for task in ("open", None):
        async with Runtime(store=f"sqlite:///{tmp_path}/b.db") as runtime:
            await runtime.start(agent := make())
            if task:
                (await agent.run(task)).unwrap()
            await runtime.idle()
            assert agent.beliefs.query() == {"open": True}
    assert fired == [1]


async def test_beliefs_written_before_a_start_are_stored(tmp_path):
    for life in range(2):
        ops = BDIAgent("ops", beliefs={"gone": 1})
        if not life:
            await ops.beliefs.set("early", [1])
            await ops.beliefs.remove("gone")
        async with Runtime(store=f"sqlite:///{tmp_path}/a.db") as runtime:
            await runtime.start(ops)
            assert ops.beliefs.query() == {"early": [1]}


@pytest.mark.parametrize("initial", [0, 1500])
async def test_a_query_finds_its_keys_in_order_as_thousands_come_and_go(initial):
    dice = random.Random(initial)
    held = {f"{dice.randrange(10_000)}.{n}": n for n in range(initial)}
    beliefs = MemoryBeliefs(held)
    for _ in range(6):
        prefix = str(dice.randrange(1, 100))
        assert [*beliefs.query().items()] == sorted(held.items())
        assert [*beliefs.query(prefix)] == sorted(key for key in held if key.startswith(prefix))
        start = dice.choice([0, len(held) // 3])
        for key in sorted(held)[start : start + 1600]:
            del held[key]
            await beliefs.remove(key)
        for n in range(2500):
            held[key := f"{dice.randrange(10_000)}.{n}"] = n
            await beliefs.set(key, n)


async def test_what_a_plan_is_given_after_a_write_is_a_copy():
    shop = BDIAgent("shop", beliefs={"sizes": [41]})

    @shop.plan("restock")
    async def restock(it):
        change = await it.beliefs.revise("sizes", lambda old: Belief([*old.value, 42]))
        change.new.value.clear()

    (await shop.run("restock")).unwrap()
    assert shop.beliefs.get("sizes") == [41, 42]
