"""Turns the methods of one object into the same methods of its copy."""

from functools import partial
from types import MethodType
from typing import Any

from agentkit._tools._tool import Tool, copy_with_function, function_of


def rebound(value: Any, original: object, clone: object) -> Any:
    """Bind a method, a partial or a tool of `original` to `clone`. Return all else unchanged."""
    if isinstance(value, MethodType) and value.__self__ is original:
        return MethodType(value.__func__, clone)
    if isinstance(value, Tool):
        return rebound_tool(value, original, clone)
    if type(value) is not partial:
        return value
    old = [value.func, *value.args, *value.keywords.values()]
    new: list[Any] = [clone if part is original else rebound(part, original, clone) for part in old]
    if all(before is after for before, after in zip(old, new, strict=True)):
        return value
    first_keyword = 1 + len(value.args)
    keywords = dict(zip(value.keywords, new[first_keyword:], strict=True))
    other = partial(new[0], *new[1:first_keyword], **keywords)
    vars(other).update(vars(value))
    return other


def rebound_tool(tool: Tool, original: object, clone: object) -> Tool:
    """Return `tool`, or a copy of it if its function or its approval rule belongs to `original`."""
    function = function_of(tool)
    handler = rebound(function.handler, original, clone)
    approval = rebound(tool.approval, original, clone)
    if handler is function.handler and approval is tool.approval:
        return tool
    other = copy_with_function(tool, function.with_handler(handler))
    other.approval = approval
    return other
