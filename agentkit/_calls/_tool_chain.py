"""A tool call, from the caller's request to its recorded outcome.

A call passes these in order: replay, tracing, validation, policy, budget, approval, middleware,
the record that it has begun, its timeout, and the record of its outcome.
"""

import logging
from collections.abc import Mapping
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled

from agentkit._calls._clearance import ValidatedCall, get_approval, may_need_approval, validate_call
from agentkit._calls._middleware import Call, run_middleware
from agentkit._calls._questions import ask
from agentkit._calls._tool_files import keep_files
from agentkit._calls._waits import wait_for_rate_limit
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._failures import as_failure
from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record
from agentkit._tools._data import check_no_secret
from agentkit._tools._threads import ThreadSlot
from agentkit._tools._tool import Tool, function_of
from agentkit._tracing._attributes import as_text
from agentkit._tracing._telemetry import OperationSpan
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import (
    AgentkitError,
    DataError,
    InvalidArguments,
    OutcomeUnknown,
    Rejected,
    ToolCrashed,
    ToolError,
    UnknownTool,
    UsageError,
    suggest,
)
from agentkit._values._events import ToolCallEvent, ToolResultEvent
from agentkit._values._files import has_files
from agentkit._values._json import digest, from_json, same_data, stable_data, to_data
from agentkit._values._names import former_name

log = logging.getLogger("agentkit")
Arguments = Mapping[str, Any] | str | None


class ToolInvocation(Operation[Any]):
    """One call of a tool: `Context.call_tool`.

    The record has the fields `tool`, `args` and `agent`. Each time the tool is started, `began`
    goes up by one. Under middleware, `raw` holds the tool's own outcome. At the end the record
    gets `status`, and `out` or `error`.
    """

    checks_replay_first = False
    has_inner_records = True

    def __init__(
        self, caller: Scope, tool: str | Tool, arguments: Arguments, call_id: str | None
    ) -> None:
        self._caller = caller
        self._call_id = call_id
        self._name = tool if isinstance(tool, str) else tool.name
        self._tool = self._find_tool(tool) if isinstance(tool, str) else tool
        self._refusal: Exception | None = None  # why the call cannot be made at all
        self._edited_arguments: dict[str, Any] | None = None  # by an approver
        self._span: OperationSpan | None = None
        self._ctx: Any = None
        self._arguments: dict[str, Any] = {}
        try:
            self._arguments = self._read_arguments(arguments)
            if not isinstance(arguments, str):
                check_no_secret(arguments)
        except DataError as error:
            self._refusal = InvalidArguments(f"Invalid arguments for tool {self._name!r}. {error}")
        if self._tool is None:
            self._refusal = self._unknown_tool()
        if caller.run.journal.has_unreplayed:
            self._use_recorded_name()
        self.has_hooks = caller.run.telemetry is not None or bool(caller.config.observers)
        key = caller.next_key(self._record_name(self._arguments))
        enclosing_calls = (*caller.enclosing_calls, key)
        inside_tool = caller.inside_tool if self._tool and self._tool.idempotent else self._name
        scope = Scope(caller.run, key, caller.config, caller.state, enclosing_calls, inside_tool)
        super().__init__(scope, key)

    # Identifying the call

    def _find_tool(self, name: str) -> Tool | None:
        return self._caller.state.agent.tools.get(name) or self._caller.added_tools.get(name)

    def _unknown_tool(self) -> UnknownTool:
        agent, added = self._caller.state.agent, self._caller.added_tools
        hint = suggest(self._name, [*agent.tools.names(), *added.names()])
        return UnknownTool(f"Tool {self._name!r} is not registered on agent {agent.name!r}. {hint}")

    def _read_arguments(self, given: Arguments) -> dict[str, Any]:
        """Return the arguments as JSON data, with every set in the same order in all processes."""
        if isinstance(given, str):
            return self._as_object(from_json(given) if given.strip() else None)
        journal = self._caller.run.journal
        if journal.has_unreplayed:
            # Release 0.1 did not sort sets, and the order is part of the keys that it recorded.
            unsorted = self._as_object(to_data(given))
            if journal.has_records_for(self._caller.peek_key(self._record_name(unsorted))):
                return unsorted
        return self._as_object(stable_data(given, sort_numbers=True))

    def _as_object(self, data: Any) -> dict[str, Any]:
        if data is None:
            return {}
        if type(data) is not dict:
            raise DataError(f"They must be a JSON object, but got a {type(data).__name__}.")
        if self._tool is None:
            return data
        return function_of(self._tool).parameters.decode_strings(data)

    def _use_recorded_name(self) -> None:
        """Go by the tool's former name if release 0.1 recorded this call under it."""
        if (former := former_name(self._name)) != self._name:
            key = self._caller.peek_key(f"{former}:{digest(self._arguments)}")
            if self._caller.run.journal.has_records_for(key):
                self._name = former

    def _record_name(self, arguments: dict[str, Any]) -> str:
        return f"{self._name[:64]}:{digest(arguments)}"

    # The record

    def has_outcome(self) -> bool:
        return "status" in self.record

    def save(self, fields: Record) -> None:
        if not self.record:
            agent = self.scope.state.agent.name
            fields = {"tool": self._name, "args": self._arguments, "agent": agent, **fields}
        super().save(fields)

    def failure(self, error: Exception) -> Record:
        # If an interrupted call can no longer be made, nobody can be asked what became of it.
        is_unaccounted = error is self._refusal and self._has_begun and not self.record.get("raw")
        if isinstance(error, OutcomeUnknown) or is_unaccounted:
            status = "unknown"
        else:
            status = "failed" if self._has_begun else "denied"
        if self.scope.config.observers and isinstance(error, AgentkitError):
            self._report_result(None, error.safe_message)
        return {"status": status, "error": dump_error(error)}

    def value(self) -> Any:
        data = self.record["out"]
        return to_data(data) if self._tool is None else function_of(self._tool).load_output(data)

    @property
    def _has_begun(self) -> bool:
        return bool(self.record.get("began"))

    # Making the call

    async def execute(self) -> Record:
        run = self.scope.run
        try:
            output = await self._check_and_run()
        except Exception:
            if run.journal.has_unreplayed and not run.suspending:
                await run.suspend_on_outage(self.scope.settle_unreplayed())
            raise
        if has_files(output):
            output = await keep_files(self.scope, output)
        if run.journal.has_unreplayed:  # what an interrupted try did inside the call still counts
            await run.suspend_on_outage(self.scope.settle_unreplayed())
        if self.scope.config.observers:
            self._report_result(output, None)
        return {"status": "completed", "out": output}

    async def _check_and_run(self) -> Any:
        tool = self._tool
        if tool is None or self._refusal is not None:
            raise self._refusal or UnknownTool(self._name)
        known_outcome: Record | None = self.record.get("raw")
        if known_outcome is None and self.record.get("began") and not tool.idempotent:
            known_outcome = await self._ask_what_happened(tool)
        if known_outcome is not None:
            call = ValidatedCall(tool, self.record.get("used", self._arguments), {})
        else:
            if self.scope.config.budgets:
                await self.scope.run.update_budgets()
            call = validate_call(self.scope, tool, self._arguments)
            if may_need_approval(self.scope, tool):
                call = await self._get_approval(call)
        if known_outcome is not None or self.scope.config.middleware:
            return await self._run_with_middleware(call, known_outcome)
        return await self._run(call)

    def _context(self) -> Any:
        """Return the context that the middleware and the tool share."""
        if self._ctx is None:
            self._ctx = self.scope.new_context()
        return self._ctx

    async def _get_approval(self, call: ValidatedCall) -> ValidatedCall:
        approved = await get_approval(
            self.scope, call, self._public_id(), has_begun=self._has_begun
        )
        if approved is not call:
            self._edited_arguments = approved.arguments
        return approved

    async def _ask_what_happened(self, tool: Tool) -> Record | None:
        """Ask a person about a call that began and left no outcome.

        Returns:
            The outcome that the person gave, or None if the tool is to run again.
        """
        tries = self.record["began"]
        for earlier_try in range(1, tries):
            self.scope.run.journal.take(f"{self.key}/doubt#{earlier_try}")
        # It is asked in the caller's scope, because the interrupted try may have left records.
        decision = await ask(
            self._caller,
            f"{self.key}/doubt#{tries}",
            "in_doubt",
            f"Tool {tool.name!r} began and left no outcome. It may or may not have had its effect.",
            tool=tool.name,
            arguments=self.record.get("used", self._arguments),
            call_id=self._public_id(),
            enclosing_calls=self.scope.enclosing_calls,
        )
        if decision.action == "reject":
            raise OutcomeUnknown(f"Tool {tool.name!r} was interrupted, and its outcome is unknown.")
        return {"out": decision.output} if decision.action == "resolve" else None

    async def _run_with_middleware(self, call: ValidatedCall, known_outcome: Record | None) -> Any:
        """Run the middleware around the tool, or around its outcome if that is already known."""

        async def proceed(final: Call) -> Any:
            if known_outcome is None:
                return await self._run_and_record_raw(await self._check_changes(call, final))
            if call.tool.untrusted:
                self.scope.state.lower_trust("untrusted")
            if "error" in known_outcome:
                raise load_error(known_outcome["error"])
            return function_of(call.tool).load_output(known_outcome["out"])

        offered = Call(
            kind="tool",
            name=call.tool.name,
            ctx=self._context(),
            tool=call.tool,
            arguments=to_data(call.arguments),
        )
        output = await run_middleware(self.scope.config.middleware, offered, proceed)
        return _output_as_data(call.tool, output)

    async def _check_changes(self, allowed: ValidatedCall, final: Call) -> ValidatedCall:
        """Pass a call through the guards again if middleware has changed it."""
        if final.tool is None:
            raise UsageError(
                f"Middleware removed the tool from a call of {allowed.tool.name!r}. To stop a "
                "call, raise an error or return a value without calling proceed."
            )
        has_same_arguments = same_data(final.arguments, allowed.arguments)
        if final.tool is allowed.tool and has_same_arguments:
            return allowed
        arguments = stable_data(final.arguments, sort_numbers=False)
        call = validate_call(self.scope, final.tool, arguments)
        if final.tool.name == allowed.tool.name and same_data(arguments, allowed.arguments):
            return call
        return await self._get_approval(call)

    async def _run_and_record_raw(self, call: ValidatedCall) -> Any:
        """Record the tool's own outcome at once, so that a crash in middleware cannot lose it."""
        run = self.scope.run
        try:
            output = await self._run(call)
        except AgentkitError as error:
            if self._has_begun and not run.suspending:
                self.save({"raw": {"error": dump_error(error)}})
                await run.flush()
            raise
        kept = await keep_files(self.scope, output) if has_files(output) else output
        self.save({"raw": {"out": kept}})
        await run.flush()
        return function_of(call.tool).load_output(output)

    async def _run(self, call: ValidatedCall) -> Any:
        """Run the tool's function, and return its output as JSON data."""
        if call.tool.external:
            return await self._ask_for_output(call)
        await self.scope.run.admit(self._caller.path, f"call {call.tool.name}")
        if call.tool.rate_limit is not None:
            await wait_for_rate_limit(self.scope, call.tool.rate_limit, self.scope.enclosing_calls)
        if function_of(call.tool).is_async:
            return await self._record_and_run(call, None)
        # The call has not begun, and its timeout does not run, until a thread is free.
        async with ThreadSlot(f"tool {call.tool.name!r}") as thread:
            return await self._record_and_run(call, thread)

    async def _ask_for_output(self, call: ValidatedCall) -> Any:
        """Wait until somebody else has run an external tool."""
        tool = call.tool
        decision = await ask(
            self.scope,
            f"{self.key}/external",
            "external",
            f"Tool {tool.name!r} is run outside the agent, and its output is needed.",
            tool=tool.name,
            arguments=call.arguments,
            schema=tool.parameters,
            call_id=self._public_id(),
        )
        if tool.untrusted:
            self.scope.state.lower_trust("untrusted")
        if not decision:
            why = f": {decision.reason}" if decision.reason else "."
            raise Rejected(f"The call to {tool.name!r} was rejected{why}")
        if call.arguments is not self._arguments:
            self.save({"used": call.arguments, "edited": self._edited_arguments})
        return decision.output

    async def _record_and_run(self, call: ValidatedCall, thread: ThreadSlot | None) -> Any:
        """Store that the call has begun, and then make it."""
        tool, tries, raw = call.tool, self.record.get("began", 0), self.record.get("raw")
        intent: Record = {"began": tries + 1}
        if tool.idempotent:
            intent["idempotent"] = True
        if call.arguments is not self._arguments:
            intent["used"] = call.arguments
        if self._edited_arguments is not None:
            intent["edited"] = self._edited_arguments
        if raw is not None:  # middleware is trying again
            intent["raw"] = None
        self.save(intent)
        was_called = False
        try:
            if self.scope.run.journal.needs_flush:
                await self.scope.run.commit()
            await checkpoint_if_cancelled()
            was_called = True
            if tool.timeout is None:
                return await self._call_function(call, thread)
            with self.scope.run.activity.timeout(tool.timeout):
                return await self._call_function(call, thread)
            too_slow = f"Tool {tool.name!r} did not finish in {tool.timeout:g} s"
            if tool.idempotent or (thread is not None and not thread.started):
                raise ToolError(f"{too_slow}.")
            raise OutcomeUnknown(f"{too_slow}, so its outcome is unknown.")
        finally:
            if not (was_called if thread is None else thread.started):
                self.save({"began": tries, "raw": raw})  # a call that never ran is not in doubt

    async def _call_function(self, call: ValidatedCall, thread: ThreadSlot | None) -> Any:
        tool, ctx = call.tool, self._context()
        token = CURRENT_CONTEXT.set(ctx)
        try:
            function = function_of(tool).bind(call.values, ctx)
            return _output_as_data(tool, await (thread.run(function) if thread else function()))
        except AgentkitError:
            raise
        except BaseException as raised:
            if (error := as_failure(raised)) is None:
                raise
            if isinstance(error, AgentkitError):  # it was inside an exception group
                raise error from None
            log.error("Tool %r raised", tool.name, exc_info=raised)
            cause = error if isinstance(raised, Exception) else raised
            raise ToolCrashed(tool.name, cause) from cause
        finally:
            CURRENT_CONTEXT.reset(token)
            if tool.untrusted:
                self.scope.state.lower_trust("untrusted")

    # Events and tracing

    def on_begin(self) -> None:
        telemetry = self.scope.run.telemetry
        if self.scope.config.observers:
            self.scope.emit(
                ToolCallEvent(**self._event_fields(), arguments=to_data(self._arguments))
            )
        if telemetry is None:
            return
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": self._name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": self._public_id(),
        }
        if self._tool is not None:
            attributes["gen_ai.tool.description"] = self._tool.description
        if telemetry.capture:
            attributes["gen_ai.tool.call.arguments"] = as_text(self._arguments)
        self._span = OperationSpan(telemetry, f"execute_tool {self._name}", attributes)
        self._span.__enter__()

    async def on_end(self, error: BaseException | None) -> None:
        telemetry = self.scope.run.telemetry
        if self._span is not None and telemetry is not None:
            if error is None and telemetry.capture:
                result = as_text(self.record["out"])
                self._span.span.set_attribute("gen_ai.tool.call.result", result)
            self._span.__exit__(None if error is None else type(error), error, None)

    def _report_result(self, output: Any, error: str | None) -> None:
        """Emit the event before the outcome is committed, so that a run records both or neither."""
        event = ToolResultEvent(
            **self._event_fields(),
            output=to_data(output),
            error=error,
            edited_arguments=to_data(self.record.get("edited")),
        )
        self.scope.emit(event)

    def _event_fields(self) -> dict[str, Any]:
        return self.scope.event_source() | {"call_id": self._public_id(), "tool": self._name}

    def _public_id(self) -> str:
        return self._call_id or digest([self.scope.run.id, self.key])


def _output_as_data(tool: Tool, output: object) -> Any:
    try:
        return function_of(tool).dump_output(output)
    except DataError as error:
        raise ToolError(f"Tool {tool.name!r} ran, but its output is lost. {error}") from None
