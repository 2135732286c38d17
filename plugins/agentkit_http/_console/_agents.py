"""Describes agents, and reads the panels that plugins supply for them."""

import inspect
import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

from agentkit import BaseAgent, BusError, DataError, StoreError, Tool
from agentkit.plugin import Panel, PanelQuery, to_data, to_json
from agentkit_http._caller import Caller
from agentkit_http._console import _models as models
from agentkit_http._errors import ApiError, invalid, not_found
from agentkit_http._views import agent_view

log = logging.getLogger("agentkit")
_MAX_ROWS = 200
_MAX_CELL = 2000
_MAX_EXAMPLES = 4
_TRAITS = {
    "approval": "needs approval",
    "idempotent": "safe to repeat",
    "untrusted": "untrusted output",
    "sensitive": "sensitive",
    "external": "external",
    "final": "final",
    "undo": "can be undone",
    "once": "runs once",
}


def agent_summary(agent: BaseAgent[Any]) -> models.AgentSummary:
    return models.AgentSummary(
        **dict(agent_view(agent)),
        design=type(agent).__name__,
        state=agent.state,
        tool_count=len(agent.tools.names()),
        examples=[text for each in agent.capabilities for text in each.examples[:1]][
            :_MAX_EXAMPLES
        ],
    )


def agent_details(
    caller: Caller, agent: BaseAgent[Any], panels: Sequence[Panel]
) -> models.AgentDetails:
    visible = _visible(caller, panels)
    return models.AgentDetails(
        **dict(agent_summary(agent)),
        tools=[*map(_tool_summary, agent.tools)],
        tool_sources=[type(source).__name__ for source in agent.tools.sources],
        panels=[models.PanelSummary.model_validate(each, from_attributes=True) for each in visible],
        has_hidden_panels=len(visible) < len(panels),
    )


async def read_panel(
    caller: Caller, panels: Sequence[Panel], title: str, text: str
) -> models.PanelContent:
    if (panel := {each.title: each for each in _visible(caller, panels)}.get(title)) is None:
        raise not_found("panel", title)
    if panel.needs_input and not text.strip():
        raise invalid("text", "Type something first.")
    try:
        answer = panel.read(PanelQuery(tenant_id=caller.tenant_id, text=text))
        found = [*islice(await answer if inspect.isawaitable(answer) else answer, _MAX_ROWS + 1)]
    except (StoreError, BusError):
        raise
    except Exception as error:
        log.warning("The panel %r could not be read", title, exc_info=error)
        raise ApiError(500, f"This view failed with {type(error).__name__}. See the log.") from None
    return models.PanelContent(
        notes=[row for row in found if isinstance(row, str)],
        rows=[
            {column: _cell(value) for column, value in row.items()}
            for row in found[:_MAX_ROWS]
            if not isinstance(row, str)
        ],
        is_cut_short=len(found) > _MAX_ROWS,
    )


def _visible(caller: Caller, panels: Sequence[Panel]) -> list[Panel]:
    return [panel for panel in panels if panel.is_tenant_safe or caller.tenant_id is None]


def _cell(value: object) -> Any:
    """Return a value as JSON data of a modest size. A belief can be any object."""
    try:
        data = to_data(value)
    except DataError:
        data = ascii(value)
    text = data if isinstance(data, str) else to_json(data).decode()
    return data if len(text) <= _MAX_CELL else f"{text[:_MAX_CELL]} [cut short]"


def _tool_summary(tool: Tool) -> models.ToolSummary:
    traits = [words for option, words in _TRAITS.items() if getattr(tool, option, None)]
    if callable(tool.approval):
        traits[0] = "may need approval"
    return models.ToolSummary(
        name=tool.name,
        description=tool.description,
        parameters=[*tool.parameters.get("properties", ())],
        traits=traits,
    )
