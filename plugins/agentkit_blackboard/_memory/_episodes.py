"""What is remembered of a task, and how it is put to a model."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from agentkit import CallRecord, Trust
from agentkit.plugin import to_json
from agentkit_blackboard._memory._shelf import Record

Outcome = Literal["completed", "failed", "killed", "rejected"]
MAX_PROMPT = 1000
_OUTPUT, _ARGUMENTS, _CALLS = 400, 200, 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """A task that has ended. Its texts are cut short, and `at` is a Unix time."""

    prompt: str
    agent: str
    outcome: Outcome
    lesson: str
    calls: Sequence[str]
    """Each as `tool(arguments)`, in order."""
    output: str
    trust: Trust
    at: float

    def __str__(self) -> str:
        lines = [f"Task: {self.prompt}", f"Outcome: {self.outcome}. {self.lesson}"]
        lines += [f"Calls: {'; '.join(self.calls)}"] if self.calls else []
        lines += [f"Answer: {self.output}"] if self.output else []
        return "\n".join(lines)


@dataclass(frozen=True, slots=True, kw_only=True)
class Note:
    """A fact that was learnt, as free text, with the trust of whoever said it."""

    text: str
    trust: Trust
    at: float


def episode_record(
    prompt: str,
    agent: str,
    outcome: Outcome,
    *,
    problem: str | None,
    calls: Sequence[CallRecord],
    output: Any,
    trust: Trust,
) -> Record:
    return {
        "text": prompt[:MAX_PROMPT],
        "agent": agent,
        "outcome": outcome,
        "lesson": _lesson(problem, calls)[:_OUTPUT],
        "calls": [f"{call.tool}({_cut(call.arguments, _ARGUMENTS)})" for call in calls[:_CALLS]],
        "output": "" if output is None else _cut(output, _OUTPUT),
        "trust": trust,
        "at": time.time(),
    }


def load_episode(record: Record) -> Episode:
    return Episode(prompt=record["text"], **{k: v for k, v in record.items() if k != "text"})


def _lesson(problem: str | None, calls: Sequence[CallRecord]) -> str:
    worked = dict.fromkeys(call.tool for call in calls if call.status == "completed")
    failed = dict.fromkeys(call.tool for call in calls if call.tool not in worked)
    parts = [problem] if problem else []
    parts += [f"These tools did not work: {', '.join(failed)}."] if failed else []
    parts += [f"These tools worked: {', '.join(worked)}."] if worked else []
    return " ".join(parts) or "It needed no tool."


def _cut(value: Any, length: int) -> str:
    text = value if isinstance(value, str) else to_json(value).decode()
    return text if len(text) <= length else text[: length - 1] + "…"
