"""The state that all routes of one application share, and how a route learns who is calling."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

import anyio
from fastapi import Request, Response
from fastapi.routing import APIRoute
from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agentkit import UsageError
from agentkit_http._caller import Caller
from agentkit_http._errors import ApiError, error_response
from agentkit_http._limits import OpenStreams
from agentkit_http._service import RunService

Authenticate = Callable[[Request], Awaitable[Caller | None] | Caller | None]
_CALLER_KEY = "agentkit.caller"


class Gateway:
    """Lets requests in, and knows which streams are open.

    Args:
        service: What callers can do.
        authenticate: The application's function that identifies a request's caller.
        max_streams: How many streams a caller may have open, or None for the default.
        keep_alive: The seconds between the comments that keep an idle stream open.
    """

    def __init__(
        self,
        service: RunService,
        authenticate: Authenticate,
        *,
        max_streams: int | None,
        keep_alive: float,
    ) -> None:
        self.service = service
        self.streams = OpenStreams(max_streams)
        self.keep_alive = keep_alive
        self._authenticate = authenticate
        self._has_started_agents = False
        self._is_stopping = False
        self._stream_scopes: set[anyio.CancelScope] = set()

    async def admit(self, request: Request) -> Caller:
        """Return the request's caller, or refuse it with status 401 or 503."""
        answer = self._authenticate(request)
        caller = await answer if inspect.isawaitable(answer) else answer
        if caller is None:
            raise ApiError(401, "The request has no valid credentials.")
        if not isinstance(caller, Caller):
            kind = type(caller).__name__
            raise UsageError(f"authenticate must return a Caller or None, but returned a {kind}.")
        await self.check_ready()
        request.scope[_CALLER_KEY] = caller
        return caller

    async def check_ready(self) -> None:
        """Refuse with status 503 unless the server is taking work."""
        if self._is_stopping:
            raise ApiError(503, "The server is stopping. Try again.")
        if not self.service.runtime.is_open:
            raise ApiError(503, "The runtime is not open. Open it in the application's lifespan.")
        if not self._has_started_agents:  # a mounted application is not told of the lifespan
            await self._start_agents()

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        """Open the runtime, unless the application has, and start the agents."""
        async with AsyncExitStack() as stack:
            if not self.service.runtime.is_open:
                await stack.enter_async_context(self.service.runtime)
            await self._start_agents()
            self._is_stopping = False
            try:
                yield
            finally:
                self.stop()

    def stop(self) -> None:
        """Refuse further requests, and end the streams so that their clients go elsewhere."""
        self._is_stopping = True
        for scope in self._stream_scopes:
            scope.cancel()

    @contextmanager
    def open_stream(self, caller: Caller) -> Iterator[None]:
        """Count a stream for the length of a block, which is cancelled if the server stops."""
        with self.streams.counted(caller), anyio.CancelScope() as scope:
            self._stream_scopes.add(scope)
            if self._is_stopping:
                scope.cancel()
            try:
                yield
            finally:
                self._stream_scopes.discard(scope)

    async def _start_agents(self) -> None:
        runtime = self.service.runtime
        stand_in = type(runtime.remote("any"))  # its agent is started in another process
        offered = self.service.offered.values()
        await runtime.start(*(agent for agent in offered if not isinstance(agent, stand_in)))
        self._has_started_agents = True


class AuthenticatedRoute(APIRoute):
    """A route that identifies its caller before the body is read. See `caller_of`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_for_caller(request: Request) -> Response:
            try:
                await gateway_of(request).admit(request)
                with continued_trace(request):
                    return await handle(request)
            except Exception as error:
                return error_response(error)

        return handle_for_caller


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def service_of(request: Request) -> RunService:
    return gateway_of(request).service


def caller_of(request: Request) -> Caller:
    """Return the caller of a request to an `AuthenticatedRoute`."""
    caller: Caller = request.scope[_CALLER_KEY]
    return caller


@contextmanager
def continued_trace(request: Request) -> Iterator[None]:
    """Make the span in a `traceparent` header the parent of the runs that begin in the block."""
    if "traceparent" not in request.headers:
        yield
        return
    incoming = TraceContextTextMapPropagator().extract(request.headers, context.get_current())
    trace_ids = {
        trace.get_current_span(each).get_span_context().trace_id for each in (incoming, None)
    }
    # If the application's own instrumentation has continued the trace, its span is the parent.
    token = context.attach(incoming if len(trace_ids) > 1 else context.get_current())
    try:
        yield
    finally:
        context.detach(token)
