"""The promises that every simulation must keep.

An invariant is a generator that takes an `Outcome`. For each violation it yields a short symptom,
by which failures are grouped and shrunk, and a sentence with the details.
"""

import re
from collections import Counter
from typing import NamedTuple

from tests.simulator.agents import is_undoable
from tests.simulator.driver import FINAL, RUN_ID
from tests.simulator.scenario import LEASE, REMOTE_LEASE
from tests.simulator.watchers import has_result, replies_in

INVARIANTS = []
ABSENCE_ERRORS = {"UnknownReceiver", "NoWorker", "AgentLost"}


class Violation(NamedTuple):
    invariant: str
    symptom: str
    detail: str

    @property
    def kind(self):
        return f"{self.invariant}: {self.symptom}"


def invariant(function):
    INVARIANTS.append(function)
    return function


def check(outcome):
    return [Violation(each.__name__, *found) for each in INVARIANTS for found in each(outcome)]


@invariant
def nothing_happens_twice(outcome):
    """Only an idempotent tool may repeat its effect, even when its task is awarded again.

    Within one run, writes are applied once, a step keeps its value, a stored answer is not asked
    for again, and no other plan follows a tool whose outcome is unknown. A process that has lost
    its run without knowing it yet may still call a model, but can never store the answer.
    """
    ledger = outcome.ledger
    for node in outcome.scenario.root.walk():
        if ledger.effects[node.name] > 1 and not node.get("idempotent"):
            yield "effect", f"Tool {node.name} had its effect {ledger.effects[node.name]} times."
    writes = Counter(outcome.writes)
    for write in sorted(ledger.writes | set(writes)):
        if writes[write] != 1:
            yield "store write", f"The write {write} was applied {writes[write]} times."
    for name in sorted(ledger.repeated_beliefs):
        yield "belief write", f"The belief {name} was updated twice by one run."
    for (name, _), values in ledger.step_values.items():
        if len(values) > 1:
            yield "step", f"Step {name} returned {len(values)} different values."
    stored = set()
    for answer in ledger.answers:
        is_stored = answer.receipt in outcome.journals
        if (answer.name, answer.run_id) in stored and (is_stored or not answer.lease_in_doubt):
            yield "model call", f"Model call {answer.name} was made again after it was stored."
        if is_stored:
            stored.add((answer.name, answer.run_id))
    for name in sorted(ledger.unsafe_fallbacks):
        yield "fallback", f"Goal {name} tried another plan after an unknown outcome."


@invariant
def only_permitted_tools_run(outcome):
    """No tool starts if it is forbidden or unapproved, or after `cancel` has returned True."""
    ledger, nodes = outcome.ledger, {node.name: node for node in outcome.scenario.root.walk()}
    # A tool counts as started once its intent is stored, but a stall can delay the reply to that.
    delay = 0.02 + sum(f.get("seconds", 0) for f in outcome.fired if f.kind == "stall")
    for name, started_at, approved in ledger.tool_starts:
        if nodes[name].get("forbidden"):
            yield "forbidden", f"The forbidden tool {name} ran."
        if nodes[name].get("approval") and not approved:
            yield "unapproved", f"Tool {name} ran without approval."
        if ledger.cancelled_at is not None and started_at > ledger.cancelled_at + delay:
            yield "cancelled", f"Tool {name} started after the run was cancelled."


@invariant
def every_run_ends(outcome):
    """The run and all its children end, and the library raises only its own errors."""
    if RUN_ID not in outcome.statuses:
        yield "never stored", "The run was never stored."
    for run_id, status in outcome.statuses.items():
        if status not in FINAL and (run_id == RUN_ID or has_ended(outcome)):
            yield "root" if run_id == RUN_ID else "orphan", f"Run {run_id} is still {status}."
    for crash in outcome.ledger.crashes:
        yield "crash", crash


@invariant
def completed_calls_are_undone_once(outcome):
    """If a root with `undo_on_failure` does not complete, each completed call is undone once.

    The operator has every failed or interrupted undo tried again, unless it did take effect.
    """
    ledger, root = outcome.ledger, outcome.scenario.root
    is_due = root.get("undoes") and outcome.statuses.get(RUN_ID) in ("failed", "cancelled")
    may_undo = any(node.get("undoes") for node in root.walk())
    for node in filter(is_undoable, root.walk()):
        effects, undone = ledger.effects[node.name], ledger.undone[node.name]
        if undone > (effects if may_undo else 0):
            yield "too often", f"Tool {node.name} had {effects} effects, and {undone} undos."
        if is_due and effects > undone and not node.get("fails"):
            yield "left", f"Tool {node.name} had its effect, and was not undone."


@invariant
def a_retry_repeats_only_what_failed(outcome):
    """A retry ends, and it is refused only if calls were undone."""
    if (ledger := outcome.retry) is None:
        return
    if ledger.retry_refusal is not None:
        if not outcome.ledger.undone:
            yield "refused", f"The retry was refused: {ledger.retry_refusal}"
    elif outcome.retry_status not in FINAL:
        yield "stuck", f"The retry is still {outcome.retry_status}."
    for node in outcome.scenario.root.walk():
        if ledger.effects[node.name] > 1 and not (node.get("idempotent") or node.get("fails")):
            yield "effect", f"Tool {node.name} had its effect again."
        if ledger.undone[node.name] > ledger.effects[node.name]:
            yield "undo", f"Tool {node.name} was undone again."
    for crash in ledger.crashes:
        yield "crash", crash


@invariant
def no_wake_up_is_lost(outcome):
    """No run stays paused once its timer is due or its signal is stored, and none wakes early."""
    for detail in outcome.overdue:
        yield "overdue", detail
    for name in sorted(outcome.ledger.early_wakes):
        yield "early", f"The sleep {name} ended early."


@invariant
def no_signal_is_consumed_twice(outcome):
    """Each signal reaches one wait, however often it is sent, and a replay gets the same one."""
    consumers = outcome.ledger.consumers
    for payload, waits in consumers.items():
        if len(waits) > 1:
            yield "shared", f"The signal for {payload} was consumed by {sorted(waits)}."
    for wait, count in Counter(wait for waits in consumers.values() for wait in waits).items():
        if count > 1:
            yield "changed", f"The wait {wait} got {count} different signals."


@invariant
def queues_and_listings_hold(outcome):
    """A queue never has more running runs than places, and each run is listed under its status."""
    if outcome.ledger.most_in_queue > 1:
        yield "concurrency", f"{outcome.ledger.most_in_queue} runs were running in one place."
    for run_id in outcome.miscounted:
        yield "listing", f"Run {run_id} is not listed once, under its status."


@invariant
def watchers_miss_nothing(outcome):
    """A watcher who reconnects at any moment ends with the same text as one who never left.

    Both get each event once, and end with the result. They see each stored answer once, whether the
    root or a descendant gave it, and no other. A reply stays half written only if its work was cut
    short for good. The record of a run that was cancelled may lack the last events of its children.
    """
    if not (outcome.scenario.get("watched") and has_ended(outcome)):
        return
    steady, roaming = outcome.watched, outcome.watched_in_parts
    for events in (steady, roaming):
        if (ids := [event.id for event in events]) != [*range(1, len(ids) + 1)]:
            yield "ids", f"A watcher got the ids {ids}."
        if not has_result(events):
            yield "no result", "A watcher did not get the result."
    if (replies := replies_in(steady)) != replies_in(roaming):
        yield "text", f"One watcher shows {replies}, and the other {replies_in(roaming)}."
    was_cancelled = outcome.statuses[RUN_ID] == "cancelled"
    for answer in outcome.ledger.answers:
        count = sum(reply.startswith(answer.receipt) for reply in replies)
        is_stored, is_own = answer.receipt in outcome.journals, answer.run_id == RUN_ID
        if count != is_stored and not (was_cancelled and count <= 1 and not (is_own and is_stored)):
            detail = (
                f"The {'' if is_stored else 'un'}stored {answer.receipt} is shown {count} times."
            )
            yield "answer" if is_own else "child's answer", detail
    was_cut = was_cancelled or outcome.ledger.branches_cut or any(reasons_to_differ(outcome))
    # A reply that timed out is not reset, even if a fault then keeps the timeout from being stored.
    was_cut |= bool(outcome.fired) and outcome.ledger.replies_cut and has_timeout(outcome.scenario)
    if "" in replies and not was_cut:
        yield "half a reply", "A reply that was cut off has not been reset."
    tasks = Counter((e.type, e.task_id) for e in steady if e.type.startswith("agent_"))
    for (kind, task_id), count in tasks.items():
        if count > 1:
            yield "task", f"The event {kind} of the task {task_id} came {count} times."


@invariant
def nothing_is_left_behind(outcome):
    """No open mark, pending item or lease outlives the run.

    The exception is a lease whose holder was killed, or closed while its store was failing. It
    had no chance to give the lease up, and the manual says that such a lease lapses.
    """
    if has_ended(outcome):
        for key in outcome.leftovers:
            yield key.partition("/")[0], f"The key {key} is still in the store."


@invariant
def every_effect_is_listed(outcome):
    """The result lists every tool that had an effect, however deep and however the run ended."""
    for label, result in results_of(outcome):
        listed = {call.arguments.get("name") for call in result.calls if call.status != "denied"}
        for name in outcome.ledger.effects:
            if name not in listed:
                yield label, f"The {label} does not list the effect of {name}."


@invariant
def spend_is_exact(outcome):
    """The result and the budgets count each stored answer and each charge exactly once.

    An interruption can lose an answer before it is stored. The result never counts that answer,
    and a keyed budget may, since it was paid for. A charge that was not awaited can be lost too,
    but only if its work was cut short for good, because otherwise the replay makes it again.
    """
    if not has_ended(outcome):
        return
    ledger = outcome.ledger
    certain = sum(a.tokens for a in ledger.answers if a.receipt in outcome.journals)
    unstored = [a.tokens for a in ledger.answers if a.receipt not in outcome.journals]
    was_cut = ledger.branches_cut or any(reasons_to_differ(outcome))
    if unstored and not outcome.fired and not was_cut:
        yield "unstored answer", "An answer was not stored, although nothing interrupted the run."
    uncertain = []
    for key, tokens in ledger.charges.items():
        if was_cut and key not in ledger.awaited_charges:
            uncertain.append(tokens)
        else:
            certain += tokens
    allowed = possible_totals(certain, uncertain)
    for label, result in results_of(outcome):
        if (used := result.usage.total_tokens) not in allowed:
            yield label, f"The {label} counts {used} tokens, but the ledger shows {allowed}."
    used = outcome.result.usage.total_tokens
    if outcome.logged_tokens != used:
        yield "usage", f"usage() counts {outcome.logged_tokens} tokens, but the result {used}."
    if used in allowed:  # The budgets must then agree with the result about uncertain charges.
        allowed = possible_totals(used, unstored)
    else:
        allowed = possible_totals(certain, uncertain + unstored)
    budgets = {"keyed budget": outcome.keyed_spend}
    if not outcome.fired:  # A local budget dies with its process, and pays for lost children.
        budgets["local budget"] = outcome.local_spend
    for label, spent in budgets.items():
        if spent is not None and spent not in allowed:
            symptom = f"{label} {'overcharged' if spent > allowed[0] else 'undercharged'}"
            yield symptom, f"The {label} counts {spent} tokens, but the ledger shows {allowed}."


@invariant
def faults_do_not_change_the_output(outcome):
    """A run ends as it does without faults, unless `reasons_to_differ` gives a reason.

    No run may fail because its replay diverged, since the agents here are all deterministic.
    """
    if "ReplayDiverged" in outcome.errors | outcome.ledger.failures:
        yield "ReplayDiverged", "A replay diverged."
        return
    if not has_ended(outcome):
        return
    ending = ending_of(outcome.result)
    for result in outcome.returned:
        if ending_of(result) != ending:
            yield "caller misled", f"A caller got {ending_of(result)}, but the store has {ending}."
    if outcome.reference is None or any(reasons_to_differ(outcome)):
        return
    if ending != (expected := ending_of(outcome.reference.result)):
        new_errors = errors_of(outcome) - errors_of(outcome.reference)
        symptom = ", ".join(sorted(new_errors)) or "other output"
        yield symptom, f"The run ended with {ending}, but without faults with {expected}."


def reasons_to_differ(outcome):
    """Yield each reason why the manual does not promise the fault-free output for this run.

    The output is promised through any store or bus error, lost reply, kill, stall and close, with
    these exceptions:

    - The run was cancelled, which is final. If a second fault kept the cancellation from being
      stored, some of its children may be cancelled while it goes on.
    - A delegate or a worker timed out, with or without the faults. A fault takes time, and a
      resume starts that timeout anew, so either run may beat a limit that the other does not.
    - A tool beat its timeout, which stood still while changed code waited for a skipped call.
    - A failing branch of a gather interrupted a tool in only one of the two runs. That is a race
      in the scenario itself, and only the interrupted tool has an unknown outcome.
    - A fault left a call in doubt that had an effect and no output, such as a tool that failed
      or a worker that got halfway. A truthful operator can only fail it, as `OutcomeUnknown`.
    - The outages add up to the lease of a remote call, after which its agent counts as lost.
    - An agent was found absent while the only process that serves it, to a caller in another
      process, was restarting. The manual gives `UnknownReceiver` and `NoWorker` for that.
    """
    reference, errors = outcome.reference or outcome, errors_of(outcome)
    if outcome.statuses.get(RUN_ID) == "cancelled" and any(
        fault.kind.startswith("cancel") for fault in outcome.fired
    ):
        yield "cancelled"
    kinds = {fault.kind for fault in outcome.fired}
    was_cancelling = "cancel_run" in kinds and "RunCancelled" in errors
    if (was_cancelling or outcome.ledger.caller_cancelled) and len(kinds) > 1:
        yield "partly cancelled"
    if has_timeout(outcome.scenario) and "RunTimeout" in errors | errors_of(reference):
        yield "timeout"
    if "deploy" in kinds and has_completed_timed_tool(outcome):
        yield "timeout held"
    if tools_cut_off(outcome) != tools_cut_off(reference):
        yield "race in a gather"
    if outcome.ledger.unresolvable_doubts - reference.ledger.unresolvable_doubts:
        yield "doubt"
    if sum(fault.get("seconds", 0) + LEASE for fault in outcome.fired) >= REMOTE_LEASE:
        yield "long outage"
    root = outcome.scenario.root
    if errors & ABSENCE_ERRORS and outcome.restarted & {*sole_servers(root, hosts_of(root))}:
        yield "absent"


def has_timeout(scenario):
    """Whether a delegate or a worker has a timeout."""
    return any(node.get("timeout") and node.kind != "tool" for node in scenario.root.walk())


def has_completed_timed_tool(outcome):
    calls = outcome.result.calls if outcome.result else ()
    return any("_timed" in call.tool and call.status == "completed" for call in calls)


def tools_cut_off(outcome):
    """The tools that were running, or were in doubt after a crash, when a sibling branch failed."""
    calls = outcome.result.calls if outcome.result else ()
    in_doubt = {call.arguments.get("name") for call in calls if call.in_doubt}
    return outcome.ledger.tools_cut | (in_doubt & outcome.ledger.in_failed_gathers)


def sole_servers(node, hosts):
    """Yield each process that alone serves an agent or a worker to the other process."""
    if node.kind in ("bdi", "auction") and len(hosts) > 1:
        yield from hosts  # One instance serves the name, while the other stands by.
    for child in node.children:
        if node.get("remote"):
            servers = [hosts_of(child)]
        elif node.kind == "auction":
            servers = [set(each) for each in node.get("workers", [(0,)])]
        else:
            servers = [hosts]
        for each in servers:
            if len(each) == 1 and hosts != each:
                yield from each
        yield from sole_servers(child, set().union(*servers))


def hosts_of(node):
    return set(node.get("hosts", (0,)))


def has_ended(outcome):
    return outcome.statuses.get(RUN_ID) in FINAL


def errors_of(outcome):
    return outcome.errors | outcome.ledger.failures


def results_of(outcome):
    if has_ended(outcome):
        cancelled = outcome.statuses[RUN_ID] == "cancelled"
        yield "cancelled result" if cancelled else "stored result", outcome.result
        for result in outcome.returned[:1]:
            yield "returned result", result


def ending_of(result):
    if result.error is not None:
        return type(result.error).__name__
    return re.sub(r"<answer \d+>", "", str(result.output))


def possible_totals(certain, uncertain):
    totals = {certain}
    for amount in uncertain:
        totals |= {total + amount for total in totals}
    return sorted(totals)
