"""Refuses requests from other origins' pages, and bodies that are too large."""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentkit_http._errors import ApiError, error_response


class RequestChecks:
    """ASGI middleware that applies both checks to every route.

    Args:
        app: The application to protect.
        allow_origins: The other origins whose pages may use it.
        max_body_size: The most bytes that a body may have.
    """

    def __init__(self, app: ASGIApp, *, allow_origins: Collection[str], max_body_size: int) -> None:
        self._app = app
        self._allow_origins = allow_origins
        self._max_body_size = max_body_size

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        if (refusal := self._refusal(Headers(scope=scope))) is not None:
            await error_response(refusal)(scope, receive, send)
            return
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_body_size:
                raise self._too_large()
            return message

        await self._app(scope, receive_within_limit, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if not self._is_origin_allowed(headers):
            return ApiError(403, "Pages of this origin may not use the server. See allow_origins.")
        length = headers.get("content-length", "")
        if length.isdecimal() and (len(length) > 18 or int(length) > self._max_body_size):
            return self._too_large()
        return None

    def _is_origin_allowed(self, headers: Headers) -> bool:
        """CORS alone would hide the reply from such a page, but still let its request act."""
        origin = headers.get("origin")
        if origin is None or origin in self._allow_origins or "*" in self._allow_origins:
            return True
        # Browsers set this header, and it stays right if a proxy changes `Host`.
        if (site := headers.get("sec-fetch-site")) is not None:
            return site == "same-origin"
        try:
            return urlsplit(origin).netloc == headers.get("host")
        except ValueError:
            return False

    def _too_large(self) -> ApiError:
        return ApiError(413, f"The body is larger than {self._max_body_size:,} bytes.")
