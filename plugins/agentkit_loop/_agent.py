"""The loop."""

import inspect
import os
import warnings
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Self, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from agentkit import (
    AgentkitError,
    AgentOptions,
    BaseAgent,
    ChatMessage,
    Context,
    Embedder,
    Event,
    InvalidOutput,
    ModelChoice,
    ModelResponse,
    Result,
    RunOptions,
    Runtime,
    Store,
    Task,
    Tool,
    ToolCall,
    Usage,
    UsageError,
)
from agentkit.plugin import ToolLike
from agentkit_loop._conversation import Conversation, resolved
from agentkit_loop._errors import StepLimitReached
from agentkit_loop._history import History, history_trust, with_history, with_trust
from agentkit_loop._memory import Memory
from agentkit_loop._options import reject_misspelled
from agentkit_loop._output import correction
from agentkit_loop._sessions import Sessions
from agentkit_loop._skill import Skill, SkillRegistry
from agentkit_loop._skill_format import load_skills
from agentkit_loop._toolbox import Offer
from agentkit_loop._turn import Turn

OutputT = TypeVar("OutputT", default=str)
T = TypeVar("T")
FromContext = Callable[[Context[Any]], T | Awaitable[T]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One reply of the model, with a result for each of its calls. The first is number 1."""

    number: int
    text: str
    tool_calls: Sequence[ToolCall]
    tool_results: Sequence[ChatMessage]
    usage: Usage
    ctx: Context[Any]


class LoopAgent(BaseAgent[OutputT]):
    """Calls a model and runs the tools that it asks for, until it answers."""

    def __init__(
        self,
        name: str,
        *,
        model: ModelChoice | FromContext[ModelChoice],
        instructions: str | FromContext[str] = "",
        skills: Iterable[Skill] | str | os.PathLike[str] | None = None,
        output_type: TypeForm[OutputT] | None = None,
        output_retries: int = 2,
        max_steps: int = 8,
        max_repeats: int | None = 4,
        max_parallel_tools: int | None = 32,
        max_tool_output: int | None = 40_000,
        context_window: int | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        model_settings: Mapping[str, Any] | None = None,
        builtins: bool = True,
        sessions: Store | str | None = None,
        memory: Store | str | None = None,
        embedder: Embedder | str | None = None,
        on_step: Callable[[Step], object] | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        reject_misspelled("LoopAgent", options)
        super().__init__(name, **options)
        if not model:
            raise UsageError(f"Agent {name!r} needs a model, such as model='ollama:qwen3'.")
        if isinstance(skills, str | os.PathLike):
            skills = load_skills(skills)
        self.model = model
        self.instructions = instructions
        self.skills = skills if isinstance(skills, SkillRegistry) else SkillRegistry(skills or ())
        self.output_type = None if output_type is str else output_type
        self.output_retries = _count("output_retries", output_retries, least=0)
        self.max_steps = _count("max_steps", max_steps)
        self.max_repeats = _limit("max_repeats", max_repeats)
        self.max_parallel_tools = _limit("max_parallel_tools", max_parallel_tools)
        self.max_tool_output = _limit("max_tool_output", max_tool_output)
        self.context_window = _limit("context_window", context_window)
        self.temperature = temperature
        self.max_tokens = _limit("max_tokens", max_tokens)
        self.model_settings = model_settings
        self.builtins = builtins
        self.on_step = on_step
        self._given = sessions, memory, embedder
        self._offer: tuple[list[Tool], bool | None, Offer] = [], None, ({}, ())
        self._opened: tuple[Runtime, Sessions, Memory] | None = None
        self._wanted(Task("Refuse a type that pydantic cannot validate."))
        self._check_tool_names()
        if self.skills and not builtins and "load_skill" not in self.tools:
            warnings.warn(
                f"The skills of agent {name!r} are left out, because builtins=False removes the "
                "load_skill tool. Pass builtins=True to use them.",
                stacklevel=2,
            )

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        ctx.lower_trust(history_trust(task))  # first, since `instructions` can call tools too
        wanted, retries = self._wanted(task), self.output_retries
        if not isinstance(instructions := self.instructions, str):
            instructions = await resolved(instructions, ctx) or ""
        sessions, memory = self._stores_on(ctx.runtime)
        async with Turn(ctx, sessions, memory) as turn:
            schema = None if wanted is None else wanted.schema
            talk = Conversation(self, ctx, turn, task, instructions, schema)
            try:
                for number in range(1, self.max_steps + 1):
                    reply = await talk.ask()
                    results = await talk.run_tools(reply) if talk.calls else ()
                    if self.on_step is not None:
                        await self._report(ctx, number, reply, talk.calls, results)
                    if results:
                        talk.check_progress(reply, results)
                        continue
                    if not talk.has_answer(reply, last_step=number == self.max_steps):
                        continue
                    try:
                        return talk.answer(reply, wanted)
                    except InvalidOutput as error:
                        if wanted is None or not retries or number == self.max_steps:
                            raise
                        retries -= 1
                        turn.add(correction(wanted, error))
                raise StepLimitReached(
                    f"Agent {self.name!r} had no answer after {self.max_steps} steps. "
                    "Raise max_steps, or go on in the same session."
                )
            except AgentkitError as error:
                error.partial_output = talk.last_text
                raise

    @property
    def sessions(self) -> Sessions:
        """Its sessions: on `sessions=`, or else on the store of `self.runtime`."""
        return self._stores_on(self.runtime)[0]

    @property
    def memory(self) -> Memory:
        """What is remembered: on `memory=`, or else on the store of `self.runtime`."""
        return self._stores_on(self.runtime)[1]

    @overload
    async def run(
        self, task: str, *, history: History | None = None, **options: Unpack[RunOptions]
    ) -> Result[OutputT]: ...
    @overload
    async def run(
        self, task: Task[T], *, history: History | None = None, **options: Unpack[RunOptions]
    ) -> Result[T]: ...
    async def run(
        self,
        task: str | Task[Any],
        *,
        history: History | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[Any]:
        """Take a turn. `history` begins the session with a conversation from elsewhere."""
        reject_misspelled("A run", options)
        return await super().run(with_history(task, history), **options)

    @overload
    def run_sync(
        self, task: str, *, history: History | None = None, **options: Unpack[RunOptions]
    ) -> Result[OutputT]: ...
    @overload
    def run_sync(
        self, task: Task[T], *, history: History | None = None, **options: Unpack[RunOptions]
    ) -> Result[T]: ...
    def run_sync(
        self,
        task: str | Task[Any],
        *,
        history: History | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[Any]:
        """Do what `run` does, from a thread that has no event loop."""
        reject_misspelled("A run", options)
        return super().run_sync(with_history(task, history), **options)

    def stream(
        self,
        task: str | Task[Any],
        *,
        history: History | None = None,
        **options: Unpack[RunOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Take a turn as `run` does, and read its events. Leaving the block early cancels it."""
        reject_misspelled("A run", options)
        return super().stream(with_history(task, history), **options)

    def stream_sync(
        self,
        task: str | Task[Any],
        *,
        history: History | None = None,
        **options: Unpack[RunOptions],
    ) -> Generator[Event, None, None]:
        """Do what `stream` does, as an ordinary iterator. Dropping it early cancels the turn."""
        reject_misspelled("A run", options)
        return super().stream_sync(with_history(task, history), **options)

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        other = super().clone(tools=tools)
        other.skills, other._opened = SkillRegistry(self.skills), None
        other._check_tool_names()
        return other

    def settings(self) -> Mapping[str, Any]:
        models = self.model if isinstance(self.model, list | tuple) else [self.model]
        return {
            "builtins": self.builtins,
            "context_window": self.context_window,
            "max_steps": self.max_steps,
            "max_tokens": self.max_tokens,
            "max_tool_output": self.max_tool_output,
            "max_repeats": self.max_repeats,
            "model_settings": self.model_settings,
            "output_retries": self.output_retries,
            "temperature": self.temperature,
            "model": [*map(_label, models)],
            "instructions": _label(self.instructions),
            "skills": [
                [s.name, s.description, s.instructions, s.tools.names()] for s in self.skills
            ],
            "output": self.output_type and Task("schema", output_type=self.output_type).schema,
        }

    def _wanted(self, task: Task[Any]) -> Task[Any] | None:
        """What knows the schema of the answer and can parse it, unless the answer is text."""
        if task.output_schema is not None or task.output_type not in (None, str):
            return task
        if task.output_type is None and self.output_type is not None:
            return Task("answer", output_type=self.output_type)
        return None

    def _stores_on(self, runtime: Runtime) -> tuple[Sessions, Memory]:
        if self._opened is None or self._opened[0] is not runtime:
            sessions, memory, embedder = self._given
            stores = [
                runtime.store if s is None else runtime.open_store(s) for s in (sessions, memory)
            ]
            self._opened = (
                runtime,
                Sessions(stores[0], self.name, runs=runtime.store),
                Memory(
                    stores[1], embedder=None if embedder is None else runtime.embedder(embedder)
                ),
            )
        return self._opened[1:]

    async def _report(
        self,
        ctx: Context[Any],
        number: int,
        reply: ModelResponse,
        calls: Sequence[ToolCall],
        results: Sequence[ChatMessage],
    ) -> None:
        first_time: list[bool] = []
        ctx.record("step", lambda: first_time.append(True))
        if first_time and self.on_step is not None:
            step = Step(
                number=number,
                text=reply.text,
                tool_calls=calls,
                tool_results=with_trust(results, ctx.trust),
                usage=reply.usage or Usage(),
                ctx=ctx,
            )
            if inspect.isawaitable(outcome := self.on_step(step)):
                await outcome

    def _check_tool_names(self) -> None:
        for skill in self.skills:
            for tool in skill.tools:
                own = self.tools.get(tool.name)
                if own is not None and own.spec != tool.spec:
                    raise UsageError(
                        f"Skill {skill.name!r} has a tool {tool.name!r}, and agent {self.name!r} "
                        "has another of that name. Rename one with name=."
                    )


def _count(option: str, value: int, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise UsageError(f"{option} is a whole number from {least} up, not {value!r}.")
    return value


def _limit(option: str, value: int | None) -> int | None:
    return None if value is None else _count(option, value)


def _label(value: object) -> str:
    if isinstance(value, str):
        return value
    return str(getattr(value, "name", None) or getattr(value, "__qualname__", type(value).__name__))
