"""Tools for testing your own agents, stores and buses."""

from agentkit.testing._bus_suite import BusConformance
from agentkit.testing._clock import FakeClock
from agentkit.testing._context import open_context
from agentkit.testing._embedder import FakeEmbedder
from agentkit.testing._models import FunctionModel, ScriptedModel
from agentkit.testing._overrides import override, refuse_real_models
from agentkit.testing._recorded import recorded
from agentkit.testing._store_suite import StoreConformance

__all__ = [
    "BusConformance",
    "FakeClock",
    "FakeEmbedder",
    "FunctionModel",
    "ScriptedModel",
    "StoreConformance",
    "open_context",
    "override",
    "recorded",
    "refuse_real_models",
]
