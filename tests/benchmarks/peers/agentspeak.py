"""python-agentspeak. Parsing the program is not timed."""

from agentspeak import GoalType, Literal, StringSource, Trigger, stdlib
from agentspeak.runtime import Environment, Intention

from tests.benchmarks import workloads

PROGRAM = """
total(0).
+!job <- !part; !part.
+!part <- !tick; !tick.
+!tick : total(Count) <- -+total(Count + 1).
"""


async def measure(unrelated):
    program = PROGRAM + "\n".join(f"+!other{n} <- true." for n in range(unrelated))
    agent = Environment().build_agent(StringSource("tree.asl", program), stdlib.actions)
    job = Literal("job")

    async def achieve():
        agent.call(Trigger.addition, GoalType.achievement, job, Intention())
        agent.run()

    def read_total():
        [belief] = agent.beliefs["total", 1]
        return belief.args[0]

    return await workloads.goals_per_second(achieve, read_total, trees_in_call=1)


async def goals():
    """It has no runs, so one rate stands against both of agentkit's."""
    figures = {}
    for unrelated in workloads.UNRELATED_PLANS:
        figures[f"tree_{unrelated}"] = figures[f"one_run_{unrelated}"] = await measure(unrelated)
    return figures


if __name__ == "__main__":
    workloads.main(goals)
