"""The `agentkit usage` command."""

from typing import Annotated

import typer

from agentkit._cli import _options as option
from agentkit._cli._opening import with_runtime
from agentkit._cli._terminal import print_json, print_note, print_table
from agentkit.plugin import to_data


def usage(
    tenant: option.TenantFilter = None,
    user: option.UserFilter = None,
    agent: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Count only the calls that this agent made itself."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Count only the calls of this model.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Count from this time: an age such as 30d, a date in UTC such as 2026-03-01, "
            "or a time with its offset, such as 2026-03-01T09:00+01:00.",
        ),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Count up to this time, which is not included."),
    ] = None,
    store: option.Store = None,
    as_json: option.Json = False,
) -> None:
    """Add up the tokens and money that runs have used, including open and pruned runs."""
    start, end = option.parse_moment(since, "--since"), option.parse_moment(until, "--until")
    total = with_runtime(
        store,
        lambda runtime: runtime.usage(
            tenant_id=tenant, user_id=user, agent=agent, model=model, since=start, until=end
        ),
    )
    if as_json:
        print_json(to_data(total) | {"total_tokens": total.total_tokens})
        return
    first, *rows = [
        ("input tokens", f"{total.input_tokens:,}"),
        ("  read from a cache", f"{total.cache_read_tokens:,}"),
        ("  written to a cache", f"{total.cache_write_tokens:,}"),
        ("output tokens", f"{total.output_tokens:,}"),
        ("  for reasoning", f"{total.reasoning_tokens:,}"),
        ("total tokens", f"{total.total_tokens:,}"),
        ("cost", f"${total.usd:,.6f}"),
    ]
    print_table(first, rows)
    if total.estimated:
        print_note("Some of these figures are estimates, because a provider did not report them.")
