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
    """Start a real run in memory, which lasts as long as an `async with` block.

    The run cannot pause. So unless you pass an `approver`, a call that needs approval is rejected.

    Args:
        tools: The tools that the context can call by name.
        **options: The options of `BaseAgent.run`, such as `deps`, `user_id` and `budget`.

    Yields:
        The run's context.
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
