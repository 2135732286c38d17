"""What a context tells about its run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from agentkit._calls._state import Frame
from agentkit._guards._budget import Budget
from agentkit._tools._tool import Tool
from agentkit._values._json import digest
from agentkit._values._result import CallRecord
from agentkit._values._trust import Trust
from agentkit._values._usage import Usage

if TYPE_CHECKING:
    from agentkit._agents._base import BaseAgent
    from agentkit._agents._runtime import Runtime

DepsT = TypeVar("DepsT", default=Any)


class Situation(Frame, Generic[DepsT]):
    """The half of `Context` that only reads."""

    __slots__ = ()

    @property
    def run_id(self) -> str:
        return self._run.run_id

    @property
    def root_id(self) -> str:
        """The run that a caller began: another than `run_id` inside a remote child or an award."""
        return self._run.root_id

    @property
    def user_id(self) -> str | None:
        return self._terms.user_id

    @property
    def tenant_id(self) -> str | None:
        return self._terms.tenant_id

    @property
    def audit_id(self) -> str | None:
        return self._terms.audit_id

    @property
    def session_id(self) -> str:
        """The caller's session id, or a new one."""
        return self._terms.session_id or ""

    @property
    def session_named(self) -> bool:
        """Whether a caller gave the session id."""
        return self._terms.session_named

    @property
    def session_new(self) -> bool:
        """Whether the session id was made for this very agent and task, so has no history."""
        is_root = self._work.parent is None and self._run.root_id == self._run.run_id
        return is_root and not self._terms.session_named

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._terms.metadata or {}

    @property
    def deps(self) -> DepsT:
        """The app's own objects, from `run(deps=)` or `Runtime(deps=)`. They are never stored."""
        deps: DepsT = self._run.core.deps if self._terms.deps is None else self._terms.deps
        return deps

    @property
    def agent(self) -> "BaseAgent[Any]":
        return self._work.agent

    @property
    def runtime(self) -> "Runtime":
        return self._run.core.runtime

    @property
    def tools(self) -> list[Tool]:
        """The agent's tools, then those that the runtime's plugins add."""
        own, added = self._work.agent.tools._tools, self._run.core.tools._tools
        tools = [*own.values()]
        return tools + [tool for tool in added.values() if tool.name not in own] if added else tools

    @property
    def trust(self) -> Trust:
        return self._work.trust

    @property
    def usage(self) -> Usage:
        """What this agent has used on this task so far, with its delegates."""
        return self._work.usage

    @property
    def steps(self) -> int:
        """How many model calls that took."""
        return self._work.steps

    @property
    def activity(self) -> int | None:
        """A count that grows whenever a call of the run ends, or None while one is under way."""
        run = self._run
        return None if run.active > len(self._enclosing) or run.pending else run.activity

    @property
    def calls(self) -> Sequence[CallRecord]:
        """The tool calls of this agent on this task so far, with those of its delegates."""
        return self._work.calls

    @property
    def budgets(self) -> Sequence[Budget]:
        return self._terms.budgets

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call or scope, and different for any other."""
        return digest([self._terms.tenant_id, self._terms.user_id, self._run.run_id, self._path])

    @property
    def replaying(self) -> bool:
        """True until the run has caught up with all that an earlier attempt recorded."""
        return bool(self._run.journal.earlier)

    @property
    def suspending(self) -> bool:
        """True while the run unwinds in order to go on later, so clean-ups should not happen."""
        return self._run.suspending
