"""A blackboard orchestrator: agents that are chosen by meaning and share a workspace."""

from agentkit_blackboard._autonomy import Autonomy
from agentkit_blackboard._board import Board
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._memory._episodes import Episode, Note
from agentkit_blackboard._memory._experience import Experience
from agentkit_blackboard._memory._procedures import Procedure
from agentkit_blackboard._orchestrator import Orchestrator
from agentkit_blackboard._routing import (
    Candidate,
    LexicalEmbedder,
    LocalEmbedder,
    RouteDecision,
    SemanticRouter,
)
from agentkit_blackboard._safety._contracts import AuditTrail, Contract
from agentkit_blackboard._safety._metacognition import Metacognition, Metrics, TaskKilled, Verdict
from agentkit_blackboard._safety._sandbox import Sandbox
from agentkit_blackboard._tools import board_tools

__all__ = [
    "AuditTrail",
    "Autonomy",
    "Board",
    "BoardEntry",
    "Candidate",
    "Contract",
    "Episode",
    "Experience",
    "LexicalEmbedder",
    "LocalEmbedder",
    "Metacognition",
    "Metrics",
    "Note",
    "Orchestrator",
    "Procedure",
    "RouteDecision",
    "Sandbox",
    "SemanticRouter",
    "TaskKilled",
    "Verdict",
    "board_tools",
]
