"""Keeps snapshot ids stable when a release changes what a model is told about a tool.

A tool's description and schema are hashed into its agent's snapshot id, under which procedures are
stored. So the hash always takes them in the form that release 0.1 derived from the function. That
form travels with the value, and so also reaches a tool that is built from another tool's
`description` and `parameters`, as a sandbox's wrapper is.
"""

from collections.abc import Mapping
from typing import Any


class _Description(str):
    hashed_as: str


class _Schema(dict[str, Any]):
    hashed_as: Mapping[str, Any]


def description_hashed_as(description: str, hashed_as: str) -> str:
    """Return `description`, marked so that `hashed_form` gives `hashed_as` for it."""
    if description == hashed_as:
        return description
    marked = _Description(description)
    marked.hashed_as = hashed_as
    return marked


def schema_hashed_as(schema: dict[str, Any], hashed_as: Mapping[str, Any]) -> dict[str, Any]:
    """Return `schema`, marked so that `hashed_form` gives `hashed_as` for it."""
    marked = _Schema(schema)
    marked.hashed_as = hashed_as
    return marked


def hashed_form(value: Any) -> Any:
    """Return what a snapshot id hashes for a tool's description or schema."""
    return value.hashed_as if isinstance(value, _Description | _Schema) else value
