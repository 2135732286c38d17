"""A context for calling tools and `handle` methods directly."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, Unpack

import anyio

from agentkit import Context, FunctionAgent, RunOptions, Runtime
from agentkit.plugin import Signal, ToolLike


@asynccontextmanager
async def open_context(
    *, tools: Iterable[ToolLike] = (), **options: Unpack[RunOptions]
) -> AsyncIterator[Context[Any]]:
    """The context of a real run in memory, which lasts as long as the block.

    It cannot pause, so without an `approver` whatever needs approval is rejected.
    """
    contexts: list[Context[Any]] = []
    opened = Signal()

    async def test(ctx: Context[Any]) -> None:
        contexts.append(ctx)
        opened.notify()
        await anyio.sleep_forever()

    options.setdefault("approver", lambda item: False)
    async with Runtime() as runtime:
        runtime.submit(FunctionAgent(test, tools=tools, timeout=None), "test", **options)
        await opened.wait()
        with contexts[0] as ctx:
            yield ctx
