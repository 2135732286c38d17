"""Work whose calls are undone if it fails. `_storage/_undo.py` describes its record."""

from agentkit._runs._scope import Scope
from agentkit._storage._records import Record
from agentkit._storage._undo import LEFT_TO_UNDO, UNDO_PATH
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._json import digest


class UndoScope:
    """Records that a scope has begun. If it is cancelled, the end of the root run undoes it."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._key = f"{UNDO_PATH}/scope:{digest(scope.path)}"
        self._earlier_calls = len(scope.state.calls)
        self._record = scope.run.journal.take(self._key) or {}
        if not self._record:
            self._save({"undo_scope": scope.path, "state": "open", "optional": True})

    @property
    def earlier_error(self) -> Exception | None:
        """The error after which an earlier attempt began to undo the work."""
        return load_error(self._record["cause"]) if "cause" in self._record else None

    async def keep(self) -> None:
        """Note that the work has succeeded."""
        if self._record["state"] == "failed":
            problem = (
                f"The work at {self._scope.path} failed and was undone, but its replay did not."
            )
            await self._scope.run.diverge(problem)
        if self._record["state"] != "kept":
            self._save({"state": "kept"})

    def record_of_success(self) -> dict[str, Record]:
        """Return what `keep` would record. A whole run stores that together with its ending."""
        return {self._key: {"state": "kept"}}

    async def undo(self, error: Exception) -> None:
        """Undo the calls of the work, which has failed."""
        scope = self._scope
        if any(call.undo in LEFT_TO_UNDO for call in scope.state.calls[self._earlier_calls :]):
            await scope.run.admit(scope.path, "undo its calls")
            if self._record["state"] != "failed":
                self._save({"state": "failed", "cause": dump_error(error)})
            await scope.run.services.undo_calls(scope)

    def _save(self, fields: Record) -> None:
        self._record = self._record | fields
        self._scope.run.add_record(self._scope.path, self._key, fields)
