"""The agent that calls a model and runs its tools in a loop."""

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
from typing import Any, Literal, Self, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from agentkit import (
    AgentkitError,
    AgentOptions,
    BaseAgent,
    ChatMessage,
    Context,
    Embedder,
    Event,
    HandedBack,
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
from agentkit.plugin import ToolLike, check_count, peek_record
from agentkit_loop._conversation import Conversation, resolve_option
from agentkit_loop._errors import StepLimitReached
from agentkit_loop._handoffs import Handoffs, targets_by_tool
from agentkit_loop._history import History, history_trust, with_history, with_trust
from agentkit_loop._memory import Memory
from agentkit_loop._misspellings import reject_misspelled
from agentkit_loop._output import correction_message
from agentkit_loop._sessions import Sessions
from agentkit_loop._skill import Skill, SkillRegistry
from agentkit_loop._skill_format import load_skills
from agentkit_loop._stores import AgentStores
from agentkit_loop._tool_control import SelectTools, ToolChoice, ToolControl
from agentkit_loop._toolbox import BaseTools, Toolbox, base_tools, with_transfers
from agentkit_loop._turn import Turn

OutputT = TypeVar("OutputT", default=str)
T = TypeVar("T")
FromContext = Callable[[Context[Any]], T | Awaitable[T]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One reply of the model and the results of its tool calls, as `on_step` gets them.

    Attributes:
        number: The step's position in its turn, counted from 1.
        text: The text of the reply, which may be empty.
        tool_calls: The tools that the reply asked to run.
        tool_results: One message for each call, in the same order, as the model will see it.
        usage: The tokens and money that the reply used.
        ctx: The context of the turn.
    """

    number: int
    text: str
    tool_calls: Sequence[ToolCall]
    tool_results: Sequence[ChatMessage]
    usage: Usage
    ctx: Context[Any]


class LoopAgent(BaseAgent[OutputT]):
    """An agent that calls a model, and runs the tools that it asks for, until it answers.

    Each run is one turn of a session, which is a stored conversation. Each reply of the model is
    one step. A tool's error, invalid arguments, an unknown tool, a denial and a rejection do not
    end the turn: they go back to the model as the call's result.

    Args:
        name: Identifies the agent in stored runs and sessions, on the bus and in traces.
        model: A model, or its string such as `"ollama:qwen3"`. With a list, the next model is
            tried when one fails. It may also be a sync or async function that takes the `Context`
            and returns one of these, which is called at each step.
        instructions: The system prompt. It may also be a sync or async function that takes the
            `Context` and returns the text, which is called at each turn.
        skills: The skills that the model may load: `Skill` objects, a `SkillRegistry` to share, or
            a folder to pass to `load_skills`.
        output_type: The type of the answer, which may be any type that pydantic validates. The
            model is sent its schema. A task's own type or schema overrides it. By default the
            answer is text.
        output_retries: How many times the model is shown its error and asked again when an answer
            does not fit its type. Each retry is a step. After the last one, the turn fails with
            `InvalidOutput`.
        max_steps: The most replies of the model in one turn. If none of them is an answer, the
            turn fails with `StepLimitReached`.
        max_repeats: After this many steps in a row that hold only calls and results which were
            seen earlier in the turn, the turn fails with `NoProgress`. None removes the limit.
        max_parallel_tools: How many calls of one reply may run at once. None removes the limit.
        max_tool_output: How many characters of a tool's result the model sees. A longer result has
            its middle replaced by a note. A small context window lowers the limit, and None
            removes it.
        context_window: The size of the model's context window, in tokens. The default is the
            model's own `context_window`. When a request would fill more than three quarters of
            it, the model summarises the oldest messages. If the size is not known, that happens
            only when the provider reports an overflow.
        temperature: The sampling temperature of each request. None leaves it to the provider.
        max_tokens: The most tokens of each reply. A budget may set or lower this limit.
        model_settings: Further fields for the body of each request to the provider.
        builtins: Whether to offer the tools `remember`, `recall` and `forget`, and, if there are
            skills, `load_skill` and `read_skill_file`.
        sessions: A separate store for sessions, or its URL. The default is the runtime's store.
        memory: A separate store for facts, or its URL. The default is the runtime's store.
        embedder: An embedder, or its string. It makes `recall` match by meaning as well as by
            words.
        on_step: A sync or async function that is called with each `Step`, after the step's tools
            have run. A resumed run does not report a step again.
        handoffs: The agents to which the model may pass the conversation, each with a tool named
            `transfer_to_NAME`. The target answers this turn, and the session's later turns until
            it hands back. The list is read at each turn, so agents can be added to it later.
        select_tools: A sync or async function that gets the allowed tools and the `Context` before
            each step, and returns the tools to offer, or their names. No other tool is run.
        tool_choice: `"auto"`, `"required"`, `"none"` or the name of a tool. A forced choice applies
            to the first step of a turn. It may also be a sync or async function of the `Context`,
            which is called at each step, and can force a later step by returning another choice.
        hosted_tools: Tools that the provider runs itself, as dicts in its own format. No guard
            sees their calls, so they make the run untrusted, and are refused under a policy that
            restricts tools or domains.
        **options: The options of every agent, such as `tools`, `budget` and `timeout`, which is
            60 seconds by default. See `agentkit.AgentOptions`.

    Raises:
        UsageError: There is no model, or an option is unknown or has a bad value. It is also
            raised if a skill's tool has the name of one of the agent's own tools, but another
            description or other parameters.
        SkillError: `skills` is a folder that does not exist or whose skills all fail to load, or
            two skills have the same name.
    """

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
        handoffs: Sequence[BaseAgent[Any]] = (),
        select_tools: SelectTools | None = None,
        tool_choice: ToolChoice | None = None,
        hosted_tools: Sequence[Mapping[str, Any]] = (),
        **options: Unpack[AgentOptions],
    ) -> None:
        reject_misspelled("LoopAgent", options)
        super().__init__(name, **options)
        if not model:
            raise UsageError(
                f"Agent {name!r} needs a model, but got {model!r}. Pass a model object, or a "
                "string such as model='ollama:qwen3'."
            )
        if isinstance(skills, str | os.PathLike):
            skills = load_skills(skills)
        self.model = model
        self.instructions = instructions
        self.skills = skills if isinstance(skills, SkillRegistry) else SkillRegistry(skills or ())
        self.output_type = None if output_type is str else output_type
        self.output_retries = check_count(output_retries, "output_retries", minimum=0)
        self.max_steps = check_count(max_steps, "max_steps")
        self.max_repeats = _check_limit(max_repeats, "max_repeats")
        self.max_parallel_tools = _check_limit(max_parallel_tools, "max_parallel_tools")
        self.max_tool_output = _check_limit(max_tool_output, "max_tool_output")
        self.context_window = _check_limit(context_window, "context_window")
        self.temperature = temperature
        self.max_tokens = _check_limit(max_tokens, "max_tokens")
        self.model_settings = model_settings
        self.builtins = builtins
        self.on_step = on_step
        # A subclass that was written for an earlier release may use these options' names.
        self._agentkit_loop = ToolControl(handoffs, select_tools, tool_choice, hosted_tools)
        targets_by_tool(name, handoffs)  # This checks them.
        self._store_options = sessions, memory, embedder
        self._stores: AgentStores | None = None
        self._base_tools: tuple[list[Tool], bool, BaseTools] | None = None
        """The last result of `base_tools`, after the arguments that gave it."""
        self._output_spec(Task("check"))  # This raises if pydantic cannot validate `output_type`.
        _check_tool_names(self)
        if self.skills and not builtins and "load_skill" not in self.tools:
            warnings.warn(
                f"The skills of agent {name!r} are left out, because builtins=False removes the "
                "load_skill tool. Pass builtins=True to use them.",
                stacklevel=2,
            )

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        """Run one turn. The kernel calls this method, and applications call `run`.

        If one of the errors below ends the turn, the session is still saved, provided that the
        model gave a usable reply. The result's `output` is then the model's last text.

        Args:
            task: The task. Its `data` follows its prompt as JSON, and its images and files are
                sent too.
            ctx: The run's context.

        Returns:
            The answer, as text or as a value of the output type. After a handoff, it is the
            target's `Result`.

        Raises:
            StepLimitReached: There was no answer after `max_steps` replies.
            NoProgress: The model only repeated itself for `max_repeats` steps.
            AnswerCutOff: The provider ended the answer at a token limit or by a filter.
            InvalidOutput: The answer does not fit its type, and no retries are left.
            OutcomeUnknown: A call's outcome is unknown, and the model asked for more tools.
            ModelError: The model failed, or its replies could not be used.
            BudgetExceeded: A budget has no room for the next call.
            DepthExceeded: Agents keep handing the turn to each other.
            SessionPaused: An earlier turn of the session is paused.
        """
        # The trust is lowered first, because an `instructions` function can call tools too.
        if task.data:
            ctx.lower_trust(history_trust(task))
        output_spec, control = self._output_spec(task), self._agentkit_loop
        if not isinstance(instructions := self.instructions, str):
            instructions = await resolve_option(instructions, ctx) or ""
        async with Turn(ctx, self._stores_on(ctx.runtime)) as turn:
            tools, handoffs = self._base_tools_for(ctx.tools), None
            if control.handoffs or ctx.handed_by:
                handoffs = Handoffs(control.handoffs, ctx, turn, task)
                tools = with_transfers(tools, handoffs.tools)
            toolbox = Toolbox(self, ctx, turn, tools)
            schema = None if output_spec is None else output_spec.schema
            conversation = Conversation(
                self, ctx, turn, toolbox, task, instructions, schema, control
            )
            try:
                if handoffs is not None and (holder := handoffs.holder()) is not None:
                    await conversation.compact_for(handoffs.name_of(holder))
                    result = await conversation.transfer(handoffs, holder, None, None)
                    if result is not None:
                        return result
                return await self._take_steps(ctx, turn, conversation, handoffs, output_spec)
            except AgentkitError as error:
                if not isinstance(error, HandedBack):
                    error.partial_output = conversation.last_text
                raise

    async def _take_steps(
        self,
        ctx: Context[Any],
        turn: Turn,
        conversation: Conversation,
        handoffs: Handoffs | None,
        output_spec: Task[Any] | None,
    ) -> Any:
        retries = self.output_retries
        for number in range(1, self.max_steps + 1):
            reply = await conversation.ask()
            results = await conversation.run_tools(reply) if conversation.calls else ()
            ending = conversation.ending_call(handoffs, results) if results else None
            if self.on_step is not None or turn.began_in_replay:
                await self._report_step(ctx, number, reply, conversation.calls, results)
            if ending is not None:
                call = conversation.calls[ending]
                if handoffs is None or call.name not in handoffs.tools:
                    output = conversation.final_output(call, output_spec)
                    return await conversation.conclude(output, is_stored=False)
                result = await conversation.transfer(handoffs, call.name, call, results[ending])
                if result is not None:
                    return result
            elif results:
                conversation.check_progress(reply, results)
            elif conversation.has_answer(reply, last_step=number == self.max_steps):
                try:
                    output = conversation.answer(reply, output_spec)
                except InvalidOutput as error:
                    if output_spec is None or not retries or number == self.max_steps:
                        raise
                    retries -= 1
                    turn.add(correction_message(output_spec, error))
                else:
                    return await conversation.conclude(output, is_stored=True)
        raise StepLimitReached(
            f"Agent {self.name!r} had no answer after {self.max_steps} steps. "
            "Raise max_steps, or run another turn in the same session to continue."
        )

    @property
    def sessions(self) -> Sessions:
        """The agent's sessions, on the store given as `sessions=` or else on its runtime's."""
        return self._stores_on(self.runtime).sessions

    @property
    def memory(self) -> Memory:
        """The facts about users, on the store given as `memory=` or else on its runtime's."""
        return self._stores_on(self.runtime).memory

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
        """Run one turn of a session.

        Without `session_id=`, or with an id that is new, this begins a session. To continue one,
        pass the `session_id` of an earlier result, with the same `user_id` and `tenant_id`. The
        turns of a session run one at a time, in order of arrival.

        Args:
            task: A prompt or a `Task`.
            history: Earlier messages with which to begin a new session, as `ChatMessage` objects
                or Chat Completions dicts. A call that has no result gets one, and a result that
                has no call is dropped. The run starts with the lowest trust of these messages.
                If the session already has a turn, the run fails with `UsageError`.
            **options: See `agentkit.RunOptions`.

        Returns:
            The result. A failure or a pause is a `Result` too, and not an exception. `handle`
            lists the errors with which a turn can fail.

        Raises:
            UsageError: An option or an item of `history` is not valid.
        """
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
        """Run one turn as `run` does, from a thread that has no event loop.

        Args:
            task: A prompt or a `Task`.
            history: Earlier messages with which to begin a new session, as in `run`.
            **options: See `agentkit.RunOptions`.

        Returns:
            The result, as `run` returns it.

        Raises:
            UsageError: An option or an item of `history` is not valid, or an event loop is
                running in this thread.
        """
        reject_misspelled("A run", options)
        return super().run_sync(with_history(task, history), **options)

    def stream(
        self,
        task: str | Task[Any],
        *,
        history: History | None = None,
        events: Literal["basic", "all"] = "basic",
        **options: Unpack[RunOptions],
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Run one turn as `run` does, and receive its events as they happen.

        Leaving the `async with` block early cancels the turn. The session then keeps the text so
        far, with a note that the answer was interrupted.

        Args:
            task: A prompt or a `Task`.
            history: Earlier messages with which to begin a new session, as in `run`.
            events: Which types of event to give, as in `BaseAgent.stream`.
            **options: See `agentkit.RunOptions`.

        Returns:
            An async context manager whose value iterates over the events. The last event has the
            result.

        Raises:
            UsageError: An option or an item of `history` is not valid.
        """
        reject_misspelled("A run", options)
        return super().stream(with_history(task, history), events=events, **options)

    def stream_sync(
        self,
        task: str | Task[Any],
        *,
        history: History | None = None,
        events: Literal["basic", "all"] = "basic",
        **options: Unpack[RunOptions],
    ) -> Generator[Event, None, None]:
        """Run one turn as `stream` does, from a thread that has no event loop.

        Args:
            task: A prompt or a `Task`.
            history: Earlier messages with which to begin a new session, as in `run`.
            events: Which types of event to give, as in `BaseAgent.stream`.
            **options: See `agentkit.RunOptions`.

        Returns:
            A generator of the events. Closing or dropping it early cancels the turn.

        Raises:
            UsageError: An option or an item of `history` is not valid, or an event loop is
                running in this thread.
        """
        reject_misspelled("A run", options)
        return super().stream_sync(with_history(task, history), events=events, **options)

    def clone(self, *, tools: Iterable[ToolLike] | None = None) -> Self:
        """Return an unstarted copy, as `BaseAgent.clone` does, with its own registry of skills.

        Args:
            tools: The copy's tools, if they are to be different.

        Returns:
            The copy. It has the same name, so on the same store it has the same sessions.

        Raises:
            UsageError: One of the tools has the name of a different tool of a skill.
        """
        other = super().clone(tools=tools)
        other.skills = SkillRegistry(self.skills)
        other._stores = None  # noqa: SLF001 - The copy is of this class, and opens its own stores.
        _check_tool_names(other)
        return other

    def settings(self) -> Mapping[str, Any]:
        """Return the options that shape the agent's behaviour, which `snapshot_id` includes."""
        control = self._agentkit_loop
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
            "handoffs": [target.name for target in control.handoffs] or None,
            "select_tools": control.select_tools and _label(control.select_tools),
            "tool_choice": control.tool_choice and _label(control.tool_choice),
            "hosted_tools": [*control.hosted_tools] or None,
            "output": self.output_type and Task("schema", output_type=self.output_type).schema,
        }

    def _output_spec(self, task: Task[Any]) -> Task[Any] | None:
        """Return a task that has the answer's schema and can parse it, or None for plain text."""
        if task.output_schema is not None or task.output_type not in (None, str):
            return task
        if task.output_type is None and self.output_type is not None:
            return Task("answer", output_type=self.output_type)
        return None

    def _stores_on(self, runtime: Runtime) -> AgentStores:
        stores = self._stores
        if stores is None or stores.runtime is not runtime:
            stores = self._stores = AgentStores(runtime, self.name, *self._store_options)
        return stores

    def _base_tools_for(self, tools: list[Tool]) -> BaseTools:
        """Return the tools that a turn begins with. They are rebuilt only after a change."""
        cached = self._base_tools
        if cached is None or cached[0] != tools or cached[1] != self.builtins:
            cached = self._base_tools = tools, self.builtins, base_tools(tools, self.builtins)
        return cached[2]

    async def _report_step(
        self,
        ctx: Context[Any],
        number: int,
        reply: ModelResponse,
        calls: Sequence[ToolCall],
        results: Sequence[ChatMessage],
    ) -> None:
        """Call `on_step`, unless an earlier attempt of the run has reported this step."""
        upcoming = peek_record(ctx)
        if upcoming[0] != "step" if upcoming else self.on_step is None:
            return  # `on_step` may have been added or removed since the run began.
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


def stores_of(agent: LoopAgent[Any], runtime: Runtime) -> AgentStores:
    return agent._stores_on(runtime)  # noqa: SLF001 - This is not public API.


def _check_tool_names(agent: LoopAgent[Any]) -> None:
    for skill in agent.skills:
        for tool in skill.tools:
            own = agent.tools.get(tool.name)
            if own is not None and own.spec != tool.spec:
                raise UsageError(
                    f"Skill {skill.name!r} has a tool {tool.name!r}, and agent {agent.name!r} "
                    "has another of that name. Rename one with tool(function, name=...)."
                )


def _check_limit(value: int | None, option: str) -> int | None:
    return None if value is None else check_count(value, option)


def _label(value: object) -> str:
    """Return a name for a model or a function that is the same in every process."""
    if isinstance(value, str):
        return value
    return str(getattr(value, "name", None) or getattr(value, "__qualname__", type(value).__name__))
