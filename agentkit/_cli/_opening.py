"""Opens the store for the commands that read or change it without running an agent."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from agentkit import Runtime, UsageError
from agentkit._cli._backends import missing_file
from agentkit._cli._program import new_runtime

T = TypeVar("T")


def with_runtime(store: str | None, action: Callable[[Runtime], Awaitable[T]]) -> T:
    """Open a runtime on an existing store, and return the result of `action`."""

    async def main() -> T:
        async with require_store(new_runtime(store)) as runtime:
            return await action(runtime)

    return anyio.run(main)


def require_store(runtime: Runtime) -> Runtime:
    """Return the runtime if its store exists, or raise `UsageError`.

    Otherwise a mistyped path would create an empty store, and nothing would seem to be pending.
    """
    if not runtime.durable:
        raise UsageError(
            "This command needs a store. "
            "Name the store with --store or AGENTKIT_STORE, such as sqlite:///agents.db."
        )
    if (path := missing_file(runtime.store)) is not None:
        raise UsageError(f"There is no store at {path}. Check the path in the store's URL.")
    return runtime
