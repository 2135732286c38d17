"""The results that are collected for one call of `on_all_complete`."""

import json
import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from agentkit import DataError, Result
from agentkit.plugin import DataOwner, load_output, to_json
from agentkit_contractnet._recent import User

log = logging.getLogger("agentkit")


class _OnDisk(NamedTuple):
    offset: int
    length: int


class Wave(Mapping[str, Result[Any]]):
    """Results by task id. Those that are moved out of memory go to a temporary file.

    The store cannot stand in for the file, because `memory://` forgets old runs, and a task that
    was delegated to the coordinator has no run of its own.
    """

    def __init__(self) -> None:
        self._results: dict[str, Result[Any] | _OnDisk] = {}
        self._output_types: dict[str, Any] = {}
        self._users: dict[str, User] = {}
        self._file: IO[bytes] | None = None
        self._reading = threading.Lock()

    def __getitem__(self, task_id: str) -> Result[Any]:
        if not isinstance(found := self._results[task_id], _OnDisk):
            return found
        with self._reading:
            (file := self._open_file()).seek(found.offset)
            result = Result.from_data(json.loads(file.read(found.length)))
        if result.ok:
            result.output = load_output(result.output, self._output_types[task_id])
        return result

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def add(self, task_id: str, result: Result[Any], output_type: Any, user: User) -> None:
        self._results[task_id], self._output_types[task_id] = result, output_type
        self._users[task_id] = user

    def forget(self, owner: DataOwner) -> None:
        """Leave out the results of a user or a tenant."""
        for task_id in [key for key, user in self._users.items() if owner.owns(*user)]:
            del self._results[task_id], self._output_types[task_id], self._users[task_id]

    def move_to_disk(self, task_id: str) -> None:
        """Stop keeping a result in memory, if it belongs to this wave."""
        if not isinstance(result := self._results.get(task_id), Result):
            return
        try:
            text, file = to_json(result.to_data()), self._open_file()
            offset = file.seek(0, os.SEEK_END)
            file.write(text)
            file.flush()
        except (DataError, OSError) as error:
            log.warning("The result of task %r stays in memory: %s", task_id, error)
        else:
            self._results[task_id] = _OnDisk(offset, len(text))

    def for_callback(self) -> Mapping[str, Result[Any]]:
        """Return the results, as a plain dict if all of them are in memory."""
        return dict(self) if self._file is None else self

    def _open_file(self) -> IO[bytes]:
        if self._file is None:
            import tempfile

            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the wave
            weakref.finalize(self, self._file.close)
        return self._file
