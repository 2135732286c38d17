"""Stores, buses and models that count what they are asked to do, or take their time."""

from contextlib import asynccontextmanager

import anyio

from agentkit import Budget, MemoryBus, MemoryStore, ModelResponse, Runtime, Usage
from agentkit.testing import FunctionModel
from tests.outages import Unsteady


class SlowStore(Unsteady):
    """Each call takes 5 ms, as over a network. `cost` counts calls and what they carry."""

    def __init__(self, store=None):
        super().__init__(store or MemoryStore())
        self.calls = self.cost = 0
        self.on_call = lambda: None

    async def list(self, prefix, **options):
        entries = await super().list(prefix, **options)
        self.cost += len(entries)
        return entries

    async def _pass(self, method, keys):
        self.calls += 1
        self.cost += len(keys)
        self.on_call()
        await anyio.sleep(0.005)
        await super()._pass(method, keys)


class BusLink:
    """One process's way to a bus. It counts what it sends, and loses all of it while `down`."""

    def __init__(self, bus):
        self._bus, self.sent, self.down = bus, 0, False

    async def send(self, receiver, message):
        self.sent += 1
        if not self.down:
            await self._bus.send(receiver, message)

    def __getattr__(self, name):
        return getattr(self._bus, name)


class Gauge:
    """Counts the tasks that are inside `with gauge`, and remembers the most at one time."""

    def __init__(self):
        self.now = self.peak = 0

    def __enter__(self):
        self.now += 1
        self.peak = max(self.peak, self.now)

    def __exit__(self, *_):
        self.now -= 1


def greedy_model(tokens, seconds=0.1):
    """A slow model that writes `tokens`, or as many as it may. `billed` lists what calls cost."""

    async def reply(request):
        await anyio.sleep(seconds)
        usage = Usage(request.estimate_tokens(), min(tokens, request.max_tokens or tokens))
        model.billed.append(usage.total_tokens)
        return ModelResponse("ok", usage=usage)

    model = FunctionModel(reply)
    model.billed = []
    return model


@asynccontextmanager
async def two_runtimes(*, same_store=True):
    """Yield two runtimes on one bus."""
    store, bus = MemoryStore(), MemoryBus()
    async with (
        Runtime(store=store, bus=bus) as near,
        Runtime(store=store if same_store else MemoryStore(), bus=bus) as far,
    ):
        yield near, far


async def at_once(count, function):
    """Await `function()` that many times concurrently, and return the results."""
    results = []

    async def call():
        results.append(await function())

    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(call)
    return results


async def stored_tokens(store, key):
    """Return what the store says that the budget with this key has spent."""
    budget = Budget(key=key)
    await budget.refresh(store)
    return budget.spent_tokens


async def approve_and_resume(runtime, paused):
    """Approve everything that a paused run waits for, and resume it."""
    assert paused.status == "paused", paused.error
    for item in paused.pending:
        await runtime.approve(item.id)
    return await runtime.resume(paused.run_id)
