"""Names of tools that release 0.1 spelled differently.

Stored runs, snapshot ids and policies may hold the old name, so it keeps working. It travels with
the new name, and so also reaches a tool that is built from another tool's `name`.
"""


class _ChangedName(str):
    former: str


def with_former_name(name: str, former: str) -> str:
    """Return `name`, marked so that `former_name` gives `former` for it."""
    marked = _ChangedName(name)
    marked.former = former
    return marked


def former_name(name: str) -> str:
    """Return the name that release 0.1 gave the same tool, which is usually `name` itself."""
    return name.former if isinstance(name, _ChangedName) else name
