"""A plain function as an agent."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from agentkit._agents._base import AgentOptions, BaseAgent
from agentkit._agents._context import Context
from agentkit._tools._signature import annotated, read_docstring, signature_of
from agentkit._tools._threads import run_in_thread
from agentkit._values._codec import return_codec, type_hints
from agentkit._values._errors import UsageError
from agentkit._values._task import Task


class FunctionAgent(BaseAgent[Any]):
    """An agent that calls a function, sync or async, for each task.

    A parameter that is named `task` or annotated `Task` gets the task. One that is named `ctx` or
    annotated `Context` gets the context. The first other parameter gets the prompt.

    Args:
        function: The function. Its docstring describes the agent, and its return annotation is
            the type of the output. A sync function runs in a thread.
        name: The agent's name. By default it is the function's.
        **options: The options of any agent.

    Raises:
        UsageError: The function has a required parameter that none of the above would fill.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        if not hasattr(self, "description"):  # a subclass may give it as a class attribute
            options.setdefault("description", read_docstring(function)[0])
        super().__init__(name or str(getattr(function, "__name__", "function")), **options)
        self._function = function
        self._is_async = inspect.iscoroutinefunction(annotated(function))
        try:
            hints = type_hints(annotated(function))
        except NameError:
            hints = {}
        if return_codec(annotated(function)) is not None:
            self.output_type = hints["return"]
        self._parameters: list[tuple[inspect.Parameter, str]] = []
        for parameter in signature_of(function).parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            hint = hints.get(parameter.name)
            role = _role(parameter.name, getattr(hint, "__origin__", hint))
            if all(role != taken for _, taken in self._parameters):
                self._parameters.append((parameter, role))
            elif parameter.default is parameter.empty:
                raise UsageError(
                    f"Agent {self.name!r} has nothing to pass as {parameter.name!r}. "
                    "Take a `task`, and read its data."
                )

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        given = {"task": task, "ctx": ctx, "prompt": task.prompt}
        call = partial(
            self._function,
            *(given[role] for p, role in self._parameters if p.kind is p.POSITIONAL_ONLY),
            **{
                p.name: given[role]
                for p, role in self._parameters
                if p.kind is not p.POSITIONAL_ONLY
            },
        )
        return await (call() if self._is_async else run_in_thread(f"agent {self.name!r}", call))


def _role(name: str, hint: object) -> str:
    if hint is Task or (name == "task" and hint is not str):
        return "task"
    return "ctx" if hint is Context or name == "ctx" else "prompt"
