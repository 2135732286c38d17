"""For testing your own agents, stores and buses."""

from agentkit.testing._bus_suite import BusConformance
from agentkit.testing._models import FunctionModel, ScriptedModel
from agentkit.testing._store_suite import StoreConformance

__all__ = ["BusConformance", "FunctionModel", "ScriptedModel", "StoreConformance"]
