"""The contents of files, each of which is stored once for a user, for as long as it is used.

- `file/TENANT/USER/ID` has the content as its log. Its value changes whenever its holders do.
- `file-holder/TENANT/USER/ID/HASH` says that a run or a session, the holder, uses the content.
- `file-held/HOLDER/ID` says the same, and shows which contents a holder uses.
"""

from contextlib import suppress
from typing import Any

from agentkit._ports._store import Append, Delete, Put, Store, Write, store_key
from agentkit._storage._scanning import scan_all
from agentkit._values._clock import wall_time
from agentkit._values._errors import Conflict, DataError
from agentkit._values._files import has_files, join_contents, split_contents
from agentkit._values._json import digest
from agentkit._values._owner import DataOwner

_FILE, _HOLDER, _HELD = "file/", "file-holder/", "file-held/"


class FileStore:
    """Keeps the contents of the `File`s in JSON data apart from that data, once for each user.

    A content has holders, such as the runs and the sessions that use it. It is deleted when the
    last of them releases it. Every method can be called again after an interruption.

    Args:
        store: Where the contents are kept.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._is_atomic = getattr(store, "atomic", True)

    async def keep(
        self, data: Any, *, holder: str, tenant_id: str | None, user_id: str | None
    ) -> Any:
        """Store the contents of the files in some data, before the rest of it is stored.

        Args:
            data: JSON data, such as what `ChatMessage.to_data` returned.
            holder: The store key of the record that the data is going into.
            tenant_id: The tenant that the files belong to.
            user_id: The user that the files belong to.

        Returns:
            The data without the contents. That is `data` itself if it has no files.

        Raises:
            DataError: The data refers to a content that is not stored for this user.
        """
        if not has_files(data):
            return data
        data, contents = split_contents(data)
        for id_, content in contents.items():
            while True:
                with suppress(Conflict):
                    await self._hold(store_key(tenant_id, user_id, id_), content, holder)
                    break
        return data

    async def load(self, data: Any, *, tenant_id: str | None, user_id: str | None) -> Any:
        """Put the contents back into data that `keep` returned.

        Args:
            data: JSON data.
            tenant_id: The tenant that the files belong to.
            user_id: The user that the files belong to.

        Returns:
            The data with the contents. That is `data` itself if it has no files.

        Raises:
            DataError: The data refers to a content that is not stored for this user.
        """
        if not has_files(data):
            return data
        data, given = split_contents(data)
        contents = {}
        for id_, content in given.items():
            key = _FILE + store_key(tenant_id, user_id, id_)
            if not (
                found := await self._store.read(key, limit=1) if content is None else [content]
            ):
                raise _missing()
            contents[id_] = found[0]
        return join_contents(data, contents)

    async def release(self, holder: str) -> None:
        """Say that a record is gone, and delete the contents that nothing else uses.

        Args:
            holder: The key that was passed to `keep`.
        """
        for entry in await scan_all(self._store, f"{_HELD}{holder}/"):
            while True:
                with suppress(Conflict):
                    await self._release(entry.value["file"], holder)
                    break

    async def erase(self, owner: DataOwner) -> None:
        """Delete all contents of a user or a tenant, whoever holds them.

        Args:
            owner: Whose contents to delete.
        """
        entries = await scan_all(self._store, f"{_HOLDER}{store_key(*owner.ids)}/")
        for holder in dict.fromkeys(entry.value for entry in entries):
            await self.release(holder)

    async def _hold(self, file: str, content: str | None, holder: str) -> None:
        store, key, (holder_key, held_key) = self._store, _FILE + file, _marks(file, holder)
        if await store.get(holder_key) is not None:
            return
        if await store.get(key) is not None:
            append = Append(key, (), expect=self._expect(1))
        elif content is not None:
            append = Append(key, [content], expect=self._expect(0))
        else:
            raise _missing()
        held = Put(held_key, {"file": file, "at": wall_time()})
        await store.commit([append, Put(key, True), held, Put(holder_key, holder)])

    async def _release(self, file: str, holder: str) -> None:
        store, key, (holder_key, held_key) = self._store, _FILE + file, _marks(file, holder)
        entry = await store.get(key)
        expect = self._expect(entry.version if entry else 0)
        holders = await store.list(f"{_HOLDER}{file}/", limit=2)
        is_used = entry is not None and any(each.key != holder_key for each in holders)
        # The value is written even if it stays, or two last holders could each leave it.
        own: Write = Put(key, True, expect=expect) if is_used else Delete(key, expect=expect)
        await store.commit([own, Delete(holder_key), Delete(held_key)])

    def _expect(self, expected: int) -> int | None:
        return expected if self._is_atomic else None


async def release_unstored(store: Store, prefix: str, *, before: float) -> None:
    """Release the contents of holders whose records were never stored, as after a crash.

    Args:
        store: Where the contents are.
        prefix: The beginning of the keys of the holders to check.
        before: Leave the contents that were kept after this time, in seconds since the epoch.
    """
    for entry in await scan_all(store, _HELD + prefix):
        holder = entry.key.removeprefix(_HELD).rpartition("/")[0]
        if entry.value["at"] < before and await store.get(holder) is None:
            await FileStore(store).release(holder)


def _marks(file: str, holder: str) -> tuple[str, str]:
    return f"{_HOLDER}{file}/{digest(holder)}", f"{_HELD}{holder}/{digest(file)}"


def _missing() -> DataError:
    return DataError(
        "The content of a file is not in the store. It belongs to another user, or it was deleted "
        "with the last run or session that used it. Attach the file again."
    )
