"""The `agentkit chat` command."""

import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from agentkit import AgentkitError, Event, File, Result, RunOptions, Runtime, Task, UsageError
from agentkit._cli import _options as option
from agentkit._cli._process import CommandProcess
from agentkit._cli._program import Program, load_program, new_runtime, record_traces
from agentkit._cli._results import EXIT_CODES, ask_person, describe_pause, read_line
from agentkit._cli._shutdown import GracefulShutdown
from agentkit._cli._terminal import (
    EXIT_FAILED,
    EXIT_PAUSED,
    as_text,
    format_error,
    print_note,
    print_result,
    shorten,
)
from agentkit.plugin import new_id, to_data

Events = AbstractAsyncContextManager[AsyncIterator[Event]]


def chat(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE.py:AGENT",
            help="Talk to this agent. To talk to a plain model, leave it out and give --model.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this model, such as ollama:qwen3.")
    ] = None,
    skills: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", exists=True, file_okay=False, help="Load the skills in this folder."
        ),
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Use this system prompt.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop a turn that takes longer than this."),
    ] = None,
    attach: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Send this file with your first message. In the chat, type /attach FILE.",
        ),
    ] = None,
    user: option.User = None,
    tenant: option.Tenant = None,
    session: option.Session = None,
    store: option.Store = None,
    bus: option.Bus = None,
    traces: option.Traces = None,
) -> None:
    """Talk to an agent, or to a model with a folder of skills. End with Ctrl-D or /exit."""
    options = RunOptions(user_id=user, tenant_id=tenant, session_id=session or new_id())
    if timeout is not None:
        options["timeout"] = timeout
    files = [*map(_read_file, attach or ())]
    with CommandProcess() as process:
        if target is not None:
            if skills or instructions:
                raise UsageError(
                    f"{target} has its own skills and instructions. Set them in its file, and "
                    "leave out --skills and --instructions."
                )
            program = load_program(target, store=store, bus=bus, traces=traces, single_agent=True)
            options["model"] = model and program.runtime.model(model)
        elif model is not None:
            record_traces(traces)
            program = _program_for_model(new_runtime(store, bus), model, skills, instructions)
        else:
            raise UsageError(
                "There is no agent or model to talk to. "
                "Give --model, such as ollama:qwen3, or an agent as FILE.py:AGENT."
            )
        conversation = _Conversation(program, options, files)
        process.run(program.runtime, conversation.run, on_stopped=lambda: print_note(""))


def _read_file(path: Path) -> File:
    try:
        try:
            return File.from_path(path.expanduser())
        except UsageError:  # The name does not show its type, as with many source files.
            return File.from_path(path.expanduser(), "text/plain")
    except (AgentkitError, OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"{str(path)!r} cannot be attached: {format_error(error)}") from None


def _program_for_model(
    runtime: Runtime, model: str, skills: Path | None, instructions: str | None
) -> Program:
    """Return a program whose only agent is a tool loop on `model`."""
    settings = {"skills": skills, "instructions": instructions}
    given = {name: value for name, value in settings.items() if value}
    # There is no timeout, because a person is watching and a local model may be slow.
    agent = runtime.create("loop", "chat", model=runtime.model(model), timeout=None, **given)
    return Program(runtime=runtime, agents=[agent], chosen=[agent])


class _Conversation:
    """Reads the user's turns from standard input, and streams the agent's answers."""

    def __init__(self, program: Program, options: RunOptions, files: list[File]) -> None:
        self._program = program
        self._runtime = program.runtime
        self._options = options
        self._files = files  # These go with the next message.
        self._is_reasoning = False
        self._streamed_text = ""  # This is reset at each tool call.

    async def run(self, shutdown: GracefulShutdown) -> int:
        """Hold the conversation, and return the exit code.

        A failed turn sets the exit code only in a script. At a terminal, the user has seen it.
        """
        await self._program.start()
        if self._runtime.durable:
            print_note(
                f"To continue this conversation later, use --session {self._options['session_id']}"
            )
        paused_ids, code = await self._paused_run_ids(), 0
        while code != EXIT_PAUSED:
            if paused_ids:
                events = self._runtime.stream(paused_ids.pop(), events="all")
            elif (prompt := await read_line("> ")) in (None, "/exit"):
                return 0 if sys.stdin.isatty() else code
            elif prompt and prompt.split()[0] == "/attach":
                if not self._attach(prompt.removeprefix("/attach").strip()):
                    code = EXIT_FAILED
                continue
            elif prompt:
                task, self._files = Task(prompt, files=self._files), []
                events = self._program.agent.stream(task, events="all", **self._options)
            else:
                continue
            code = await self._run_turn(events, shutdown) or code
        return code

    def _attach(self, path: str) -> bool:
        try:
            if not path:
                raise UsageError("Give the file's path, as in /attach bill.pdf.")
            self._files.append(file := _read_file(Path(path.strip("'\""))))
        except UsageError as error:
            print_note(f"error: {format_error(error)}")
            return False
        print_note(f"{file.name} will be sent with your next message.")
        return True

    async def _paused_run_ids(self) -> list[str]:
        """Return the session's paused runs, which must finish before it takes a new turn."""
        ids = ("user_id", "tenant_id")  # A filter of None would match every user.
        runs = await self._runtime.runs(
            session_id=self._options["session_id"],
            status="paused",
            agent=self._program.agent.name,
            limit=None,
        )
        return [
            run.run_id
            for run in runs
            if all(getattr(run, name) == self._options.get(name) for name in ids)
        ]

    async def _run_turn(self, events: Events, shutdown: GracefulShutdown) -> int:
        """Show one turn, ask the user about any pause, and return the turn's exit code."""
        while True:
            result = None
            with shutdown.interruptible() if sys.stdin.isatty() else nullcontext():
                result = await self._print_events(events)
            if result is None:
                print_note("(interrupted)")
                return 0
            if result.status != "paused" or not await ask_person(self._runtime, result.pending):
                return EXIT_CODES[result.status]
            events = self._runtime.stream(result.run_id, events="all")

    async def _print_events(self, stream: Events) -> Result[Any] | None:
        try:
            async with stream as events:
                async for event in events:
                    if event.type == "text":
                        self._end_reasoning()
                        self._streamed_text += event.text
                        print_result(event.text, end="")
                    elif event.type == "reasoning":
                        self._print_reasoning(event.agent, event.text)
                    elif event.type == "text_reset":
                        self._end_line()
                        print_note(f"[{event.agent}] That reply broke off, so it begins again.")
                    elif event.type == "decision" and event.kind == "handoff":
                        self._end_line()
                        print_note(f"[{event.agent}] hands the conversation to {event.choice}")
                    elif event.type == "tool_call":
                        self._end_line()
                        print_note(f"[{event.agent}] {event.tool} {shorten(event.arguments, 120)}")
                    elif event.type == "tool_result" and event.error is not None:
                        print_note(
                            f"[{event.agent}] {event.tool} failed: {shorten(event.error, 200)}"
                        )
                    elif event.type == "result":
                        self._print_outcome(event.result)
                        return event.result
        finally:
            self._end_line()
        return None

    def _print_outcome(self, result: Result[Any]) -> None:
        """Print the turn's error, and its output unless that has already been streamed."""
        output = "" if result.output is None else as_text(to_data(result.output)).strip()
        streamed = self._streamed_text.strip().endswith(output)
        self._end_line()
        if not streamed:
            print_result(output)
        if result.error is not None:
            print_note(f"error: {format_error(result.error)}")
        if not result.pending:
            for line in describe_pause(result):
                print_note(line)

    def _print_reasoning(self, agent: str, text: str) -> None:
        if not self._is_reasoning:
            self._end_line()
            print_note(f"[{agent}] thinks: ", end="")
            self._is_reasoning = True
        print_note(text.replace("\n", " "), end="")

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            print_note("")
            self._is_reasoning = False

    def _end_line(self) -> None:
        self._end_reasoning()
        if self._streamed_text and not self._streamed_text.endswith("\n"):
            print_result()
        self._streamed_text = ""
