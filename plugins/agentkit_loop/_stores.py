"""Opens an agent's sessions and memory on a runtime."""

from weakref import WeakSet

from agentkit import Embedder, Runtime, Store
from agentkit_loop._fact_store import FactStore
from agentkit_loop._memory import Memory
from agentkit_loop._session_log import SessionLog
from agentkit_loop._sessions import AgentSessions

_open: "WeakSet[AgentStores]" = WeakSet()


class AgentStores:
    """The sessions and the memory of one agent on one runtime.

    The last three arguments are the options of `LoopAgent` that have the same names.

    Attributes:
        sessions: The public view of `session_log`, to which turns write.
        memory: The public view of `facts`, to which the built-in tools write.
    """

    def __init__(
        self,
        runtime: Runtime,
        agent_name: str,
        sessions: Store | str | None,
        memory: Store | str | None,
        embedder: Embedder | str | None,
    ) -> None:
        session_store = runtime.store if sessions is None else runtime.open_store(sessions)
        memory_store = runtime.store if memory is None else runtime.open_store(memory)
        embedder = None if embedder is None else runtime.embedder(embedder)
        self.runtime = runtime
        self.session_log = SessionLog(session_store, agent_name)
        self.sessions = AgentSessions(self.session_log, runtime.store)
        self.facts = FactStore(memory_store, embedder)
        self.memory = Memory(memory_store, embedder=embedder)
        _open.add(self)


def open_stores(runtime: Runtime) -> list[AgentStores]:
    """Return the stores of the agents that have used a runtime, if only as delegates."""
    return [stores for stores in list(_open) if stores.runtime is runtime]
