"""Leases stay with live owners whatever the clocks say, and go to waiters in order."""

from contextlib import AsyncExitStack

import anyio
import pytest

from agentkit import MemoryStore, Runtime
from tests.outages import Unsteady
from tests.skew import Leader, check_live_owner_is_left_alone, clock_off_by
from tests.support import agent, jumping_clock


@jumping_clock
@pytest.mark.parametrize(("owner", "rival"), [(0, 10), (0, -10), (-3600, 0), (3600, 0)])
async def test_a_live_owner_keeps_its_run_and_its_lead_on_a_store_without_a_clock(owner, rival):
    await check_live_owner_is_left_alone(MemoryStore(), owner_skew=owner, rival_skew=rival, lease=6)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("owner", "rival"), [(-60, 60), (60, -60)])
async def test_a_live_owner_keeps_its_run_and_its_lead_on_sqlite(tmp_path, owner, rival):
    url = f"sqlite:///{tmp_path}/agents.db?synchronous=normal"
    await check_live_owner_is_left_alone(url, owner_skew=owner, rival_skew=rival, lease=3)


@jumping_clock
@pytest.mark.parametrize("skew", [-3600, 3600])
async def test_a_dead_leader_is_replaced_within_two_leases_whatever_its_clock_said(skew):
    link = Unsteady(store := MemoryStore())
    with clock_off_by(skew):
        async with Runtime(store=link) as first:
            await first.start(Leader(lambda: None, name="leader"))
            with clock_off_by(0):
                async with Runtime(store=store) as second:
                    await second.start(standby := Leader(lambda: None, name="leader"))
                    await anyio.sleep(30)
                    assert standby.state == "standby"
                    link.down = True
                    await anyio.sleep(12)
                    assert standby.state == "running"


class Room:
    """Runtimes on one store, whose runs each hold the same lease for a second."""

    def __init__(self, stack):
        self.served, self.links, self._runtimes = [], {}, {}
        self._stack, self._store = stack, MemoryStore()

    async def open(self, *names):
        for name in names:
            self.links[name] = Unsteady(self._store)
            runtime = Runtime(store=self.links[name])
            self._runtimes[name] = await self._stack.enter_async_context(runtime)

    async def arrive(self, turn):
        """Begin a turn such as "b2" in the runtime "b", a little after the one before."""

        @agent()
        async def take_turn(ctx):
            async with ctx.lease("room"):
                self.served.append(turn)
                await anyio.sleep(1)

        handle = self._runtimes[turn[0]].submit(take_turn, "go")
        await anyio.sleep(0.1)
        return handle


@jumping_clock
@pytest.mark.parametrize("turns", ["a1 a2 b1 a3 a4", "a1 b1 b2 c1 a2 b3 c2", "a1 c1 b1 a2 c2 b2"])
async def test_a_lease_is_given_in_order_of_arrival_across_runtimes(turns):
    async with AsyncExitStack() as stack:
        await (room := Room(stack)).open(*"abc")
        for handle in [await room.arrive(turn) for turn in turns.split()]:
            assert (await handle.result()).ok
    assert room.served == turns.split()


@jumping_clock
@pytest.mark.parametrize("fate", ["is cancelled", "dies"])
async def test_a_waiter_that_is_gone_does_not_hold_up_or_reorder_the_others(fate):
    async with AsyncExitStack() as stack:
        await (room := Room(stack)).open(*"abcd")
        _, gone, *_, last = [await room.arrive(turn) for turn in ["a1", "b1", "c1", "d1", "a2"]]
        if fate == "dies":
            room.links["b"].down = True
        else:
            gone.cancel()
        with anyio.fail_after(7 if fate == "dies" else 4.5):
            await last.result()
    assert room.served == ["a1", "c1", "d1", "a2"]


@jumping_clock
async def test_waiters_keep_their_order_when_the_first_one_freezes():
    async with AsyncExitStack() as stack:
        await (room := Room(stack)).open(*"abcde")
        *_, last = [await room.arrive(turn) for turn in ["a1", "b1"]]
        room.links["b"].before("get", "lease/", lambda: anyio.sleep(30))
        for turn in ["c1", "d1", "e1"]:
            await anyio.sleep(0.03)
            await room.arrive(turn)
        await last.result()
    assert room.served == ["a1", "c1", "d1", "e1", "b1"]
