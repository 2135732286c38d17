"""`agentkit chat`."""

import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from agentkit import Event, Result, RunOptions, UsageError
from agentkit._cli import _options as option
from agentkit._cli._process import Brake, execute
from agentkit._cli._program import Program, load, new_runtime, record_traces
from agentkit._cli._results import EXIT_CODES, ask_person, read_line
from agentkit._cli._terminal import PAUSED, as_text, brief, explain, note, say
from agentkit.plugin import new_id, to_data

Events = AbstractAsyncContextManager[AsyncIterator[Event]]


def chat(
    target: Annotated[
        str | None, typer.Argument(metavar="FILE.py:AGENT", help="Your own agent, if any.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model, such as ollama:qwen3.")
    ] = None,
    skills: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", exists=True, file_okay=False, help="A folder of skills."),
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system prompt.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The limit for each turn.")
    ] = None,
    user: option.User = None,
    tenant: option.Tenant = None,
    session: option.Session = None,
    store: option.Store = None,
    bus: option.Bus = None,
    traces: option.Traces = None,
) -> None:
    """Talk to an agent, or to a model and a folder of skills. Ctrl-D or /exit ends it."""
    options = RunOptions(user_id=user, tenant_id=tenant, session_id=session or new_id())
    if timeout is not None:
        options["timeout"] = timeout
    if target is not None:
        if skills or instructions:
            raise UsageError(f"{target} has its own skills and instructions. Set them there.")
        program = load(target, store=store, bus=bus, traces=traces, one=True)
        options["model"] = model and program.runtime.model(model)
    elif model is not None:
        record_traces(traces)
        runtime = new_runtime(store, bus)
        given = {k: v for k, v in {"skills": skills, "instructions": instructions}.items() if v}
        # A person is watching, and a local model may well take more than the usual minute.
        agent = runtime.create("loop", "chat", model=runtime.model(model), timeout=None, **given)
        program = Program(runtime, [agent], [agent])
    else:
        raise UsageError("Give --model, such as ollama:qwen3, or an agent as FILE.py:AGENT.")
    execute(program.runtime, _Conversation(program, options).hold, stopped=lambda: note(""))


class _Conversation:
    def __init__(self, program: Program, options: RunOptions) -> None:
        self._program = program
        self._runtime = program.runtime
        self._options = options
        self._said = ""  # the text that was streamed since the last tool call

    async def hold(self, brake: Brake) -> int:
        """At a terminal errors have been seen. A script learns of one from the exit code."""
        await self._program.start()
        if self._runtime.durable:
            note(f"Come back to this conversation with --session {self._options['session_id']}")
        waiting, code = await self._left_open(), 0
        while code != PAUSED:
            if waiting:
                events = self._runtime.stream(waiting.pop())
            elif (prompt := await read_line("> ")) in (None, "/exit"):
                return 0 if sys.stdin.isatty() else code
            elif prompt:
                events = self._program.agent.stream(prompt, **self._options)
            else:
                continue
            code = await self._turn(events, brake) or code
        return code

    async def _left_open(self) -> list[str]:
        """The session takes no new turn while an earlier one waits for its answer."""
        ids = ("user_id", "tenant_id", "session_id")
        runs = await self._runtime.runs(status="paused", agent=self._program.agent.name, limit=None)
        return [r.run_id for r in runs if all(getattr(r, i) == self._options.get(i) for i in ids)]

    async def _turn(self, events: Events, brake: Brake) -> int:
        while True:
            result = None
            with brake.diverted() if sys.stdin.isatty() else nullcontext():
                result = await self._show(events)
            if result is None:
                note("(interrupted)")
                return 0
            if result.status != "paused" or not await ask_person(self._runtime, result.pending):
                return EXIT_CODES[result.status]
            events = self._runtime.stream(result.run_id)

    async def _show(self, stream: Events) -> Result[Any] | None:
        try:
            async with stream as events:
                async for event in events:
                    if event.type == "text":
                        self._said += event.text
                        say(event.text, end="")
                    elif event.type == "tool_call":
                        self._end_line()
                        note(f"[{event.agent}] {event.tool} {brief(event.arguments, 120)}")
                    elif event.type == "tool_result" and event.error is not None:
                        note(f"[{event.agent}] {event.tool} failed: {brief(event.error, 200)}")
                    elif event.type == "result":
                        self._finish(event.result)
                        return event.result
        finally:
            self._end_line()
        return None

    def _finish(self, result: Result[Any]) -> None:
        output = "" if result.output is None else as_text(to_data(result.output)).strip()
        streamed = self._said.strip().endswith(output)
        self._end_line()
        if not streamed:
            say(output)
        if result.error is not None:
            note(f"error: {explain(result.error)}")

    def _end_line(self) -> None:
        if self._said and not self._said.endswith("\n"):
            say()
        self._said = ""
