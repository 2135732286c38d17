"""Miners on a grid see gold, claim it and fetch it, and keep their batteries charged.

The miners share one library of plans. Each has its own beliefs, and only one intention at a time,
so a low battery pre-empts a trip for gold. More gold appears while they work.
"""

import anyio

from agentkit import Context, Runtime, ToolError, tool
from agentkit_bdi import ABSENT, BDIAgent, Intention, MemoryBeliefs, PlanLibrary

DEPOT = [0, 0]  # Gold is delivered here, and batteries are charged here.
SIZE, SIGHT, FULL = 6, 4, 30
LOW = 2 * SIZE  # This is enough to reach the depot from anywhere.


class Mine:
    """The world, which the miners change only through tools."""

    def __init__(self) -> None:
        self.gold = {"1,2": [1, 2], "3,0": [3, 0], "2,2": [2, 2], "5,3": [5, 3]}
        self.places = {"ada": DEPOT, "bo": DEPOT}
        self.charges = dict.fromkeys(self.places, FULL)
        self.delivered: list[str] = []

    async def show(self, miner: BDIAgent) -> None:
        """Tell a miner what its sensors see. A belief that stays the same wakes nothing."""
        x, y = place = self.places[miner.name]
        near = {k: at for k, at in self.gold.items() if abs(at[0] - x) + abs(at[1] - y) <= SIGHT}
        await miner.beliefs.replace("me.", {"at": place, "charge": self.charges[miner.name]})
        await miner.beliefs.replace("gold.", near)


mine = Mine()
claims = MemoryBeliefs()
mining = PlanLibrary()


@tool
async def step_towards(target: list[int], ctx: Context) -> bool:
    """Move one square towards a place, and return whether the miner is there."""
    name = ctx.agent.name
    x, y = mine.places[name]
    if [x, y] != target:
        if not mine.charges[name]:
            raise ToolError(f"The battery of {name} is flat.")
        await anyio.sleep(0.002)
        dx, dy = (target[0] > x) - (target[0] < x), (target[1] > y) - (target[1] < y)
        mine.places[name] = [x + dx, y] if dx else [x, y + dy]
        mine.charges[name] -= 1
        await mine.show(miners[name])
    return mine.places[name] == target


@tool
async def plug_in(ctx: Context) -> None:
    """Charge the battery, at the depot."""
    mine.charges[ctx.agent.name] = FULL
    await mine.show(miners[ctx.agent.name])


@tool
async def pick_up(nugget: str, ctx: Context) -> None:
    """Take a nugget from the ground."""
    if mine.places[ctx.agent.name] != mine.gold[nugget]:
        raise ToolError(f"The gold at {nugget} is out of reach.")
    del mine.gold[nugget]


@tool
async def deliver(nugget: str) -> None:
    """Put a nugget in the depot."""
    mine.delivered.append(nugget)


@mining.plan("go")
async def walk(it: Intention) -> object:
    if await it.ctx.call_tool(step_towards, it.goal.params):
        return None
    return it.continue_with("go", **it.goal.params)


@mining.plan("collect", fallback_on=ToolError)
async def reach_for_it(it: Intention) -> None:
    await it.ctx.call_tool(pick_up, {"nugget": it.goal.params["nugget"]})


@mining.plan("collect")
async def go_there_first(it: Intention) -> object:
    await it.achieve("go", target=it.goal.params["at"])
    return it.continue_with("collect", **it.goal.params)


@mining.on_belief("gold.*", change="added")
async def fetch(it: Intention) -> None:
    nugget, me = it.change.key.removeprefix("gold."), it.agent.name
    if not await it.ctx.step("claim", lambda: claims.compare_and_set(nugget, ABSENT, me)):
        return  # This miner or the other has claimed it already.
    await it.achieve("collect", nugget=nugget, at=it.change.value)
    await it.achieve("go", target=DEPOT)
    await it.ctx.call_tool(deliver, {"nugget": nugget})
    print(f"{me} delivered the gold from {nugget}")


@mining.maintain(lambda beliefs: beliefs.get("me.charge", FULL) > LOW, priority=9)
async def recharge(it: Intention) -> None:
    print(f"{it.agent.name} has a charge of {it.beliefs['me.charge']}, and goes to recharge")
    await it.achieve("go", target=DEPOT)
    await it.ctx.call_tool(plug_in)


miners = {
    name: BDIAgent(name, plans=mining, max_intentions=1, preempt=True) for name in mine.places
}


async def main() -> None:
    async with Runtime() as runtime:
        await runtime.start(*miners.values())
        for found in {}, {"0,4": [0, 4], "1,5": [1, 5], "4,0": [4, 0]}:
            mine.gold |= found
            for miner in miners.values():
                await mine.show(miner)
            await runtime.idle()
    print(f"{len(mine.delivered)} nuggets are in the depot, and {len(mine.gold)} are left.")
    assert len(set(mine.delivered)) == len(mine.delivered) == 7


if __name__ == "__main__":
    anyio.run(main)
