"""What AG-UI and A2A share: both follow a run until it needs an answer, and pass answers on."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any

import anyio

from agentkit import Event, NotFound, PausedEvent, Pending, Result, ResultEvent, Runtime
from agentkit_http._errors import invalid
from agentkit_http._service import Action

_STATUS_INTERVAL = 5.0
APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {"type": "object", "description": "All of the arguments to use instead."},
        "reason": {"type": "string", "description": "Why it is not approved."},
    },
    "required": ["approved"],
}


async def follow(runtime: Runtime, run_id: str, after: int = 0) -> AsyncGenerator[Event, None]:
    """Yield a run's events up to its result, but only those pauses that still need an answer.

    A blocked run records nothing more, so it ends with a failed result that has no id.
    """
    async with runtime.watch(run_id, after=after) as events:
        while True:
            event: Event | None = None
            with anyio.move_on_after(_STATUS_INTERVAL) as silence:
                event = await anext(events, None)
            if silence.cancelled_caught and not (
                event := await _result_if_blocked(runtime, run_id)
            ):
                continue
            if event is None:
                return
            if event.type != "paused" or await _needs_answer(runtime, event):
                yield event
            if event.type == "result":
                return


async def _needs_answer(runtime: Runtime, pause: PausedEvent) -> bool:
    """One answer is enough to resume a run, which then pauses again for the other items."""
    with suppress(NotFound):  # the run has gone on, and has withdrawn an item
        items = [await runtime.pending_item(item.id) for item in pause.pending]
        return bool(items) and all(item.decision is None for item in items)
    return False


async def _result_if_blocked(runtime: Runtime, run_id: str) -> ResultEvent | None:
    info = await runtime.inspect(run_id, full=False)
    if info.status != "blocked":
        return None
    result = Result(status="failed", output=None, agent=info.agent, run_id=run_id, error=info.error)
    return ResultEvent(agent=info.agent, run_id=run_id, result=result)


async def last_pause_with(runtime: Runtime, run_id: str, items: Sequence[Pending]) -> int:
    """Return the id of the event at which a client that is answering these items left off."""
    count, wanted = (await runtime.inspect(run_id)).event_count, {item.id for item in items}
    position = None
    async with runtime.watch(run_id) as events:
        for _ in range(count):
            event = await anext(events)
            if event.type == "paused" and wanted <= {item.id for item in event.pending}:
                position = event.id
    return position or count


def read_answer(item: Pending, payload: object, field: str) -> tuple[Action, dict[str, Any]]:
    """Turn what a client sent into the name and the arguments of a method of `Runtime`.

    Anything that is not clearly a yes or a no is refused, so that no mistake counts as approval.
    """
    if item.kind == "external":
        return "resolve", {"output": payload}
    if isinstance(payload, bool):
        payload = {"approved": payload}
    if isinstance(payload, dict):
        if item.kind == "in_doubt" and payload.keys() == {"output"}:
            return "resolve", payload
        arguments, reason = payload.get("editedArgs"), payload.get("reason")
        if payload.get("approved") is True and isinstance(arguments, dict | None):
            return "approve", {"arguments": arguments}
        if payload.get("approved") is False and isinstance(reason, str | None):
            return "reject", {"reason": reason}
    raise invalid(field, 'Answer with {"approved": true} or {"approved": false}.')
