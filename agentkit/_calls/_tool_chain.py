"""A tool call, from the caller's request to its recorded outcome.

A call passes these in order: replay, tracing, validation, policy, budget, approval, middleware,
its attempts, and the record of its outcome.
"""

from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from agentkit._calls._clearance import ValidatedCall, get_approval, may_need_approval, validate_call
from agentkit._calls._middleware import Call, run_middleware
from agentkit._calls._once import OnceClaim
from agentkit._calls._questions import ask
from agentkit._calls._tool_attempts import ToolAttempts, public_call_id
from agentkit._calls._tool_files import keep_files, load_files
from agentkit._calls._tool_function import tool_output_as_data
from agentkit._runs._divergence import describe_call
from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record, is_in_doubt
from agentkit._tools._data import check_no_secret
from agentkit._tools._tool import Tool, function_of
from agentkit._tracing._attributes import as_text
from agentkit._tracing._telemetry import OperationSpan
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import (
    AgentkitError,
    DataError,
    InvalidArguments,
    OutcomeUnknown,
    PolicyDenied,
    Rejected,
    ToolCrashed,
    UnknownTool,
    UsageError,
    suggest,
)
from agentkit._values._events import ToolCallEvent, ToolResultEvent
from agentkit._values._files import has_files
from agentkit._values._json import digest, from_json, same_data, stable_data, to_data
from agentkit._values._names import former_name

Arguments = Mapping[str, Any] | str | None


class ToolInvocation(Operation[Any]):
    """One call of a tool: `Context.call_tool`.

    The record has the fields `tool`, `args` and `agent`, and those that `ToolAttempts` adds. At the
    end it gets `status`, and `out` or `error`.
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
        self._is_reported = False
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

    @property
    def _public_id(self) -> str:
        return public_call_id(self, self._call_id)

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
        """Go by another of the tool's names if an earlier attempt recorded this call under it."""
        names = () if self._tool is None else (*self._tool.aliases, self._tool.name)
        for name in (former_name(self._name), *names):
            if name != self._name:
                key = self._caller.peek_key(f"{name[:64]}:{digest(self._arguments)}")
                if self._caller.run.journal.has_records_for(key):
                    self._name = name
                    return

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
        if isinstance(error, OutcomeUnknown):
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
        except Exception as error:
            is_replayed = self._tool is not None and self._tool.idempotent
            if is_replayed and isinstance(error, ToolCrashed):
                run.block_if_unreplayed(self.key, f"raised {error.__cause__!r:.300}")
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

    def _new_attempts(self) -> ToolAttempts:
        """It refers to this call. Keeping it would leave the whole run to the cycle collector."""
        return ToolAttempts(self, self._caller, self._call_id)

    async def _check_and_run(self) -> Any:
        tool = self._tool
        if tool is None or self._refusal is not None:
            await self._refuse(self._refusal or UnknownTool(self._name))
        known_outcome: Record | None = self.record.get("raw")
        if (
            known_outcome is None
            and self.record
            and is_in_doubt(self.record)
            and not tool.idempotent
        ):
            known_outcome = await self._new_attempts().settle_doubt(tool)
        if known_outcome is not None:
            call = ValidatedCall(tool, self.record.get("used", self._arguments), {})
        else:
            if self.scope.config.budgets and self.scope.run.spending.stale_budgets:
                await self.scope.run.write_charges()
            try:
                call = validate_call(self.scope, tool, self._arguments)
            except InvalidArguments as error:
                await self._refuse(error)
            if tool.once and not self._is_under_way:
                known_outcome = await self._earlier_output(call)
            if known_outcome is None and may_need_approval(self.scope, tool):
                call = await self._get_approval(call)
        if known_outcome is not None or self.scope.config.middleware:
            return await self._run_with_middleware(call, known_outcome)
        return await self._run(call, record_raw=False)

    @property
    def _is_under_way(self) -> bool:
        """Whether an earlier attempt has asked about the call or has begun it."""
        return self.scope.run.journal.has_records_for(self.key)

    async def _refuse(self, error: Exception) -> NoReturn:
        """Fail the call. If it was possible before, the code has changed, so block the run."""
        if self._is_under_way:
            call = describe_call(self._name, self._arguments)
            await self.scope.run.diverge(f"The call {call} can no longer be made. {error}")
        raise error

    async def _earlier_output(self, call: ValidatedCall) -> Record | None:
        """Look for the output of a tool with `once`, so that nobody approves a call in vain."""
        await self._admit(call.tool)
        with suppress(PolicyDenied):  # that is decided once the earlier call has ended
            if (earlier := await OnceClaim(self, call).earlier_call()) is not None:
                return earlier.output
        return None

    def _is_entered_by_check(self, tool: Tool) -> bool:
        """A check calls no tool, but it replays an agent that was offered as one."""
        if self._has_begun and getattr(function_of(tool).handler, "only_delegates", False):
            return True
        self.scope.run.journal.take_under(self.key)
        return False

    def _admit(self, tool: Tool) -> Awaitable[None]:
        run, name = self.scope.run, tool.name
        shown = describe_call(name, self._arguments) if run.journal.has_unreplayed else name
        return run.admit(self._caller.path, f"call {shown}")

    async def _get_approval(self, call: ValidatedCall) -> ValidatedCall:
        approved = await get_approval(self.scope, call, self._public_id, has_begun=self._has_begun)
        if approved is not call:
            self._edited_arguments = approved.arguments
        return approved

    async def _run_with_middleware(self, call: ValidatedCall, known_outcome: Record | None) -> Any:
        """Run the middleware around the tool, or around its outcome if that is already known."""

        async def proceed(final: Call) -> Any:
            if known_outcome is None:
                checked = await self._check_changes(call, final)
                return function_of(checked.tool).load_output(
                    await self._run(checked, record_raw=True)
                )
            if call.tool.untrusted:
                self.scope.state.lower_trust("untrusted")
            if "error" in known_outcome:
                raise load_error(known_outcome["error"])
            return await load_files(self.scope, call.tool, known_outcome["out"])

        offered = Call(
            kind="tool",
            name=call.tool.name,
            ctx=self.scope.new_context(),
            tool=call.tool,
            arguments=to_data(call.arguments),
        )
        output = await run_middleware(self.scope.config.middleware, offered, proceed)
        return tool_output_as_data(call.tool, output)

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

    async def _run(self, call: ValidatedCall, *, record_raw: bool) -> Any:
        """Run the tool, and return its output as JSON data."""
        if call.tool.external:
            return await self._ask_for_output(call)
        if not (self.scope.run.services.is_read_only and self._is_entered_by_check(call.tool)):
            await self._admit(call.tool)
        details: Record = {}
        if call.arguments is not self._arguments:
            details["used"] = call.arguments
        if self._edited_arguments is not None:
            details["edited"] = self._edited_arguments
        return await self._new_attempts().run(call, details, record_raw=record_raw)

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
            call_id=self._public_id,
        )
        if tool.untrusted:
            self.scope.state.lower_trust("untrusted")
        if not decision:
            why = f": {decision.reason}" if decision.reason else "."
            raise Rejected(f"The call to {tool.name!r} was rejected{why}")
        if call.arguments is not self._arguments:
            self.save({"used": call.arguments, "edited": self._edited_arguments})
        return decision.output

    # Events and tracing

    def on_begin(self) -> None:
        telemetry = self.scope.run.telemetry
        if self.scope.config.observers:
            run, path = self.scope.run, self._caller.path
            is_new = run.journal.has_unreplayed and not self._is_under_way
            if is_new and run.journal.first_skipped(path) is not None:
                run.call_after_replay(path, self._report_call)  # the run may be about to block
            else:
                self._report_call()
        if telemetry is None:
            return
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": self._name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": self._public_id,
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

    def _report_call(self) -> None:
        if not self._is_reported:
            self._is_reported = True
            arguments = to_data(self._arguments)
            self.scope.emit(ToolCallEvent(**self._event_fields(), arguments=arguments))

    def _report_result(self, output: Any, error: str | None) -> None:
        """Emit the event before the outcome is committed, so that a run records both or neither."""
        self._report_call()
        event = ToolResultEvent(
            **self._event_fields(),
            output=to_data(output),
            error=error,
            edited_arguments=to_data(self.record.get("edited")),
        )
        self.scope.emit(event)

    def _event_fields(self) -> dict[str, Any]:
        return self.scope.event_source() | {"call_id": self._public_id, "tool": self._name}
