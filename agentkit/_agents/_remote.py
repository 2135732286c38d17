"""The agent that `Runtime.remote` returns."""

from collections.abc import Callable
from typing import Any, Unpack

from agentkit._agents._base import AgentOptions, BaseAgent, manager_of
from agentkit._agents._context import Context, scope_of
from agentkit._remote._calling import RemoteCall
from agentkit._remote._replies import ReplyMailbox
from agentkit._runs._agent import agent_state
from agentkit._values._task import Task


class RemoteAgent(BaseAgent[Any]):
    """Stands in for an agent on the bus. Each of its tasks becomes a child run of the caller."""

    def __init__(
        self,
        name: str,
        lease: float,
        find_mailbox: Callable[[], ReplyMailbox],
        **options: Unpack[AgentOptions],
    ) -> None:
        options.setdefault("timeout", None)
        super().__init__(name, **options)
        agent_state(self).is_remote = True
        self._lease = lease
        self._find_mailbox = find_mailbox  # a runtime has a new mailbox after a fork

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        call = RemoteCall(
            scope_of(ctx),
            task,
            name=self.name,
            lease=self._lease,
            mailbox=self._find_mailbox(),
            manager=manager_of(ctx.runtime),
        )
        return await call.result()
