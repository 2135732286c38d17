"""`python -m tests.soak [MINUTES]` runs the soak test, and fails if it finds a problem."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import anyio
import asyncpg
import httpx

from agentkit import FunctionAgent, Queue, Runtime
from tests.entry_points import add_missing_entry_points
from tests.postgres_server import PostgresServer
from tests.soak import audit
from tests.soak.clients import Clients
from tests.soak.cluster import TOKEN, Cluster
from tests.soak.ledger import Ledger

SECONDS_TO_FINISH = 120
MINUTES_TO_JUDGE_LEVELS = 10  # In a shorter run, a server is still warming up.
CONNECTIONS = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"


async def start_jobs(clients, tasks, rate, is_over):
    while not is_over.is_set():
        tasks.start_soon(clients.do_job)
        await anyio.sleep(1 / rate)


async def take_samples(clients, database, samples, is_over):
    while not is_over.is_set():
        if sample := await clients.probe():
            with suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):  # an outage
                async with database.connect() as connection:
                    count = await connection.fetchval(CONNECTIONS)
                samples.append(sample | {"database connections": count})
        await anyio.sleep(8)


async def apply_load(options, database, cluster, clients):
    """Keep up the load and the faults, let the jobs finish, and return the measurements."""
    samples, is_over = [], anyio.Event()
    async with Runtime(store=database.url) as runtime:
        stand_in = FunctionAgent(lambda: None, name="scheduled")  # A schedule stores only its name.
        queue = Queue("chores", concurrency=1)
        await runtime.schedule("stocktake", stand_in, "count", every=10, queue=queue)
    async with anyio.create_task_group() as operator:
        operator.start_soon(clients.answer_questions)
        async with anyio.create_task_group() as jobs:
            jobs.start_soon(start_jobs, clients, jobs, options.rate, is_over)
            jobs.start_soon(take_samples, clients, database, samples, is_over)
            await cluster.disturb(options.minutes * 60)
            is_over.set()
            jobs.cancel_scope.deadline = anyio.current_time() + SECONDS_TO_FINISH
            async with Runtime(store=database.url) as runtime:
                await runtime.unschedule("stocktake")
        operator.cancel_scope.cancel()
    return samples


async def soak(options, folder, database):
    """Print what happened, and return the problems."""
    ledger = Ledger(folder / "ledger.db")
    cluster = Cluster(folder, database, Random(options.seed))
    async with httpx.AsyncClient(
        headers={"authorization": f"Bearer {TOKEN}"},
        timeout=60,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=10),
        trust_env=False,
    ) as http:
        clients = Clients(http, cluster.servers, ledger, Random(options.seed))
        try:
            await cluster.start()
            samples = await apply_load(options, database, cluster, clients)
        finally:
            cluster.kill()
    (folder / "samples.json").write_text(json.dumps(samples))

    jobs, entries, levels = clients.jobs, ledger.by_job(), audit.levels(samples)
    async with Runtime(store=database.url) as runtime:
        runs, spend = await runtime.runs(limit=None), await audit.spend_totals(runtime, jobs)
    counts = {
        "jobs": len(jobs),
        "runs": len(runs),
        "effects": sum(len(job.effects) for job in jobs),
        "model calls made": sum(each["model"] for each in entries.values()),
        "model answers needed": sum(job.model_calls for job in jobs),
        **{f"tokens according to {name}": tokens for name, tokens in spend.items()},
        **cluster.counts,
        **clients.counts,
        "runs seen blocked": len(clients.blocked),
        **{name: f"{early:.1f}, then {late:.1f}" for name, (early, late) in levels.items()},
    }
    for name, value in counts.items():
        print(f"{name}: {value}")

    problems = [*audit.check_jobs(jobs, entries), *audit.check_runs(runs, jobs, entries)]
    problems += audit.check_logs(cluster.servers)
    if len({*spend.values()}) > 1:
        problems.append(f"The accounts of the spend differ: {spend}")
    if options.minutes >= MINUTES_TO_JUDGE_LEVELS:
        problems += audit.check_levels(levels)
    else:
        print(f"Levels are judged only in a run of at least {MINUTES_TO_JUDGE_LEVELS} minutes.")
    if problems:
        await keep_store(database.url, folder)
    return problems


async def keep_store(url, folder):
    command = [sys.executable, "-m", "agentkit", "store", "copy", url]
    await anyio.run_process([*command, f"sqlite:///{folder}/store.db"], stderr=None, check=False)


def main():
    parser = argparse.ArgumentParser(prog="nox -s soak --")
    parser.add_argument("minutes", type=float, nargs="?", default=20)
    parser.add_argument("--rate", type=float, default=1.5, help="jobs started each second")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="agentkit-soak-"))
    print(f"The logs and the ledger are in {folder}, which is kept if there is a problem.")
    add_missing_entry_points(str(folder))
    with PostgresServer() as database:
        problems = anyio.run(soak, options, folder, database)
    times = os.times()
    print(f"CPU seconds of this process and its children: {sum(times[:4]):.0f}")
    if problems:
        sys.exit("\n".join([f"{len(problems)} problems:", *problems]))
    shutil.rmtree(folder)
    print("No problem was found.")


if __name__ == "__main__":
    main()
