"""The first three hundred seeds keep every invariant. `nox -s simulate` runs more."""

import pytest

from tests.simulator.scenario import generate
from tests.simulator.simulation import simulate

BATCH = 50


@pytest.mark.parametrize("first", range(0, 300, BATCH))
def test_random_agents_keep_every_invariant_under_random_faults(first):
    found = {seed: simulate(generate(seed)).violations for seed in range(first, first + BATCH)}
    failures = {seed: violations for seed, violations in found.items() if violations}
    assert not failures, "To see a small case, run `nox -s simulate -- --shrink SEED`."
