"""What the web console shows of an orchestrator."""

from collections.abc import Iterator
from functools import partial

from agentkit.plugin import Panel, PanelQuery
from agentkit_blackboard._orchestrator import Orchestrator

Row = dict[str, object] | str
_ENTRIES_SHOWN = 100


def panels_of(orchestrator: Orchestrator) -> list[Panel]:
    return [
        Panel(
            "Try a route",
            partial(_route, orchestrator),
            empty="Type a request to see which agent would get it. Nothing is run.",
            input_label="A request",
            needs_input=True,
            is_tenant_safe=True,
        ),
        Panel(
            "Board",
            partial(_board, orchestrator),
            empty="There is no such board. It appears with the first run of a session.",
            input_label="A session's id (by default, the latest)",
            is_tenant_safe=True,
        ),
        Panel("Agents", partial(_agents, orchestrator), is_tenant_safe=True),
    ]


async def _route(orchestrator: Orchestrator, query: PanelQuery) -> list[Row]:
    decision = await orchestrator.router.route(query.text)
    verdict = (
        "No agent would get it." if decision.agent is None else f"It goes to {decision.agent}."
    )
    candidates: list[Row] = [
        {"agent": each.agent, "capability": each.capability, "score": round(each.score, 2)}
        for each in decision.candidates
    ]
    return [verdict, decision.reason, *candidates]


async def _board(orchestrator: Orchestrator, query: PanelQuery) -> list[Row]:
    # A board belongs to a user as well as to a session, and a run says who that is.
    runs = await orchestrator.runtime.runs(
        agent=None if query.text else orchestrator.name,
        session_id=query.text or None,
        tenant_id=query.tenant_id,
        limit=1,
    )
    if not runs or (run := runs[0]).session_id is None:
        return []
    board = orchestrator.board(run.session_id, user_id=run.user_id, tenant_id=run.tenant_id)
    entries: list[Row] = [
        {
            "at": entry.at,
            "kind": entry.kind,
            "author": entry.author,
            "content": entry.content,
            "trust": entry.trust,
        }
        for entry in reversed(await board.read(start=-_ENTRIES_SHOWN))
    ]
    return [f"The newest entries of session {run.session_id}.", *entries] if entries else []


def _agents(orchestrator: Orchestrator, _: PanelQuery) -> Iterator[Row]:
    routed = orchestrator.router.agents
    for agent in orchestrator.agents:
        yield {
            "agent": agent.name,
            "gets": "routed tasks" if agent in routed else "board entries",
            "capabilities": ", ".join(each.name for each in agent.capabilities) or None,
        }
