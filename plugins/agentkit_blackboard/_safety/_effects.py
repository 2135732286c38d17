"""Doing a task over without doing its effects over."""

from collections.abc import Sequence
from typing import Any

from agentkit import BaseAgent, Call, CallRecord, Context, Proceed, ToolError
from agentkit.plugin import to_data, to_json


class Effects:
    """The completed calls of a task that are not idempotent.

    Those of a turn that was thrown away are owed: when the agent makes such a call again, it gets
    the recorded output. All of this follows from the run's calls, so a replay rebuilds it.
    """

    def __init__(self, ctx: Context[Any]) -> None:
        self._ctx = ctx
        self._made: list[CallRecord] = []
        self._owed: list[CallRecord] = []
        self._done: list[CallRecord] = []  # in the latest turn
        self._fresh: list[CallRecord] = []  # those of them that really ran
        self._first_call = 0
        self._out_of_reach = False
        self.repeatable = True
        """Whether the latest turn could be taken again, by the same agent."""

    @property
    def resettable(self) -> bool:
        return not self._out_of_reach

    def owed_by(self, agent: str) -> bool:
        return any(call.agent == agent for call in self._owed)

    def begin(self) -> None:
        self._first_call = len(self._ctx.calls)

    def end(self, agent: BaseAgent[Any]) -> None:
        calls = self._ctx.calls[self._first_call :]
        done = [call for call in calls if call.status == "completed" and not call.idempotent]
        self._done, self._fresh = done, _without(done, self._owed)
        self._made += self._fresh
        # A call that the agent did not make with its own tools may be in another process.
        own = all(call.agent == agent.name and call.tool in agent.tools for call in done)
        self.repeatable = own and not any(call.in_doubt for call in calls)
        self._out_of_reach |= not self.repeatable

    def discard_turn(self) -> None:
        self._owed += self._fresh

    def keep_turn(self) -> None:
        self._owed = _without(self._owed, self._done)

    def discard_all(self) -> None:
        self._owed = list(self._made)

    async def shield(self, call: Call, proceed: Proceed) -> Any:
        owed = [c for c in self._owed if (c.agent, c.tool) == (call.ctx.agent.name, call.name)]
        if owed:
            again = self._ctx.calls[self._first_call :]
            owed = _without(owed, [each for each in again if each.status == "completed"])
        for earlier in owed:
            if earlier.arguments == call.arguments:
                return to_data(earlier.output)
        if owed:
            raise ToolError(
                f"Tool {call.name!r} has already run for this task, with "
                f"{to_json(owed[0].arguments).decode()}, so this call was not made. "
                "Call it with those arguments to get that result."
            )
        return await proceed(call)


def _without(calls: Sequence[CallRecord], others: Sequence[CallRecord]) -> list[CallRecord]:
    """Each of `others` cancels one equal call."""
    left = [(call.agent, call.tool, call.arguments) for call in others]
    kept = []
    for call in calls:
        if (name := (call.agent, call.tool, call.arguments)) in left:
            left.remove(name)
        else:
            kept.append(call)
    return kept
