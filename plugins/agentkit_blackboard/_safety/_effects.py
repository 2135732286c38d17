"""Lets a task be tried again without repeating its effects.

This is the plugin's only mechanism for not repeating a call. Everything in it is derived from the
run's calls, so a replay rebuilds it.
"""

from collections.abc import Sequence
from typing import Any

from agentkit import BaseAgent, Call, CallRecord, Context, Proceed, ToolError
from agentkit.plugin import to_data, to_json


class Effects:
    """Tracks the completed calls of a task that are not idempotent.

    The calls of a turn that was thrown away are *owed*. When the agent makes such a call again, it
    gets the recorded output, and the tool does not run.

    Args:
        ctx: The context whose calls are tracked.
        outer: The tracker of the whole task, if this one is for one of several parallel turns.
    """

    def __init__(self, ctx: Context[Any], outer: "Effects | None" = None) -> None:
        self._ctx = ctx
        self._all: list[CallRecord] = []
        self._latest: list[CallRecord] = []  # The effects that the latest turn asked for.
        self._latest_new: list[CallRecord] = []  # Those of them that really ran.
        self._first_call = 0
        self._unseen_failure: tuple[CallRecord, Exception] | None = None
        self.owed: list[CallRecord] = list(outer.owed) if outer else []
        self.is_repeatable = True
        """Whether the same agent could safely take the latest turn again."""
        self.is_resettable: bool = outer.is_resettable if outer else True
        """Whether all turns so far could safely be taken again."""

    def is_owed_by(self, agent: str) -> bool:
        return any(call.agent == agent for call in self.owed)

    def begin_turn(self) -> None:
        self._first_call = len(self._ctx.calls)

    def end_turn(self, agents: Sequence[BaseAgent[Any]]) -> None:
        calls = self._ctx.calls[self._first_call :]
        done = [call for call in calls if call.status == "completed" and not call.idempotent]
        # A call that has been undone is not owed, or the next turn would take it for done.
        done = [call for call in done if call.undo != "done"]
        self._latest, self._latest_new = done, _without(done, self.owed)
        self._all += self._latest_new
        self._unseen_failure = None
        # A call that is not to an agent's own tool may have been made in another process.
        are_own = all(any(c.agent == a.name and c.tool in a.tools for a in agents) for c in done)
        self.is_repeatable = are_own and not any(call.in_doubt for call in calls)
        self.is_resettable &= self.is_repeatable

    def discard_turn(self, failure: tuple[CallRecord, Exception] | None = None) -> None:
        """Throw the latest turn away.

        Args:
            failure: A call that ended the turn, and its error. It may have had its effect, so the
                next turn must learn of the error before it can make the call again.
        """
        self.owed += self._latest_new
        self._unseen_failure = failure

    def keep_turn(self) -> None:
        self.owed = _without(self.owed, self._latest)

    def discard_all(self) -> None:
        self.owed = list(self._all)

    async def call_unless_owed(self, call: Call, proceed: Proceed, *, was_told: bool) -> Any:
        """Make a tool call, unless it repeats an owed one.

        Args:
            call: The call.
            proceed: Makes the call.
            was_told: The agent's model has seen the earlier calls, so a different one is meant.
        """
        if not (self.owed or self._unseen_failure):
            return await proceed(call)
        caller = call.ctx.agent.name
        made = [c for c in self._ctx.calls[self._first_call :] if c.tool == call.name]
        if self._unseen_failure is not None and not was_told:
            failed, error = self._unseen_failure
            is_same = _identity(failed) == (caller, call.name, call.arguments)
            if is_same and all(_identity(each) != _identity(failed) for each in made):
                raise error
        owed = [each for each in self.owed if (each.agent, each.tool) == (caller, call.name)]
        owed = _without(owed, [each for each in made if each.status == "completed"])
        for earlier in owed:
            if earlier.arguments == call.arguments:
                return to_data(earlier.output)
        if owed and not was_told:
            raise ToolError(
                f"Tool {call.name!r} has already run for this task, with "
                f"{to_json(owed[0].arguments).decode()}, so this call was not made. "
                "Call it with those arguments to get that result."
            )
        return await proceed(call)


def _identity(call: CallRecord) -> tuple[str, str, dict[str, Any]]:
    return call.agent, call.tool, call.arguments


def _without(calls: Sequence[CallRecord], others: Sequence[CallRecord]) -> list[CallRecord]:
    """Return `calls`, with one equal call removed for each of `others`."""
    to_remove, kept = [*map(_identity, others)], []
    for call in calls:
        if _identity(call) in to_remove:
            to_remove.remove(_identity(call))
        else:
            kept.append(call)
    return kept
