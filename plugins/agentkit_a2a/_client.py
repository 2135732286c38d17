"""Talks to an outside A2A agent through the SDK's client. Every reply becomes JSON data."""

import math
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any, TypedDict

import anyio
import httpx
from a2a import types
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.utils.errors import A2AError, InternalError
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agentkit import OutcomeUnknown, ToolError
from agentkit.plugin import to_data
from agentkit_a2a._parts import data_of, parts_of, text_of, value_of

MAX_REPLY_BYTES = 32 * 1024 * 1024
_TIMEOUT = httpx.Timeout(None, connect=10)  # the run's own deadline limits the rest
_POLL_TIMEOUT, _CANCEL_TIMEOUT, _MAX_OUTAGE = 30.0, 2.0, 60.0
_FIRST_DELAY, _MAX_DELAY = 0.02, 1.0


class Snapshot(TypedDict):
    """How an outside task stands. This is stored in journals."""

    id: str
    context_id: str
    state: str
    """For example `working`, `input_required` or `completed`."""
    output: Any
    message: str
    pending: list[dict[str, Any]]
    """What the task waits for, if the server is one of ours."""
    tokens: int
    usd: float


def is_working(task: Snapshot) -> bool:
    return task["state"] in ("submitted", "working")


class Connection:
    """The way to one outside agent, for one of our tasks.

    Args:
        url: Where the agent is. Its card is below this.
        headers: Are sent with every request.
    """

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._url = httpx.URL(url)
        self._headers = {**headers, "Accept-Encoding": "identity"}  # so that the size is known
        self._card: types.AgentCard | None = None

    async def send(self, values: list[Any], **ids: Any) -> Snapshot:
        """Send a message that has these parts and ids, without waiting for the task to end.

        Raises:
            ToolError: The agent did not get the message, or refused it.
            OutcomeUnknown: It may have got the message.
        """
        parts = [part for value in values for part in parts_of(value)]
        message = types.Message(role=types.Role.ROLE_USER, parts=parts, **ids)
        was_sent = False
        try:
            async with self._client() as client:
                was_sent = True
                request = types.SendMessageRequest(message=message)
                [reply] = [each async for each in client.send_message(request)]
        except ToolError as error:
            raise (OutcomeUnknown if was_sent else ToolError)(str(error)) from None
        except Exception as error:
            kind = OutcomeUnknown if was_sent and not _was_refused(error) else ToolError
            raise kind(f"The A2A agent could not be asked: {_describe(error)}") from None
        if reply.HasField("task"):
            return _snapshot(reply.task)
        done = types.TaskStatus(state=types.TaskState.TASK_STATE_COMPLETED, message=reply.message)
        return _snapshot(types.Task(status=done))

    async def wait(self, task_id: str) -> Snapshot:
        """Ask how a task stands until it has ended or needs input. The server may restart."""
        delay, last_heard = _FIRST_DELAY, anyio.current_time()
        while True:
            try:
                async with self._client() as client:
                    while True:
                        await anyio.sleep(delay := min(delay * 1.5, _MAX_DELAY))
                        with anyio.fail_after(_POLL_TIMEOUT):
                            request = types.GetTaskRequest(id=task_id, history_length=0)
                            task = _snapshot(await client.get_task(request))
                        if not is_working(task):
                            return task
                        last_heard = anyio.current_time()
            except ToolError:
                raise
            except Exception as error:
                if not _is_transient(error) or anyio.current_time() > last_heard + _MAX_OUTAGE:
                    why = _describe(error)
                    raise OutcomeUnknown(f"The A2A agent's task was lost: {why}") from None
            await anyio.sleep(delay := min(delay * 1.5, _MAX_DELAY))

    async def cancel(self, task_id: str) -> None:
        """Ask the agent to stop a task. Nothing more can be done if that fails."""
        with anyio.move_on_after(_CANCEL_TIMEOUT, shield=True), suppress(Exception):
            async with self._client() as client:
                await client.cancel_task(types.CancelTaskRequest(id=task_id))

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Client]:
        headers = dict(self._headers)
        TraceContextTextMapPropagator().inject(headers)
        async with httpx.AsyncClient(
            headers=headers,
            timeout=_TIMEOUT,
            verify=_tls_context(),
            event_hooks={"response": [_limit_size]},
        ) as http:
            config = ClientConfig(
                httpx_client=http,
                streaming=False,
                polling=True,
                supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
            )
            factory = ClientFactory(config)
            if self._card is None:
                card = await A2ACardResolver(http, str(self._url)).get_agent_card()
                self._card = self._with_own_interfaces(card)
            yield factory.create(self._card)

    def _with_own_interfaces(self, card: types.AgentCard) -> types.AgentCard:
        """Keep a card from directing the task, and the credentials, to another server."""
        own = [i for i in card.supported_interfaces if _origin(i.url) == _origin(self._url)]
        if not own:
            raise ToolError(
                "The A2A agent's card names no address on the server that it came from. Give "
                "A2AAgent the address that is in the card."
            )
        return types.AgentCard(capabilities=card.capabilities, supported_interfaces=own)


def _origin(url: httpx.URL | str) -> tuple[str, str, int | None]:
    url = httpx.URL(url)
    return url.scheme, url.host, url.port


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()  # loading the certificates takes tens of milliseconds


class _LimitedStream(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise ToolError("The A2A agent's reply is larger than 32 MiB.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _limit_size(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise ToolError("The A2A agent compressed its reply, although it was asked not to.")
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _LimitedStream(response.stream)


def _status_of(error: Exception) -> int | None:
    cause = error.__cause__
    return cause.response.status_code if isinstance(cause, httpx.HTTPStatusError) else None


def _is_protocol_error(error: Exception) -> bool:
    return isinstance(error, A2AError) and not isinstance(error, A2AClientError | InternalError)


def _was_refused(error: Exception) -> bool:
    """Return whether the error shows that the agent did not take the message."""
    if isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout):
        return True
    return _is_protocol_error(error) or (_status_of(error) or 500) < 500


def _is_transient(error: Exception) -> bool:
    if (status := _status_of(error)) is not None:
        return status == 429 or status >= 500
    is_network = isinstance(error.__cause__, httpx.TransportError)
    return is_network or isinstance(error, TimeoutError | InternalError)


def _describe(error: Exception) -> str:
    """Leave out the URL, which may hold a secret, and the server's text, which is not trusted."""
    if (status := _status_of(error)) is not None and not _is_protocol_error(error):
        return f"HTTP status {status}."
    is_wrapped = isinstance(error, A2AClientError) and error.__cause__ is not None
    return f"{type(error.__cause__ if is_wrapped else error).__name__}."


def _snapshot(task: types.Task) -> Snapshot:
    said = task.status.message.parts
    # The text parts of one artifact are the chunks in which it was streamed.
    parts = [
        part
        for artifact in task.artifacts
        for part in (
            [types.Part(text=text_of(artifact.parts, ""))]
            if all(each.HasField("text") for each in artifact.parts)
            else artifact.parts
        )
    ]
    details = [data_of(part.data) for part in said if part.HasField("data")]
    pending = _field(details[0], "pending", list) if details else []
    usage = _field(data_of(task.metadata), "usage", dict)
    return Snapshot(
        id=task.id,
        context_id=task.context_id,
        state=types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower(),
        output=to_data(value_of(parts or said)),
        message=text_of(said),
        pending=[item for item in pending if isinstance(item, dict)],
        tokens=int(_amount(usage.get("tokens"))),
        usd=_amount(usage.get("usd")),
    )


def _field(data: object, name: str, kind: type) -> Any:
    value = data.get(name) if isinstance(data, dict) else None
    return value if isinstance(value, kind) else kind()


def _amount(value: object) -> float:
    return float(value) if isinstance(value, int | float) and 0 <= value < math.inf else 0.0
