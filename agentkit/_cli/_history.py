"""Remembers which version of a program ran a batch, so that outdated results can be noticed."""

import time
from contextlib import suppress
from typing import Any, Self

from agentkit import Conflict, Put
from agentkit._cli._program import Program
from agentkit.plugin import digest, store_key

_AFRESH = "To run every line afresh, add --batch with a new name."


class BatchHistory:
    """The versions of a program that have run one batch, each with the time when it began.

    The version is not part of a line's run id, because an edit would then repeat paid work
    without being asked. The history is one stored value, however many lines the batch has.
    """

    def __init__(self, program: Program, versions: list[dict[str, Any]]) -> None:
        self._program = program
        self._versions = versions

    @classmethod
    async def record(cls, program: Program, batch: str) -> Self:
        """Read a batch's history from the store, and add the program if it has changed."""
        store, key = program.runtime.store, store_key("batch", digest(batch))
        current = {"agent": program.agent.snapshot_id, "program": program.fingerprint()}
        while True:
            entry = await store.get(key)
            versions = entry.value if entry else []
            if versions and current.items() <= versions[-1].items():
                return cls(program, versions)
            versions = [*versions, current | {"since": time.time()}]
            with suppress(Conflict):
                await store.commit([Put(key, versions, expect=entry.version if entry else 0)])
                return cls(program, versions)

    def warning_for(self, started_at: float) -> str | None:
        """Return why the result of a run that began at that time may be outdated, or None."""
        current, name = self._versions[-1], self._program.agent.name
        earlier = next((v for v in reversed(self._versions) if v["since"] <= started_at), None)
        if earlier is None:
            return (
                f"Some stored results do not say which version of the agent {name!r} produced "
                f"them. They are printed as they are. {_AFRESH}"
            )
        if earlier["agent"] != current["agent"]:
            subject = f"The agent {name!r}"
        elif earlier["program"] != current["program"]:
            subject = f"The code or another agent in {self._program.source}"
        else:
            return None
        return (
            f"{subject} has changed since some of these lines were run. Their old results are "
            f"printed from the store. {_AFRESH}"
        )
