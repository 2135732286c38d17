"""Calls to one Lua script on the server, which ride out an outage and take effect once."""

import asyncio
import hashlib
import logging
import math
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentkit import AgentkitError, UsageError
from agentkit.plugin import require
from agentkit_redis._pipeline import Pipeline
from agentkit_redis._url import Settings

if TYPE_CHECKING:
    from redis.asyncio import Connection

log = logging.getLogger("agentkit")
Argument = bytes | str | int
MAX_PAUSE = 0.25
_FIRST_CONTACT = 2.0  # a wrong address should not take the whole timeout to show
_PASSING = ("BUSY", "MASTERDOWN", "NOSCRIPT", "READONLY")
_HINTS = {
    "OOM": "Redis is out of memory. Nothing was written; prune runs or raise maxmemory.",
    "WRONGTYPE": "Another program uses these keys. Choose another ?prefix=.",
}


def running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError(
            "The Redis store and bus run on asyncio only, as redis-py does. "
            "On trio, use sqlite:// or memory://."
        ) from None


class Link:
    """The operations of `script`. Whatever goes wrong is raised as `failure`."""

    def __init__(self, settings: Settings, script: str, failure: type[AgentkitError]) -> None:
        self._redis = require("redis.asyncio", extra="redis")
        self._settings = settings
        self._failure = failure
        lua = files("agentkit_redis")
        self._script = b"".join(
            [(lua / "_prelude.lua").read_bytes(), (lua / script).read_bytes(), b"return run()"]
        )
        # In braces, so that no prefix is the beginning of another's keys.
        self.prefix = f"{{{settings.prefix}}}:"
        self._head = ("EVALSHA", hashlib.sha1(self._script).hexdigest(), 1, self.prefix)
        self._pipelines: dict[asyncio.AbstractEventLoop, Pipeline] = {}
        self._reached = self._down = False
        self.recovered_at = -math.inf

    @property
    def steady(self) -> bool:
        """Whether other processes have had the time to come back from any outage seen here."""
        return not self._down and anyio.current_time() - self.recovered_at > self._settings.lease

    def connection(self) -> "Connection":
        kind = self._redis.SSLConnection if self._settings.tls else self._redis.Connection
        made: Connection = kind(
            **self._settings.connection,
            protocol=2,
            socket_timeout=None,
            socket_connect_timeout=None,
            driver_info=None,
        )
        return made

    async def call(self, operation: str, *arguments: Argument, retry: bool = True) -> Any:
        """For an operation that does no harm if it runs twice."""
        return await self._call(self._pipeline(), ("", operation, *arguments), retry, False)

    async def call_once(self, operation: str, *arguments: Argument) -> Any:
        """For one that must not run twice. Its reply is JSON text.

        The server keeps the reply in a slot that only this call uses, and gives it to a retry.
        """
        pipeline = self._pipeline()
        await checkpoint_if_cancelled()
        serial = next(pipeline.serials)
        slot = pipeline.free_slots.pop() if pipeline.free_slots else serial
        receipt = f"{pipeline.id} {slot} {serial} {math.ceil(self._settings.timeout) * 2 + 60}"
        try:
            return await self._call(pipeline, (receipt, operation, *arguments), True, True)
        finally:
            pipeline.free_slots.append(slot)

    async def aclose(self) -> None:
        if self._pipelines and (pipeline := self._pipelines.pop(running_loop(), None)):
            with anyio.CancelScope(shield=True):
                await pipeline.connection.disconnect(nowait=True)

    def _pipeline(self) -> Pipeline:
        loop = running_loop()
        if (pipeline := self._pipelines.get(loop)) is None:
            pipeline = Pipeline(self.connection(), self._script, self._settings.timeout / 3)
            kept = {other: p for other, p in self._pipelines.items() if not other.is_closed()}
            self._pipelines = kept | {loop: pipeline}
        return pipeline

    async def _call(
        self, pipeline: Pipeline, arguments: tuple[Argument, ...], retry: bool, shield: bool
    ) -> Any:
        packed = pipeline.connection.pack_command(*self._head, *arguments)
        began, pause, timeout = anyio.current_time(), 0.0, self._settings.timeout
        while True:
            if shield:  # a write that is on its way is seen through, so its caller learns of it
                with anyio.CancelScope(shield=True):
                    reply = await pipeline.execute(packed)
            else:
                reply = await pipeline.execute(packed)
            if not isinstance(reply, Exception):
                break
            if not self._is_outage(reply):
                raise self._explain("failed", reply)
            if isinstance(reply, self._redis.ResponseError):
                pipeline.reset()
            self._note_outage(reply)
            limit = timeout if self._reached else min(timeout, _FIRST_CONTACT)
            waited = anyio.current_time() - began
            # The first failure may be no more than a connection that went stale while idle.
            if not retry or (waited > limit and (pause or waited > 2 * timeout)):
                raise self._explain(f"could not be reached for {waited:.0f} s", reply)
            await anyio.sleep(pause)
            pause = min(pause * 2 + 0.01, MAX_PAUSE)
        if self._down:
            self.recovered_at = anyio.current_time()
            log.info("Redis at %s is back", self._settings.label)
        self._reached, self._down = True, False
        return reply

    def _is_outage(self, error: Exception) -> bool:
        redis = self._redis
        if isinstance(error, redis.AuthenticationError):
            return False
        if isinstance(error, redis.BusyLoadingError):
            self._reached = True
        lost = (redis.ConnectionError, redis.TimeoutError, OSError)
        return isinstance(error, lost) or getattr(error, "status_code", None) in _PASSING

    def _note_outage(self, error: Exception) -> None:
        if self._reached and not self._down:
            self._down = True
            log.warning("%s", self._explain("is out of reach, and is tried again", error))

    def _explain(self, what: str, error: Exception) -> AgentkitError:
        """The cause is not chained, since a server's error may quote the password."""
        cause = str(error).rstrip(".") or "it does not answer"
        if password := self._settings.connection["password"]:
            cause = cause.replace(password, "***")
        hint = _HINTS.get(getattr(error, "status_code", ""), "")
        if isinstance(error, self._redis.AuthenticationError):
            hint = "Check the user and password in the URL."
        return self._failure(f"Redis at {self._settings.label} {what}: {cause}. {hint}".strip())
