import pytest

from agentkit import Decision


@pytest.mark.parametrize(
    ("action", "truth"), [("approve", True), ("resolve", True), ("reject", False)]
)
def test_only_a_rejection_is_false(action, truth):
    assert bool(Decision(action=action, at=0.0)) is truth
