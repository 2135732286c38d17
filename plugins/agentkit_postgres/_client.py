"""Calls to the schema's functions. They are retried during an outage, but take effect once."""

import asyncio
import logging
import math
import re
import ssl
import time
from functools import lru_cache
from typing import Any

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled

from agentkit import AgentkitError
from agentkit.plugin import PerLoop, require
from agentkit_postgres._pool import TOO_MANY_CONNECTIONS, Pool
from agentkit_postgres._schema import UnusableSchema
from agentkit_postgres._url import Settings

log = logging.getLogger("agentkit")
MAX_PAUSE = 0.25
# If the server has never answered, the address is probably wrong, so the call gives up sooner.
_FIRST_CONTACT_TIMEOUT = 2.0

# The following are SQLSTATE codes, or the two characters that begin a class of them.
_STARTING_UP = "57P03"
_OUTAGES = (
    "08",  # The connection failed.
    *("57P01", "57P02", _STARTING_UP, "57P05"),  # The server ended or refused the session.
    "25006",  # The server has become a standby.
    TOO_MANY_CONNECTIONS,
)
# The server undid the statement, and it may well succeed the next time.
_COLLISIONS = ("40001", "40P01", "53200", "55P03")
_HINTS = {
    "26000": "If you connect through a pooler, add pgbouncer=true to the URL.",
    "28P01": "Check the user and the password in the URL.",
    "28000": "Check the user and sslmode in the URL, and the server's pg_hba.conf.",
    "3D000": "Create the database, or name another one in the URL.",
    "42501": "The user needs the right to connect to the database, and the grants that "
    "`agentkit postgres sql --user USER` prints.",
    "53100": "The server's disk is full, so nothing was written. Free some space or prune runs.",
    "25006": "The server is read-only. Connect to the primary.",
    TOO_MANY_CONNECTIONS: "Lower the URL's pool_size, or connect through PgBouncer.",
}


class Client:
    """Calls the functions that the `.sql` files of this package define.

    Their only array parameters are `text[]`. For any other kind of array, asyncpg would query the
    catalog on each new connection, which takes longer than connecting does.

    Args:
        settings: The server's address and the URL's options.
        error_class: The class of the error to raise when a call fails.
    """

    def __init__(self, settings: Settings, error_class: type[AgentkitError]) -> None:
        self._asyncpg = require("asyncpg", extra="postgres")
        self._settings = settings
        self._error_class = error_class
        self._pools = PerLoop(lambda: Pool(settings), library="asyncpg")
        self._ever_reached = False
        self._down_since: float | None = None
        self._last_failure = ""
        self._failed_at = self._recovered_at = -math.inf

    @property
    def is_stable(self) -> bool:
        """Whether other processes have had time to reconnect since the last outage."""
        since_recovery = time.monotonic() - self._recovered_at
        return self._down_since is None and since_recovery > self._settings.lease

    async def call(self, function: str, *arguments: object, retry: bool = True) -> list[Any]:
        """Call a function that does no harm if it runs twice, and return its rows."""
        return await self.query(self._sql(function, len(arguments)), *arguments, retry=retry)

    async def query(self, sql: str, *arguments: object, retry: bool = True) -> list[Any]:
        """Run a statement that does no harm if it runs twice, and return its rows."""
        pool, began = self._pools.get(), time.monotonic()
        slot = await pool.take_slot()
        try:
            pause = 0.0
            while True:
                outcome = await pool.run_in_task(slot, sql, arguments, self._time_limit(began))
                if isinstance(outcome, list):
                    return self._succeed(outcome)
                pause = await self._pause_or_raise(pool, outcome, began, pause, retry=retry)
        finally:
            pool.release_slot(slot)

    async def call_once(self, function: str, *arguments: object) -> Any:
        """Call a function that must not take effect twice, and return its result.

        The function's first three parameters are a slot, a serial and whether this is a retry.
        With them it saves its result in `receipts`, and answers a retry from there.
        """
        sql = self._sql(function, 3 + len(arguments))
        pool, began = self._pools.get(), time.monotonic()
        await checkpoint_if_cancelled()
        slot = await pool.take_slot()
        try:
            serial, pause = pool.next_serial(), 0.0
            while True:
                limit = self._time_limit(began)
                # Once a write is on its way, the caller must learn whether it was made.
                with anyio.CancelScope(shield=True):
                    try:
                        outcome = await pool.run(sql, (slot, serial, pause > 0, *arguments), limit)
                    except asyncio.CancelledError:
                        # No shield stops `Task.cancel`. Settle the write with a retry, or it
                        # might take effect after whatever the caller does next.
                        await pool.run_in_task(slot, sql, (slot, serial, True, *arguments), limit)
                        raise
                if isinstance(outcome, list):
                    return self._succeed(outcome)[0][0]
                pause = await self._pause_or_raise(pool, outcome, began, pause, retry=True)
        finally:
            pool.release_slot(slot)

    async def aclose(self) -> None:
        """Close the running event loop's connections."""
        if (pool := self._pools.pop()) is not None:
            await pool.aclose()
            await cancel_shielded_checkpoint()  # asyncio closes the sockets in its next step.

    def _sql(self, function: str, argument_count: int) -> str:
        return _call_sql(self._settings.schema, function, argument_count)

    def _time_limit(self, began: float) -> float:
        """Return the seconds that a call's next attempt may take, or raise if it gets none."""
        timeout, waited = self._settings.timeout, time.monotonic() - began
        if self._failed_at < began:
            # A connection may have died without a sign, so this leaves time for another attempt.
            return timeout / 3
        if self._down_since is not None and self._is_overdue(began):
            # The call spent its time waiting for a slot, behind others that got no answer.
            raise self._make_error(f"could not be reached for {waited:.0f} s", self._last_failure)
        return max(timeout / 3, timeout - waited)  # The statement may merely be slow.

    def _succeed(self, rows: list[Any]) -> list[Any]:
        if self._down_since is not None and self._ever_reached:
            self._recovered_at = time.monotonic()
            log.info("PostgreSQL at %s is back.", self._settings.label)
        self._ever_reached, self._down_since = True, None
        return rows

    async def _pause_or_raise(
        self, pool: Pool, error: Exception, began: float, pause: float, *, retry: bool
    ) -> float:
        """Wait before the next attempt and return the next pause, or give up and raise."""
        waited = time.monotonic() - began
        if self._is_outage(error):
            pool.close_idle()  # The other connections have most likely failed too.
            is_overdue = self._is_overdue(began)
            self._note_outage(error)
            if is_overdue or not retry:
                what = f"could not be reached for {waited:.0f} s"
                raise self._make_error(what, self._last_failure)
        elif _sqlstate(error) not in _COLLISIONS or waited > self._settings.timeout:
            raise self._make_error("failed", self._describe(error))
        await anyio.sleep(pause)
        return min(pause * 2 + 0.01, MAX_PAUSE)

    def _is_overdue(self, began: float) -> bool:
        """Return whether a call has waited long enough for an outage to end."""
        if self._down_since is None:
            # Other calls succeed, so this one is being held up, or is too slow ever to finish.
            return time.monotonic() - began > 2 * self._settings.timeout
        timeout = self._settings.timeout
        if not self._ever_reached:
            timeout = min(timeout, _FIRST_CONTACT_TIMEOUT)
        # Even if this process was stalled for the whole time, it tries for a moment longer.
        grace = min(timeout / 3, MAX_PAUSE)
        return time.monotonic() > max(began + timeout, self._down_since + grace)

    def _is_outage(self, error: Exception) -> bool:
        if isinstance(error, ssl.SSLCertVerificationError | ValueError):
            return False
        asyncpg = self._asyncpg
        return _sqlstate(error).startswith(_OUTAGES) or isinstance(
            error,
            OSError
            | asyncpg.InterfaceError
            | asyncpg.InternalClientError
            | asyncpg.TargetServerAttributeNotMatched,
        )

    def _note_outage(self, error: Exception) -> None:
        self._failed_at, self._last_failure = time.monotonic(), self._describe(error)
        self._ever_reached |= _sqlstate(error) == _STARTING_UP
        if self._down_since is None:
            self._down_since = self._failed_at
            if self._ever_reached:
                what = "cannot be reached, so calls will wait"
                log.warning("%s", self._make_error(what, self._last_failure))

    def _make_error(self, what: str, cause: str) -> AgentkitError:
        """Build the error to raise. The cause is not chained, since it may quote the password."""
        return self._error_class(f"PostgreSQL at {self._settings.label} {what}: {cause}")

    def _describe(self, error: Exception) -> str:
        if isinstance(error, UnusableSchema):
            return str(error)
        # The rest of a server's error is left out, because it may quote stored data.
        cause = str(error).partition("\n")[0].rstrip(".") or "it does not answer"
        for secret in self._settings.secrets:
            # Masking a part of the message's own wording would give a weak password away.
            if _sqlstate(error):  # The server puts quotes around whatever it repeats.
                cause = cause.replace(f'"{secret}"', '"***"')
            else:
                cause = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", cause)
        return f"{cause}. {_hint(error)}".strip()


@lru_cache(maxsize=256)
def _call_sql(schema: str, function: str, argument_count: int) -> str:
    parameters = ", ".join(f"${number + 1}" for number in range(argument_count))
    return f'SELECT * FROM "{schema}".{function}({parameters})'


def _sqlstate(error: Exception) -> str:
    return getattr(error, "sqlstate", None) or ""


def _hint(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return "Check sslmode in the URL, and the files that its ssl options name."
    if isinstance(error, FileNotFoundError):
        return "Check that the server is running, and has its Unix socket in that folder."
    if isinstance(error, OSError):
        return "Check the host and the port, and that the server is running."
    return _HINTS.get(_sqlstate(error), "")
