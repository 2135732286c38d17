"""Agents that pursue goals with plans that you write. BDI stands for belief, desire, intention."""

from agentkit_bdi._agent import BDIAgent
from agentkit_bdi._belief import ABSENT, Belief, BeliefChange
from agentkit_bdi._beliefs import BeliefBase, Beliefs
from agentkit_bdi._errors import GoalDropped, GoalFailed, NoPlan
from agentkit_bdi._goal import Goal
from agentkit_bdi._intention import Intention
from agentkit_bdi._library import PlanLibrary
from agentkit_bdi._memory import MemoryBeliefs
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
