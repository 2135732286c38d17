"""Chooses an agent by what a task means."""

from agentkit_blackboard._routing._decision import Candidate, RouteDecision, dump_route, load_route
from agentkit_blackboard._routing._embedders import EMBEDDERS, LexicalEmbedder, LocalEmbedder
from agentkit_blackboard._routing._router import SemanticRouter, SharedRouter
from agentkit_blackboard._routing._table import Dialogue, RoutingTable

__all__ = [
    "EMBEDDERS",
    "Candidate",
    "Dialogue",
    "LexicalEmbedder",
    "LocalEmbedder",
    "RouteDecision",
    "RoutingTable",
    "SemanticRouter",
    "SharedRouter",
    "dump_route",
    "load_route",
]
