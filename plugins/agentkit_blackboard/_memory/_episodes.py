"""What is remembered of a finished task, and how it is shown to a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from agentkit import CallRecord, Context, Result, Task, Trust
from agentkit.plugin import safe_message, to_data, wall_time
from agentkit_blackboard._memory._collection import Record
from agentkit_blackboard._text import as_text

Outcome = Literal["completed", "failed", "killed", "rejected"]
MAX_PROMPT = 1000
_MAX_TEXT = 400
_MAX_ARGUMENTS = 200
_MAX_CALLS = 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """A task that has ended. Long texts in it are cut short.

    Attributes:
        prompt: The task's prompt.
        agent: The name of the agent that it was given to.
        outcome: `"completed"`, `"failed"`, `"killed"` by the observer, or `"rejected"` by a person.
        lesson: The error, if there was one, and which tools did and did not work.
        calls: The tool calls in order, each as `tool(arguments)`.
        output: The answer as text, or an empty string.
        trust: The trust that the run had at its end.
        at: When it ended, as a Unix time.
        data: The task's data as JSON text, or an empty string.
    """

    prompt: str
    agent: str
    outcome: Outcome
    lesson: str
    calls: Sequence[str]
    output: str
    trust: Trust
    at: float
    data: str = ""

    def __str__(self) -> str:
        lines = [f"Task: {self.prompt}"]
        lines += [f"Data: {self.data}"] if self.data else []
        lines += [f"Outcome: {self.outcome}. {self.lesson}"]
        lines += [f"Calls: {'; '.join(self.calls)}"] if self.calls else []
        lines += [f"Answer: {self.output}"] if self.output else []
        return "\n".join(lines)


@dataclass(frozen=True, slots=True, kw_only=True)
class Note:
    """A fact that was stored for a user's later tasks.

    Attributes:
        text: The fact.
        trust: The trust of the run that stored it.
        at: When it was stored, as a Unix time.
    """

    text: str
    trust: Trust
    at: float


def episode_record(
    ctx: Context[Any], task: Task[Any], agent: str, outcome: Outcome, result: Result[Any]
) -> Record:
    """Return the stored form of an episode. `cost` has its tokens, dollars and model calls."""
    calls, problem = ctx.calls, None if result.error is None else safe_message(result.error)
    has_output = result.ok and result.output is not None
    record = {
        "text": task.prompt[:MAX_PROMPT],
        "agent": agent,
        "outcome": outcome,
        "lesson": _lesson(problem, calls)[:_MAX_TEXT],
        "calls": [f"{c.tool}({_cut(c.arguments, _MAX_ARGUMENTS)})" for c in calls[:_MAX_CALLS]],
        "output": _cut(to_data(result.output), _MAX_TEXT) if has_output else "",
        "trust": ctx.trust,
        "at": wall_time(),
    }
    if task.data:
        record["data"] = _cut(task.data, _MAX_TEXT)
    if ctx.steps:
        record["cost"] = [ctx.usage.total_tokens, ctx.usage.usd, ctx.steps]
    return record


def load_episode(record: Record) -> Episode:
    fields = {name: value for name, value in record.items() if name not in ("text", "cost")}
    return Episode(prompt=record["text"], **fields)


def _lesson(problem: str | None, calls: Sequence[CallRecord]) -> str:
    worked = dict.fromkeys(call.tool for call in calls if call.status == "completed")
    failed = dict.fromkeys(call.tool for call in calls if call.tool not in worked)
    parts = [problem] if problem else []
    parts += [f"These tools did not work: {', '.join(failed)}."] if failed else []
    parts += [f"These tools worked: {', '.join(worked)}."] if worked else []
    return " ".join(parts) or "It needed no tool."


def _cut(value: Any, length: int) -> str:
    text = as_text(value)
    return text if len(text) <= length else text[: length - 1] + "…"
