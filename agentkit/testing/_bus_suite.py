"""The tests that every `Bus` must pass."""

import dataclasses
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from datetime import date
from typing import Any

import anyio

from agentkit import Bus, DataError, Inbox, MailboxFull, Message, UnknownReceiver, UsageError

_TIMEOUT = 30  # Only a failing test waits this many seconds.


class BusConformance:
    """Tests that check an implementation of `Bus`.

    Subclass this in a pytest module, and provide a fixture named `bus` that returns an unused bus.
    The tests are async, so mark the subclass for anyio's pytest plugin, or set `anyio_mode`.
    Two tests wait until the bus gives up on a stalled reader. A short patience makes them quick.
    """

    async def test_a_message_arrives_whole_and_addressed(self, bus: Bus) -> None:
        sent = Message(
            "request",
            sender="a",
            content={"list": [], "object": {}, "big": 2**53 + 1, "text": 'é "🙂" \n\0'},
            conversation_id="c",
            protocol="p",
            reply_to="r",
            trust="untrusted",
            traceparent=f"00-{'1' * 32}-{'2' * 16}-01",
            terms={"user_id": "u"},
        )
        async with bus.mailbox("b") as inbox, bus.subscribe("t") as news:
            await bus.send("b", sent)
            await bus.publish("t", sent)
            assert await _next(inbox) == dataclasses.replace(sent, receiver="b")
            assert await _next(news) == dataclasses.replace(sent, topic="t")

    async def test_content_arrives_as_a_copy_in_json_types(self, bus: Bus) -> None:
        content = [(1, 2), date(2020, 1, 2)]
        async with bus.mailbox("b") as inbox:
            await bus.send("b", _message(content))
            content.clear()
            assert await _contents(inbox, 1) == [[[1, 2], "2020-01-02"]]

    async def test_a_large_message_arrives(self, bus: Bus) -> None:
        async with bus.mailbox("b") as inbox, anyio.create_task_group() as tasks:
            tasks.start_soon(_send_later, bus, "b", "é" * 500_000)
            assert await _contents(inbox, 1) == ["é" * 500_000]

    async def test_content_that_is_not_json_or_is_too_large_is_refused(self, bus: Bus) -> None:
        async with bus.mailbox("b") as inbox:
            for content in object(), "x" * (17 * 1024 * 1024):
                assert await _raises(DataError, bus.send("b", _message(content)))
                assert await _raises(DataError, bus.publish("t", _message(content)))
            await _expect_nothing_more(bus, "b", inbox)

    async def test_messages_arrive_in_order_and_can_be_iterated(self, bus: Bus) -> None:
        async with bus.mailbox("b") as shared, bus.mailbox("c", transient=True) as own:
            for name, inbox in ("b", shared), ("c", own):
                for n in range(100):
                    await bus.send(name, _message(n))
                seen = []
                with anyio.fail_after(_TIMEOUT):
                    async for message in inbox:
                        seen.append(message.content)
                        if len(seen) == 100:
                            break
                assert seen == list(range(100))

    async def test_any_text_is_a_name_and_topics_are_not_mailboxes(self, bus: Bus) -> None:
        names = ["a", "A", "a.b", "a:b", "a b", "a*", "{a}", "é/🙂"]
        async with AsyncExitStack() as stack:
            inboxes = [await stack.enter_async_context(bus.mailbox(name)) for name in names]
            topics = [await stack.enter_async_context(bus.subscribe(name)) for name in names]
            for name in names:
                await bus.publish(name, _message(["topic", name]))
                await bus.send(name, _message(["mailbox", name]))
            for name, inbox, news in zip(names, inboxes, topics, strict=True):
                assert await _contents(inbox, 1) == [["mailbox", name]]
                assert await _contents(news, 1) == [["topic", name]]

    async def test_a_mailbox_that_is_not_open_is_unknown(self, bus: Bus) -> None:
        assert await _raises(UnknownReceiver, bus.send("b", _message(1)))
        for transient in False, True:
            async with bus.mailbox("b", transient=transient) as inbox:
                await _expect_nothing_more(bus, "b", inbox)
            assert await _raises(UnknownReceiver, bus.send("b", _message(1)))

    async def test_a_capacity_below_one_is_refused(self, bus: Bus) -> None:
        async def open_it() -> None:
            async with bus.mailbox("b", capacity=0):
                pass

        assert await _raises(UsageError, open_it())

    async def test_readers_of_one_name_share_its_messages(self, bus: Bus) -> None:
        async with bus.mailbox("b") as first, bus.mailbox("b") as second:
            for n in range(20):
                await bus.send("b", _message(n))
            seen = [await _contents(inbox, 5) for inbox in (first, second, first, second)]
            assert sorted(n for part in seen for n in part) == list(range(20))
            await _expect_nothing_more(bus, "b", first)

    async def test_unread_messages_wait_for_the_next_reader(self, bus: Bus) -> None:
        async with bus.mailbox("b") as inbox:
            for n in range(3):
                await bus.send("b", _message(n))
            assert await _contents(inbox, 1) == [0]
        async with bus.mailbox("b") as inbox:
            assert await _contents(inbox, 2) == [1, 2]

    async def test_a_transient_mailbox_leaves_nothing_behind(self, bus: Bus) -> None:
        async with bus.mailbox("b", transient=True):
            await bus.send("b", _message(1))
        async with bus.mailbox("b", transient=True) as inbox:
            await _expect_nothing_more(bus, "b", inbox)

    async def test_a_reader_that_leaves_hands_the_rest_to_another(self, bus: Bus) -> None:
        async with bus.mailbox("b") as staying:
            async with bus.mailbox("b") as leaving:
                for n in range(10):
                    await bus.send("b", _message(n))
                assert await _contents(leaving, 2) == [0, 1]
            assert await _contents(staying, 8) == list(range(2, 10))

    async def test_an_unread_request_fails_when_its_mailbox_closes(self, bus: Bus) -> None:
        async with bus.mailbox("asker", transient=True) as replies:
            async with bus.mailbox("b"):
                await bus.send("b", Message("request", reply_to="asker", conversation_id="c"))
                await bus.send("b", _message("kept"))
            reply = await _next(replies)
            assert (reply.performative, reply.sender, reply.conversation_id) == (
                "failure",
                "b",
                "c",
            )
        async with bus.mailbox("b") as inbox:
            assert await _contents(inbox, 1) == ["kept"]

    async def test_a_cancelled_wait_loses_nothing(self, bus: Bus) -> None:
        async def send_all(name: str) -> None:
            for n in range(60):
                await bus.send(name, _message(n))
                await anyio.sleep(n % 3 / 1000)

        for name, transient in ("b", False), ("c", True):
            seen: list[int] = []
            async with (
                bus.mailbox(name, transient=transient) as inbox,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(send_all, name)
                patience = 0.0
                with anyio.fail_after(_TIMEOUT):
                    while len(seen) < 60:
                        with anyio.move_on_after(patience) as wait:
                            seen.append((await inbox.receive()).content)
                        patience = patience * 2 + 0.0001 if wait.cancelled_caught else 0.0
            assert seen == list(range(60))

    async def test_a_reader_that_stopped_waiting_holds_nothing_up(self, bus: Bus) -> None:
        async with bus.mailbox("b") as first, bus.mailbox("b") as second:
            with anyio.move_on_after(0.05):
                await first.receive()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_send_later, bus, "b", 1)
                assert await _contents(second, 1) == [1]

    async def test_a_stalled_mailbox_refuses_what_does_not_fit(self, bus: Bus) -> None:
        async with bus.mailbox("b", capacity=8) as inbox:
            refused = [await _raises(MailboxFull, bus.send("b", _message(n))) for n in range(20)]
            assert refused == [False] * 8 + [True] * 12
            assert await _contents(inbox, 8) == list(range(8))
            await _expect_nothing_more(bus, "b", inbox)

    async def test_a_sender_waits_for_a_reader_that_keeps_reading(self, bus: Bus) -> None:
        async def send_all() -> None:
            for n in range(12):
                await bus.send("b", _message(n))
                await bus.publish("t", _message(n))

        async with (
            bus.mailbox("b", capacity=2) as inbox,
            bus.subscribe("t", capacity=1) as news,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(send_all)
            for n in range(12):
                await anyio.sleep(0.005)
                assert await _contents(inbox, 1) == await _contents(news, 1) == [n]

    async def test_many_senders_can_wait_for_room_at_once(self, bus: Bus) -> None:
        async with (
            bus.mailbox("b", capacity=4) as inbox,
            bus.subscribe("t", capacity=4) as news,
            anyio.create_task_group() as tasks,
        ):
            for n in range(60):
                tasks.start_soon(bus.send, "b", _message(n))
                tasks.start_soon(bus.publish, "t", _message(n))
            seen = [await _contents(inbox, 1) + await _contents(news, 1) for _ in range(60)]
        for contents in zip(*seen, strict=True):
            assert sorted(contents) == list(range(60))

    async def test_every_current_subscriber_gets_every_message(self, bus: Bus) -> None:
        await bus.publish("t", _message("to nobody"))
        async with bus.subscribe("t") as early:
            await bus.publish("t", _message(0))
            async with bus.subscribe("t", capacity=2) as late:
                await bus.publish("t", _message(1))
                assert await _contents(late, 1) == [1]
            for n in range(2, 8):
                await bus.publish("t", _message(n))
            assert await _contents(early, 8) == list(range(8))

    async def test_a_stalled_subscriber_is_reported_and_starves_no_other(self, bus: Bus) -> None:
        async with bus.subscribe("t", capacity=2) as stalled, bus.subscribe("t") as other:
            refused = [await _raises(MailboxFull, bus.publish("t", _message(n))) for n in range(5)]
            assert refused == [False, False, True, True, True]
            assert await _contents(other, 5) == list(range(5))
            assert await _contents(stalled, 2) == [0, 1]

    async def test_hundreds_of_readers_can_wait_at_once(self, bus: Bus) -> None:
        seen = {}

        async def read(n: int, *, task_status: Any) -> None:
            async with bus.mailbox(f"b{n}") as inbox, bus.subscribe("t") as news:
                task_status.started()
                seen[n] = await _contents(inbox, 1) + await _contents(news, 1)

        async with anyio.create_task_group() as tasks:
            for n in range(300):
                await tasks.start(read, n)
            for n in range(300):
                await bus.send(f"b{n}", _message(n))
            await bus.publish("t", _message("all"))
        assert seen == {n: [n, "all"] for n in range(300)}

    async def test_an_error_in_the_block_comes_out_as_it_is(self, bus: Bus) -> None:
        async def fail() -> None:
            async with bus.mailbox("b"), bus.subscribe("t"):
                raise KeyError("mine")

        assert await _raises(KeyError, fail())
        assert await _raises(UnknownReceiver, bus.send("b", _message(1)))


def _message(content: object) -> Message:
    return Message("inform", content=content)


async def _send_later(bus: Bus, name: str, content: object) -> None:
    """Send once the reader is most likely waiting. The test also passes if it is not."""
    await anyio.sleep(0.05)
    await bus.send(name, _message(content))


async def _next(inbox: Inbox) -> Message:
    with anyio.fail_after(_TIMEOUT):
        return await inbox.receive()


async def _contents(inbox: Inbox, count: int) -> list[Any]:
    return [(await _next(inbox)).content for _ in range(count)]


async def _expect_nothing_more(bus: Bus, name: str, inbox: Inbox) -> None:
    await bus.send(name, _message("last"))
    found = await _contents(inbox, 1)
    assert found == ["last"], f"{name!r} still held {found[0]!r}"


async def _raises(kind: type[Exception], call: Awaitable[object]) -> bool:
    try:
        with anyio.fail_after(_TIMEOUT):
            await call
    except kind:
        return True
    return False
