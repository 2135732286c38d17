"""A store that fails, or lets a rival in, at a moment that the test chooses."""

from contextlib import suppress
from itertools import count

from agentkit import Delete, MemoryStore, StoreError


class Unsteady:
    """One process's way to a real store. While `down`, every call fails."""

    def __init__(self, store):
        self.store, self.down, self._plans = store, False, []

    def before(self, method, prefix, action):
        """Await `action()` once, ahead of the next call of `method` on a key with `prefix`."""
        self._plans.append((method, prefix, action))

    def fail(self, method, prefix):
        """Fail the next such call."""

        async def refuse():
            raise StoreError("The store is away.")

        self.before(method, prefix, refuse)

    async def get(self, key):
        await self._pass("get", [key])
        return await self.store.get(key)

    async def list(self, prefix, **options):
        await self._pass("list", [prefix])
        return await self.store.list(prefix, **options)

    async def read(self, key, **options):
        await self._pass("read", [key])
        return await self.store.read(key, **options)

    async def commit(self, writes):
        await self._pass("commit", [write.key for write in writes])
        return await self.store.commit(writes)

    async def aclose(self):
        await self.store.aclose()

    async def _pass(self, method, keys):
        if self.down:
            raise StoreError("The store is away.")
        for plan in self._plans:
            if plan[0] == method and any(key.startswith(plan[1]) for key in keys):
                self._plans.remove(plan)
                return await plan[2]()


class _FailsOnce(Unsteady):
    def __init__(self, at, landing):
        super().__init__(MemoryStore())
        self.armed, self.failed, self._left, self._landing = False, None, at, landing

    async def commit(self, writes):
        if self._landing and self.armed and not self._left:
            await self.store.commit(writes)
        return await super().commit(writes)

    async def _pass(self, method, keys):
        self._left -= self.armed
        if self._left < 0 and self.armed:
            self.armed, self.failed = False, f"{method} {keys}"
            raise StoreError("The store is away.")


async def at_each_store_call(story, *, landing):
    """Play `story(store)` once for each call that it makes while `store.armed`, failing that call.

    With `landing`, a commit that fails is made all the same, as when its reply is lost.
    """
    for at in count():
        store = _FailsOnce(at, landing)
        try:
            await story(store)
        except Exception as error:
            error.add_note(f"The store failed its call {at}: {store.failed}")
            raise
        if store.failed is None:
            assert at > 2
            return


async def see_through(runtime, run, paid):
    """Await `run()` until it ends, and answer as a person would who can see what was `paid`."""
    for _ in range(6):
        result = await run()
        if result.status != "paused" and not isinstance(result.error, StoreError):
            break
        with suppress(StoreError):
            for item in await runtime.pending():
                if item.kind == "in_doubt" and paid:
                    await runtime.resolve(item.id, f"paid {paid[-1]}")
                else:
                    await runtime.approve(item.id)
    return result


async def revoke(store, prefix):
    """Take away the leases whose names begin with `prefix`, as if their holder had been silent."""
    leases = await store.list("lease/" + prefix)
    assert leases
    await store.commit([Delete(entry.key) for entry in leases])
