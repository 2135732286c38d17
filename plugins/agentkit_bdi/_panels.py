"""What the web console shows of a BDI agent."""

from collections.abc import Iterator
from functools import partial

from agentkit.plugin import Panel, PanelQuery
from agentkit_bdi._agent import BDIAgent
from agentkit_bdi._explain import intention_data
from agentkit_bdi._library import index_of

Row = dict[str, object]


def panels_of(agent: BDIAgent) -> list[Panel]:
    return [
        Panel(
            "Beliefs",
            partial(_beliefs, agent),
            empty="There are no such beliefs.",
            input_label="Keys that begin with",
        ),
        Panel("Goals", partial(_goals, agent), empty="The agent has no goals."),
        Panel("Intentions", partial(_intentions, agent), empty="No plan is in progress."),
        Panel("Plans", partial(_plans, agent), empty="It has no plans.", is_tenant_safe=True),
    ]


def _beliefs(agent: BDIAgent, query: PanelQuery) -> Iterator[Row]:
    for key, belief in sorted(agent.beliefs.scan(query.text).items()):
        yield {"key": key, "value": belief.value, "source": belief.source, "trust": belief.trust}


def _goals(agent: BDIAgent, _: PanelQuery) -> Iterator[Row]:
    newest_first = [*agent.goals][::-1]
    for goal in sorted(newest_first, key=lambda goal: goal.ended):
        yield {
            "goal": goal.name,
            "status": goal.status,
            "parameters": goal.params or None,
            "priority": goal.priority,
            "reason": goal.reason,
            "run_id": goal.run_id,
        }


def _intentions(agent: BDIAgent, _: PanelQuery) -> Iterator[Row]:
    for goal in agent.goals:
        for intention in intention_data(goal):
            yield {
                "plan": intention["plan"],
                "goal": intention["goal"],
                "status": intention["state"],
                "step": intention["step"] + 1,
                "run_id": intention["run_id"],
            }


def _plans(agent: BDIAgent, _: PanelQuery) -> Iterator[Row]:
    for plan in index_of(agent.plans).by_name.values():
        goal = plan.goal if isinstance(plan.goal, str) else None
        yield {"plan": plan.name, "goal": goal, "applies because": plan.why}
