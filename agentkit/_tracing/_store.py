"""Keeps traces in a SQLite file, so that a run can be inspected without a tracing backend."""

import json
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from datetime import timedelta
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from agentkit._tracing._spans import (
    TracedRun,
    TracedSpan,
    from_sdk_span,
    summarize_run,
    unseeded_id_generator,
)
from agentkit._values._durations import in_seconds
from agentkit._values._errors import NotFound, StoreError, UsageError
from agentkit._values._forking import hold_during_fork, reset_in_child

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
else:
    # The SDK is slow to import, and it needs only a processor's methods, not its base class.
    SpanProcessor = object

log = logging.getLogger("agentkit")
APPLICATION_ID = 0x41474B53  # "AGKS"
MAX_WAITING = 100_000
_BATCH_SECONDS = 0.1
_LOCK_TIMEOUT_SECONDS = 10.0
_ROWS_PER_STATEMENT = 1000

MIGRATIONS: Sequence[Sequence[str]] = (
    (
        "CREATE TABLE spans (trace_id TEXT NOT NULL, span_id TEXT NOT NULL, started REAL NOT NULL,"
        " run_id TEXT, root_id TEXT, data TEXT NOT NULL, PRIMARY KEY (trace_id, span_id))",
        "CREATE INDEX attempts ON spans (run_id, trace_id, started, root_id)"
        " WHERE run_id IS NOT NULL",
    ),
)
"""Step n upgrades a file from format n to n + 1. Add new steps, and never change an old one."""

# A remote child run is listed only if its root run is not in the file, as in a worker's own file.
_RUNS = """
SELECT run.trace_id, run.run_id, data FROM (
    SELECT trace_id, run_id, min(started) AS began FROM spans AS own
    WHERE run_id IS NOT NULL AND (run_id = root_id OR NOT EXISTS (
        SELECT 1 FROM spans WHERE run_id = own.root_id AND trace_id = own.trace_id))
    GROUP BY run_id, trace_id ORDER BY began DESC LIMIT ?
) AS run JOIN spans USING (run_id, trace_id) ORDER BY began DESC, run.run_id, started
"""
_BY_RUN = "SELECT trace_id FROM spans WHERE run_id = ? ORDER BY started DESC LIMIT 1"
_BY_PREFIX = "SELECT DISTINCT trace_id FROM spans WHERE trace_id BETWEEN ? AND ? || 'g' LIMIT 2"


class TraceStore(SpanProcessor):
    """An OpenTelemetry span processor that keeps spans in a SQLite file.

    Several processes can share the file. A thread writes the spans in batches, and the process
    does not exit until they are written. The methods that read are blocking, and they see every
    span that this object has been given.

    Args:
        path: The file, which is created if it does not exist.

    Raises:
        StoreError: The file cannot be opened, or is not a trace store that this release can read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self._reset_queue()
        reset_in_child(self, TraceStore._reset_queue)  # the parent writes what it has queued
        # SQLite would believe that a child which inherits a connection holds its file locks.
        self._connection_lock = threading.Lock()
        hold_during_fork(self._connection_lock)
        with self._connection() as db:
            if self._format(db) < len(MIGRATIONS):
                db.execute("BEGIN IMMEDIATE")
                for step in MIGRATIONS[self._format(db) :]:
                    for statement in step:
                        db.execute(statement)
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _reset_queue(self) -> None:
        self._waiting: dict[int, ReadableSpan] = {}
        self._dropped = 0
        self._writer: threading.Thread | None = None
        # This lock protects the three attributes above. It is never held while the file is in use.
        self._lock = threading.Lock()
        # Batches are written one at a time, so that a span's start cannot overwrite its end.
        self._write_lock = threading.Lock()

    def tracer_provider(self) -> "TracerProvider":
        """Return a new provider that writes to this store, for `Runtime(tracer_provider=...)`."""
        from opentelemetry.sdk.trace import TracerProvider

        provider = TracerProvider(id_generator=unseeded_id_generator())
        provider.add_span_processor(self)
        return provider

    def runs(
        self, *, status: str | None = None, agent: str | None = None, limit: int | None = 100
    ) -> list[TracedRun]:
        """List the runs in the file.

        Args:
            status: List only runs with this status, such as `failed`.
            agent: List only runs of the agent with this name.
            limit: The most runs to return, or None for all.

        Returns:
            The runs, newest first.

        Raises:
            StoreError: The file cannot be used.
        """
        self._write()
        everything = limit is None or status is not None or agent is not None
        with self._connection() as db:
            rows = db.execute(_RUNS, (-1 if everything else limit,))
            runs = (
                summarize_run([_load(row[2]) for row in attempts])
                for _, attempts in groupby(rows, key=lambda row: row[:2])
            )
            wanted = (r for r in runs if status in (None, r.status) and agent in (None, r.agent))
            return list(islice(wanted, limit))

    def trace(self, id: str) -> list[TracedSpan]:
        """Read one trace.

        Args:
            id: A run's id, a trace's id, or the first digits of a trace's id.

        Returns:
            The trace's spans, oldest first.

        Raises:
            NotFound: No run or trace matches.
            UsageError: Several traces begin with these digits.
            StoreError: The file cannot be used.
        """
        self._write()
        with self._connection() as db:
            wanted = (id.encode(errors="replace").decode(),)
            found = db.execute(_BY_RUN, wanted).fetchall()
            if id and not found:
                found = db.execute(_BY_PREFIX, wanted * 2).fetchall()
            if not found:
                raise NotFound(f"There is no run or trace {id!r} in {self.path}.")
            if len(found) > 1:
                raise UsageError(f"Several traces begin with {id!r}. Give more digits.")
            query = "SELECT data FROM spans WHERE trace_id = ? ORDER BY started"
            return [_load(data) for (data,) in db.execute(query, found[0])]

    def prune(self, *, older_than: float | timedelta) -> int:
        """Delete old traces.

        Args:
            older_than: An age, in seconds or as a `timedelta`. A trace is deleted if all its
                spans began longer ago than this.

        Returns:
            How many traces were deleted.

        Raises:
            StoreError: The file cannot be used.
        """
        self._write()
        with self._connection() as db:
            db.execute("BEGIN IMMEDIATE")
            old = db.execute(
                "SELECT trace_id FROM spans GROUP BY trace_id HAVING max(started) <= ?",
                (time.time() - in_seconds(older_than),),
            ).fetchall()
            db.executemany("DELETE FROM spans WHERE trace_id = ?", old)
        return len(old)

    def on_start(self, span: "Span", parent_context: "Context | None" = None) -> None:
        """Queue a span that has begun, so that the file shows what a killed process was doing.

        Args:
            span: The span. The SDK calls this method with each one.
            parent_context: It is part of the SDK's interface, and is ignored.
        """
        self.on_end(span)

    def _on_ending(self, span: "Span") -> None:
        """Do nothing. The SDK calls this method on every processor."""

    def on_end(self, span: "ReadableSpan") -> None:
        """Queue a span that has ended, to be written with the next batch.

        Args:
            span: The span. The SDK calls this method with each one.
        """
        assert span.context is not None
        with self._lock:
            if len(self._waiting) < MAX_WAITING or span.context.span_id in self._waiting:
                self._waiting[span.context.span_id] = span
            elif span.end_time is not None:
                self._dropped += 1
            if self._writer is not None and self._writer.is_alive():
                return
            self._writer = threading.Thread(target=self._write_batches, name="traces", daemon=False)
            # Once Python is exiting, it neither starts a thread nor waits for one.
            if threading.main_thread().is_alive():
                self._writer.start()
                return
        self.force_flush()

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Write the queued spans now.

        Args:
            timeout_millis: It is part of the SDK's interface, and is ignored.

        Returns:
            Whether they were written. If not, the error is logged, and they stay in the queue.
        """
        try:
            self._write()
        except StoreError as error:
            log.warning("%s", error)
            return False
        return True

    def shutdown(self) -> None:
        """Write the queued spans. The store has nothing to close, and can still be used."""
        self.force_flush()

    def _write_batches(self) -> None:
        while True:
            time.sleep(_BATCH_SECONDS)
            written = self.force_flush()
            with self._lock:
                if not (written and self._waiting):
                    self._writer = None
                    return

    def _write(self) -> None:
        with self._write_lock:
            with self._lock:
                batch, self._waiting = self._waiting, {}
                dropped, self._dropped = self._dropped, 0
            if dropped:
                log.warning("%d spans were dropped because %s cannot keep up.", dropped, self.path)
            if not batch:
                return
            try:
                with self._connection() as db:
                    _insert(db, [_row(from_sdk_span(span)) for span in batch.values()])
            except StoreError:
                with self._lock:
                    self._waiting = batch | self._waiting
                raise

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Open a connection for one transaction, so that threads never share one."""
        try:
            with (
                self._connection_lock,
                closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)) as db,
                db,
            ):
                yield db
        except sqlite3.Error as error:
            raise StoreError(f"The trace store {self.path} cannot be used: {error}.") from error

    def _format(self, db: sqlite3.Connection) -> int:
        """Return the file's format version, which is 0 for an empty file."""
        [(owner, version, used)] = db.execute(
            "SELECT *, EXISTS (SELECT 1 FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and (owner or version or used):
            raise StoreError(f"{self.path} is a database, but not of traces. Use another file.")
        if version > len(MIGRATIONS):
            raise StoreError(f"A newer agentkit wrote the traces in {self.path}. Upgrade agentkit.")
        return int(version)


def _insert(db: sqlite3.Connection, rows: Sequence[tuple[Any, ...]]) -> None:
    # `executemany` releases the GIL for each row, and a busy event loop is slow to give it back.
    # The writer would fall behind and drop spans, so each statement carries many rows.
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        chunk = rows[start : start + _ROWS_PER_STATEMENT]
        slots = ",".join(["(?,?,?,?,?,?)"] * len(chunk))
        db.execute(f"REPLACE INTO spans VALUES {slots}", [value for row in chunk for value in row])


def _row(span: TracedSpan) -> tuple[Any, ...]:
    root = span.attributes.get("agentkit.run.root")
    run = root and span.attributes.get("agentkit.run.id")
    data = {field.name: getattr(span, field.name) for field in fields(span)}
    text = json.dumps(data, separators=(",", ":"), default=repr)
    return span.trace_id, span.span_id, span.started_at, run, root, text


def _load(data: str) -> TracedSpan:
    return TracedSpan(**json.loads(data))
