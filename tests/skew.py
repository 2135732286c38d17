"""Checks that a runtime on a machine with a wrong clock takes nothing from a live one."""

import time
from contextlib import contextmanager
from contextvars import ContextVar
from unittest.mock import patch

import anyio

from agentkit import FunctionAgent, Runtime, tool

_skew = ContextVar("skew", default=0)


@contextmanager
def clock_off_by(seconds):
    """Shift `time.time()` for this task, and for the tasks that it starts in the block."""
    token = _skew.set(seconds)
    try:
        with patch("time.time", lambda: time.time_ns() / 1e9 + _skew.get()):
            yield
    finally:
        _skew.reset(token)


class Leader(FunctionAgent):
    exclusive = True


async def check_live_owner_is_left_alone(store, *, owner_skew, rival_skew, lease):
    """A rival starts the same agents and recovers, while the owner is in a payment."""
    paying, finish, paid = anyio.Event(), anyio.Event(), []

    @tool
    async def pay() -> None:
        paid.append(1)
        paying.set()
        await finish.wait()

    async def work(ctx):
        await ctx.call_tool(pay)

    async def compete():
        with clock_off_by(rival_skew):
            async with (
                Runtime(store=store, lease=lease) as rival,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(rival.start, standby := Leader(work, name="leader"))
                await rival.start(FunctionAgent(work))
                assert await rival.recover() == []
                while standby.state not in ("standby", "running"):
                    await anyio.sleep(0.01)
                assert standby.state == "standby"

    with clock_off_by(owner_skew):
        async with Runtime(store=store, lease=lease) as owner:
            await owner.start(worker := FunctionAgent(work), leader := Leader(work, name="leader"))
            handle = owner.submit(worker, "go")
            await paying.wait()
            await compete()
            finish.set()
            assert ((await handle.result()).status, paid) == ("completed", [1])
            assert leader.state == "running"
