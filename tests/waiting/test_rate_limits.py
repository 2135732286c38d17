"""A rate limit holds in every period, for tools and models, across processes."""

import anyio
import pytest

from agentkit import ModelResponse, RateLimit, Runtime, UsageError, tool
from agentkit.testing import FunctionModel
from tests.support import ASK, agent

LIMIT = RateLimit("carrier", calls=3, per=600)


@pytest.mark.parametrize("kind", ["tool", "model"])
async def test_calls_wait_for_their_turn_without_pausing_or_timing_out(shared_store, clock, kind):
    times, results = [], []

    def note(request=None):
        times.append(clock.now().timestamp())
        return ModelResponse("ok") if request else None

    @tool(rate_limit=LIMIT)
    async def book():
        note()

    model = FunctionModel(note)
    model.rate_limit = LIMIT

    @agent(timeout=100)
    async def worker(ctx):
        await (ctx.call_tool(book) if kind == "tool" else ctx.call_model(model, ASK))

    async def run(runtime):
        results.append(await runtime.submit(worker, "go").result())

    began = clock.now().timestamp()
    for _ in range(2):  # The second round follows a restart.
        async with Runtime(store=shared_store) as first, Runtime(store=shared_store) as second:
            for runtime in (first, second, first, second):
                await run(runtime)
    assert [result.status for result in results] == ["completed"] * 8
    assert [round((time - began) / 600) for time in times] == [0, 0, 0, 1, 1, 1, 2, 2]


async def test_concurrent_callers_in_two_processes_share_the_limit(shared_store):
    limit, done = RateLimit("carrier", calls=5, per=3600), []

    @tool(rate_limit=limit)
    async def book():
        done.append(1)

    worker = agent()(lambda ctx: book.call(ctx))
    async with Runtime(store=shared_store) as first, Runtime(store=shared_store) as second:
        for runtime in [first, second] * 6:
            await runtime.submit(worker, "go")
        while len(done) < 5:
            await anyio.sleep(0.01)
        await anyio.sleep(0.1)
    assert len(done) == 5


def test_a_bad_rate_limit_is_refused():
    for options in ({"calls": 0, "per": 1}, {"calls": 1, "per": 0}, {"calls": 1, "per": -1}):
        with pytest.raises(UsageError, match="but got"):
            RateLimit("carrier", **options)
    with pytest.raises(UsageError, match="takes a RateLimit"):
        tool(lambda: None, name="book", rate_limit=60)
