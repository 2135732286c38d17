"""The attempts at a tool call that the guards have allowed: its retries and its doubts.

These fields of the call's record belong here:

- `began` counts the times that the tool was started, and `settled` those known to have failed.
- `retries` has the error of each attempt that is followed by another, and `retry_at` says when.
- `raw` is the tool's own outcome, if something else may follow before the call ends.
- `key` and `began_at` are the idempotency key and the time of the latest attempt.
- `reconciled` and `undo` are what `CallRecord` shows.
"""

from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._calls._clearance import ValidatedCall
from agentkit._calls._once import OnceClaim
from agentkit._calls._questions import ask
from agentkit._calls._reconciling import reconcile
from agentkit._calls._tool_files import keep_files
from agentkit._calls._tool_function import call_function
from agentkit._calls._waits import delay_until, wait_for_rate_limit
from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record, is_in_doubt
from agentkit._tools._threads import ThreadSlot
from agentkit._tools._tool import Tool, function_of
from agentkit._values._error_codec import dump_error
from agentkit._values._errors import AgentkitError, OutcomeUnknown, ToolCrashed, ToolError
from agentkit._values._files import has_files
from agentkit._values._json import digest
from agentkit._values._retry import Retry, delay_after, is_retried

_AFTER_NOT_EXECUTED = Retry(attempts=3, delay=0)
_REMEMBERED_CALLS = 10_000


def public_call_id(operation: Operation[Any], given: str | None) -> str:
    """Return the id that a call has in events, spans and pending items."""
    return given or digest([operation.scope.run.id, operation.key])


class ToolAttempts:
    """Runs the tool of one call until the call has an outcome.

    Args:
        operation: The call, which owns the record.
        caller: The scope that makes the call.
        call_id: The id that the caller gave the call, if any.
    """

    __slots__ = ("_call_id", "_caller", "_may_still_run", "_operation", "_run", "_scope")

    def __init__(self, operation: Operation[Any], caller: Scope, call_id: str | None) -> None:
        self._operation = operation
        self._scope = operation.scope
        self._run = caller.run
        self._caller = caller
        self._call_id = call_id
        self._may_still_run = False  # the latest attempt was left running in a thread

    async def run(self, call: ValidatedCall, details: Record, *, record_raw: bool) -> Any:
        """Return the tool's output as JSON data.

        Args:
            call: The call.
            details: Fields to record when the tool begins.
            record_raw: Store the tool's own outcome at once, so that nothing later can lose it.
        """
        tool = call.tool
        if tool.once:
            claim = OnceClaim(self._operation, call)
            async with claim.exclusively():
                try:
                    return await self._run_claimed(claim, call, details)
                finally:
                    if not self._run.suspending:
                        await claim.store_outcome()
        if record_raw:
            return await self._run_and_record_raw(call, details, is_doubted=False)
        if (
            tool.retry
            or tool.reconcile
            or self._operation.record
            or self._scope.config.after_restore
        ):
            return await self._run_until_settled(call, details, is_doubted=False)
        return await self._attempt(call, details, self._scope)

    async def _run_claimed(self, claim: OnceClaim, call: ValidatedCall, details: Record) -> Any:
        earlier = await claim.earlier_call()
        if earlier is not None and earlier.output is not None:
            if call.tool.untrusted:
                self._scope.state.lower_trust("untrusted")
            if self._operation.record.get("undo"):  # the effect is the other call's to undo
                self._operation.save({"undo": None})
            return earlier.output["out"]
        if earlier is not None:
            inherited = {n: earlier.record[n] for n in ("key", "began_at") if n in earlier.record}
            self._operation.save(self._intent(call.tool, details) | inherited)
        await claim.take(earlier)
        return await self._run_and_record_raw(call, details, is_doubted=earlier is not None)

    async def _run_and_record_raw(
        self, call: ValidatedCall, details: Record, *, is_doubted: bool
    ) -> Any:
        operation = self._operation
        try:
            output = await self._run_until_settled(call, details, is_doubted=is_doubted)
        except AgentkitError as error:
            if operation.record.get("began") and not self._run.suspending:
                raw: Record = {"error": dump_error(error)}
                raw["unknown"] = isinstance(error, OutcomeUnknown)
                raw["may_repeat"] = _may_repeat_after(call.tool, error)
                operation.save({"raw": raw})
                await self._run.flush()
            raise
        kept = await keep_files(self._scope, output) if has_files(output) else output
        operation.save({"raw": {"out": kept}})
        await self._run.flush()
        return output

    # Trying again

    async def _run_until_settled(
        self, call: ValidatedCall, details: Record, *, is_doubted: bool
    ) -> Any:
        tool, operation = call.tool, self._operation
        is_unrecorded = self._scope.config.after_restore and "after_restore" not in operation.record
        if is_unrecorded and not tool.idempotent:
            operation.save(self._intent(tool, details) | {"after_restore": True, "began_at": 0})
            is_doubted = True
        if is_doubted and (outcome := await self.settle_doubt(tool)) is not None:
            return outcome["out"]
        self._skip_questions(before=operation.record.get("began", 0) + 1)
        while True:
            scope = await self._next_scope()
            try:
                return await self._attempt_in_span(call, details, scope)
            except AgentkitError as raised:
                if self._run.suspending or not is_in_doubt(operation.record):
                    raise
                error = raised
            if isinstance(error, OutcomeUnknown) and not tool.idempotent:
                found = await self._reconcile(tool, has_ended=not self._may_still_run)
                if "out" in found:
                    return found["out"]
                if found.get("reconciled") != "not executed":
                    raise error
                if not await self._plan_retry(tool.retry or _AFTER_NOT_EXECUTED, error):
                    raise ToolError(f"Tool {tool.name!r} did not take effect.") from error
            elif (
                tool.retry is None
                or not is_retried(tool.retry, error)
                or operation.key in self._run.calls_with_doubt
                or not await self._plan_retry(tool.retry, error)
            ):
                raise error

    async def _plan_retry(self, retry: Retry, error: Exception) -> bool:
        """Record that an attempt has failed and another follows, unless none is left."""
        record = self._operation.record
        retries = [*record.get("retries", ()), str(error)[:500]]
        failures = len(retries) - record.get("earlier_retries", 0)
        if failures >= retry.attempts:
            return False
        retry_at = self._run.services.leases.clock.estimate() + delay_after(retry, failures)
        self._operation.save({"settled": record["began"], "retries": retries, "retry_at": retry_at})
        await self._run.flush()
        return True

    async def _next_scope(self) -> Scope:
        """Wait until the next attempt is due. Each retry has a scope, so that it begins afresh."""
        scope, record, run = self._scope, self._operation.record, self._run
        scope.given_key = record.get("key")
        if not (number := len(record.get("retries", ()))):
            return scope
        path = f"{scope.path}/ctx.attempt#{number}"
        if run.journal.has_unreplayed:
            scope.restore(run.journal.take_under(scope.path, but=path).values())
        await delay_until(
            self._caller, f"{path}/ctx.delay", record["retry_at"], scope.enclosing_calls
        )
        attempt = Scope(
            run, path, scope.config, scope.state, scope.enclosing_calls, scope.inside_tool
        )
        attempt.given_key = scope.idempotency_key
        return attempt

    # Calls in doubt

    async def settle_doubt(self, tool: Tool) -> Record | None:
        """Find out what became of a call that began and left no outcome.

        Returns:
            A record with the output in `out`, or None if the tool is to run again.

        Raises:
            OutcomeUnknown: A person has said to give up on the call.
        """
        record, tries = self._operation.record, self._operation.record["began"]
        key = f"{self._operation.key}/doubt#{tries}"
        self._skip_questions(before=tries)
        if self._run.journal.peek(key) is None:
            found = await self._reconcile(tool, has_ended=False)
            if "out" in found or found.get("reconciled") == "not executed":
                return found if "out" in found else None
        reason = f"Tool {tool.name!r} began and left no outcome."
        if record.get("after_restore") and not record["began_at"]:
            reason = f"Tool {tool.name!r} may have been called before the store was restored."
        # It is asked in the caller's scope, because the interrupted try may have left records.
        decision = await ask(
            self._caller,
            key,
            "in_doubt",
            f"{reason} It may or may not have had its effect.",
            tool=tool.name,
            arguments=record.get("used", record["args"]),
            call_id=public_call_id(self._operation, self._call_id),
            enclosing_calls=self._scope.enclosing_calls,
        )
        if decision.action == "reject":
            raise OutcomeUnknown(f"Tool {tool.name!r} was interrupted, and its outcome is unknown.")
        return {"out": decision.output} if decision.action == "resolve" else None

    def _skip_questions(self, *, before: int) -> None:
        """Pass over the questions about earlier attempts, which were answered long ago."""
        for number in range(1, before):
            self._run.journal.take(f"{self._operation.key}/doubt#{number}")

    async def _reconcile(self, tool: Tool, *, has_ended: bool) -> Record:
        if tool.reconcile is None:
            return {}
        operation = self._operation
        if "began_at" not in operation.record:  # the tool had no such function when it began
            now = self._run.services.leases.clock.estimate()
            operation.save({"key": self._scope.idempotency_key, "began_at": now})
        found = await reconcile(
            self._caller, tool, operation.record, operation.key, has_ended=has_ended
        )
        operation.save({"reconciled": found["reconciled"]})
        if "out" in found and tool.untrusted:
            self._scope.state.lower_trust("untrusted")
        return found

    # One attempt

    async def _attempt_in_span(self, call: ValidatedCall, details: Record, scope: Scope) -> Any:
        if not (retries := self._operation.record.get("retries")):
            return await self._attempt(call, details, scope)
        attributes = {"gen_ai.tool.name": call.tool.name, "agentkit.attempt": len(retries) + 1}
        with scope.span(f"retry {call.tool.name}", attributes):
            return await self._attempt(call, details, scope)

    async def _attempt(self, call: ValidatedCall, details: Record, scope: Scope) -> Any:
        if call.tool.rate_limit is not None:
            await wait_for_rate_limit(scope, call.tool.rate_limit, scope.enclosing_calls)
        if function_of(call.tool).is_async:
            return await self._record_and_call(call, details, scope, None)
        # The call has not begun, and its timeout does not run, until a thread is free.
        async with ThreadSlot(f"tool {call.tool.name!r}") as thread:
            return await self._record_and_call(call, details, scope, thread)

    def _intent(self, tool: Tool, details: Record) -> Record:
        """Return the fields which say that another attempt has begun."""
        record, services = self._operation.record, self._run.services
        intent: Record = {"began": record.get("began", 0) + 1, **details}
        if tool.idempotent:
            intent["idempotent"] = True
        if record.get("raw") is not None:  # middleware is trying again
            intent["raw"] = None
        if record.get("optional"):  # a retry was free to leave the call out until now
            intent["optional"] = False
        if tool.reconcile or tool.undo or tool.once:
            intent["key"] = record.get("key") or self._scope.idempotency_key
            intent["began_at"] = services.leases.clock.estimate()
        if tool.undo is not None:
            intent["undo"] = "available"
            services.undoable_calls[intent["key"]] = tool
            if len(services.undoable_calls) > _REMEMBERED_CALLS:
                del services.undoable_calls[next(iter(services.undoable_calls))]
        return intent

    async def _record_and_call(
        self, call: ValidatedCall, details: Record, scope: Scope, thread: ThreadSlot | None
    ) -> Any:
        """Store that the call has begun, and then make it."""
        tool, operation, run = call.tool, self._operation, self._run
        tries, raw = operation.record.get("began", 0), operation.record.get("raw")
        intent = self._intent(tool, details)
        # A tool that is entered again to be replayed leaves the journal as it is.
        if not (
            tool.idempotent
            and is_in_doubt(operation.record)
            and run.journal.first_unreplayed(scope.path)
        ):
            operation.save(intent)
        was_called = self._may_still_run = False
        try:
            if run.journal.needs_flush:
                await run.commit()
            await checkpoint_if_cancelled()
            was_called = True
            if tool.timeout is None:
                return await call_function(scope, call, thread)
            with run.activity.timeout(tool.timeout):
                return await call_function(scope, call, thread)
            too_slow = f"Tool {tool.name!r} did not finish in {tool.timeout:g} s"
            if tool.idempotent or (thread is not None and not thread.started):
                raise ToolError(f"{too_slow}.")
            self._may_still_run = thread is not None
            raise OutcomeUnknown(f"{too_slow}, so its outcome is unknown.")
        finally:
            if not (was_called if thread is None else thread.started):
                operation.save(
                    {"began": tries, "raw": raw}
                )  # a call that never ran is not in doubt


def _may_repeat_after(tool: Tool, error: Exception) -> bool:
    """Return whether an error shows that a call of a tool with `once` has had no effect."""
    if isinstance(error, OutcomeUnknown) or getattr(error, "has_run", False):
        return False
    is_declared = isinstance(error, ToolError) and not isinstance(error, ToolCrashed)
    return is_declared or is_retried(tool.retry, error)
