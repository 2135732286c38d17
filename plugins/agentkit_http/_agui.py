"""The AG-UI route. It takes the newest user message or some answers, and never a history."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, NamedTuple

from ag_ui import core as agui
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, Path, Request, Response

from agentkit import BaseAgent, Pending, RunInfo, Task, ToolSpec, UsageError
from agentkit.plugin import digest, to_data
from agentkit_http._agui_events import Translator
from agentkit_http._caller import Caller, full_id
from agentkit_http._errors import ApiError, as_api_error, documented, invalid
from agentkit_http._following import follow, last_pause_with, read_answer
from agentkit_http._gateway import AuthenticatedRoute, caller_of, gateway_of
from agentkit_http._inputs import file_from, reading
from agentkit_http._models import MAX_ID_LENGTH
from agentkit_http._service import Action, RunService
from agentkit_http._sse import MEDIA_TYPE, EventStreamResponse

router = APIRouter(route_class=AuthenticatedRoute)
MAX_TOOLS = 128
MAX_SCHEMA_VALUES = 10_000  # Checking a schema is slow, and holds up every other request.


class _Answer(NamedTuple):
    item: Pending
    action: Action
    details: dict[str, Any]


@router.post(
    "/agui/{agent:path}",
    response_class=Response,
    responses={
        200: {"description": "AG-UI events.", "content": {MEDIA_TYPE: {"schema": {}}}},
        **documented(401, 403, 404, 409, 413, 422, 429, 503),
    },
    tags=["ag-ui"],
)
async def run_agui(
    request: Request,
    agent: Annotated[str, Path(description="The agent's name.")],
    body: agui.RunAgentInput,
) -> Response:
    """Run an agent over AG-UI, until it ends or needs an answer. The thread is a session."""
    gateway, caller = gateway_of(request), caller_of(request)
    service = gateway.service
    thread = _Thread(service, caller, service.agent(caller, agent), body)
    gateway.streams.check(caller)
    answers = [*await thread.answers_to_interrupts(), *await thread.tool_outputs()]
    run_id, after = await thread.go_on(answers) if answers else (await thread.begin(), 0)
    sent_outputs = [each.tool_call_id for each in _new_tool_messages(body)]
    translator = Translator(caller, body, sent_outputs)
    frames = _frames(service, caller, run_id, after, translator)
    # A client takes a stream that merely ends for a success.
    stopped = agui.RunErrorEvent(message="The server is stopping. Send the request again.")
    return EventStreamResponse(gateway, caller, frames, farewell=EventEncoder().encode(stopped))


class _Thread:
    """Does what one request asks of its conversation."""

    def __init__(
        self, service: RunService, caller: Caller, agent: BaseAgent[Any], body: agui.RunAgentInput
    ) -> None:
        if not 0 < len(body.thread_id) <= MAX_ID_LENGTH:
            raise invalid("threadId", f"It must have 1 to {MAX_ID_LENGTH} characters.")
        to_data(body.model_dump())  # this refuses text that could not be sent back
        self._service = service
        self._caller = caller
        self._agent = agent
        self._body = body

    async def answers_to_interrupts(self) -> list[_Answer]:
        answers = []
        for index, entry in enumerate(self._body.resume or ()):
            item = await self._service.item(self._caller, entry.interrupt_id)
            if entry.status == "cancelled":
                answers.append(_Answer(item, "reject", {}))
                continue
            payload = True if entry.payload is None and item.kind != "external" else entry.payload
            answers.append(_Answer(item, *read_answer(item, payload, f"resume.{index}.payload")))
        return answers

    async def tool_outputs(self) -> list[_Answer]:
        """Match the tool messages of this turn with the external calls of the thread's last run."""
        messages = {each.tool_call_id: each for each in _new_tool_messages(self._body)}
        if not messages or (latest := await self._latest_run()) is None:
            return []
        questions = (await self._service.run(self._caller, latest.run_id, full=True)).questions
        calls = {item.call_id: item for item in questions if item.kind == "external"}
        return [
            _Answer(calls[id_], "resolve", {"output": _text_of(message.content)})
            if message.error is None
            else _Answer(calls[id_], "reject", {"reason": message.error})
            for id_, message in messages.items()
            if id_ in calls
        ]

    async def go_on(self, answers: Sequence[_Answer]) -> tuple[str, int]:
        """Store the answers. Return their run, and the id of the last event that the client saw.

        An item may have been answered already, by an operator or by an earlier try at this request.
        """
        service, caller = self._service, self._caller
        run = await service.run(caller, answers[0].item.run_id)
        is_one_run = all(answer.item.run_id == run.run_id for answer in answers)
        if not (is_one_run and run.agent == self._agent.name and run.records_events):
            raise ApiError(409, "The answers must all belong to one run of this agent.")
        new = {answer.item.id: answer for answer in answers if answer.item.decision is None}
        for answer in new.values():
            await service.check_may_answer(caller, answer.item)
        items = [answer.item for answer in new.values()] or [answers[-1].item]
        after = await last_pause_with(service.runtime, run.run_id, items)
        for answer in new.values():
            await service.answer(caller, answer.item.id, answer.action, **answer.details)
        return run.run_id, after

    async def begin(self) -> str:
        """Start a run for the newest user message, and return its id."""
        body, caller = self._body, self._caller
        message = next((each for each in reversed(body.messages) if each.role == "user"), None)
        if message is None:
            raise invalid("messages", "There is no user message.")
        if body.messages[-1].role == "tool":  # running the message again could repeat its effects
            raise ApiError(409, "No run of this thread is waiting for this tool's output.")
        task, tools = _task_of(message), _tool_specs(body.tools or [])
        # A request that is sent again finds the same run, and gets its events from the start.
        run_id = digest([self._agent.name, body.thread_id, body.run_id, message.id, task.to_data()])
        await self._give_up_tool_calls(unless=full_id(caller, run_id))
        try:
            accepted = await self._service.start(
                caller,
                self._agent,
                task,
                run_id=run_id,
                session_id=body.thread_id,
                external_tools=tools,
            )
        except UsageError as error:
            if not tools:
                raise
            raise invalid("tools", str(error)) from None
        return accepted.run_id

    async def _give_up_tool_calls(self, *, unless: str) -> None:
        """A front end need not answer its tool calls, but their run would block the session."""
        latest = await self._latest_run(status="paused")
        if latest is not None and latest.run_id != unless:
            items = await self._service.runtime.pending(run_id=latest.run_id)
            if items and all(item.kind == "external" for item in items):
                await self._service.cancel(self._caller, latest.run_id)

    async def _latest_run(self, **filters: Any) -> RunInfo | None:
        session_id = full_id(self._caller, self._body.thread_id)
        found = await self._service.runs(
            self._caller,
            limit=1,
            session_id=session_id,
            agent=self._agent.name,
            roots_only=True,
            **filters,
        )
        return found[0] if found else None


def _new_tool_messages(body: agui.RunAgentInput) -> list[agui.ToolMessage]:
    """Return the tool messages that follow the newest user message."""
    found: list[agui.ToolMessage] = []
    for message in body.messages:
        if message.role == "user":
            found.clear()
        elif message.role == "tool":
            found.append(message)
    return found


def _text_of(content: str | list[Any]) -> str:
    if isinstance(content, str):
        return content
    if any(part.type != "text" for part in content):
        raise invalid("messages", "A tool message can hold only text.")
    return "\n".join(part.text for part in content)


def _task_of(message: agui.UserMessage) -> Task[Any]:
    parts = (
        [agui.TextPart(text=message.content)]
        if isinstance(message.content, str)
        else message.content
    )
    texts, files = [], []
    for part in parts:
        if part.type == "text":
            texts.append(part.text)
        elif part.source.type == "data":
            files.append(file_from("messages", part.source.value, part.source.mime_type))
        else:
            raise invalid("messages", "Send the content of a file. The server fetches no URL.")
    with reading("messages"):
        return Task("\n".join(texts), files=files)


def _tool_specs(tools: Sequence[agui.Tool]) -> list[ToolSpec]:
    if len(tools) > MAX_TOOLS:
        raise invalid("tools", f"There can be at most {MAX_TOOLS} tools.")
    if _count_values([tool.parameters for tool in tools]) > MAX_SCHEMA_VALUES:
        raise invalid("tools", f"Their schemas can have at most {MAX_SCHEMA_VALUES:,} JSON values.")
    specs = []
    for index, tool in enumerate(tools):
        if not isinstance(tool.parameters, dict | None):
            raise invalid(f"tools.{index}.parameters", "It must be a JSON Schema object.")
        parameters = tool.parameters or {"type": "object", "properties": {}}
        specs.append(ToolSpec(tool.name, tool.description, _without_patterns(parameters)))
    return specs


def _count_values(data: Any) -> int:
    if isinstance(data, dict | list):
        return 1 + sum(map(_count_values, data.values() if isinstance(data, dict) else data))
    return 1


def _without_patterns(schema: Any) -> Any:
    """Keep a client's regular expressions from being run here, since one can take for ever."""
    if isinstance(schema, list):
        return [*map(_without_patterns, schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {key: _without_patterns(value) for key, value in schema.items()}
    if isinstance(kept.get("pattern"), str):
        rule = f"It must match {kept.pop('pattern')}"
        kept["description"] = f"{kept.get('description', '')} {rule}".strip()
    if kept.pop("patternProperties", None) is not None:
        kept.pop("additionalProperties", None)
    return kept


async def _frames(
    service: RunService, caller: Caller, run_id: str, after: int, translator: Translator
) -> AsyncGenerator[str, None]:
    encode = EventEncoder().encode
    yield encode(translator.start())
    try:
        async with aclosing(follow(service.runtime, run_id, after)) as events:
            async for event in events:
                if event.type == "paused":
                    allowed = [i.id for i in event.pending if await service.may_answer(caller, i)]
                    yield "".join(map(encode, translator.pause(event.pending, allowed)))
                    return
                if frames := "".join(map(encode, translator.translate(event))):
                    yield frames
    except Exception as error:
        yield encode(agui.RunErrorEvent(message=as_api_error(error).detail))
