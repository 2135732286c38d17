"""For testing your own agents, stores and buses."""

from agentkit.testing._models import FunctionModel, ScriptedModel

__all__ = ["FunctionModel", "ScriptedModel"]
