"""What release 0.2 stored opens whole, and its runs go on. `shop2.py` is how it was made."""

import gzip
import shutil
from datetime import timedelta

import anyio
import pytest

from agentkit import ReplayDiverged, RunCancelled, Runtime
from agentkit.testing import FakeClock
from tests.crash.shop2 import DAY, HERE, OWNER, WRITTEN_AT, Shop
from tests.redis_server import RedisServer

STATES = {
    "timer": ("paused", ["timer"]),
    "signal": ("paused", ["signal"]),
    "external": ("paused", ["person"]),
    "retrying": ("paused", ["timer"]),
    "reconciling": ("paused", ["timer"]),
    "events": ("paused", ["signal"]),
    "file": ("paused", ["signal"]),
    "handoff": ("paused", ["person"]),
    "belief": ("paused", ["signal"]),
    "auction": ("paused", ["signal"]),
    "queued": ("queued", []),
    "blocked": ("blocked", []),
    "undoing": ("undoing", []),
    "failed": ("failed", []),
    "retried": ("failed", []),
}
NIGHTLY = "nightly@2031-01-11T03:00:00Z"
OUTPUTS = {
    "timer": [True],
    "signal": [True, "now", "buffered"],
    "external": [True, "May 4"],
    "retrying": [True],
    "reconciling": [True, "wired"],
    "events": [True, "now"],
    "file": [True, "now", True],
    "handoff": "billing heard May 4",
    "belief": 3,
    "auction": [True, "now"],
    "queued": [True],
    "blocked": [True, "now"],
    NIGHTLY: [True],
}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def clock():
    with FakeClock(WRITTEN_AT + timedelta(minutes=10)) as clock:
        yield clock


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def frozen(request, tmp_path):
    """The URL of a copy of the frozen store."""
    if request.param == "sqlite":
        yield f"sqlite:///{shutil.copy(HERE / 'shop2.db', tmp_path)}?synchronous=normal"
    elif request.param == "redis":
        shutil.copy(HERE / "shop2.rdb", tmp_path / "dump.rdb")
        with RedisServer(tmp_path) as server:
            yield server.url
    else:
        server = request.getfixturevalue("shared_postgres")
        dump = gzip.decompress((HERE / "shop2.sql.gz").read_bytes()).decode()
        server.sql(f"CREATE DATABASE shop2;\n\\connect shop2\n{dump}")
        yield server.url.removesuffix("postgres") + "shop2"
        server.sql("DROP DATABASE shop2 WITH (FORCE)")


async def test_each_run_is_listed_in_its_state_and_passes_its_check(frozen, clock):
    async with Runtime(store=frozen) as runtime:
        runs = {run.run_id: run for run in await runtime.runs(roots_only=True, **OWNER)}
        retry_id = runs["retried"].retried_as
        states = {id: (run.status, [w.kind for w in run.waiting_for]) for id, run in runs.items()}
        assert states == STATES | {retry_id: ("paused", ["timer"])}
        assert (runs[retry_id].retry_of, runs["timer"].version) == ("retried", "1")
        assert isinstance(runs["blocked"].error, ReplayDiverged)
        assert [item.run_id for item in await runtime.pending(kind="external")] == [
            "external",
            "handoff",
        ]
        assert [each.cron for each in await runtime.schedules()] == ["0 3 * * *"]
        checks = await runtime.check_runs(*Shop().agents)
        assert {"timer", "auction", "blocked"} <= {check.run_id for check in checks}
        assert [check for check in checks if not check.ok] == []


async def test_each_run_finishes_and_repeats_nothing(frozen, clock):
    async with (shop := Shop()).open(frozen, auto_recover=True) as runtime:
        await runtime.signal("signal", "note", "repeated", key="note-1")
        assert len((await runtime.inspect("signal")).signals) == 1
        for run_id in ("signal", "events", "file", "auction", "blocked"):
            await runtime.signal(run_id, "go", "now")
        for item in await runtime.pending():
            await runtime.resolve(item.id, "May 4")
        await shop.stock.beliefs.set("ferns", 3)
        await runtime.recover()
        await clock.advance(DAY)

        outputs = {id: (await runtime.wait(id, timeout=60)).unwrap() for id in OUTPUTS}
        assert outputs == OUTPUTS
        assert isinstance((await runtime.wait("undoing", timeout=60)).error, RunCancelled)
        assert (await runtime.retry("retried")).unwrap() == [True, "early"]
        assert (await runtime.retry("failed")).unwrap() == [True]
        turn = await shop.chat.run("thanks", session_id="s", **OWNER)
        assert (turn.agent, turn.unwrap()) == ("billing", "billing heard thanks")
        with anyio.fail_after(60):
            async with runtime.watch("events") as stream:
                events = [event async for event in stream]

    assert [event.id for event in events] == [*range(1, len(events) + 1)]
    assert [
        event.type for event in events if event.type in ("run_started", "paused", "result")
    ] == [*("run_started", "paused", "result")]
    shipped = {*STATES, "scheduled"} - {"handoff", "belief", "undoing"}
    others = ["charge queued", "charge scheduled", "refund undoing", "wire"]
    assert sorted(shop.did) == sorted([*others, *(f"ship {order}" for order in shipped)])
