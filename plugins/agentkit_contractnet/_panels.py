"""What the web console shows of a coordinator and of a worker."""

from collections.abc import Iterator
from functools import partial

from agentkit.plugin import Panel, PanelQuery
from agentkit_contractnet._coordinator import Coordinator
from agentkit_contractnet._ledger import Ledger
from agentkit_contractnet._roster import Roster
from agentkit_contractnet._worker import Worker

Row = dict[str, object]


def coordinator_panels(coordinator: Coordinator) -> list[Panel]:
    net = coordinator._contract_net  # noqa: SLF001
    return [
        Panel("Workers", partial(_workers, net.roster), empty="No worker has joined."),
        Panel("Bids", partial(_bids, net.ledger), empty="This process has held no auction yet."),
    ]


def worker_panels(worker: Worker) -> list[Panel]:
    return [Panel("Tasks", partial(_tasks, worker), empty="The worker is idle.")]


def _workers(roster: Roster, _: PanelQuery) -> Iterator[Row]:
    for worker, member in roster.members.items():
        status = "ready" if roster.has_room(worker) else "busy"
        yield {
            "worker": worker,
            "status": status if member.silent_since is None else "silent",
            "tasks": f"{roster.workload_of(worker).load} of {member.concurrency}",
            "capabilities": ", ".join(each.name for each in member.capabilities) or None,
        }


def _bids(ledger: Ledger, _: PanelQuery) -> Iterator[Row]:
    for task_id, bids in reversed([*ledger.bids.items()]):
        winner = ledger.owners.get(task_id)
        for bid in sorted(bids, key=lambda bid: (bid.worker != winner, bid.value)):
            yield {
                "task": task_id,
                "worker": bid.worker,
                "bid": bid.value,
                "load": bid.load,
                "status": "won" if bid.worker == winner else "lost",
            }


def _tasks(worker: Worker, _: PanelQuery) -> Iterator[dict[str, str]]:
    yield from ({"task": task_id, "status": "running"} for task_id in worker.active)
    yield from ({"task": task_id, "status": "bidding"} for task_id in worker.claimed)
