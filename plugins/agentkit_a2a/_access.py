"""What the HTTP plugin hands over with each A2A request."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from starlette.exceptions import HTTPException
from starlette.responses import Response

from agentkit import BaseAgent, Event, Pending, RunInfo, Task


class Access(Protocol):
    """What one caller can do with one agent. A refusal is raised as an `HTTPException`."""

    agent: BaseAgent[Any]
    url: str
    """The agent's address, as the client knows it."""
    path: str
    """The part of the request's path that follows that address."""

    async def start(
        self, task: Task[Any], *, session_id: str | None, metadata: Mapping[str, Any]
    ) -> str:
        """Start a run for the caller, and return its id."""

    async def run(self, run_id: str) -> RunInfo:
        """Inspect one of the agent's runs, if the caller can see it."""

    async def runs(self, *, session_id: str | None, limit: int) -> list[RunInfo]:
        """List the newest of the agent's runs that the caller can see."""

    async def cancel(self, run_id: str) -> bool:
        """Cancel a run. Return False if it had already ended."""

    async def may_answer(self, item: Pending) -> bool:
        """Return whether the caller may answer an item."""

    async def answer(self, item: Pending, payload: object) -> None:
        """Answer an item with a tool's output, or with a yes or a no."""

    def follow(self, run_id: str, after: int) -> AsyncGenerator[Event, None]:
        """Yield a run's events up to its result, without the pauses that need no answer."""

    def session_name(self, info: RunInfo) -> str:
        """Return the id of a run's session as the client chose it."""

    def error_message(self, error: Exception) -> str:
        """Return what the caller may be told about the error of a run."""

    def refusal(self, error: Exception) -> HTTPException:
        """Return what the caller may be told about an exception in the server."""

    def check_room_to_wait(self) -> None:
        """Refuse the request if the caller has too many streams open."""

    def waiting(self) -> AbstractContextManager[None]:
        """Count a block as a stream. It is cancelled if the server stops."""

    def stream(self, frames: AsyncGenerator[str, None]) -> Response:
        """Return a response that sends these server-sent events."""
