"""Each invariant catches a bug that is planted in a store or in a public method."""

from dataclasses import replace

import pytest
import trio

from agentkit import Append, BaseAgent, Check, Context, Delete, MemoryStore, Policy, Runtime
from tests.simulator.invariants import INVARIANTS
from tests.simulator.scenario import LONG, Fault, Node, Scenario
from tests.simulator.shrinking import shrink
from tests.simulator.simulation import simulate


def store_that_drops(is_dropped):
    class FaultyStore(MemoryStore):
        async def commit(self, writes):
            return await super().commit([write for write in writes if not is_dropped(write)])

    return lambda patch: FaultyStore


class StoreThatLosesIntents(MemoryStore):
    """Loses a tool's intent unless something was written after it."""

    async def read(self, key, **options):
        items = await super().read(key, **options)
        return items[:-1] if items and "'began'" in repr(items[-1]) else items


class StoreThatLosesCopiedJournals(MemoryStore):
    async def read(self, key, **options):
        return [] if key.startswith("run/retry-") else await super().read(key, **options)


def records_with(field):
    return lambda write: isinstance(write, Append) and f'"{field}"'.encode() in b"".join(write.data)


def deletions_of(prefix):
    return lambda write: isinstance(write, Delete) and write.key.startswith(prefix)


def method_replaced(owner, name, replacement):
    def plant(patch):
        patch.setattr(owner, name, replacement)
        return MemoryStore

    return plant


async def do_nothing(*args, **options):
    pass


async def never_stop(agent):
    await trio.sleep_forever()


async def resolve_wrongly(runtime, item_id, output, resolve=Runtime.resolve):
    return await resolve(runtime, item_id, "something else")


def watch_from_too_late(runtime, run_id, *, after, watch=Runtime.watch):
    return watch(runtime, run_id, after=after and after + 2)


def agent(*steps, **options):
    return Node("function", "n1", options, steps)


def tool(**options):
    return Node("tool", "n2", options)


KILL, STALL = Fault("kill", 0), Fault("stall", 0, {"seconds": LONG})

# For each kind of violation: the bug, the agent that shows it, and the fault that it needs.
BUGS = {
    "nothing_happens_twice: effect": (lambda patch: StoreThatLosesIntents, agent(tool()), KILL),
    "nothing_happens_twice: store write": (
        store_that_drops(lambda write: isinstance(write, Check)),
        agent(Node("write", "n2"), hosts=(0, 1)),
        STALL,
    ),
    "only_permitted_tools_run: forbidden": (
        method_replaced(Policy, "check_call", lambda *args, **options: None),
        agent(tool(forbidden=True)),
        None,
    ),
    "only_permitted_tools_run: unapproved": (
        method_replaced(Runtime, "reject", Runtime.approve),
        agent(tool(approval="tool", rejected=True)),
        None,
    ),
    "every_run_ends: root": (
        method_replaced(Runtime, "approve", do_nothing),
        agent(tool(approval="policy")),
        None,
    ),
    "watchers_miss_nothing: text": (
        method_replaced(Runtime, "watch", watch_from_too_late),
        Node("loop", "n1", children=(Node("reply", "n3", children=(tool(slow=1.2),)),)),
        None,
    ),
    "watchers_miss_nothing: answer": (
        store_that_drops(lambda write: write.key.startswith("events/") and b'"text"' in write.data),
        Node("loop", "n1"),
        None,
    ),
    "watchers_miss_nothing: child's answer": (
        store_that_drops(
            lambda write: write.key.startswith("events/c") and b'"text"' in write.data
        ),
        agent(Node("delegate", "n2", {"remote": True}, (Node("loop", "n3", {"hosts": (1,)}),))),
        None,
    ),
    "every_run_ends: deadlock": (method_replaced(BaseAgent, "on_stop", never_stop), agent(), None),
    "completed_calls_are_undone_once: left": (
        store_that_drops(records_with("undo_scope")),
        agent(Node("write", "n3"), tool(undo="works"), Node("fail", "n4"), undoes=True),
        None,
    ),
    "a_retry_repeats_only_what_failed: effect": (
        lambda patch: StoreThatLosesCopiedJournals,
        agent(tool(), Node("fail", "n3")),
        None,
    ),
    "no_wake_up_is_lost: overdue": (
        store_that_drops(lambda write: write.key.startswith("due/")),
        agent(Node("signal", "n2", {"delay": 1.0})),
        None,
    ),
    "no_wake_up_is_lost: early": (
        method_replaced(Context, "sleep", do_nothing),
        agent(Node("sleep", "n2", {"seconds": LONG})),
        None,
    ),
    "no_signal_is_consumed_twice: shared": (
        store_that_drops(deletions_of("signals/")),
        agent(Node("signal", "n2"), Node("signal", "n3")),
        None,
    ),
    "queues_and_listings_hold: concurrency": (
        store_that_drops(lambda write: write.key.startswith("place/")),
        agent(tool(slow=1.0)),
        None,
    ),
    "queues_and_listings_hold: listing": (
        store_that_drops(deletions_of("runs-by/")),
        agent(tool()),
        None,
    ),
    "nothing_is_left_behind: open": (store_that_drops(deletions_of("open/")), agent(tool()), None),
    "nothing_is_left_behind: lease": (
        store_that_drops(deletions_of("lease/")),
        agent(tool()),
        None,
    ),
    "every_effect_is_listed: stored result": (
        store_that_drops(records_with("tool")),
        agent(tool()),
        None,
    ),
    "spend_is_exact: stored result": (
        store_that_drops(records_with("usage")),
        agent(Node("charge", "n2", {"awaited": True})),
        None,
    ),
    "spend_is_exact: keyed budget undercharged": (
        store_that_drops(lambda write: write.key.startswith("budget/")),
        Node("loop", "n1"),
        None,
    ),
    "faults_do_not_change_the_output: other output": (
        method_replaced(Runtime, "resolve", resolve_wrongly),
        agent(tool()),
        KILL,
    ),
}


def kinds_in(outcome):
    return {violation.kind for violation in outcome.violations}


def first_that_shows(kind, scenario, fault, store):
    """Try the fault at each place in turn, since the places change along with the kernel."""
    choices = [(replace(fault, at=place / 40),) for place in range(40)] if fault else [()]
    candidates = (replace(scenario, faults=faults) for faults in choices)
    return next((each for each in candidates if kind in kinds_in(simulate(each, store))), None)


@pytest.mark.parametrize("kind", BUGS)
def test_a_planted_bug_is_caught_in_a_scenario_that_passes_without_it(kind):
    plant, root, fault = BUGS[kind]
    with pytest.MonkeyPatch.context() as patch:
        options = {"keyed_budget": True, "store_clock": True, "queue": "concurrency" in kind}
        options["watched"] = "watchers" in kind
        options["retry"] = True
        scenario = Scenario(1, root, options=options)
        caught = first_that_shows(kind, scenario, fault, plant(patch))
    assert caught is not None
    assert simulate(caught).violations == []


def test_every_invariant_has_a_planted_bug():
    assert {kind.partition(":")[0] for kind in BUGS} == {each.__name__ for each in INVARIANTS}


def test_a_failing_scenario_shrinks_to_what_causes_the_failure():
    kind = "nothing_happens_twice: effect"
    store = StoreThatLosesIntents
    payer = Node("function", "n5", children=(Node("tool", "n6", {"slow": 0.05}),))
    root = agent(
        Node("write", "n2"),
        Node("ask", "n3"),
        Node("delegate", "n4", {"remote": True}, (payer,)),
        Node("tool", "n7", {"idempotent": True, "approval": "tool"}),
    )
    failing = first_that_shows(kind, Scenario(1, root, options={"session": True}), KILL, store)
    failing = replace(failing, faults=(*failing.faults, Fault("lost_reply", 0.99)))

    smallest = shrink(failing, kind, lambda scenario: simulate(scenario, store))

    assert kind in kinds_in(smallest)
    assert smallest.scenario.size() < failing.size()
    assert [node.kind for node in smallest.scenario.root.walk()] == ["function", "tool"]
    assert [fault.kind for fault in smallest.scenario.faults] == ["kill"]
