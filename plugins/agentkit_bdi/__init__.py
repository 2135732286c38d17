"""Belief-desire-intention agents: policy as plans in code, with a model only where needed."""

from agentkit_bdi._agent import BDIAgent
from agentkit_bdi._beliefs import ABSENT, Belief, BeliefBase, BeliefChange, Beliefs, MemoryBeliefs
from agentkit_bdi._errors import GoalDropped, GoalFailed, NoPlan
from agentkit_bdi._goal import Goal
from agentkit_bdi._intention import Intention
from agentkit_bdi._plans import PlanLibrary
from agentkit_bdi._queue import GoalQueue
from agentkit_bdi._stored import StoreBeliefs

__all__ = [
    "ABSENT",
    "BDIAgent",
    "Belief",
    "BeliefBase",
    "BeliefChange",
    "Beliefs",
    "Goal",
    "GoalDropped",
    "GoalFailed",
    "GoalQueue",
    "Intention",
    "MemoryBeliefs",
    "NoPlan",
    "PlanLibrary",
    "StoreBeliefs",
]
