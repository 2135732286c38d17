"""Compares the ledger with the jobs and the store. Each check yields the problems that it finds."""

from collections import Counter
from statistics import median

from agentkit import Budget

BUDGET_KEY = "soak"
TOKENS_PER_CALL = 100
# How much a median may rise from early to late: a share of the early one, and a fixed amount.
ALLOWED_GROWTH = {
    "memory in MiB": (0.05, 0),
    "objects": (0.05, 0),
    "tasks": (0.25, 10),
    "open files and sockets": (0.25, 5),
    "database connections": (0.25, 5),
}


def check_jobs(jobs, entries):
    """Every job finished, had each of its effects once, and was charged for its model calls."""
    for job in jobs:
        if job.problem is not None:
            yield f"{job.id}: {job.problem}"
            continue
        seen = entries[job.id].copy()
        made = seen.pop("model", 0)
        # An order has no fraud check if it passed that line under release 1.
        seen -= Counter(["screen", "refused book", "refused post"])
        if seen != Counter(job.effects):
            yield f"{job.id}: the effects should be {job.effects}, but were {dict(seen)}"
        # A call that a kill cut off is made again, and charged once. But if an auction's task is
        # awarded again, the new worker begins afresh, and the answers of both are charged.
        most = made if job.kind == "auction" else min(made, job.model_calls)
        if not job.model_calls <= job.tokens / TOKENS_PER_CALL <= most:
            yield f"{job.id}: {job.tokens} tokens for {job.model_calls} answers and {made} calls"


def check_runs(runs, jobs, entries):
    """No run is lost or still open, and each slot of the schedule had its effect once."""
    stored = {run.run_id for run in runs}
    for job in jobs:
        yield from (f"Run {run_id} is lost" for run_id in job.run_ids if run_id not in stored)
    for run in runs:
        if run.status not in ("completed", "failed", "cancelled"):
            yield f"Run {run.run_id} of {run.agent} is {run.status}: {run.error or run.waiting_for}"
        elif run.agent == "scheduled" and entries[run.run_id] != {"stocktake": 1}:
            yield f"Run {run.run_id} had the effects {dict(entries[run.run_id])}"
    if not any(run.agent == "scheduled" for run in runs):
        yield "The schedule started no run"


async def spend_totals(runtime, jobs):
    """Return three accounts of the tokens that were spent, which must be equal."""
    await (budget := Budget(key=BUDGET_KEY)).refresh(runtime.store)
    return {
        "results": sum(job.tokens for job in jobs),
        "usage": (await runtime.usage()).total_tokens,
        "budget": budget.spent_tokens,
    }


def levels(samples):
    """Return each measure's median in the second and the last quarter of the longest process."""
    [(process, _)] = Counter(sample["process"] for sample in samples).most_common(1)
    own = [sample for sample in samples if sample["process"] == process]
    quarter = max(len(own) // 4, 1)
    periods = own[quarter : 2 * quarter] or own, own[-quarter:]
    return {
        name: [median(sample[name] for sample in period) for period in periods]
        for name in ALLOWED_GROWTH
    }


def check_levels(medians):
    for name, (early, late) in medians.items():
        share, amount = ALLOWED_GROWTH[name]
        if late > early * (1 + share) + amount:
            yield f"The median of {name} rose from {early:.0f} to {late:.0f}"


def check_logs(servers):
    for server in servers:
        if count := server.log.read_text().count("Traceback (most recent call last)"):
            yield f"{server.log} has {count} tracebacks"
