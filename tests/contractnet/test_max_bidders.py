"""With `max_bidders`, each task is offered to only a few workers, who take turns."""

from collections import Counter

import anyio
import pytest

from agentkit import Capability, MemoryBus, Put, Runtime, Task, UnknownReceiver, UsageError
from agentkit_contractnet import Coordinator, NoWorker
from tests.contractnet.crew import all_results, worker
from tests.contractnet.test_topics import by_hand
from tests.support import jumping_clock


def noting(asked, name, price=1, **options):
    """A worker that notes each task that it is asked to bid for."""
    return worker(name, bid=lambda task: asked.append((task.prompt, name)) or price, **options)


@jumping_clock
async def test_only_that_many_are_asked_and_the_best_of_them_wins():
    asked, told = [], []
    crew = [
        noting(asked, f"w{n}", 100 - n, on_rejected=lambda _, why: told.append(why))
        for n in range(20)
    ]
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", max_bidders=3), *crew)
        winners = [(await pool.run(prompt)).agent for prompt in "ab"]
        await anyio.sleep(1)
        assert [each.claimed for each in crew] == [[]] * 20
    assert sorted(asked) == [("ab"[n // 3], f"w{n}") for n in range(6)]
    assert (winners, told) == (["w2", "w5"], ["outbid"] * 4)


@jumping_clock
@pytest.mark.parametrize("size", [16, 50])
async def test_workers_that_bid_the_same_get_even_shares(size):
    async with Runtime() as runtime:
        crew = [worker(f"w{n}", concurrency=4) for n in range(size)]
        await runtime.start(pool := Coordinator("pool", max_bidders=8), *crew)
        won = Counter(result.agent for result in await all_results(pool, ["go"] * size * 5))
    assert len(won) == size and 3 <= min(won.values()) <= max(won.values()) <= 7


@jumping_clock
async def test_nothing_is_published_to_all_the_workers():
    class Noting(MemoryBus):
        topics = set()

        async def publish(self, topic, message):
            self.topics.add(topic)
            await super().publish(topic, message)

    async with Runtime(bus=(bus := Noting())) as runtime:
        await runtime.start(pool := Coordinator("pool", max_bidders=2), *map(worker, "abcd"))
        bus.topics.clear()
        assert (await pool.run("go")).ok
    assert bus.topics == {"pool.claims"}


@jumping_clock
@pytest.mark.parametrize(("willing", "asked_in_all"), [(1, 3), (7, 9), (None, 20)])
async def test_more_are_asked_only_while_all_refuse(willing, asked_in_all):
    asked = []
    crew = [noting(asked, f"w{n}", 1 if n == willing else None) for n in range(20)]
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", max_bidders=3), *crew)
        result = await pool.run("go")
    assert (len(asked), len(set(asked)), result.duration) == (asked_in_all, asked_in_all, 0)
    assert result.agent == f"w{willing}" if willing else type(result.error) is NoWorker


@jumping_clock
async def test_only_capable_workers_with_room_are_asked():
    asked, weld = [], [Capability("weld")]
    crew = [noting(asked, f"w{n}", offers=weld if n % 5 == 4 else (), takes=9) for n in range(10)]
    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", max_bidders=2), *crew)
        runtime.submit(pool, Task("first", capability="weld"))
        await anyio.sleep(1)
        assert (await pool.run(Task("second", capability="weld"))).agent == "w9"
    assert sorted(asked) == [("first", "w4"), ("first", "w9"), ("second", "w9")]


@jumping_clock
async def test_tasks_wait_in_order_for_the_only_willing_worker_and_the_rest_are_asked_once():
    asked, done = [], []
    crew = [noting(asked, f"w{n}", None) for n in range(6)]
    async with Runtime() as runtime:
        pool = Coordinator("pool", max_bidders=2)
        await runtime.start(pool, *crew, worker("able", takes=10))
        for number in range(5):
            done.append(runtime.submit(pool, str(number)))
            await anyio.sleep(1)
        assert [(await each.result()).duration for each in done] == [10, 19, 28, 37, 46]
    assert max(Counter(asked).values()) == 1


@jumping_clock
async def test_silent_workers_delay_one_task_and_then_others_are_asked():
    async def never(task):
        await anyio.sleep_forever()

    async with Runtime() as runtime:
        pool = Coordinator("pool", max_bidders=2, bid_window=1)
        await runtime.start(pool, worker("a", bid=never), worker("b", bid=never), worker("van"))
        results = [await pool.run("go") for _ in range(3)]
    assert [(each.agent, each.duration) for each in results] == [("van", 4), ("van", 0), ("van", 0)]


@jumping_clock
async def test_a_silent_worker_does_not_hold_up_a_task_once_another_has_room():
    async def never(task):
        await anyio.sleep_forever()

    async with Runtime() as runtime:
        await runtime.start(pool := Coordinator("pool", max_bidders=2), worker("van", takes=5))
        runtime.submit(pool, "first")
        await anyio.sleep(1)
        await runtime.start(worker("hung", bid=never))
        result = await pool.run("second")
    assert result.agent == "van" and result.duration < 12


@jumping_clock
async def test_a_worker_that_died_unseen_is_dropped_at_once():
    async with Runtime() as runtime:
        card = {"concurrency": 1, "capabilities": []}
        await runtime.store.commit([Put("worker/pool/ghost", card)])
        await runtime.start(pool := Coordinator("pool", max_bidders=1), worker("van"))
        result = await pool.run("go")
        assert (result.agent, result.duration, pool.workers) == ("van", 0, ["van"])


@jumping_clock
async def test_a_worker_that_was_taken_for_lost_is_found_again():
    class Partitioned(MemoryBus):
        unreachable = None

        async def send(self, receiver, message):
            if receiver == self.unreachable:
                raise UnknownReceiver(receiver)
            await super().send(receiver, message)

    async with Runtime(bus=(bus := Partitioned())) as runtime:
        await runtime.start(pool := Coordinator("pool", max_bidders=2), worker("a"), worker("b", 9))
        bus.unreachable = "pool.a"
        assert ((await pool.run("go")).agent, pool.workers) == ("b", ["b"])
        bus.unreachable = None
        assert [(await pool.run("go")).agent for _ in range(2)][-1] == "a"


@jumping_clock
@pytest.mark.parametrize(("price", "winner", "reasons"), [(-1, "van", []), (9, "bob", ["outbid"])])
async def test_a_listed_hand_written_worker_is_asked_too(price, winner, reasons):
    async def report(it, key):
        await it.publish("pool.results", {key: "done"})

    asked, told = [], []
    van = noting(asked, "van", price, on_rejected=lambda _, why: told.append(why))
    async with Runtime() as runtime:
        pool = Coordinator("pool", max_bidders=1, workers=["bob", "van", "spare"])
        await runtime.start(pool, by_hand("bob", report), van, noting(asked, "spare"))
        assert (await pool.run("go")).agent == winner
        await anyio.sleep(1)
    assert (asked, told) == ([("go", "van")], reasons)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_it_works_between_runtimes_on_redis(redis_url):
    backends = {"store": redis_url, "bus": redis_url}
    async with Runtime(**backends) as near, Runtime(**backends) as far:
        await near.start(pool := Coordinator("pool", max_bidders=2, bid_window=30))
        await far.start(*map(worker, "abcdef"))
        results = await all_results(pool, map(str, range(18)))
    assert [result.unwrap()[3:] for result in results] == [*map(str, range(18))]
    assert {result.agent for result in results} == set("abcdef")


@pytest.mark.parametrize("limit", [0, -1, 2.5, "8", True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(UsageError, match=f"max_bidders must be .* but got {limit!r}"):
        Coordinator("pool", max_bidders=limit)
