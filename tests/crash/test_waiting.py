"""Real processes are killed while runs wait, and at every commit between their waits."""

import itertools
import signal
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import anyio
import pytest

from agentkit import FunctionAgent, NotFound, Queue, Runtime, tool
from agentkit.testing import FakeClock
from tests.crash.story import PROCESSES, Doomed, ledger_of, url_of
from tests.redis_server import redis_url, shared_redis

__all__ = ["redis_url", "shared_redis"]

DAY = timedelta(days=1)
QUEUE = Queue("orders", concurrency=1)
LEASE = 0.2


@pytest.fixture(params=["sqlite", "redis"])
def new_store(request, tmp_path):
    """Return a new folder for the ledger, and the URL of an empty store."""
    numbers = itertools.count()

    def new():
        (folder := tmp_path / str(number := next(numbers))).mkdir()
        if request.param == "sqlite":
            return folder, url_of(folder)
        return folder, f"{request.getfixturevalue('redis_url')}-{number}"

    return new


def orders(folder: Path):
    @tool
    async def act(what: str) -> str:
        with (folder / "ledger").open("a") as ledger:
            ledger.write(what + "\n")
        return what

    async def fulfil(prompt, ctx):
        await act.call(ctx, what=f"charge-{prompt}")
        parcels = [await ctx.wait_for_signal("delivered") for _ in range(2)]
        await ctx.sleep(DAY)
        await act.call(ctx, what=f"review-{prompt}")
        return parcels

    return FunctionAgent(fulfil, name="orders")


async def send_both_signals(runtime, run_id):
    """Act as a webhook's sender does, which repeats itself when it has had no answer."""
    for parcel in ("first", "second"):
        with suppress(NotFound):  # The run has ended.
            await runtime.signal(run_id, "delivered", parcel, key=parcel)


async def finish(runtime, clock, folder, run_id):
    """Let time pass until the run has ended. Nothing here resumes it."""
    with anyio.fail_after(50):
        while (run := await runtime.inspect(run_id)).status != "completed":
            assert run.status != "failed", run.error
            for item in await runtime.pending():
                if (what := item.arguments["what"]) in ledger_of(folder):
                    await runtime.resolve(item.id, what)
                else:
                    await runtime.approve(item.id)
            await clock.advance(DAY)
            await anyio.sleep(0.01)
    assert run.result.output == ["first", "second"]
    assert [(each["payload"], each["consumed"]) for each in run.signals] == [
        ("first", True),
        ("second", True),
    ]


async def whole_story(folder, store):
    with FakeClock() as clock:
        async with Runtime(store=store, lease=LEASE) as runtime:
            await runtime.start(agent := orders(folder))
            await runtime.submit(agent, "A7", run_id="A7", queue=QUEUE, auto_resume=True)
            await runtime.idle()
            await send_both_signals(runtime, "A7")
            await finish(runtime, clock, folder, "A7")


def die_at(boundary, folder, url):
    anyio.run(whole_story, folder, Doomed(Runtime().open_store(url), boundary))


async def carry_on(folder, url):
    with FakeClock() as clock:
        async with Runtime(store=url, lease=LEASE) as runtime:
            agent = orders(folder)
            if not await runtime.runs():
                await runtime.submit(agent, "A7", run_id="A7", queue=QUEUE, auto_resume=True)
            await runtime.start(agent)
            await send_both_signals(runtime, "A7")
            await finish(runtime, clock, folder, "A7")


def test_a_kill_before_or_after_any_commit_loses_no_wake_up_and_no_signal(new_store):
    for boundary in itertools.count(1):
        folder, url = new_store()
        (process := PROCESSES.Process(target=die_at, args=(boundary, folder, url))).start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        try:
            anyio.run(carry_on, folder, url)
            assert ledger_of(folder) == {"charge-A7": 1, "review-A7": 1}
        except BaseException as error:
            error.add_note(f"The process was killed at boundary {boundary}.")
            raise
        if process.exitcode == 0:
            break
    assert boundary > 20


def pause_two_runs(folder, url, ready):
    async def main():
        async with Runtime(store=url, lease=LEASE) as runtime:
            await runtime.start(agent := orders(folder))
            for run_id in ("signal", "timer"):
                await agent.run(run_id, run_id=run_id)
            await send_both_signals(runtime, "timer")
            with anyio.fail_after(50):
                while not await runtime.runs(waiting_for="timer"):
                    await anyio.sleep(0.01)
            ready.send(True)
            await anyio.sleep_forever()

    anyio.run(main)


def test_runs_that_wait_when_their_process_is_killed_go_on_in_another(new_store):
    folder, url = new_store()
    ours, theirs = PROCESSES.Pipe()
    (process := PROCESSES.Process(target=pause_two_runs, args=(folder, url, theirs))).start()
    theirs.close()
    try:
        ours.recv()
    finally:
        process.kill()
        process.join()

    async def main():
        async with Runtime(store=url) as runtime:  # No agent is up when the signals arrive.
            await send_both_signals(runtime, "signal")
        with FakeClock() as clock:
            async with Runtime(store=url) as runtime:
                await runtime.start(orders(folder))
                await clock.advance(DAY * 0.9)
                assert len(await runtime.runs(waiting_for="timer")) == 2
                for run_id in ("signal", "timer"):
                    await finish(runtime, clock, folder, run_id)

    anyio.run(main)
    effects = ["charge-signal", "charge-timer", "review-signal", "review-timer"]
    assert ledger_of(folder) == dict.fromkeys(effects, 1)
