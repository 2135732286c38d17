"""Translates the events of a run into those of AG-UI."""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from ag_ui import core as agui

from agentkit import (
    Event,
    Pending,
    ReasoningEvent,
    Result,
    RunCancelled,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from agentkit.plugin import digest, to_data, to_json
from agentkit_http._caller import Caller
from agentkit_http._following import APPROVAL_SCHEMA
from agentkit_http._views import error_view, is_visible

Events = Iterator[agui.BaseEvent]
_Streamed = agui.AssistantMessage | agui.ReasoningMessage
_INTERRUPT_REASONS = {"approval": "tool_call", "external": "input_required"}


class Translator:
    """Makes the events of one AG-UI run, which lasts until our run ends or needs an answer.

    Args:
        caller: Who gets the events.
        request: What the client sent.
        answered_calls: The calls whose output the client has sent, and so has no need of.
    """

    def __init__(
        self, caller: Caller, request: agui.RunAgentInput, answered_calls: Collection[str]
    ) -> None:
        self._caller = caller
        self._ids: dict[str, Any] = {"thread_id": request.thread_id, "run_id": request.run_id}
        self._answered_calls = set(answered_calls)
        self._messages: list[agui.Message] = [*request.messages]  # as the client has them
        self._open: _Streamed | None = None
        self._last_reply: agui.AssistantMessage | None = None
        self._shown_calls = {
            call.id
            for message in request.messages
            if message.role == "assistant"
            for call in message.tool_calls or ()
        }

    def start(self) -> agui.BaseEvent:
        return agui.RunStartedEvent(**self._ids)

    def translate(self, event: Event) -> Events:
        """Translate any event but a pause. The text of delegates is not part of the chat."""
        if event.type == "result":
            yield from self._finish(event.result)
        elif event.type in ("text", "reasoning") and event.depth == 0:
            yield from self._add_text(event)
        elif event.type == "text_reset":
            yield from self._discard(event.message_id)
        elif event.type == "tool_call" and is_visible(self._caller, event):
            yield from self._call(event)
        elif event.type == "tool_result" and is_visible(self._caller, event):
            yield from self._call_result(event)

    def pause(self, items: Sequence[Pending], answerable: Collection[str]) -> Events:
        """End with interrupts, or else with the tool calls that the front end has to run."""
        yield from self._close()
        calls = [i for i in items if i.kind == "external" and i.call_id in self._shown_calls]
        interrupts = [_interrupt(i, i.id in answerable) for i in items if i not in calls]
        call_ids = [item.call_id or "" for item in calls]
        yield agui.RunFinishedEvent(
            **self._ids,
            outcome=agui.RunFinishedInterruptOutcome(interrupts=interrupts)
            if interrupts
            else agui.RunFinishedSuccessOutcome(pending_tool_call_ids=call_ids),
        )

    def _add_text(self, event: TextEvent | ReasoningEvent) -> Events:
        is_reasoning = event.type == "reasoning"
        id_ = f"{event.message_id}-reasoning" if is_reasoning else event.message_id or ""
        if self._open is None or self._open.id.partition("#")[0] != id_:
            yield from self._close()
            if any(message.id == id_ for message in self._messages):  # it was closed too early
                id_ += f"#{event.id}"
            if is_reasoning:
                self._open = agui.ReasoningMessage(id=id_, content="")
                yield agui.ReasoningStartEvent(message_id=id_)
                yield agui.ReasoningMessageStartEvent(message_id=id_, role="reasoning")
            else:
                self._open = self._last_reply = agui.AssistantMessage(id=id_, content="")
                yield agui.TextMessageStartEvent(message_id=id_, role="assistant")
            self._messages.append(self._open)
        self._open.content = (self._open.content or "") + event.text
        if event.text:
            kind = (
                agui.ReasoningMessageContentEvent if is_reasoning else agui.TextMessageContentEvent
            )
            yield kind(message_id=self._open.id, delta=event.text)

    def _close(self) -> Events:
        message, self._open = self._open, None
        if isinstance(message, agui.ReasoningMessage):
            yield agui.ReasoningMessageEndEvent(message_id=message.id)
            yield agui.ReasoningEndEvent(message_id=message.id)
        elif message is not None:
            yield agui.TextMessageEndEvent(message_id=message.id)

    def _discard(self, message_id: str) -> Events:
        """The protocol can take text back only by replacing the whole list of messages."""
        kept = [message for message in self._messages if not message.id.startswith(message_id)]
        if len(kept) < len(self._messages):
            yield from self._close()
            self._messages, self._last_reply = kept, None
            yield agui.MessagesSnapshotEvent(messages=kept)

    def _call(self, event: ToolCallEvent) -> Events:
        yield from self._close()
        if (parent := self._last_reply) is None:
            parent = self._last_reply = agui.AssistantMessage(id=_message_id(event))
            self._messages.append(parent)
        id_, arguments = event.call_id, to_json(event.arguments).decode()
        function = agui.FunctionCall(name=event.tool, arguments=arguments)
        parent.tool_calls = [*(parent.tool_calls or ()), agui.ToolCall(id=id_, function=function)]
        self._shown_calls.add(id_)
        self._answered_calls.discard(id_)  # some models use an id again
        yield agui.ToolCallStartEvent(
            tool_call_id=id_, tool_call_name=event.tool, parent_message_id=parent.id
        )
        yield agui.ToolCallArgsEvent(tool_call_id=id_, delta=arguments)
        yield agui.ToolCallEndEvent(tool_call_id=id_)

    def _call_result(self, event: ToolResultEvent) -> Events:
        self._last_reply = None
        if event.call_id in self._answered_calls:
            return
        output = event.output if event.error is None else event.error
        id_, content = (
            _message_id(event),
            output if isinstance(output, str) else to_json(output).decode(),
        )
        self._messages.append(agui.ToolMessage(id=id_, tool_call_id=event.call_id, content=content))
        yield agui.ToolCallResultEvent(
            message_id=id_, tool_call_id=event.call_id, content=content, role="tool"
        )

    def _finish(self, result: Result[Any]) -> Events:
        said = self._last_reply.content or "" if self._last_reply else ""
        if result.ok and isinstance(result.output, str) and result.output.strip() != said.strip():
            # The answer was not streamed, since it came from a function, a tool or a delegate.
            id_ = digest([result.run_id, "answer"])
            yield from self._add_text(
                TextEvent(
                    agent=result.agent, run_id=result.run_id, text=result.output, message_id=id_
                )
            )
        yield from self._close()
        if isinstance(result.error, RunCancelled):
            yield agui.RunFinishedEvent(**self._ids, outcome=agui.RunFinishedCancelledOutcome())
        elif (error := error_view(self._caller, result.error)) is not None:
            yield agui.RunErrorEvent(message=error.message, code=error.type)
        else:
            outcome = agui.RunFinishedSuccessOutcome()
            yield agui.RunFinishedEvent(**self._ids, result=to_data(result.output), outcome=outcome)


def _message_id(event: Event) -> str:
    return digest([event.run_id, event.id])


def _interrupt(item: Pending, may_answer: bool) -> agui.Interrupt:
    expiry = item.expires_at and datetime.fromtimestamp(item.expires_at, UTC).isoformat()
    details = {"kind": item.kind, "tool": item.tool, "arguments": item.arguments}
    return agui.Interrupt(
        id=item.id,
        reason=_INTERRUPT_REASONS.get(item.kind, "confirmation"),
        message=item.reason,
        tool_call_id=item.call_id,
        response_schema=None if item.kind == "external" else APPROVAL_SCHEMA,
        expires_at=expiry or None,
        metadata={**details, "runId": item.run_id, "mayAnswer": may_answer},
    )
