"""The tools with which a model passes the conversation to another agent, and what they do."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from agentkit import (
    BaseAgent,
    ChatMessage,
    Context,
    HandedBack,
    Result,
    Task,
    Tool,
    UsageError,
    tool,
)
from agentkit.plugin import describe_output_type, digest, set_output_type
from agentkit_loop._history import HISTORY_KEY, valid_tool_name, with_trust
from agentkit_loop._transcript import conversation_for, mark_as_handed
from agentkit_loop._turn import Turn

_HAND_BACK = "It handed this conversation to you. Hand it back if the request is not for you."


def targets_by_tool(agent_name: str, targets: Sequence[object]) -> dict[str, BaseAgent[Any]]:
    """Check the option `handoffs`, and return its agents by the names of their tools."""
    found: dict[str, BaseAgent[Any]] = {}
    for target in targets:
        if not isinstance(target, BaseAgent):
            raise UsageError(
                f"handoffs must be a list of agents, but one is {target!r:.60}. For an agent in "
                "another process, pass runtime.remote(name)."
            )
        if target.name == agent_name:
            raise UsageError(f"Agent {agent_name!r} cannot hand off to an agent of its own name.")
        if (name := _tool_name(target.name)) in found:
            raise UsageError(
                f"Agent {agent_name!r} has two handoffs that would both be the tool {name!r}: "
                f"{found[name].name!r} and {target.name!r}. Give the agents different names."
            )
        found[name] = target
    return found


class Handoffs:
    """The agents to which one turn can be handed: the agent's own, and those that handed it over.

    Raises:
        UsageError: `targets` is not valid, or the agent has a tool with the name of a handoff.
    """

    def __init__(
        self, targets: Sequence[object], ctx: Context[Any], turn: Turn, task: Task[Any]
    ) -> None:
        self._ctx = ctx
        self._turn = turn
        self._task = task
        self._targets = targets_by_tool(ctx.agent.name, targets)
        self._senders = {_tool_name(name): name for name in ctx.handed_by}
        self.tools = {
            **{key: _transfer_tool(name, _HAND_BACK) for key, name in self._senders.items()},
            **{key: _transfer_tool(to.name, to.description) for key, to in self._targets.items()},
        }
        for own in ctx.agent.tools:
            if own.name in self._targets:
                raise UsageError(
                    f"Agent {ctx.agent.name!r} has both a tool and a handoff that are called "
                    f"{own.name!r}. Rename the tool."
                )
            self.tools.pop(own.name, None)

    def holder(self) -> str | None:
        """Return the tool of the agent that has had the conversation since an earlier turn."""
        name = (self._turn.base or {}).get("holder")
        return key if name is not None and (key := _tool_name(name)) in self._targets else None

    def name_of(self, tool_name: str) -> str:
        return self._senders.get(tool_name) or self._targets[tool_name].name

    async def transfer(
        self, tool_name: str, prompt: ChatMessage, reason: str
    ) -> Result[Any] | None:
        """Let an agent answer this turn. Return its result, or None if it hands the turn back.

        Raises:
            HandedBack: The conversation goes back to an agent before this one.
            DepthExceeded: The turn has been handed back too often.
        """
        ctx, turn, name = self._ctx, self._turn, self.name_of(tool_name)
        try:
            if tool_name in self._senders:
                ctx.hand_back(name, reason=reason)
            messages = conversation_for(name, turn.window.without_notes(), prompt, self.tools)
            task = self._task_with(with_trust(messages, ctx.trust))
            mark_as_handed(prompt, name)
            turn.note_handoff(name)
            result = await ctx.hand_off(self._targets[tool_name], task, reason=reason)
        except Exception as error:
            turn.holder = None
            turn.has_usable_reply |= isinstance(error, HandedBack)
            raise
        if result is None or not (result.ok or tool_name == self.holder()):
            turn.holder = None
        if result is not None:
            # If no model could use the prompt, storing it could fail the later turns too.
            turn.has_usable_reply = (
                result.ok or bool(result.steps) or turn.has_run_tools(self.tools)
            )
            turn.has_failed = not result.ok
            set_output_type(ctx, describe_output_type(self._targets[tool_name]))
        return result

    def _task_with(self, conversation: Sequence[ChatMessage]) -> Task[Any]:
        """Return the task for a target. Its capability and tags were meant for this agent."""
        task = self._task
        return replace(
            task,
            prompt=task.prompt if task.prompt.strip() else task.capability or "",
            data={key: value for key, value in task.data.items() if key != HISTORY_KEY},
            capability=None,
            tags=(),
            conversation=conversation,
        )


def _tool_name(agent_name: str) -> str:
    """Return the name of a handoff's tool. It ends in a hash if it is long or not ASCII."""
    name = f"transfer_to_{agent_name}"
    if name.isascii() and len(name) <= 64:
        return valid_tool_name(name)
    return f"{valid_tool_name(name)[:55]}_{digest(agent_name)[:8]}"


@lru_cache(maxsize=1024)
def _transfer_tool(agent_name: str, description: str) -> Tool:
    async def transfer(reason: str = "") -> str:
        return f"The conversation goes to {agent_name}."

    purpose = f"Pass the conversation to the agent {agent_name}, which then answers the user."
    name, literal_name = _tool_name(agent_name), f"transfer_to_{agent_name}"
    return tool(
        transfer,
        name=name,
        aliases=[] if name == literal_name else [literal_name],  # so that a policy can name it
        description=f"{purpose} {description}".strip(),
        idempotent=True,
    )
