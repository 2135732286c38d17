"""Answers the methods of A2A with our runs."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size
from starlette.exceptions import HTTPException

from agentkit import DataError, RunInfo, Task, UsageError
from agentkit_a2a._access import Access
from agentkit_a2a._parts import data_of, file_of, text_of, value_of
from agentkit_a2a._tasks import FINAL_STATES, OUTPUT, state_of, task_of

MAX_LISTED = 1000
_PAGE_SIZE = 50
_VERDICTS = {"yes": True, "approve": True, "no": False, "reject": False}
_A2A_ERRORS = {
    404: errors.TaskNotFoundError,
    409: errors.UnsupportedOperationError,
    422: errors.InvalidParamsError,
}


class RunHandler(RequestHandler):
    """Handles one request, for one caller and one agent."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self.refusal: HTTPException | None = None
        """A refusal that A2A has no error for, and which becomes the reply's HTTP status."""

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        with self._handling(params):
            should_wait = not params.configuration.return_immediately
            if should_wait:
                self._access.check_room_to_wait()
            run_id, after = await self._start_or_answer(params)
            if should_wait:
                with self._access.waiting():
                    async with aclosing(self._access.follow(run_id, after)) as events:
                        async for event in events:
                            if event.type == "paused":
                                break
            return apply_history_length(await self._task(run_id), params.configuration)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with self._handling(params):
            self._access.check_room_to_wait()
            run_id, after = await self._start_or_answer(params)
            task = apply_history_length(await self._task(run_id), params.configuration)
            # However far the run has got by now, the stream reports all that follows this message.
            task.status.state = types.TaskState.TASK_STATE_WORKING
            task.status.ClearField("message")
            task.ClearField("artifacts")
            yield task
            async with aclosing(self._updates(task, after, ends_at_pause=True)) as updates:
                async for update in updates:
                    yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with self._handling(params):
            self._access.check_room_to_wait()
            if (task := await self._task(params.id)).status.state in FINAL_STATES:
                raise errors.UnsupportedOperationError("The task has ended. Use GetTask.")
            yield task
            async with aclosing(self._updates(task, 0, ends_at_pause=False)) as updates:
                async for update in updates:
                    yield update

    async def on_get_task(
        self, params: types.GetTaskRequest, context: ServerCallContext
    ) -> types.Task:
        with self._handling(params):
            validate_history_length(params)
            return apply_history_length(await self._task(params.id), params)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with self._handling(params):
            validate_history_length(params)
            validate_page_size(
                size := params.page_size if params.HasField("page_size") else _PAGE_SIZE
            )
            since = params.status_timestamp_after.ToMicroseconds() / 1e6
            runs = await self._access.runs(session_id=params.context_id or None, limit=MAX_LISTED)
            runs.sort(key=lambda info: -info.updated_at)
            ids = [
                info.run_id
                for info in runs
                if info.updated_at >= since and params.status in (0, state_of(info))
            ]
            if params.page_token and params.page_token not in ids:
                raise errors.InvalidParamsError("The page token is not valid.")
            start = ids.index(params.page_token) + 1 if params.page_token else 0
            page = ids[start : start + size]
            return types.ListTasksResponse(
                tasks=[apply_history_length(await self._task(id_), params) for id_ in page],
                next_page_token=page[-1] if start + size < len(ids) else "",
                page_size=size,
                total_size=len(ids),
            )

    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> types.Task:
        with self._handling(params):
            info = await self._access.run(params.id)
            if not await self._access.cancel(info.run_id):
                raise errors.TaskNotCancelableError("The task has already ended.")
            return await self._task(info.run_id)

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has no extended card.")

    async def _refuse_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _refuse_push

    @contextmanager
    def _handling(self, params: Any) -> Iterator[None]:
        """Check a request, and let out only errors whose text is safe. The SDK sends that text."""
        try:
            validate_proto_required_fields(params)
            yield
        except errors.A2AError:
            raise
        except Exception as error:
            refusal = self._access.refusal(error)
            if refusal.status_code not in _A2A_ERRORS:
                self.refusal = refusal
            kind = _A2A_ERRORS.get(refusal.status_code, errors.InvalidRequestError)
            raise (errors.InternalError if refusal.status_code >= 500 else kind)(
                refusal.detail
            ) from None

    async def _task(self, run_id: str) -> types.Task:
        return task_of(await self._access.run(run_id), self._access)

    async def _start_or_answer(self, params: types.SendMessageRequest) -> tuple[str, int]:
        """Start a run or answer one. Return its id, and the id of its last earlier event."""
        message = params.message
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if message.role != types.Role.ROLE_USER:
            raise errors.InvalidParamsError("A client can send only messages of the user's role.")
        if message.task_id:
            info = await self._access.run(message.task_id)
            await self._answer(info, message)
            return info.run_id, info.event_count
        run_id = await self._access.start(
            _task_in(message),
            session_id=message.context_id or None,
            metadata={"a2a": {"message_id": message.message_id}},
        )
        return run_id, 0

    async def _answer(self, info: RunInfo, message: types.Message) -> None:
        """Answer the item that the message names, or else the first that the caller may answer."""
        if message.context_id not in ("", self._access.session_name(info), info.session_id):
            raise errors.InvalidParamsError("The contextId is not that of the task.")
        named = data_of(message.metadata).get("pendingId")
        pending = info.result.pending if info.result else ()
        if not (items := [item for item in pending if named in (None, item.id)]):
            raise errors.UnsupportedOperationError("The task is not waiting for this message.")
        allowed = [item for item in items if await self._access.may_answer(item)]
        try:
            item, payload = (allowed or items)[0], value_of(message.parts)
        except UsageError as error:  # a file's name or type is malformed
            raise errors.InvalidParamsError(str(error)) from None
        if item.kind != "external" and isinstance(payload, str):
            payload = _VERDICTS.get(payload.strip().lower())
        await self._access.answer(item, payload)

    async def _updates(
        self, task: types.Task, after: int, *, ends_at_pause: bool
    ) -> AsyncGenerator[Event, None]:
        """Stream the agent's latest reply as an artifact, which the output finally replaces."""
        ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
        message_id, streamed, status = None, "", task.status

        def chunk(parts: Any, **flags: Any) -> types.TaskArtifactUpdateEvent:
            artifact = types.Artifact(artifact_id=OUTPUT, parts=parts or [types.Part(text="")])
            return types.TaskArtifactUpdateEvent(**ids, artifact=artifact, **flags)

        async with aclosing(self._access.follow(task.id, after)) as events:
            async for event in events:
                if event.type == "text" and event.depth == 0:
                    goes_on, message_id = event.message_id == message_id, event.message_id
                    streamed = streamed + event.text if goes_on else event.text
                    yield chunk([types.Part(text=event.text)], append=goes_on)
                elif event.type == "text_reset" and event.message_id == message_id:
                    message_id = None
                elif event.type in ("paused", "result"):
                    now = await self._task(task.id)
                    has_ended = now.status.state in FINAL_STATES
                    if event.type == "paused" and (has_ended or now.status == status):
                        continue
                    for artifact in now.artifacts:
                        is_sent = bool(streamed) and value_of(artifact.parts) == streamed
                        parts = None if is_sent else artifact.parts
                        yield chunk(parts, append=is_sent, last_chunk=True)
                    status = now.status
                    yield types.TaskStatusUpdateEvent(**ids, status=status, metadata=now.metadata)
                    if ends_at_pause and status.state == types.TaskState.TASK_STATE_INPUT_REQUIRED:
                        return


def _task_in(message: types.Message) -> Task[Any]:
    data: dict[str, Any] = {}
    for part in message.parts:
        if part.HasField("data"):
            if not isinstance(value := data_of(part.data), dict):
                raise errors.InvalidParamsError("The data of a new task must be an object.")
            data |= value
        elif part.HasField("url"):
            raise errors.ContentTypeNotSupportedError("Send a file's content, and not its URL.")
    try:
        files = [file_of(part) for part in message.parts if part.HasField("raw")]
        return Task(text_of(message.parts), data=data, files=files)
    except (UsageError, DataError) as error:
        raise errors.InvalidParamsError(str(error)) from None
