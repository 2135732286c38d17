"""The files of a run. Its records refer to them, and the run holds their contents."""

from typing import Any

from agentkit._storage._headers import run_key
from agentkit._storage._repository import RunRepository
from agentkit._values._task import Task


class RunFiles:
    """Keeps and loads the contents of files for one run, whose user they belong to."""

    def __init__(
        self, repository: RunRepository, run_id: str, tenant_id: str | None, user_id: str | None
    ) -> None:
        self._repository = repository
        self._holder = run_key(run_id)
        self._owner = {"tenant_id": tenant_id, "user_id": user_id}

    async def keep(self, data: Any) -> Any:
        """Store the contents of the files in some JSON data, and return the rest of it."""
        self._repository.has_files = True
        return await self._repository.files.keep(data, holder=self._holder, **self._owner)

    async def load(self, data: Any) -> Any:
        """Put the contents back. They are kept too, since another run may have recorded them."""
        await self.keep(data)
        return await self._repository.files.load(data, **self._owner)

    async def load_task(self, task: Task[Any]) -> Task[Any]:
        loaded = Task.from_data(await self.load(task.to_data()))
        loaded.output_type, loaded.output_schema = task.output_type, task.output_schema
        return loaded
