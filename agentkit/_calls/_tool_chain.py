"""The path of a tool call, from the caller's request to its recorded outcome."""

from collections.abc import Mapping
from typing import Any

from agentkit._calls._asking import ask
from agentkit._calls._clearance import Cleared, approve, check, may_need_approval
from agentkit._calls._execution import execute, live_form, stored_form
from agentkit._calls._middleware import Call, through
from agentkit._calls._state import Frame
from agentkit._journal._journal import Record
from agentkit._journal._tally import call_record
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
    UnknownTool,
    UsageError,
    suggest,
)
from agentkit._values._events import ToolCallEvent, ToolResultEvent
from agentkit._values._json import digest, from_json, to_data

Arguments = Mapping[str, Any] | str | None


async def call_tool(
    frame: Frame, /, tool: str | Tool, arguments: Arguments = None, *, call_id: str | None = None
) -> Any:
    """Run a tool under the guards. `arguments` is a mapping, or a model's JSON text.

    It raises an `AgentkitError`, whose `safe_message` is what a model may be told.
    """
    run, work = frame._run, frame._work
    refusal: Exception | None = None
    if isinstance(tool, str):
        name, found = tool, work.agent.tools.get(tool) or run.core.tools.get(tool)
    else:
        name, found = tool.name, tool
    parsed: dict[str, Any] = {}
    try:
        parsed = _parse(arguments)
        if not isinstance(arguments, str):
            check_no_secret(arguments)
    except DataError as error:
        refusal = InvalidArguments(f"Invalid arguments for tool {name!r}. {error}")
    if found is None:
        hint = suggest(name, [*work.agent.tools.names(), *run.core.tools.names()])
        refusal = UnknownTool(
            f"Tool {name!r} is not registered on agent {work.agent.name!r}. {hint}"
        )
    else:
        parsed = function_of(found).parameters.decode_strings(parsed)

    key = frame._key(f"{name[:64]}:{digest(parsed)}")
    record = run.journal.earlier.pop(key, None)
    if record is None:
        record = {"tool": name, "args": parsed, "agent": work.agent.name}
    elif "status" in record:
        frame._recount([*run.journal.take_under(key), record])
        work.lower_trust(record.get("trust", "trusted"))
        if "error" in record:
            raise load_error(record["error"])
        return live_form(found, record["out"])

    scope = type(frame)(run, frame._terms, work, key, (*frame._enclosing, key), frame._rechecks)
    call = _ToolCall(scope, frame._path, found, record, refusal)
    if run.telemetry is None and not frame._terms.observers:
        return live_form(found, await call.settle())
    return live_form(found, await _watched(call, call_id or digest([run.run_id, key])))


def _parse(given: Arguments) -> dict[str, Any]:
    if isinstance(given, str):
        arguments = from_json(given) if given.strip() else None
    else:
        arguments = to_data(given)
    if arguments is None:
        return {}
    if type(arguments) is not dict:
        raise DataError(f"They must be a JSON object, not a {type(arguments).__name__}.")
    return arguments


async def _watched(call: "_ToolCall", call_id: str) -> Any:
    """The trace link, and the events that listeners get."""
    frame, name, arguments = call.frame, call.record["tool"], call.record["args"]
    telemetry, listening = frame._run.telemetry, frame._terms.observers
    about: dict[str, Any] = {
        "agent": frame._work.agent.name,
        "run_id": frame._run.root_id,
        "call_id": call_id,
        "tool": name,
    }
    if listening:
        frame._emit(ToolCallEvent(**about, arguments=to_data(arguments)))
    try:
        if telemetry is None:
            output = await call.settle()
        else:
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": name,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": call_id,
            }
            if call.tool is not None:
                attributes["gen_ai.tool.description"] = call.tool.description
            if telemetry.capture:
                attributes["gen_ai.tool.call.arguments"] = as_text(arguments)
            with OperationSpan(telemetry, f"execute_tool {name}", attributes) as span:
                output = await call.settle()
                if telemetry.capture:
                    span.set_attribute("gen_ai.tool.call.result", as_text(output))
    except AgentkitError as error:
        frame._emit(ToolResultEvent(**about, error=error.safe_message))
        raise
    if listening:
        frame._emit(ToolResultEvent(**about, output=to_data(output)))
    return output


class _ToolCall:
    """A call with no recorded outcome. `frame` is its own scope, and `caller` its caller's path."""

    __slots__ = ("caller", "frame", "record", "refusal", "tool")

    def __init__(
        self,
        frame: Frame,
        caller: str,
        tool: Tool | None,
        record: Record,
        refusal: Exception | None,
    ) -> None:
        self.frame = frame
        self.caller = caller
        self.tool = tool
        self.record = record
        self.refusal = refusal

    async def settle(self) -> Any:
        """Pass the chain, and record the outcome before anyone sees it."""
        frame, record = self.frame, self.record
        run, key = frame._run, frame._path
        journal = run.journal
        if journal.earlier:
            journal.open_scopes[key] = None
        outcome: Record = {}
        run.active += 1
        try:
            try:
                output = await self._pass()
            except AgentkitError as error:
                if run.ended:
                    raise
                unknown = isinstance(error, OutcomeUnknown) or self._unaccounted(error)
                status = "unknown" if unknown else "failed" if "began" in record else "denied"
                outcome = {"status": status, "error": dump_error(error)}
                await self._record(outcome)
                raise
            outcome = {"status": "completed", "out": output}
            await self._record(outcome)
            return output
        finally:
            if outcome or "began" in record:
                frame._work.add_call(call_record(record))
            journal.open_scopes.pop(key, None)
            run.leave()

    def _unaccounted(self, error: Exception) -> bool:
        return error is self.refusal and "began" in self.record and not self.record.get("raw")

    async def _record(self, outcome: Record) -> None:
        frame = self.frame
        run = frame._run
        if run.journal.earlier:  # what an interrupted try did inside the call still counts
            frame._recount(run.journal.take_under(frame._path))
        if frame._work.trust != "trusted":
            outcome["trust"] = frame._work.trust
        self.record.update(outcome)
        run.journal.add(frame._path, outcome if "began" in self.record else self.record)
        if run.journal.durable:
            await run.commit()

    async def _pass(self) -> Any:
        frame, record, tool = self.frame, self.record, self.tool
        if tool is None or self.refusal is not None:
            raise self.refusal or UnknownTool(record["tool"])
        began = "began" in record
        if began and not record.get("raw") and not tool.idempotent:
            await self._settle_doubt(tool)
        if record.get("raw"):
            call = Cleared(tool, call_record(record).arguments, {})
        else:
            call = check(frame, tool, record["args"])
            if may_need_approval(frame, tool):
                call = await approve(frame, call, began=began)
        if frame._terms.middleware or record.get("raw"):
            return await self._through_middleware(call)
        return await execute(frame, self.caller, call, record)

    async def _settle_doubt(self, tool: Tool) -> None:
        frame, record = self.frame, self.record
        for earlier_try in range(1, record["began"]):
            frame._run.journal.earlier.pop(f"{frame._path}/doubt#{earlier_try}", None)
        # The question comes before whatever the interrupted try recorded inside the call.
        asker = type(frame)(
            frame._run, frame._terms, frame._work, self.caller, frame._enclosing, frame._rechecks
        )
        decision = await ask(
            asker,
            f"{frame._path}/doubt#{record['began']}",
            "in_doubt",
            f"Tool {tool.name!r} began and left no outcome. It may or may not have had its effect.",
            tool=tool.name,
            arguments=record.get("used", record["args"]),
        )
        if decision.action == "resolve":
            record["raw"] = {"out": decision.output}
        elif decision.action == "reject":
            raise OutcomeUnknown(f"Tool {tool.name!r} was interrupted, and its outcome is unknown.")

    async def _through_middleware(self, cleared: Cleared) -> Any:
        """The tool's own outcome is recorded as `raw`, so a crash in middleware cannot lose it."""
        frame, record = self.frame, self.record
        run, known = frame._run, record.get("raw")

        async def last(call: Call) -> Any:
            if known is not None:
                if cleared.tool.untrusted:
                    frame._work.lower_trust("untrusted")
                if "error" in known:
                    raise load_error(known["error"])
                return live_form(cleared.tool, known["out"])
            if call.tool is None:
                raise UsageError("Middleware removed the call's tool.")
            final = cleared
            if call.tool is not cleared.tool or call.arguments != cleared.arguments:
                final = check(frame, call.tool, to_data(call.arguments))
                if (call.tool.name, final.arguments) != (cleared.tool.name, cleared.arguments):
                    final = await approve(frame, final, began="began" in record)
            if "raw" in record:  # middleware is trying again
                record["raw"] = None
            try:
                raw = {"out": await execute(frame, self.caller, final, record)}
            except AgentkitError as error:
                await keep({"error": dump_error(error)})
                raise
            await keep(raw)
            return live_form(final.tool, raw["out"])

        async def keep(raw: Record) -> None:
            record["raw"] = raw
            run.journal.add(frame._path, {"raw": raw})
            if run.journal.durable:
                await run.commit()

        tool = cleared.tool
        ctx: Any = frame
        call = Call(
            kind="tool", name=tool.name, ctx=ctx, tool=tool, arguments=to_data(cleared.arguments)
        )
        try:
            return stored_form(tool, await through(frame._terms.middleware, last)(call))
        except AgentkitError:
            raise
        except Exception as error:
            raise PolicyDenied(
                f"Middleware raised {type(error).__name__} on {tool.name!r}."
            ) from error
