"""Auctions: a coordinator announces tasks, workers bid for them, and the winner does the work."""

from agentkit_contractnet._allocation import Bid
from agentkit_contractnet._auction import NoWorker
from agentkit_contractnet._coordinator import Coordinator
from agentkit_contractnet._worker import Worker

__all__ = ["Bid", "Coordinator", "NoWorker", "Worker"]
