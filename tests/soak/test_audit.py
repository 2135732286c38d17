"""The soak test's audit notices each kind of fault."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tests.soak import audit
from tests.soak.clients import Job


@pytest.mark.parametrize(
    ("seen", "tokens", "problems"),
    [
        (["charge", "model"], 100, 0),
        (["charge", "screen", "model", "model"], 100, 0),
        (["model"], 100, 1),
        (["charge", "charge", "model"], 100, 1),
        (["charge", "screen", "screen", "model"], 100, 1),
        (["charge", "refund", "model"], 100, 1),
        (["charge", "model"], 0, 1),
        (["charge", "model", "model"], 200, 1),
    ],
)
def test_a_missing_or_repeated_effect_and_a_wrong_charge_are_problems(seen, tokens, problems):
    job = Job("a", "delivered", effects=["charge"], model_calls=1, tokens=tokens, problem=None)
    assert len([*audit.check_jobs([job], {"a": Counter(seen)})]) == problems


def test_a_lost_run_an_open_run_and_a_repeated_slot_are_problems():
    runs = [
        SimpleNamespace(run_id="open", agent="orders", status="blocked", error="It diverged."),
        SimpleNamespace(run_id="slot", agent="scheduled", status="completed"),
    ]
    jobs = [Job("a", "delivered", run_ids=["open", "gone"])]
    assert [*audit.check_runs(runs, jobs, {"slot": Counter(stocktake=2)})] == [
        "Run gone is lost",
        "Run open of orders is blocked: It diverged.",
        "Run slot had the effects {'stocktake': 2}",
    ]


def test_a_measure_that_keeps_rising_is_a_problem():
    level = dict.fromkeys(audit.ALLOWED_GROWTH, 50) | {"process": 1}
    samples = [level | {"tasks": 50 + 2 * number} for number in range(40)]
    assert [*audit.check_levels(audit.levels(samples))] == [
        "The median of tasks rose from 79 to 119"
    ]
