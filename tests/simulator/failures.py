"""The functions that undo and reconcile the simulator's tools, and the operator's part in that."""

import trio

from agentkit import NotExecuted


def receipt_for(name):
    return f"did {name}"


async def undo(arguments, output, ctx):
    agents, name = ctx.deps, arguments["name"]
    ledger, how = agents.ledger, agents.nodes[name].get("undo")
    ledger.running_undos[name] += 1
    try:
        await trio.sleep(0.02)
        if how == "fails" and name not in ledger.failed_once:
            agents.ledger.failed_once.add(name)
            raise ConnectionError
        agents.ledger.undone[name] += 1
        agents.process.log(f"UNDO {name}")
        await trio.sleep(0.02)
    finally:
        ledger.running_undos[name] -= 1


async def reconcile(arguments, ctx):
    """Say what the ledger shows, unless an earlier attempt could still have its effect."""
    cluster, name = ctx.deps.process.cluster, arguments["name"]
    if not await is_quiet(cluster, cluster.ledger.running_tools, name):
        raise ConnectionError
    # An effect that has been undone was that of another call, made after a second award.
    if cluster.ledger.effects[name] <= cluster.ledger.undone[name]:
        raise NotExecuted
    return receipt_for(name)


async def is_quiet(cluster, running, name):
    if any(each.is_stalled() for each in cluster.processes):
        return False
    await trio.sleep(0.05)  # A process that has just come out of a stall may start a call.
    return not running[name] and not any(each.is_stalled() for each in cluster.processes)


def is_about_undoing(item):
    return item.undoing is not None


async def answer_about_undoing(item, process):
    """Answer truthfully. An agent that could not be reached is asked again."""
    cluster, runtime, ledger = process.cluster, process.runtime, process.cluster.ledger
    if item.tool is None:
        await trio.sleep(1)
        await runtime.approve(item.id)
        return
    name, is_about_the_undo = item.arguments["name"], item.undoing == "undo"
    running = ledger.running_undos if is_about_the_undo else ledger.running_tools
    if not await is_quiet(cluster, running, name):
        return
    process.log(f"OPERATOR answers about undoing {name}")
    # An effect that has been undone was that of another call, made after a second award.
    if ledger.undone[name] if is_about_the_undo else ledger.effects[name] > ledger.undone[name]:
        await runtime.resolve(item.id, receipt_for(name))
    else:
        await (runtime.approve if is_about_the_undo else runtime.reject)(item.id)
