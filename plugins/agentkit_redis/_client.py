"""Calls to a Lua script on the server. They are retried during an outage, but take effect once."""

import hashlib
import logging
import math
import re
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit import AgentkitError
from agentkit.plugin import PerLoop, require
from agentkit_redis._pipeline import Pipeline
from agentkit_redis._url import Settings

if TYPE_CHECKING:
    from redis.asyncio import Connection

log = logging.getLogger("agentkit")
Argument = bytes | str | int
MAX_PAUSE = 0.25
# If the server has never answered, the address is probably wrong, so the call gives up sooner.
_FIRST_CONTACT_TIMEOUT = 2.0
_TEMPORARY_ERRORS = ("BUSY", "MASTERDOWN", "NOSCRIPT", "READONLY")
_HINTS = {
    "OOM": "Redis is out of memory. Nothing was written. Prune runs or raise maxmemory.",
    "WRONGTYPE": "Another program uses these keys. Choose another ?prefix=.",
}


class Client:
    """Calls the operations of one Lua script.

    Args:
        settings: The server's address and the URL's options.
        script: The name of the script's file in this package.
        error_class: The class of the error to raise when a call fails.
    """

    def __init__(self, settings: Settings, script: str, error_class: type[AgentkitError]) -> None:
        self._redis = require("redis.asyncio", extra="redis")
        self._settings = settings
        self._error_class = error_class
        lua = files("agentkit_redis")
        self._script = b"".join(
            [(lua / "_prelude.lua").read_bytes(), (lua / script).read_bytes(), b"return run()"]
        )
        # The braces keep one program's prefix from being the beginning of another's keys.
        self.prefix = f"{{{settings.prefix}}}:"
        self._command = ("EVALSHA", hashlib.sha1(self._script).hexdigest(), 1, self.prefix)
        self._pipelines = PerLoop(self._new_pipeline, library="redis-py")
        self._ever_reached = self._is_down = False
        self._recovered_at = -math.inf

    @property
    def is_stable(self) -> bool:
        """Whether other processes have had time to reconnect since the last outage."""
        return (
            not self._is_down and anyio.current_time() - self._recovered_at > self._settings.lease
        )

    def new_connection(self) -> "Connection":
        """Create a connection to the server, which connects on first use."""
        kind = self._redis.SSLConnection if self._settings.tls else self._redis.Connection
        connection: Connection = kind(
            **self._settings.connection,
            protocol=2,
            socket_timeout=None,
            socket_connect_timeout=None,
            driver_info=None,
        )
        return connection

    async def call(self, operation: str, *arguments: Argument, retry: bool = True) -> Any:
        """Call an operation that does no harm if it runs twice, and return its reply."""
        pipeline = self._pipelines.get()
        return await self._call(pipeline, ("", operation, *arguments), retry=retry, shield=False)

    async def call_once(self, operation: str, *arguments: Argument) -> Any:
        """Call an operation that must not run twice, and return its reply, which is JSON text.

        The call carries a receipt. The server saves its reply under that receipt, and answers a
        retry with the saved reply instead of running the operation again.
        """
        pipeline = self._pipelines.get()
        await checkpoint_if_cancelled()
        with pipeline.receipt(lifetime=math.ceil(self._settings.timeout) * 2 + 60) as receipt:
            command = (receipt, operation, *arguments)
            return await self._call(pipeline, command, retry=True, shield=True)

    async def aclose(self) -> None:
        """Close the running event loop's connection."""
        if (pipeline := self._pipelines.pop()) is not None:
            with anyio.CancelScope(shield=True):
                await pipeline.connection.disconnect(nowait=True)

    def _new_pipeline(self) -> Pipeline:
        return Pipeline(self.new_connection(), self._script, self._settings.timeout / 3)

    async def _call(
        self, pipeline: Pipeline, arguments: tuple[Argument, ...], *, retry: bool, shield: bool
    ) -> Any:
        packed = pipeline.connection.pack_command(*self._command, *arguments)
        began, pause, timeout = anyio.current_time(), 0.0, self._settings.timeout
        while True:
            if shield:  # Once a write is on its way, the caller must learn whether it was made.
                with anyio.CancelScope(shield=True):
                    reply = await pipeline.execute(packed)
            else:
                reply = await pipeline.execute(packed)
            if not isinstance(reply, Exception):
                break
            if not self._is_outage(reply):
                raise self._make_error("failed", reply)
            if isinstance(reply, self._redis.ResponseError):
                pipeline.reset()
            self._note_outage(reply)
            limit = timeout if self._ever_reached else min(timeout, _FIRST_CONTACT_TIMEOUT)
            waited = anyio.current_time() - began
            # The first failure may only mean that an idle connection went stale, so try again.
            if not retry or (waited > limit and (pause or waited > 2 * timeout)):
                raise self._make_error(f"could not be reached for {waited:.0f} s", reply)
            await anyio.sleep(pause)
            pause = min(pause * 2 + 0.01, MAX_PAUSE)
        if self._is_down:
            self._recovered_at = anyio.current_time()
            log.info("Redis at %s is back.", self._settings.label)
        self._ever_reached, self._is_down = True, False
        return reply

    def _is_outage(self, error: Exception) -> bool:
        redis = self._redis
        if isinstance(error, redis.AuthenticationError):
            return False
        if isinstance(error, redis.BusyLoadingError):
            self._ever_reached = True
        connection_errors = (redis.ConnectionError, redis.TimeoutError, OSError)
        return (
            isinstance(error, connection_errors)
            or getattr(error, "status_code", None) in _TEMPORARY_ERRORS
        )

    def _note_outage(self, error: Exception) -> None:
        if self._ever_reached and not self._is_down:
            self._is_down = True
            log.warning(
                "%s", self._make_error("cannot be reached, so calls will be retried", error)
            )

    def _make_error(self, what: str, error: Exception) -> AgentkitError:
        """Build the error to raise. The cause is not chained, since it may quote the password."""
        cause = str(error).rstrip(".") or "it does not answer"
        if password := self._settings.connection["password"]:
            # Masking a part of the message's own wording would give a weak password away.
            cause = re.sub(rf"(?<![\w-]){re.escape(password)}(?![\w-])", "***", cause)
        hint = _HINTS.get(getattr(error, "status_code", ""), "")
        if isinstance(error, self._redis.AuthenticationError):
            hint = "Check the user and password in the URL."
        return self._error_class(f"Redis at {self._settings.label} {what}: {cause}. {hint}".strip())
