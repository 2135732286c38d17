"""A response that streams server-sent events."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import anyio
from fastapi import Response
from starlette.types import Receive, Scope, Send

from agentkit import NotFound, StoreError
from agentkit_http._caller import Caller
from agentkit_http._gateway import Gateway

log = logging.getLogger("agentkit")
MEDIA_TYPE = "text/event-stream"
_HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}


class EventStreamResponse(Response):
    """Sends frames until they end, the client leaves or the server stops.

    The next frame is asked for only when the last has been sent, so a slow client costs no memory.

    Args:
        gateway: Counts the stream, and ends it when the server stops.
        caller: Whose stream it is.
        frames: Whole events in the wire format, each ending in a blank line.
        farewell: The last frame, if the server stops before the others have ended.
    """

    media_type = MEDIA_TYPE

    def __init__(
        self,
        gateway: Gateway,
        caller: Caller,
        frames: AsyncGenerator[str, None],
        *,
        farewell: str = "",
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(_HEADERS)
        self._gateway = gateway
        self._caller = caller
        self._frames = frames
        self._farewell = farewell
        self._is_sending = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._gateway.open_stream(self._caller):
            with anyio.CancelScope(shield=True):
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_alive, receive, send, tasks.cancel_scope)
                await self._send_frames(send)
                self._farewell = ""
                tasks.cancel_scope.cancel()
        with suppress(OSError):
            await send({"type": "http.response.body", "body": self._farewell.encode()})

    async def _send_frames(self, send: Send) -> None:
        try:
            async with aclosing(self._frames):
                async for frame in self._frames:
                    await self._send(send, frame)
        except NotFound:  # the run was deleted, which the client learns when it reconnects
            pass
        except StoreError as error:
            log.warning("An event stream was closed because the store failed: %s", error)

    async def _keep_alive(self, receive: Receive, send: Send, scope: anyio.CancelScope) -> None:
        while not scope.cancel_called:
            with anyio.move_on_after(self._gateway.keep_alive):
                await cancel_on_disconnect(receive, scope)
            if not (self._is_sending or scope.cancel_called):
                await self._send(send, ": keep-alive\n\n")

    async def _send(self, send: Send, frame: str) -> None:
        self._is_sending = True
        with suppress(OSError):  # some servers raise this once the client has left
            await send({"type": "http.response.body", "body": frame.encode(), "more_body": True})
        self._is_sending = False


async def cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    with suppress(Exception):  # a GET request may have a body that is too large
        while (await receive())["type"] != "http.disconnect":
            pass
    scope.cancel()
