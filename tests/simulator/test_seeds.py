"""The first three hundred seeds keep every invariant. `nox -s simulate` runs more."""

import pytest

from tests.simulator.scenario import Fault, Node, Scenario, generate
from tests.simulator.simulation import simulate

BATCH = 50


@pytest.mark.parametrize("first", range(0, 300, BATCH))
def test_random_agents_keep_every_invariant_under_random_faults(first):
    found = {seed: simulate(generate(seed)).violations for seed in range(first, first + BATCH)}
    failures = {seed: violations for seed, violations in found.items() if violations}
    assert not failures, "To see a small case, run `nox -s simulate -- --shrink SEED`."


def test_a_retry_skips_the_question_that_followed_a_child_whose_undo_was_tried():
    in_doubt = Node(
        "tool", "n3", {"undo": "works", "slow": 1.2, "timeout": True, "fails": "before"}
    )
    worker = Node("function", "n2", children=(Node("tool", "n4"), in_doubt, Node("fail", "n5")))
    root = Node("auction", "n1", {"undoes": True}, (worker,))
    outcome = simulate(Scenario(1, root, options={"retry": True}))
    assert (outcome.violations, outcome.retry_status) == ([], "failed")


def test_a_standby_forwards_its_task_again_after_the_leader_has_closed():
    work = Node("function", "n2", children=(Node("tool", "n3", {"slow": 0.05}),))
    root = Node("auction", "n1", {"hosts": (1, 0), "workers": ((1,), (1,))}, (work,))
    faults = [Fault("close", at / 10, {"other_process": True, "seconds": 1}) for at in range(10)]
    outcomes = [simulate(Scenario(1, root, (fault,))) for fault in faults]
    assert [outcome.violations for outcome in outcomes] == [[]] * len(faults)
    assert any("leader" in outcome.journals for outcome in outcomes)


def test_a_run_that_is_cancelled_after_a_crash_at_its_very_end_is_undone():
    root = Node("function", "n1", {"undoes": True}, (Node("tool", "n2", {"undo": "works"}),))
    for at in range(60, 100, 4):
        faults = (Fault("cancel_run", at / 100), Fault("kill", at / 100))
        assert simulate(Scenario(1, root, faults)).violations == []


def test_a_plan_that_a_deploy_has_broken_does_not_give_way_to_the_next_plan():
    options = {"undo": "works", "slow": 1.2, "timeout": True, "uncaught": True}
    first = Node("plan", "n2", {"undoes": True}, (Node("tool", "n3", options),))
    root = Node("bdi", "n1", children=(first, Node("plan", "n4")))
    outcome = simulate(Scenario(1, root, (Fault("deploy", 0.48, {"seconds": 9, "has_bug": True}),)))
    assert outcome.violations == []
    assert "the replay raised KeyError" in outcome.ledger.format_timeline()


def test_a_retry_knows_the_effects_of_a_grandchild_that_it_had_yet_to_continue():
    nap = Node("function", "n6", children=(Node("sleep", "n7", {"seconds": 9.0}),))
    reply = Node("reply", "n4", children=(Node("tool", "n5"), Node("delegate", "n8", {}, (nap,))))
    work = Node("loop", "n3", children=(reply,))
    inner = Node("auction", "n2", {"workers": ((1,), (0,)), "max_bidders": 1}, (work,))
    outer = Node("auction", "n1", {"workers": ((0, 1), (1,), (1,)), "max_bidders": 1}, (inner,))
    root = Node("orchestrator", "n9", children=(outer,))
    options = {"keyed_budget": True, "retry": True, "watched": True, "latency": 0.002}
    faults = [Fault("deploy", at / 100) for at in range(26, 29)]
    outcomes = [simulate(Scenario(13483, root, (fault,), options)) for fault in faults]
    assert [outcome.violations for outcome in outcomes] == [[]] * len(faults)
    assert any(outcome.retry for outcome in outcomes)


def test_a_retry_is_not_misled_by_records_that_a_lost_reply_had_stored_twice():
    forbidden = Node("tool", "n5", {"forbidden": True, "uncaught": True})
    transfer = Node("transfer", "n8", {"remote": True}, (Node("function", "n7", {}, (forbidden,)),))
    asks = Node("reply", "n3", children=(Node("tool", "n2", {"approval": "tool"}),))
    replies = (asks, Node("reply", "n9", children=(transfer,)))
    root = Node("loop", "n10", {"slow": 9.0, "hosts": (0, 1)}, replies)
    options = {"local_budget": True, "store_clock": True, "resume": True, "retry": True}
    outcome = simulate(Scenario(19723, root, (Fault("lost_reply", 0.955),), options))
    assert (outcome.violations, outcome.retry_status) == ([], "failed")


def test_a_plan_that_begins_just_as_its_agent_is_deposed_still_fires_reactions():
    planner = Node("bdi", "n4", children=(Node("plan", "n3", children=(Node("reaction", "n2"),)),))
    root = Node("auction", "n5", {"workers": ((0,), (0,), (1,))}, (planner,))
    stall = Fault("stall", 0.13, {"seconds": 55.0})
    assert simulate(Scenario(19032, root, (stall,), {"watched": True})).violations == []


def test_a_caller_who_cannot_read_the_result_after_an_undo_is_not_given_an_empty_one():
    slow = Node("tool", "n6", {"undo": "works", "slow": 0.05})
    inner = Node("delegate", "n4", children=(Node("function", "n5", {"undoes": True}, (slow,)),))
    outer = Node("delegate", "n2", {"timeout": 0.02}, (Node("function", "n3", children=(inner,)),))
    root = Node("function", "n1", children=(outer,))
    outcome = simulate(Scenario(1, root, (Fault("lost_reply", 0.999),)))
    assert outcome.fired and outcome.violations == []


def test_a_cancelled_child_lists_its_own_childs_effects_although_the_store_failed():
    inner = Node("function", "n2", children=(Node("tool", "n1", {"slow": 0.05}),))
    reply = Node("reply", "n5", children=(Node("delegate", "n4", {"remote": True}, (inner,)),))
    root = Node("auction", "n7", {"hosts": (1,)}, (Node("loop", "n6", {"slow": 1.2}, (reply,)),))
    faults = (Fault("lost_reply", 0.581), Fault("cancel_run", 0.54, {"other_process": True}))
    outcome = simulate(Scenario(32108, root, faults, {"store_clock": True, "watched": True}))
    assert outcome.violations == []
    assert "act" in outcome.result.tools_used


def test_a_retry_replays_a_sub_goal_whose_first_plan_had_failed_after_a_delegation():
    first = (Node("delegate", "n5", children=(Node("loop", "n6"),)), Node("fail", "n7"))
    goal = Node("subgoal", "n3", children=(Node("plan", "n4", {}, first), Node("plan", "n8")))
    root = Node("bdi", "n1", children=(Node("plan", "n2", children=(goal, Node("fail", "n9"))),))
    outcome = simulate(Scenario(1, root, options={"retry": True}))
    assert (outcome.violations, outcome.retry_status) == ([], "failed")


def test_a_plan_that_fails_while_its_runtime_closes_is_undone_before_its_goal_fails():
    steps = [Node("tool", "n5", {"undo": "works"}), Node("charge", "n6", {"awaited": True})]
    inner = Node("plan", "n4", {"undoes": True}, (*steps, Node("fail", "n7")))
    root = Node("bdi", "n1", {}, (Node("plan", "n2", {}, (Node("subgoal", "n3", {}, (inner,)),)),))
    for at in range(10, 40, 2):
        scenario = Scenario(115782, root, (Fault("close", at / 100),), {"keyed_budget": True})
        assert simulate(scenario).violations == []


def test_a_child_whose_caller_no_longer_answers_its_requests_for_budget_gives_way():
    calls = (
        Node("tool", "n1", {"reconciled": True, "retried": True}),
        Node("tool", "n2", {"idempotent": True, "uncaught": True}),
        Node("tool", "n3", {"undo": "works", "fails": "before"}),
    )
    last = Node("function", "n6", {"hosts": (1,)}, (Node("signal", "n5", {"expires": 0.03}),))
    replies = (
        Node("reply", "n4", {"tokens": 3946}, calls),
        Node("reply", "n8", {"tokens": 9627}, (Node("transfer", "n7", {"remote": True}, (last,)),)),
    )
    root = Node("loop", "n9", {"tokens": 7622, "slow": 0.05}, replies)
    for name, options in [
        ("n10", {"workers": ((1,), (0, 1)), "wait_for_best": True}),
        ("n11", {"workers": ((0, 1), (1,)), "undoes": True}),
        ("n12", {"workers": ((1,), (0, 1)), "hosts": (0, 1), "max_bidders": 2}),
    ]:
        root = Node("auction", name, options, (root,))
    stalls = tuple(Fault("stall", at, {"seconds": 9.0, "after": True}) for at in (0.236, 0.402))
    options = {"local_budget": True, "session": True, "watched": True}
    assert simulate(Scenario(115597, root, stalls, options)).violations == []


def test_no_other_plan_follows_a_lost_agent_that_had_an_effect_and_an_idempotent_call_open():
    calls = (Node("tool", "n1"), Node("tool", "n2", {"idempotent": True, "slow": 1.2}))
    helper = Node("function", "n3", children=calls)
    delegate = Node("delegate", "n4", {"remote": True, "uncaught": True}, (helper,))
    root = Node(
        "bdi", "n7", {"hosts": (1,)}, (Node("plan", "n5", {}, (delegate,)), Node("plan", "n6"))
    )
    faults = [Fault("kill", at / 10, {"seconds": 55.0}) for at in range(4, 10)]
    outcomes = [simulate(Scenario(1, root, (fault,))) for fault in faults]
    assert [outcome.violations for outcome in outcomes] == [[]] * len(faults)
    assert any(outcome.ledger.unresolvable_doubts for outcome in outcomes)
