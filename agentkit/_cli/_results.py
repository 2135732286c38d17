"""Shows results and pending items, as text for people or as JSON for programs."""

import sys
from collections.abc import Sequence, Set
from typing import Any

import anyio

from agentkit import Pending, Result, Runtime, Wait
from agentkit._cli._terminal import (
    EXIT_FAILED,
    EXIT_PAUSED,
    as_text,
    format_error,
    format_time,
    print_json,
    print_note,
    print_result,
)
from agentkit.plugin import to_data

EXIT_CODES = {"completed": 0, "failed": EXIT_FAILED, "paused": EXIT_PAUSED}
_QUESTIONS_IN_DOUBT = {
    None: "Run it again?",
    "call": "Did it happen, so that it must be undone?",
    "undo": "Try the undo again?",
}


def result_data(result: Result[Any]) -> dict[str, Any]:
    """Return the fields that --json prints for a result."""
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
        "waiting_for": to_data(result.waiting_for),
    }


def error_data(error: Exception) -> dict[str, str]:
    """Return the fields that --json prints for an error."""
    return {"type": type(error).__name__, "message": str(error)}


def describe_pending(item: Pending) -> str:
    """Describe a pending item. Its arguments are shown in full, since a person approves them."""
    call = f"{item.tool or 'asks'} {as_text(item.arguments)}"
    if item.decision is not None and item.decision.arguments is not None:
        call += f", changed to {as_text(item.decision.arguments)}"
    return f"{item.agent}: {call} ({item.reason})"


def describe_decision(item: Pending) -> str:
    """Say how an item was answered, by whom and when."""
    if (decision := item.decision) is None:
        return "waits"
    verb = {"approve": "approved", "reject": "rejected", "resolve": "resolved"}[decision.action]
    by = f" by {decision.by}" if decision.by else ""
    return f"{verb}{by} at {format_time(decision.at)}"


def describe_wait(wait: Wait) -> str:
    """Say what a run waits for, and until when."""
    subjects = {
        "person": f"an answer to item {wait.name}",
        "signal": f"the signal {wait.name!r}",
        "timer": "a timer",
    }
    deadline = "with no deadline" if wait.until is None else f"until {format_time(wait.until)}"
    return f"{subjects[wait.kind]}, {deadline}"


def describe_pause(result: Result[Any]) -> list[str]:
    """Return a line for each thing that a paused run waits for."""
    return [f"paused: item {item.id}, {describe_pending(item)}" for item in result.pending] + [
        f"paused: waiting for {describe_wait(wait)}"
        for wait in result.waiting_for
        if wait.kind != "person"
    ]


def report_result(result: Result[Any], runtime: Runtime, *, as_json: bool) -> int:
    """Print how one run ended, and return the exit code."""
    if as_json:
        print_json(result_data(result))
    elif result.output is not None:
        print_result(as_text(to_data(result.output)))
    if result.error is not None:
        print_note(f"error: {format_error(result.error)}")
    if result.status == "paused":
        for line in describe_pause(result):
            print_note(line)
        next_step = f"run `agentkit runs resume FILE.py {result.run_id}`"
        print_note(how_to_continue(runtime, {wait.kind for wait in result.waiting_for}, next_step))
    return EXIT_CODES[result.status]


def how_to_continue(runtime: Runtime, waiting_for: Set[str], next_step: str) -> str:
    """Return advice on how to continue paused runs, given the kinds of their waits."""
    if not runtime.durable:
        return "A paused run cannot be continued without a store. Add --store sqlite:///agents.db."
    if "person" in waiting_for or not waiting_for:
        return f"Answer with `agentkit runs approve|reject|resolve ITEM`, then {next_step}."
    first = "Wait until that time"
    if "signal" in waiting_for:
        first = "Send the signal with `agentkit runs signal RUN NAME`"
    return f"{first}, then {next_step}. If `agentkit serve` is running, it resumes runs by itself."


async def read_line(prompt: str) -> str | None:
    """Show a prompt and read one line of standard input. Return None at the end of the input."""
    print_note(prompt, end="")
    line = await anyio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
    if not (line and sys.stdin.isatty()):
        print_note("")
    return line.strip() if line else None


async def ask_person(runtime: Runtime, items: Sequence[Pending]) -> bool:
    """Ask the user to decide each item. Return False if there is none, or the input ends."""
    for item in items:
        print_note(describe_pending(item))
        if item.kind == "external":
            if (output := await read_line("Its output (or nothing, to reject): ")) is None:
                return False
            if output:
                await runtime.resolve(item.id, output, by="terminal")
            else:
                await runtime.reject(item.id, by="terminal")
            continue
        question = _QUESTIONS_IN_DOUBT[item.undoing] if item.kind == "in_doubt" else "Approve?"
        if (answer := await read_line(f"{question} [y/N] ")) is None:
            return False
        decide = runtime.approve if answer.lower() in ("y", "yes") else runtime.reject
        await decide(item.id, by="terminal")
    return bool(items)
