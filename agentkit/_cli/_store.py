"""The `agentkit store` commands, which work on a store as a whole."""

import time
from contextlib import aclosing
from typing import Annotated, cast

import anyio
import typer

from agentkit import MemoryStore, Runtime, UsageError
from agentkit._cli._backends import missing_file
from agentkit._cli._restoring import restored
from agentkit._cli._store_copy import CopyableStore, StoreCopy, Totals
from agentkit._cli._terminal import counted, print_note, print_result

store = typer.Typer(help="Work on a store as a whole.", no_args_is_help=True)

store.command()(restored)

_SECONDS_BETWEEN_REPORTS = 2.0


@store.command()
def copy(
    source: Annotated[
        str, typer.Argument(metavar="FROM", help="The store to read, such as sqlite:///agents.db.")
    ],
    target: Annotated[
        str, typer.Argument(metavar="TO", help="An empty store, such as postgresql://host/shop.")
    ],
) -> None:
    """Copy everything in one store to another, and compare the two.

    Stop every process that uses FROM first. If the copy is interrupted, run the command again.
    """
    from_store, to_store = _open(source, "FROM"), _open(target, "TO")
    if source == target:
        raise UsageError("FROM and TO are the same store. Name an empty store as TO.")
    if (path := missing_file(from_store)) is not None:
        raise UsageError(f"There is no store at {path}. Check the path in FROM.")

    async def main() -> Totals:
        async with aclosing(from_store), aclosing(to_store):
            return await StoreCopy(from_store, to_store, _Progress().report).run()

    totals = anyio.run(main)
    print_result(
        f"The stores hold the same {counted(totals.values, 'value')} and "
        f"{counted(totals.logs, 'log')} with {counted(totals.items, 'item')}."
    )


def _open(url: str, argument: str) -> CopyableStore:
    # The runtime is never opened, because that would upgrade the source and mark the target.
    opened = Runtime().open_store(url)
    if isinstance(opened, MemoryStore):
        raise UsageError(
            f"{argument} is memory://, which ends with this command. Name a durable store."
        )
    if not (hasattr(opened, "log_keys") and hasattr(opened, "import_entries")):
        raise UsageError(
            f"{argument} is a {type(opened).__name__}, which cannot take part in a copy. "
            "A store needs the methods log_keys and import_entries for that."
        )
    return cast(CopyableStore, opened)


class _Progress:
    """Prints a line when a stage begins, and every few seconds while it lasts."""

    def __init__(self) -> None:
        self._stage = ""
        self._printed_at = 0.0

    def report(self, stage: str, done: int) -> None:
        if stage != self._stage:
            print_note(f"{stage}...")
        elif time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_REPORTS:
            print_note(f"{stage}: {done:,} so far")
        else:
            return
        self._stage, self._printed_at = stage, time.monotonic()
