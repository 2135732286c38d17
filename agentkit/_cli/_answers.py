"""The `agentkit runs` commands that list and answer pending items."""

import getpass
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Annotated

import typer

from agentkit import NotFound, Pending, PendingKind, Runtime, UsageError
from agentkit._cli import _options as option
from agentkit._cli._opening import with_runtime
from agentkit._cli._paging import print_page
from agentkit._cli._results import describe_decision, describe_pending
from agentkit._cli._terminal import (
    EXIT_USAGE,
    format_error,
    print_note,
    print_result,
)
from agentkit.plugin import to_data

Ids = Annotated[
    list[str],
    typer.Argument(
        metavar="ID...",
        help="Ids from `agentkit runs pending`. A run's id stands for all of its pending items.",
    ),
]
By = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Record this name as the one who decided. The default is your login."
    ),
]
Decide = Callable[[Runtime, str], Awaitable[Pending]]


def pending(
    run: Annotated[
        str | None, typer.Option(metavar="ID", help="List only the items of this run.")
    ] = None,
    kind: Annotated[
        PendingKind | None, typer.Option(help="List only the items of this kind.")
    ] = None,
    user: option.UserFilter = None,
    tenant: option.TenantFilter = None,
    limit: Annotated[
        int, typer.Option(min=0, metavar="N", help="List at most this many items. Use 0 for all.")
    ] = 0,
    after: Annotated[
        str | None, typer.Option(metavar="ITEM", help="Begin the page after this item.")
    ] = None,
    store: option.Store = None,
    as_json: option.Json = False,
) -> None:
    """List the approvals and questions that are waiting for a person, oldest first."""
    print_page(
        store,
        lambda runtime, count: runtime.pending(
            run_id=run, kind=kind, user_id=user, tenant_id=tenant, limit=count, after=after
        ),
        limit=limit,
        noun="items",
        header=("ITEM", "KIND", "RUN", "QUESTION"),
        row=lambda item: (item.id, item.kind, item.run_id, describe_pending(item)),
        data=to_data if as_json else None,
    )


def approve(
    ids: Ids,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Call the tool with these arguments instead.")
    ] = None,
    by: By = None,
    store: option.Store = None,
) -> None:
    """Approve pending calls or questions. A call whose outcome is unknown is made again."""
    changed = option.parse_json_object(arguments, "--arguments")
    if changed is not None and len(set(ids)) > 1:
        raise UsageError(f"--arguments is for one item, but got {len(ids)} ids.")

    def check_run(run_id: str, items: Sequence[Pending]) -> None:
        if changed is not None and len(items) > 1:
            raise UsageError(f"--arguments is for one item, but run {run_id!r} has {len(items)}.")
        if in_doubt := [item.id for item in items if item.kind == "in_doubt"]:
            raise UsageError(
                f"Run {run_id!r} has a call whose outcome is unknown, and approving it could "
                f"repeat its effect. Answer the item {in_doubt[0]} by its own id first."
            )

    def decide(runtime: Runtime, item_id: str) -> Awaitable[Pending]:
        return runtime.approve(item_id, by=_decided_by(by), arguments=changed)

    _answer_all(store, ids, decide, check_run)


def reject(
    ids: Ids,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Tell the agent why the call was rejected.")
    ] = None,
    by: By = None,
    store: option.Store = None,
) -> None:
    """Reject pending calls or questions. A rejected call is not made."""
    _answer_all(
        store, ids, lambda runtime, item: runtime.reject(item, by=_decided_by(by), reason=reason)
    )


def resolve(
    item: Annotated[
        str, typer.Argument(metavar="ITEM", help="An id from `agentkit runs pending`.")
    ],
    output: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="The output of the call, as JSON.")
    ],
    by: By = None,
    store: option.Store = None,
) -> None:
    """Record that a call with an unknown outcome did happen, and what it returned."""
    value = option.parse_json(output, "OUTPUT")
    answered = with_runtime(store, lambda runtime: runtime.resolve(item, value, by=_decided_by(by)))
    _print_answer(answered)
    _print_how_to_continue({answered.run_id})


def _answer_all(
    store: str | None,
    ids: Sequence[str],
    decide: Decide,
    check_run: Callable[[str, Sequence[Pending]], None] = lambda run_id, items: None,
) -> None:
    """Answer the items that the ids stand for. An error with one does not keep back the others."""
    answered: dict[str, Pending] = {}

    async def answer_item(runtime: Runtime, item_id: str) -> None:
        if item_id not in answered:
            answered[item_id] = await decide(runtime, item_id)
            _print_answer(answered[item_id])

    async def answer_item_or_run(runtime: Runtime, given: str) -> None:
        # An item comes first. Anybody who names a run could give it the id of another's item.
        with suppress(NotFound):
            return await answer_item(runtime, given)
        items = await runtime.pending(run_id=given)
        if not items and all(item.run_id != given for item in answered.values()):
            raise UsageError(f"There is no pending item {given!r}, and no such run has one.")
        check_run(given, items)
        for item in items:
            await answer_item(runtime, item.id)

    async def answer_each(runtime: Runtime) -> int:
        code = 0
        for given in dict.fromkeys(ids):
            try:
                await answer_item_or_run(runtime, given)
            except (NotFound, UsageError) as error:
                print_note(f"error: {format_error(error)}")
                code = EXIT_USAGE
        return code

    code = with_runtime(store, answer_each)
    if answered:
        _print_how_to_continue({item.run_id for item in answered.values()})
    raise typer.Exit(code)


def _print_answer(item: Pending) -> None:
    print_result(f"{item.id} {describe_decision(item)}: {describe_pending(item)}")


def _print_how_to_continue(run_ids: set[str]) -> None:
    which, run_id = ("the run", min(run_ids)) if len(run_ids) == 1 else ("each run", "RUN")
    print_note(
        f"To continue {which}, use `agentkit runs resume FILE.py {run_id}`. "
        "If `agentkit serve` is running, it does that by itself."
    )


def _decided_by(by: str | None) -> str | None:
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # In a container, the user may have no name.
        return None
