"""A program with no event loop. Its ignore comment marks a call that mypy must refuse."""

from typing import TYPE_CHECKING, assert_type

from agentkit import Event, FunctionAgent, Pending, Runtime

echo = FunctionAgent(lambda prompt: prompt, name="echo")

with Runtime() as runtime:
    assert assert_type(runtime.call_sync(runtime.pending, run_id="r"), list[Pending]) == []
    assert assert_type(runtime.call_sync(len, "abc"), int) == 3
    assert assert_type(list(echo.stream_sync("hello")), list[Event])
    if TYPE_CHECKING:
        runtime.call_sync(runtime.approve, "id", bye="sam")  # type: ignore[call-arg]
