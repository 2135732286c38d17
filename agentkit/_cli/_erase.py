"""The `agentkit erase` command."""

import sys
from typing import Annotated

import typer

from agentkit import UsageError
from agentkit._cli import _options as option
from agentkit._cli._opening import require_store, with_runtime
from agentkit._cli._program import new_runtime
from agentkit._cli._terminal import counted, print_note, print_result


def erase(
    tenant: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The tenant. Without --user, all of its users are erased."),
    ] = None,
    user: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The user. Without --tenant, a user who has no tenant."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
    store: option.Store = None,
) -> None:
    """Cancel the open runs of a user or a tenant, and delete all of their data from the store.

    This cannot be undone. If it is interrupted, run it again.
    """
    # An empty --user, as from an unset shell variable, must not widen this to the whole tenant.
    if "" in (tenant, user):
        raise UsageError("--tenant and --user must not be empty.")
    if tenant is None and user is None:
        raise UsageError("Say whose data to erase, with --tenant, --user or both.")
    owner = _describe_owner(tenant, user)
    require_store(new_runtime(store))
    if not yes and not _is_confirmed(owner):
        raise UsageError("Nothing was erased. Answer y to confirm, or add --yes.")
    count = with_runtime(store, lambda runtime: runtime.erase(tenant_id=tenant, user_id=user))
    print_result(f"Erased the data of {owner}, including {counted(count, 'run')}.")
    if tenant is None and not count:
        print_note("If this user belongs to a tenant, run the command again with --tenant.")


def _describe_owner(tenant: str | None, user: str | None) -> str:
    if user is None:
        return f"the tenant {tenant!r} and all of its users"
    return f"the user {user!r} " + (f"of the tenant {tenant!r}" if tenant else "who has no tenant")


def _is_confirmed(owner: str) -> bool:
    print_note(f"Permanently delete all data of {owner}? [y/N] ", end="")
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        print_note("")
    return answer.strip().lower() in ("y", "yes")
