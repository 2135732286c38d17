"""Results and pending items, as a person or a program reads them."""

import sys
from collections.abc import Sequence
from typing import Any

import anyio

from agentkit import Pending, Result, Runtime
from agentkit._cli._terminal import FAILED, PAUSED, as_text, explain, note, say, say_json
from agentkit.plugin import to_data

EXIT_CODES = {"completed": 0, "failed": FAILED, "paused": PAUSED}


def result_data(result: Result[Any]) -> dict[str, Any]:
    return {
        "status": result.status,
        "output": to_data(result.output),
        "error": result.error and error_data(result.error),
        "agent": result.agent,
        "run_id": result.run_id,
        "session_id": result.session_id,
        "trace_id": result.trace_id,
        "usage": to_data(result.usage),
        "tools_used": result.tools_used,
        "duration": result.duration,
        "pending": to_data(result.pending),
    }


def error_data(error: Exception) -> dict[str, str]:
    return {"type": type(error).__name__, "message": str(error)}


def question(item: Pending) -> str:
    """The arguments are never shortened: what is approved must have been seen."""
    call = f"{item.tool or 'asks'} {as_text(item.arguments)}"
    if item.decision is not None and item.decision.arguments is not None:
        call += f", changed to {as_text(item.decision.arguments)}"
    return f"{item.agent}: {call} ({item.reason})"


def conclude(result: Result[Any], runtime: Runtime, *, as_json: bool) -> int:
    """Print how one run ended, and return the exit code."""
    if as_json:
        say_json(result_data(result))
    elif result.output is not None:
        say(as_text(to_data(result.output)))
    if result.error is not None:
        note(f"error: {explain(result.error)}")
    if result.status == "paused":
        for item in result.pending:
            note(f"paused: item {item.id}, {question(item)}")
        note(how_to_answer(runtime, f"`agentkit runs resume FILE.py {result.run_id}`"))
    return EXIT_CODES[result.status]


def how_to_answer(runtime: Runtime, then: str) -> str:
    if runtime.durable:
        return f"Answer with `agentkit runs approve|reject|resolve ITEM`, then {then}."
    return "A paused run cannot go on without a store. Add --store sqlite:///agents.db."


async def read_line(prompt: str) -> str | None:
    """None at the end of the input."""
    note(prompt, end="")
    line = await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
    if not (line and sys.stdin.isatty()):
        note("")
    return line.strip() if line else None


async def ask_person(runtime: Runtime, items: Sequence[Pending]) -> bool:
    """Put each item to the terminal. It returns False if nobody is there to answer."""
    for item in items:
        note(question(item))
        verb = "Run it again" if item.kind == "in_doubt" else "Approve"
        if (answer := await read_line(f"{verb}? [y/N] ")) is None:
            return False
        decide = runtime.approve if answer.lower() in ("y", "yes") else runtime.reject
        await decide(item.id, by="terminal")
    return True
