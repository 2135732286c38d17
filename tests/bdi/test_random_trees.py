"""Random plan trees with random failures, against a reference evaluation of the same tree."""

import random

import anyio
import pytest

from agentkit import Runtime, ToolError
from agentkit_bdi import BDIAgent, Goal

GOALS = 9


def random_tree(seed):
    """For each goal, its plans: whether each applies, its sub-goals, how, and whether it fails."""
    dice = random.Random(seed)
    return [
        [
            (
                dice.random() < 0.8,
                dice.sample(range(n + 1, GOALS), min(dice.randint(0, 3), GOALS - n - 1)),
                dice.choice(["in turn", "in turn", "in parallel", "spawned"]),
                dice.random() < 0.25,
            )
            for _ in range(dice.choice([0, 1, 2, 2, 3]))
        ]
        for n in range(GOALS)
    ]


def achievable(tree, n):
    return any(
        applies and not fails and (how == "spawned" or all(achievable(tree, s) for s in subs))
        for applies, subs, how, fails in tree[n]
    )


async def play(tree, limit):
    agent, decisions, goals = BDIAgent("tree", max_intentions=limit), [], []

    def declare(n, applies, subs, how, fails):
        names = [f"g{sub}" for sub in subs]

        async def descend(it):
            decisions.append(it.plan)
            goals.append(it.goal)
            if how == "in parallel":
                await it.achieve(names)
            for name in names if how != "in parallel" else ():
                goals.append(it.spawn(name)) if how == "spawned" else await it.achieve(name)

        def conclude(it):
            if fails:
                raise ToolError("by chance")

        agent.plan(f"g{n}", when=lambda beliefs, goal: applies, steps=[descend, conclude])

    for n, plans in enumerate(tree):
        for plan in plans:
            declare(n, *plan)
    async with Runtime() as runtime:
        await runtime.start(agent)
        goals += [agent.goals.add(Goal(f"g{n}", priority=n % 2)) for n in range(3)]
        with anyio.fail_after(60):
            await runtime.idle()
    return decisions, goals


@pytest.mark.parametrize("seed", range(30))
async def test_every_goal_ends_as_the_tree_says_and_two_runs_decide_alike(seed, anyio_backend):
    tree, limit = random_tree(seed), [None, 1, 2][seed % 3]
    (first, goals), (second, _) = await play(tree, limit), await play(tree, limit)
    for goal in goals:
        assert goal.status == ("achieved" if achievable(tree, int(goal.name[1:])) else "failed")
    # trio shuffles the tasks that are ready together, on purpose.
    assert first == second if anyio_backend == "asyncio" else sorted(first) == sorted(second)
