"""Stored procedures are keyed by snapshot id. The ids here are those that release 0.1 gives."""

import functools
from typing import Annotated

import pytest
from pydantic import BaseModel

from agentkit import BaseAgent, Capability, Context, Tool, tool
from agentkit_blackboard import Autonomy, Contract, Metacognition, Orchestrator


class Oven(BaseModel):
    rack: Annotated[int, "From the top"]


def heat(degrees: Annotated[int, "In Kelvin"], oven: Oven, ctx: Context) -> str:
    """Heat an oven.

    Args:
        degrees: The target.

    Returns:
        Its state.

    Note:
        It is slow.
    """


def invoices(month: str, account: str, limit: int = 5) -> str:
    """List invoices."""


def wrapped(inner):
    return Tool("w", handler=len, parameters=inner.parameters, description=inner.description)


CASES = {
    "plain": (tool(invoices), "1132ad41d5cfaa23"),
    "described": (tool(heat), "0f3f1a6345f9936b"),
    "renamed": (tool(heat).replace(name="warm", idempotent=True), "20b6103f8dbffe8b"),
    "own description": (tool(heat, description="Mine."), "3c796c578979f190"),
    "partial": (tool(functools.partial(invoices, account="mine")), "dfb453adb287849d"),
    "described partial": (tool(functools.partial(heat, degrees=300)), "6b2b0f9b1df53c5d"),
    "wrapped": (wrapped(tool(heat)), "a240b9cfc246d1ff"),
}


@pytest.mark.parametrize(("made", "snapshot_id"), CASES.values(), ids=CASES)
def test_an_agent_keeps_its_snapshot_id_although_a_model_is_told_more(made, snapshot_id):
    assert BaseAgent("a", tools=[made]).snapshot_id == snapshot_id


def test_an_orchestrator_with_guards_keeps_its_snapshot_id():
    desk = Orchestrator(
        "desk",
        agents=[BaseAgent("billing", capabilities=[Capability("refund")])],
        embedder="lexical",
        autonomy=Autonomy("manual"),
        observer=Metacognition(),
        contracts={"billing": Contract(forbidden_tools=["pay"])},
        signing_keys={"desk": "the key of the desk", "billing": "the key of billing"},
    )
    assert desk.snapshot_id == "a7b28ef5bbbd7432"
