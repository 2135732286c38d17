"""Choosing an agent by what a task means."""

from agentkit_blackboard._routing._decision import Candidate, RouteDecision
from agentkit_blackboard._routing._embedders import EMBEDDERS, LexicalEmbedder, LocalEmbedder
from agentkit_blackboard._routing._router import SemanticRouter

__all__ = [
    "EMBEDDERS",
    "Candidate",
    "LexicalEmbedder",
    "LocalEmbedder",
    "RouteDecision",
    "SemanticRouter",
]
