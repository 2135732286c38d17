"""Play a scenario without its faults and with them, and check both outcomes."""

import json
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace

import trio

from agentkit import MemoryStore, Result
from tests.simulator.agents import WRITES_KEY
from tests.simulator.cluster import Cluster
from tests.simulator.determinism import run_deterministically
from tests.simulator.driver import RUN_ID, keyed_budget
from tests.simulator.invariants import Violation, check, reasons_to_differ
from tests.simulator.ledger import Ledger
from tests.simulator.scenario import LEASE, Scenario, generate

LEFT_ONLY_BY_OPEN_RUNS = [
    "open/",
    "pending/",
    "pending-by/",
    "due/",
    "queued/",
    "place/",
    "unattended/",
    "cancelling/",
    "blocked/",
]


@dataclass
class Outcome:
    """All that the invariants look at, once the processes have closed."""

    scenario: Scenario
    ledger: Ledger = field(default_factory=Ledger)
    reference: "Outcome | None" = None  # The same scenario without faults.
    operations: int = 0
    fired: list = field(default_factory=list)
    restarted: set = field(default_factory=set)
    statuses: dict = field(default_factory=dict)  # By run id.
    errors: set = field(default_factory=set)  # The class names of all runs' errors.
    result: Result | None = None  # As the store has it.
    returned: list = field(default_factory=list)  # The completed results that callers were given.
    overdue: list = field(default_factory=list)  # Waits that are over, in runs that are paused.
    miscounted: list = field(default_factory=list)  # Listings that disagree with the headers.
    logged_tokens: int = 0  # What `usage` reports for the scenario's user.
    leftovers: list = field(default_factory=list)
    watched: list = field(default_factory=list)  # The events of a watcher who never left.
    watched_in_parts: list = field(default_factory=list)  # Those of one who kept reconnecting.
    journals: str = ""
    writes: list = field(default_factory=list)
    keyed_spend: int | None = None
    local_spend: int | None = None
    retry: "Ledger | None" = None  # What had happened once the failed run had been retried.
    retry_status: str | None = None
    violations: list = field(default_factory=list)


def simulate(scenario, make_store=MemoryStore):
    """Return the outcome with faults, or the one without them if that already has a violation."""
    reference = play(replace(scenario, faults=()), make_store, None)
    if reference.violations or not scenario.faults:
        return reference
    return play(scenario, make_store, reference)


def run_seed(seed):
    """This is not in `__main__`, where a worker process that is not forked could not find it."""
    began = time.process_time()
    try:
        outcome = simulate(generate(seed))
    except Exception as error:
        error.add_note(f"The simulator itself failed on seed {seed}.")
        raise
    kinds = sorted({violation.kind for violation in outcome.violations})
    compared = bool(outcome.fired) and not any(reasons_to_differ(outcome))
    return seed, kinds, compared, time.process_time() - began


def play(scenario, make_store, reference):
    outcome = Outcome(scenario, reference=reference)

    async def main():
        async with trio.open_nursery() as tasks:
            expected = reference.operations if reference else 0
            cluster = Cluster(scenario, make_store(), outcome.ledger, tasks, expected)
            async with cluster.driver.console:
                await cluster.start()
                await trio.sleep(0.5)  # The workers join their auctions.
                if scenario.get("watched"):
                    tasks.start_soon(cluster.driver.watchers.watch_steadily)
                    tasks.start_soon(cluster.driver.watchers.roam)
                cluster.injector.armed = True
                await cluster.driver.drive()
                cluster.injector.armed = False
                # This comes first, because winding down calls `recover`, which wakes any run.
                outcome.overdue = await overdue_waits(cluster.driver.console)
                await cluster.driver.wind_down()
                await cluster.stop()
                await collect(cluster, outcome)
            if scenario.get("retry") and outcome.statuses.get(RUN_ID) == "failed":
                await play_retry(cluster, outcome, expected // 2)
            tasks.cancel_scope.cancel()

    if run_deterministically(main, scenario.seed):
        outcome.violations = check(outcome)
    else:
        outcome.violations = [Violation("every_run_ends", "deadlock", "A process cannot close.")]
    return outcome


async def play_retry(first, outcome, expected_operations):
    """Retry the failed run with new processes, and a ledger that goes on from the first one."""
    ledger = outcome.retry = Ledger()
    ledger.timeline = first.ledger.timeline
    for name in ("effects", "undone", "approved", "failed_once", "refused_once"):
        setattr(ledger, name, getattr(first.ledger, name).copy())
    await trio.sleep(2 * LEASE)  # The names that killed processes held are free again.
    cluster = Cluster(first.scenario, first.store, ledger, first.tasks, expected_operations)
    cluster.driver.is_retrying = True
    async with cluster.driver.console:
        await cluster.start()
        await trio.sleep(0.5)
        cluster.injector.armed = True
        await cluster.driver.drive()
        cluster.injector.armed = False
        outcome.retry_status = await cluster.driver.status()
        await cluster.driver.wind_down()
        await cluster.stop()


async def overdue_waits(console):
    """Describe each timer or wait for a signal that should have ended some time ago."""
    overdue, long_ago = [], time.time() - 2 * LEASE
    for run in await console.runs(status="paused", roots_only=True, limit=None):
        info = await console.inspect(run.run_id)
        buffered = {s["name"] for s in info.signals if not s["consumed"] and s["at"] < long_ago}
        for wait in info.waiting_for:
            if wait.name in buffered or (wait.until or math.inf) < long_ago:
                overdue.append(f"Run {run.run_id} still waits for {wait}.")
    return overdue


async def collect(cluster, outcome):
    store, driver = cluster.store, cluster.driver
    outcome.operations, outcome.fired = cluster.injector.operations, cluster.injector.fired
    outcome.restarted, outcome.returned = cluster.restarted, driver.results
    if cluster.scenario.get("watched"):
        await driver.watchers.finish()
        outcome.watched, outcome.watched_in_parts = driver.watchers.steady, driver.watchers.roaming
    for run in await driver.console.runs(limit=None):
        outcome.statuses[run.run_id] = run.status
        result = (await driver.console.inspect(run.run_id)).result
        if result.error is not None:
            outcome.errors.add(type(result.error).__name__)
        if run.run_id == RUN_ID:
            outcome.result = result
    headers = {entry.key[4:]: entry.value for entry in await store.list("run/")}
    indexed = Counter(entry.value for entry in await store.list("runs-by/status/"))
    for run_id, header in headers.items():
        listed = [
            run.run_id for run in await driver.console.runs(status=header["status"], limit=None)
        ]
        if run_id not in listed or indexed[run_id] != 1:
            outcome.miscounted.append(run_id)
    outcome.logged_tokens = (await driver.console.usage(user_id="sam")).total_tokens
    outcome.journals = json.dumps([await store.read(e.key) for e in await store.list("run/")])
    outcome.writes = [tuple(write) for write in await store.read(WRITES_KEY)]
    outcome.leftovers = [
        e.key for prefix in LEFT_ONLY_BY_OPEN_RUNS for e in await store.list(prefix)
    ]
    for entry in await store.list("lease/"):
        if cluster.lease_holders[entry.key].could_clean_up():
            outcome.leftovers.append(entry.key)
    if cluster.scenario.get("keyed_budget"):
        budget = keyed_budget()
        await budget.refresh(store)
        outcome.keyed_spend = budget.spent_tokens
    if driver.local_budget is not None:
        outcome.local_spend = driver.local_budget.spent_tokens
