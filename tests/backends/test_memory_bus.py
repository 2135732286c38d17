"""Senders that wait for room in a full mailbox."""

import cProfile
import pstats
from contextlib import suppress

import anyio
import pytest

from agentkit import MailboxFull, MemoryBus, Message, UnknownReceiver
from tests.support import jumping_clock


def note(content):
    return Message("inform", content=content)


async def test_waiting_senders_are_served_in_order():
    bus, started = MemoryBus(capacity=3, patience=60), []

    async def send(n):
        started.append(n)
        await bus.send("jobs", note(n))

    async with bus.mailbox("jobs") as inbox, anyio.create_task_group() as tasks:
        for n in range(200):
            tasks.start_soon(send, n)
        assert [(await inbox.receive()).content for _ in range(200)] == started


async def test_the_work_grows_linearly_with_the_number_of_waiting_senders():
    async def function_calls(senders):
        bus = MemoryBus(capacity=1, patience=60)
        with cProfile.Profile() as profile:
            async with bus.mailbox("jobs") as inbox, anyio.create_task_group() as tasks:
                for n in range(senders):
                    tasks.start_soon(bus.send, "jobs", note(n))
                for _ in range(senders):
                    await inbox.receive()
                    await anyio.lowlevel.checkpoint()
        return pstats.Stats(profile).total_calls

    assert await function_calls(400) < 5 * await function_calls(100)


@pytest.mark.parametrize("cancelled", [1, 2])
async def test_a_cancelled_sender_delivers_nothing_and_holds_nobody_up(cancelled):
    bus, scopes = MemoryBus(capacity=1, patience=60), [anyio.CancelScope() for _ in range(4)]

    async def send(n):
        with scopes[n]:
            await bus.send("jobs", note(n))

    async with bus.mailbox("jobs") as inbox, anyio.create_task_group() as tasks:
        for n in range(4):
            tasks.start_soon(send, n)
            await anyio.wait_all_tasks_blocked()
        scopes[cancelled].cancel()
        received = [(await inbox.receive()).content for _ in range(3)]
    assert received == [n for n in range(4) if n != cancelled]
    assert scopes[cancelled].cancelled_caught


@jumping_clock
async def test_senders_wait_for_a_slow_reader_and_are_refused_together_once_it_stalls():
    bus, refused_at = MemoryBus(capacity=1, patience=2), []

    async def send():
        try:
            await bus.send("jobs", note(1))
        except MailboxFull:
            refused_at.append(anyio.current_time())

    async with bus.mailbox("jobs") as inbox, anyio.create_task_group() as tasks:
        for _ in range(50):
            tasks.start_soon(send)
        for _ in range(10):
            await anyio.sleep(1.5)
            await inbox.receive()
    assert refused_at == [15 + 2] * 39


async def test_waiting_senders_learn_at_once_that_the_mailbox_has_closed():
    bus, delivered = MemoryBus(capacity=1, patience=3600), []

    async def send():
        with suppress(UnknownReceiver):
            await bus.send("jobs", note(1))
            delivered.append(True)

    async with anyio.create_task_group() as tasks, bus.mailbox("jobs"):
        for _ in range(5):
            tasks.start_soon(send)
        await anyio.wait_all_tasks_blocked()
    assert len(delivered) == 1
