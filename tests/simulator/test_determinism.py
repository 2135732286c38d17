"""A seed decides a simulation completely."""

import os
import subprocess
import sys
from pathlib import Path

from tests.simulator.scenario import AGENTS, FAULTS, PLAN_STEPS, generate
from tests.simulator.simulation import simulate

SEEDS = range(16)
PRINT_TIMELINES = """
import sys
from tests.simulator.test_determinism import timeline_of
for seed in sys.argv[1:]:
    print(ascii(timeline_of(int(seed))))
"""


def timeline_of(seed):
    return simulate(generate(seed)).ledger.format_timeline()


def test_a_seed_gives_the_same_timeline_twice():
    first = [timeline_of(seed) for seed in SEEDS]
    assert [timeline_of(seed) for seed in SEEDS] == first
    assert len(set(first)) == len(SEEDS)


def test_a_timeline_does_not_depend_on_the_process_the_hash_seed_or_earlier_seeds():
    backwards = SEEDS[::-1]
    printed = subprocess.run(
        [sys.executable, "-c", PRINT_TIMELINES, *map(str, backwards)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert printed.splitlines()[::-1] == [ascii(timeline_of(seed)) for seed in SEEDS]


def test_a_hundred_seeds_cover_every_kind_of_agent_step_and_fault():
    scenarios = [generate(seed) for seed in range(100)]
    assert {node.kind for each in scenarios for node in each.root.walk()} >= {*AGENTS, *PLAN_STEPS}
    assert {fault.kind for each in scenarios for fault in each.faults} == set(FAULTS)
