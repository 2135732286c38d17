"""Many senders in one process that wait for room in the same mailbox or topic."""

import asyncio
from contextlib import aclosing

import anyio
import pytest
from redis.asyncio import Redis

from agentkit import BusError, Message
from agentkit_redis import RedisBus
from tests.redis.conftest import until


async def script_calls(raw):
    return (await raw.info("commandstats"))["cmdstat_evalsha"]["calls"]


@pytest.mark.parametrize(("opener", "sender"), [("mailbox", "send"), ("subscribe", "publish")])
async def test_only_one_waiting_sender_polls(redis_server, opener, sender):
    async def all_have_tried():
        return await script_calls(raw) > 300

    async with (
        aclosing(RedisBus(f"{redis_server.url}?patience=60&capacity=20")) as bus,
        Redis.from_url(redis_server.url) as raw,
        getattr(bus, opener)("jobs") as inbox,
        anyio.create_task_group() as tasks,
    ):
        for n in range(300):
            tasks.start_soon(getattr(bus, sender), "jobs", Message("inform", content=n))
        await until(all_have_tried)
        began, before = anyio.current_time(), await script_calls(raw)
        await anyio.sleep(0.3)
        calls = await script_calls(raw) - before
        # One sender makes at most 50 calls a second, and the heartbeat adds a few.
        assert calls < 10 + 50 * (anyio.current_time() - began)
        assert sorted([(await inbox.receive()).content for _ in range(300)]) == list(range(300))


async def test_waiting_senders_fail_together_in_an_outage(redis_server):
    """If each sender waited out the outage in its turn, these would take minutes."""

    async def all_have_tried():
        return await script_calls(raw) > 3000

    url = f"{redis_server.url}?patience=60&capacity=1&timeout=3"
    async with aclosing(RedisBus(url)) as bus, bus.mailbox("jobs"):
        await bus.send("jobs", Message("inform"))
        sends = [asyncio.create_task(bus.send("jobs", Message("inform"))) for _ in range(3000)]
        async with Redis.from_url(redis_server.url) as raw:
            await until(all_have_tried)
        redis_server.kill()
        done, waiting = await asyncio.wait(sends, timeout=60)
        assert not waiting
        assert {type(send.exception()) for send in done} == {BusError}
        redis_server.start()
