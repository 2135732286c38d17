"""What a journal says about the calls that are to be undone.

Work with `undo_on_failure` is called an undo scope. It has a record under `/ctx.undo/` with the
scope's path in `undo_scope`, and one of these in `state`:

- `open`: the work is in progress, was cancelled, or failed with nothing to undo.
- `failed`: the work failed, and its calls are being undone or have been.
- `kept`: the work succeeded. For a whole run this is stored in the commit that ends the run, which
  may be cancelled until then.

When a root run ends, whatever is left to undo in the scopes that are not `kept` is due. How far the
undoing of a call has come is the field `undo` of the call's own record. So undoing needs no replay,
and no call is undone twice, however many scopes it lies in.
"""

from collections.abc import Mapping, Sequence

from agentkit._storage._records import Record, undo_state

UNDO_PATH = "/ctx.undo"
"""The scope of all records that undoing makes. They are optional."""
LEFT_TO_UNDO = ("available", "unknown", "failed")


def due_scopes(records: Mapping[str, Record]) -> list[str]:
    """Return the paths of the undo scopes whose work has not succeeded."""
    return [
        record["undo_scope"]
        for record in records.values()
        if "undo_scope" in record and record["state"] != "kept"
    ]


def is_inside(key: str, paths: Sequence[str]) -> bool:
    return any(key.startswith(path + "/") for path in paths)


def _undo_states(record: Record) -> list[str | None]:
    """Return the state of a tool call, or those of all the calls of a child run."""
    if "tool" in record:
        return [undo_state(record)]
    return [call.get("undo") for call in record.get("calls", ())]


def has_work_to_undo(record: Record) -> bool:
    """Return whether a record is of a call or a child run that has something left to undo."""
    return any(state in LEFT_TO_UNDO for state in _undo_states(record))


def was_undone(record: Record) -> bool:
    return any(state in ("unknown", "failed", "done") for state in _undo_states(record))
