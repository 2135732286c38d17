"""A blackboard orchestrator: agents that are chosen by meaning and share a workspace."""

from agentkit_blackboard._board import Board
from agentkit_blackboard._entries import BoardEntry
from agentkit_blackboard._orchestrator import Orchestrator
from agentkit_blackboard._routing import (
    Candidate,
    LexicalEmbedder,
    LocalEmbedder,
    RouteDecision,
    SemanticRouter,
)

__all__ = [
    "Board",
    "BoardEntry",
    "Candidate",
    "LexicalEmbedder",
    "LocalEmbedder",
    "Orchestrator",
    "RouteDecision",
    "SemanticRouter",
]
