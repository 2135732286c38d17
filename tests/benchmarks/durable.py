"""Durable runs beside DBOS, and the stores under many writers and with many runs.

Usage: python -m tests.benchmarks.durable [postgres] [sqlite] [writers] [listing] [size]

This starts a PostgreSQL server of its own, and installs DBOS in an environment under `.nox`. Both
libraries commit synchronously. Set ROUNDS to change the number of rounds. The exit code is 1 if a
target is missed.
"""

import asyncio
import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import aclosing, closing, contextmanager
from pathlib import Path
from statistics import median

from redis import Redis

from agentkit import Append, Check, FunctionAgent, MemoryStore, Put, Runtime
from agentkit_postgres import PostgresStore
from tests.benchmarks import durable_workload, peers
from tests.postgres_server import PostgresServer, new_schema
from tests.redis_server import RedisServer

ROUNDS = int(os.environ.get("ROUNDS", 5))
OURS = ("steps", "tools")
# The most that our figure may be, as a share of DBOS's.
TARGETS = {"client CPU": 0.5, "elapsed": 1}


def measure(variant, new_database):
    python = sys.executable if variant in OURS else peers.python_for("dbos")
    with new_database(variant) as arguments:
        command = [python, durable_workload.__file__, variant, *arguments]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def compare(title, new_database):
    """Print the medians of the rounds. For each figure, DBOS is given its best variant."""
    variants = durable_workload.VARIANTS
    rounds = [{name: measure(name, new_database) for name in variants} for _ in range(ROUNDS)]
    print(f"| {title}, ms for each run | DBOS | Steps | Ratio | Tools | Ratio | Target |")
    print("|---|---|---|---|---|---|---|")
    missed = 0
    for load, figures in rounds[0]["steps"].items():
        for figure in figures:
            medians = {
                name: median(each[name][load][figure] for each in rounds) for name in variants
            }
            ours = [medians.pop(name) for name in OURS]
            best, target = min(medians.values()), TARGETS.get(figure)
            is_missed = target is not None and max(ours) > target * best
            missed += is_missed
            cells = " | ".join(f"{ms:.1f} | {ms / best:.2f}" for ms in ours)
            verdict = f"<={target} {'MISSED' if is_missed else 'met'}" if target else ""
            print(f"| {load}, {figure} | {best:.1f} | {cells} | {verdict} |")
    return missed


def postgres(server):
    @contextmanager
    def new_database(variant):
        server.sql(f"CREATE DATABASE {(name := f'runs_{uuid.uuid4().hex}')}")
        yield server.url.removesuffix("postgres") + name, str(server.process.pid)
        server.sql(f"DROP DATABASE {name} WITH (FORCE)")

    return compare("PostgreSQL", new_database)


def sqlite(server):
    @contextmanager
    def new_database(variant):
        with tempfile.TemporaryDirectory() as folder:
            if variant not in OURS:  # DBOS does not turn on the write-ahead log by itself.
                with closing(sqlite3.connect(f"{folder}/runs.db")) as connection:
                    connection.execute("PRAGMA journal_mode = WAL")
            yield [f"sqlite:///{folder}/runs.db"]

    return compare("SQLite", new_database)


def count_commits(url, writer_count, seconds, barrier):
    """Commit as a journal does, with a check of a lease and an append, and return the count."""

    async def write(store, key, version, deadline):
        count = 0
        while time.monotonic() < deadline:
            await store.commit([Check(key, expect=version), Append(key, [{"output": "x" * 200}])])
            count += 1
        return count

    async def main():
        async with aclosing(PostgresStore(url)) as store:
            keys = [f"run/{os.getpid()}-{writer_count}-{n}" for n in range(writer_count)]
            versions = await asyncio.gather(*(store.commit([Put(key, 1)]) for key in keys))
            barrier.wait()
            deadline = time.monotonic() + seconds
            leases = zip(keys, versions, strict=True)
            return sum(await asyncio.gather(*(write(store, *each, deadline) for each in leases)))

    return asyncio.run(main())


def writers(server, seconds=3):
    url = new_schema(server)
    print("| Writers | Processes | Commits a second |\n|---|---|---|")
    with multiprocessing.Manager() as manager, multiprocessing.Pool(4) as pool:
        for total, processes in (1, 1), (8, 4), (32, 4):
            work = (url, total // processes, seconds, manager.Barrier(processes))
            count = sum(pool.starmap(count_commits, [work] * processes, chunksize=1))
            print(f"| {total} | {processes} | {count / seconds:,.0f} |")
    return 0


async def store_runs(url, count):
    """Make the runs in memory, which is much quicker, and move their values to the server."""
    memory = MemoryStore()
    async with Runtime(store=memory) as runtime:
        await runtime.start(agent := FunctionAgent(lambda: "done", name="clerk"))
        for n in range(count):
            await agent.run("go", tenant_id=f"tenant{n % 10}")
    entries, revision = await memory.list(""), await memory.commit([])
    async with aclosing(PostgresStore(url)) as store:
        for start in range(0, len(entries), 5000):
            await store.import_entries(entries[start : start + 5000], revision=revision)


async def time_pages(url, filters, pages=20):
    async with aclosing(PostgresStore(url)) as store, Runtime(store=store) as runtime:
        times = []
        for _ in range(pages):
            began = time.perf_counter()
            assert len(await runtime.runs(limit=20, **filters)) == 20
            times.append(time.perf_counter() - began)
    return median(times) * 1000


def listing(server, pages=20):
    def scans(schema):
        while server.sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'agentkit'"):
            time.sleep(0.05)  # A connection reports its statistics when it ends.
        counts = server.sql(
            "SELECT seq_tup_read, idx_tup_fetch FROM pg_stat_user_tables "
            f"WHERE relid = '{schema}.entries'::regclass"
        )
        return [*map(int, counts.split("|"))]

    missed = 0
    print("| Runs | Filter | ms for a page of 20 | Rows by full scan | Rows by index |")
    print("|---|---|---|---|---|")
    for count in 1000, 100_000:
        url = new_schema(server)
        asyncio.run(store_runs(url, count))
        for filters in {}, {"tenant_id": "tenant3", "status": "completed"}:
            before = scans(schema := url.rpartition("=")[2])
            ms = asyncio.run(time_pages(url, filters, pages))
            full, indexed = ((b - a) / pages for a, b in zip(before, scans(schema), strict=True))
            missed += full > 0
            names = " and ".join(filters) or "none"
            print(f"| {count:,} | {names} | {ms:.1f} | {full:.0f} | {indexed:.0f} |")
    return missed


def size(server, count=2000):
    """Print what a finished run of three tool calls takes, with its indexes and free space."""

    def fill(url, runs):
        async def main():
            async with durable_workload.VARIANTS["tools"](url) as run_many:
                for _ in range(runs // 10):
                    await run_many(10)

        asyncio.run(main())

    def report(name, url, used_bytes):
        fill(url, 10)
        before = used_bytes()
        fill(url, count)
        print(f"| {name} | {(used_bytes() - before) / count / 1000:.1f} |")

    def postgres_bytes():
        tables = [f"{url.rpartition('=')[2]}.{name}" for name in ("entries", "items")]
        return sum(int(server.sql(f"SELECT pg_total_relation_size('{name}')")) for name in tables)

    def redis_bytes():
        with Redis.from_url(redis.url) as client:
            return client.info("memory")["used_memory"]

    print("| Store | kB for each run |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        file = Path(folder, "runs.db")
        report("SQLite", f"sqlite:///{file}", lambda: file.stat().st_size)
        report("PostgreSQL", url := new_schema(server), postgres_bytes)
        report("Redis", redis.url, redis_bytes)
    return 0


if __name__ == "__main__":
    rows = {row.__name__: row for row in (postgres, sqlite, writers, listing, size)}
    if not set(sys.argv[1:]) <= rows.keys():
        sys.exit(__doc__)
    missed = 0
    with PostgresServer(fsync="on") as server:
        for name in sys.argv[1:] or rows:
            missed += rows[name](server)
            print(flush=True)
    sys.exit(min(1, missed))
