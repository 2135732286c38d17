"""Describes one of our runs as an A2A task. Nothing about a task is stored apart from its run."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from a2a.types import Artifact, Message, Part, Role, Task, TaskState, TaskStatus

from agentkit import Pending, RunInfo
from agentkit_a2a._access import Access
from agentkit_a2a._parts import data_part, parts_of

OUTPUT = "output"
"""The id of the artifact that holds a run's output."""
FINAL_STATES = frozenset(
    {
        TaskState.TASK_STATE_COMPLETED,
        TaskState.TASK_STATE_FAILED,
        TaskState.TASK_STATE_CANCELED,
        TaskState.TASK_STATE_REJECTED,
    }
)
_STATES = {
    "queued": TaskState.TASK_STATE_SUBMITTED,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


def state_of(info: RunInfo) -> TaskState:
    """A run that waits for a timer, a signal or new code is still working, to a client."""
    people = [wait for wait in info.waiting_for if wait.kind == "person"]
    is_answered = info.result is not None and len(info.result.pending) < len(people)
    if info.status == "paused" and people and not is_answered:
        return TaskState.TASK_STATE_INPUT_REQUIRED
    return _STATES.get(info.status, TaskState.TASK_STATE_WORKING)


def task_of(info: RunInfo, access: Access) -> Task:
    """Describe a run that was inspected in full."""
    assert info.result is not None
    result, state = info.result, state_of(info)
    task = Task(id=info.run_id, context_id=access.session_name(info))
    updated_at: Any = datetime.fromtimestamp(info.updated_at, UTC)
    task.status.CopyFrom(TaskStatus(state=state, timestamp=updated_at))

    def message(id_: str, role: Role, parts: Sequence[Part]) -> Message:
        return Message(
            message_id=id_, task_id=task.id, context_id=task.context_id, role=role, parts=parts
        )

    first_id = info.metadata.get("a2a", {}).get("message_id", info.run_id)
    asked = parts_of(info.task.prompt or None) + parts_of(info.task.data or None)
    task.history.append(message(first_id, Role.ROLE_USER, asked or [Part(text="")]))
    for item in info.questions:
        task.history.append(message(item.id, Role.ROLE_AGENT, _question([item])))
        if (decision := item.decision) is not None:
            answer = decision.output if item.kind == "external" else None
            parts = parts_of({"approved": bool(decision)} if answer is None else answer)
            task.history.append(message(f"{item.id}-answer", Role.ROLE_USER, parts))
    if state == TaskState.TASK_STATE_INPUT_REQUIRED:
        question = _question(result.pending)
        task.status.message.CopyFrom(message(result.pending[0].id, Role.ROLE_AGENT, question))
    elif info.error is not None:
        why = [Part(text=access.error_message(info.error))]
        task.status.message.CopyFrom(message(f"{task.id}-error", Role.ROLE_AGENT, why))
    if state == TaskState.TASK_STATE_COMPLETED and (parts := parts_of(result.output)):
        task.artifacts.append(Artifact(artifact_id=OUTPUT, parts=parts))
    task.metadata["usage"] = {"tokens": result.usage.total_tokens, "usd": result.usage.usd}
    return task


def _question(items: Sequence[Pending]) -> list[Part]:
    details = [
        {"id": item.id, "kind": item.kind, "tool": item.tool, "arguments": item.arguments}
        for item in items
    ]
    return [Part(text="\n".join(item.reason for item in items)), data_part({"pending": details})]
