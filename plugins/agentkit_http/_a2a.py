"""The routes under `/a2a`, which the A2A plugin answers.

Plugins do not import each other. That one offers a function through the optional hook
`register_http_protocols`, and gets an `Access` with each request, so the rules about callers
stay here.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import quote

import anyio
from fastapi import APIRouter, Request, Response

from agentkit import BaseAgent, Event, MissingExtra, Pending, RunInfo, Runtime, Task
from agentkit_http._caller import Caller, id_prefix
from agentkit_http._errors import ApiError, as_api_error, invalid, not_found
from agentkit_http._following import follow, read_answer
from agentkit_http._gateway import AuthenticatedRoute, Gateway, caller_of, gateway_of
from agentkit_http._models import MAX_ID_LENGTH
from agentkit_http._sse import EventStreamResponse, cancel_on_disconnect
from agentkit_http._views import error_message

router = APIRouter(route_class=AuthenticatedRoute, include_in_schema=False)
Respond = Callable[[Request, "Access"], Awaitable[Response]]


@router.api_route("/a2a/{target:path}", methods=["GET", "POST", "DELETE"])
async def serve_a2a(request: Request, target: str) -> Response:
    gateway, caller = gateway_of(request), caller_of(request)
    agents = gateway.service.agents(caller)
    names = [name for name in agents if f"{target}/".startswith(f"{name}/")]  # one may hold a slash
    if (name := max(names, key=len, default=None)) is None:
        raise not_found("agent", target.partition("/")[0])
    await request.body()  # the SDK would hide the refusal of a body that is too large
    state = request.app.state
    if not hasattr(state, "respond_to_a2a"):  # importing the SDK takes about a second
        state.respond_to_a2a = await anyio.to_thread.run_sync(_loader(gateway.service.runtime))
    path = f"{request.scope.get('root_path', '')}/a2a/{name}"
    url = str(request.base_url.replace(path=quote(path)))
    access = Access(gateway, caller, agents[name], url=url, path=target.removeprefix(name) or "/")
    outcome: Response | Exception = Response(status_code=499)  # the client has left
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_on_disconnect, request.receive, tasks.cancel_scope)
        try:
            outcome = await state.respond_to_a2a(request, access)
        except Exception as error:
            outcome = error  # raised below, so that no exception group wraps it
        tasks.cancel_scope.cancel()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _loader(runtime: Runtime) -> Callable[[], Respond]:
    def load() -> Respond:
        for plugin in plugins:
            hook = getattr(plugin, "register_http_protocols", None)
            if hook is not None and (loader := hook().get("a2a")):
                try:
                    respond: Respond = loader()
                except MissingExtra:
                    break
                return respond
        raise ApiError(404, "This server does not speak A2A, because it lacks the extra 'a2a'.")

    plugins = runtime.plugins().values()
    return load


class Access:
    """What one caller can do with one agent. `agentkit_a2a._access` describes each method."""

    def __init__(
        self, gateway: Gateway, caller: Caller, agent: BaseAgent[Any], *, url: str, path: str
    ) -> None:
        self.agent = agent
        self.url = url
        self.path = path
        self._gateway = gateway
        self._service = gateway.service
        self._caller = caller

    async def start(
        self, task: Task[Any], *, session_id: str | None, metadata: Mapping[str, Any]
    ) -> str:
        if len(session_id or "") > MAX_ID_LENGTH:
            raise invalid("contextId", f"It can have at most {MAX_ID_LENGTH} characters.")
        accepted = await self._service.start(
            self._caller, self.agent, task, session_id=session_id, metadata=metadata
        )
        return accepted.run_id

    async def run(self, run_id: str) -> RunInfo:
        info = await self._service.run(self._caller, run_id, full=True)
        if info.agent != self.agent.name or not info.records_events:
            raise not_found("run", run_id)
        return info

    async def runs(self, *, session_id: str | None, limit: int) -> list[RunInfo]:
        found = await self._service.runs(
            self._caller, limit=limit, agent=self.agent.name, session_id=session_id
        )
        return [info for info in found if info.records_events]

    async def cancel(self, run_id: str) -> bool:
        return await self._service.cancel(self._caller, run_id)

    async def may_answer(self, item: Pending) -> bool:
        return await self._service.may_answer(self._caller, item)

    async def answer(self, item: Pending, payload: object) -> None:
        await self._service.check_may_answer(self._caller, item)
        action, details = read_answer(item, payload, "message.parts")
        await self._service.answer(self._caller, item.id, action, **details)

    def follow(self, run_id: str, after: int) -> AsyncGenerator[Event, None]:
        return follow(self._service.runtime, run_id, after)

    def session_name(self, info: RunInfo) -> str:
        return (info.session_id or info.run_id).removeprefix(id_prefix(self._caller))

    def error_message(self, error: Exception) -> str:
        return error_message(self._caller, error)

    def refusal(self, error: Exception) -> ApiError:
        return as_api_error(error)

    def check_room_to_wait(self) -> None:
        self._gateway.streams.check(self._caller)

    def waiting(self) -> AbstractContextManager[None]:
        return self._gateway.open_stream(self._caller)

    def stream(self, frames: AsyncGenerator[str, None]) -> Response:
        return EventStreamResponse(self._gateway, self._caller, frames)
