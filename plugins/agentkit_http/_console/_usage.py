"""Adds up usage over time, and counts the runs in queues."""

from collections import defaultdict

from agentkit import Runtime
from agentkit.plugin import Inspector
from agentkit_http._caller import Caller
from agentkit_http._console import _models as models

_MAX_COUNTED_RUNS = 1000


async def usage_report(
    inspector: Inspector, caller: Caller, *, since: float, seconds: int, periods: int
) -> models.UsageReport:
    """Add up the usage in a number of periods of `seconds` each, in one pass over the store."""
    sums: defaultdict[tuple[int, str, str | None], list[float]] = defaultdict(lambda: [0, 0, 0, 0])
    async for at, agent, model, usage in inspector.usage(since=since, tenant_id=caller.tenant_id):
        if (period := int((at - since) // seconds)) >= periods:
            continue
        counts = sums[period, agent, model]
        for position, amount in enumerate((usage.input_tokens, usage.output_tokens, usage.usd, 1)):
            counts[position] += amount
    report = models.UsageReport(
        total=models.Spending(),
        periods=[models.Spending() for _ in range(periods)],
        agents={},
        models={},
    )
    for (period, agent, model), (input_tokens, output_tokens, usd, calls) in sums.items():
        by_agent = report.agents.setdefault(agent, models.Spending())
        by_model = report.models.setdefault(model or "Other charges", models.Spending())
        for spending in (report.total, report.periods[period], by_agent, by_model):
            spending.input_tokens += int(input_tokens)
            spending.output_tokens += int(output_tokens)
            spending.usd += usd
            spending.calls += int(calls)
    return report


async def workload(runtime: Runtime, caller: Caller) -> models.Workload:
    """A queue is not stored by itself, so it is listed only while it has a run."""
    queues: dict[str, models.QueueSummary] = {}
    is_cut_short = False
    for status in ("queued", "running"):
        runs = await runtime.runs(
            status=status, tenant_id=caller.tenant_id, limit=_MAX_COUNTED_RUNS
        )
        is_cut_short |= len(runs) == _MAX_COUNTED_RUNS
        for run in runs:  # the newest comes first
            if run.queue is None:
                continue
            queue = queues.setdefault(run.queue, models.QueueSummary(name=run.queue))
            if status == "running":
                queue.running += 1
            else:
                queue.waiting, queue.oldest_at = queue.waiting + 1, run.started_at
    schedules = [
        models.ScheduleSummary(
            name=each.name,
            agent=each.agent,
            prompt=each.task.prompt,
            cron=each.cron,
            timezone=each.timezone,
            every=each.every,
            next_at=each.next_at,
            last_run_id=each.last_run_id,
        )
        for each in await runtime.schedules()
        if caller.tenant_id in (None, each.tenant_id)
    ]
    return models.Workload(
        queues=[queues[name] for name in sorted(queues)],
        is_cut_short=is_cut_short,
        schedules=schedules,
    )
