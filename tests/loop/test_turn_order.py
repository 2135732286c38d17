"""Turns on one session are served in order, whichever runtime they come to."""

import anyio

from agentkit import MemoryStore, Runtime
from agentkit.testing import FunctionModel
from agentkit_loop import LoopAgent
from tests.support import jumping_clock


@jumping_clock
async def test_a_busy_runtime_does_not_starve_a_turn_from_another():
    store, heard = MemoryStore(), []

    async def reply(request):
        heard.append(request.messages[-1].text)
        await anyio.sleep(1)
        return "ok"

    async def chatter():
        for _ in range(5):
            await busy.run("chatter", session_id="room")

    busy, quiet = (LoopAgent("chat", model=FunctionModel(reply)) for _ in range(2))
    async with Runtime(store=store) as first, Runtime(store=store) as second:
        await first.start(busy)
        await second.start(quiet)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chatter)
            tasks.start_soon(chatter)
            await anyio.sleep(0.5)
            assert (await quiet.run("me too", session_id="room")).ok
    assert (heard.index("me too"), len(heard)) == (2, 11)
