"""Tools that run at most once for each value of some of their arguments.

A claim in the store names the call that was last allowed to run. What became of that call is read
from its own journal, so the two cannot disagree. A lease makes rival calls take turns.
"""

from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from agentkit._calls._clearance import ValidatedCall
from agentkit._ports._store import Append, Put, Write
from agentkit._runs._scope import Operation
from agentkit._storage._headers import once_prefix, run_key
from agentkit._storage._records import Record, known_outcome
from agentkit._values._errors import PolicyDenied
from agentkit._values._json import digest, stable_data


class EarlierCall(NamedTuple):
    """A call with the same values, which took effect or may have."""

    run_id: str
    key: str
    record: Record
    output: Record | None
    """It has the field `out`, or is None if the call is in doubt."""


class OnceClaim:
    """The right of one call to run a tool that has `once`."""

    def __init__(self, operation: Operation[Any], call: ValidatedCall) -> None:
        tool, self._run = call.tool, operation.scope.run
        properties = tool.parameters.get("properties", {})
        values = {
            n: p["default"] for n, p in properties.items() if p is not True and "default" in p
        }
        values |= stable_data(call.values, sort_numbers=True)
        chosen = sorted(values if isinstance(tool.once, bool) else tool.once)
        identity = [(*tool.aliases, tool.name)[0], [[name, values.get(name)] for name in chosen]]
        self._operation = operation
        self._tool = tool
        self._chosen = chosen
        self._key = once_prefix(self._run.signal_buffer) + digest(identity)
        self._arguments = digest(values)
        self._owner = digest([self._run.first_id, operation.key])

    def exclusively(self) -> AbstractAsyncContextManager[None]:
        """Keep other calls with the same values waiting during a block."""
        return self._run.hold_lease(self._key, self._operation.scope.enclosing_calls)

    async def earlier_call(self) -> EarlierCall | None:
        """Return the call that keeps this one from running, if there is one.

        Raises:
            PolicyDenied: There is one, and its other arguments differ.
        """
        entry = await self._run.suspend_on_outage(self._run.services.store.get(self._key))
        if entry is None or entry.value["owner"] == self._owner:
            return None
        run_id, record = await self._run.suspend_on_outage(self._read_call(entry.value))
        outcome = None if record is None else known_outcome(record)
        if record is not None and outcome is not None:
            has_no_effect = outcome.get("may_repeat") or not outcome
            if has_no_effect or record.get("undo") == "done":
                return None
        if entry.value["arguments"] != self._arguments:
            raise PolicyDenied(
                f"Tool {self._tool.name!r} runs once for each {', '.join(self._chosen)}, and it "
                "has been called for this one already, with other arguments."
            )
        output = outcome if outcome is not None and "out" in outcome else None
        return EarlierCall(run_id, entry.value["key"], record or {}, output)

    async def _read_call(self, claim: Record) -> tuple[str, Record | None]:
        services = self._run.services
        if (stored := await services.repository.headers.find(claim["run"])) is None:
            return claim["run"], None
        latest = await services.repository.headers.latest_retry(stored)
        return latest.run_id, await self._run.journal_reader(latest).find(claim["key"])

    async def take(self, in_doubt: EarlierCall | None) -> None:
        """Store the claim. This call then answers for an earlier one that is in doubt."""
        operation = self._operation
        claim = {"run": self._run.id, "key": operation.key, "owner": self._owner}
        writes: list[Write] = [Put(self._key, claim | {"arguments": self._arguments})]
        if in_doubt is not None and in_doubt.record.get("undo") == "available":
            handed_over = [[in_doubt.key, {"undo": "skipped"}]]  # it must not be undone twice
            writes.append(Append(run_key(in_doubt.run_id), [handed_over]))
        self._run.services.repository.has_once_claims = True
        operation.save({"once": True})
        await self.store_outcome()
        await self._run.commit(writes)

    async def store_outcome(self) -> None:
        """Write the queued records, even on a private store, since rivals read them there."""
        await self._run.commit()
