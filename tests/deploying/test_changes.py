"""Each row of the table of changes in the guide to deploying.

A change is a function of `new` that builds the agents. A run pauses under the old ones, and is then
checked and resumed under the new ones.
"""

import pytest
from pydantic import BaseModel

from agentkit import (
    Capability,
    FunctionAgent,
    Policy,
    PolicyDenied,
    ReplayDiverged,
    Tool,
    ToolCall,
    UsageError,
    tool,
)
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import Orchestrator
from agentkit_loop import LoopAgent
from tests.deploying.shop import TASK, deployed

effects = []


@tool
async def charge(order: str) -> dict:
    effects.append("charge")
    return {"cents": 5}


@tool(approval=True)
async def ship(order: str) -> str:
    effects.append("ship")
    return "shipped"


@tool
async def check(order: str) -> str:
    effects.append("check")
    return "fine"


async def fulfil(ctx, names=("charge", "ship")):
    return [await ctx.call_tool(name, {"order": "A"}) for name in names][-1]


def coded(*tools, names=("charge", "ship"), name="orders", **options):
    return FunctionAgent(lambda ctx: fulfil(ctx, names), name=name, tools=tools, **options)


def chat(*tools, model_name="one", **options):
    def reply(request):
        done = [message for message in request.messages if message.role == "tool"]
        if len(done) == 2:
            return done[-1].text
        return ToolCall(str(len(done)), ("charge", "ship")[len(done)], '{"order": "A"}')

    return LoopAgent("chat", model=FunctionModel(reply, name=model_name), tools=tools, **options)


def renamed(original, *, alias):
    return original.replace(name=f"{original.name}_v2", aliases=[original.name] if alias else [])


def planner(*plans):
    """Each plan is its name, or its name and options. Only `main` and `renamed` do the work."""
    ops = BDIAgent("ops", tools=[charge, ship, check])
    for name, options in (each if isinstance(each, tuple) else (each, {}) for each in plans):
        names = ("charge", "ship") if name in ("main", "renamed") else ("check",)
        ops.plan(TASK, name=name, **options)(lambda it, names=names: fulfil(it.ctx, names))
    return ops


def routed(*names):
    agents = [
        coded(charge, ship, name=name, capabilities=[Capability("ship", examples=[TASK])])
        for name in names
    ]
    return Orchestrator("desk", agents=agents, embedder="lexical")


def editing_a_prompt(new):
    return chat(charge, ship, instructions="Be brief." if new else "Be kind.")


def changing_the_model(new):
    return chat(charge, ship, model_name="two" if new else "one")


def offering_a_model_another_tool(new):
    return chat(charge, ship, *[check] * new)


def removing_a_tool_whose_calls_have_ended(new):
    return chat(ship, *[charge] * (not new))


def removing_on_step_and_the_context_window(new):
    return chat(charge, ship, **({} if new else {"on_step": id, "context_window": 9000}))


def adding_on_step_and_a_context_window(new):
    return removing_on_step_and_the_context_window(not new)


def renaming_a_models_tools_with_aliases(new):
    return chat(*(renamed(each, alias=True) if new else each for each in (charge, ship)))


def renaming_tools_with_aliases(new):
    if not new:
        return coded(charge, ship)
    tools = [renamed(each, alias=True) for each in (charge, ship)]
    return coded(*tools, names=("charge_v2", "ship_v2"))


def adding_an_argument_with_a_default(new):
    async def ship_fast(order: str, express: bool = False) -> str:
        return await ship(order)

    return coded(charge, tool(ship_fast, name="ship", approval=True) if new else ship)


def changing_a_return_type(new):
    class Receipt(BaseModel):
        cents: int
        currency: str = "usd"

    async def typed(order: str) -> Receipt:
        raise AssertionError("It must not run again.")

    return coded(tool(typed, name="charge") if new else charge, ship)


def adding_a_call_after_the_pause(new):
    async def orders(ctx):
        output = await fulfil(ctx)
        return await ctx.step("added", lambda: output) if new else output

    return FunctionAgent(orders, tools=[charge, ship])


def adding_a_plan(new):
    return planner(*["first"] * new, "main")


def adding_a_plan_with_a_condition(new):
    return planner(*[("first", {"when": lambda beliefs: True})] * new, "main")


def reordering_plans(new):
    plans = [("main", {"when": lambda beliefs: True}), "other"]
    return planner(*(plans[::-1] if new else plans))


def renaming_a_plan_with_an_alias(new):
    return planner(("renamed", {"aliases": ["main"]}) if new else "main")


def renaming_a_chosen_plan_with_an_alias(new):
    when = {"when": lambda beliefs: True}
    return planner(("renamed", {"aliases": ["main"], **when}) if new else ("main", when))


def adding_an_agent_to_an_orchestrator(new):
    return routed(*["rival"] * new, "shipper")


def retiring_an_agent_of_an_orchestrator(new):
    desk = routed(*["rival"] * new, "shipper")
    if new:
        desk.remove("shipper")
    return desk


def no_longer_offering_a_tool(new):
    return chat(charge, ship, **({"select_tools": lambda tools, ctx: []} if new else {}))


def adding_guards(new):
    guards = {"input_guard": lambda task, ctx: task, "output_guard": lambda output, ctx: output}
    return coded(charge, ship, **(guards if new else {}))


def adding_a_call_before_the_pause(new):
    return coded(charge, ship, check, names=(*["check"] * new, "charge", "ship"))


def removing_a_call(new):
    return coded(charge, ship, names=("charge", "ship")[new:])


def removing_a_tool_whose_call_waits(new):
    return chat(charge, *[ship] * (not new))


def renaming_a_tool_without_an_alias(new):
    if not new:
        return coded(charge, ship)
    return coded(renamed(charge, alias=False), ship, names=("charge_v2", "ship"))


def adding_a_required_argument(new):
    async def ship_to(order: str, address: str) -> str:
        return await ship(order)

    return chat(charge, tool(ship_to, name="ship", approval=True) if new else ship)


def renaming_a_plan_without_an_alias(new):
    return planner("renamed" if new else "main")


def removing_a_chosen_plan(new):
    return planner(("other" if new else "main", {"when": lambda beliefs: True}), "fallback")


def removing_the_chosen_agent_from_an_orchestrator(new):
    return routed("rival" if new else "shipper")


def renaming_a_delegate(new):
    helper = coded(charge, ship, name="two" if new else "one")
    return FunctionAgent(lambda ctx: ctx.delegate(helper, TASK), name="boss")


SAFE = [
    editing_a_prompt,
    changing_the_model,
    offering_a_model_another_tool,
    removing_a_tool_whose_calls_have_ended,
    removing_on_step_and_the_context_window,
    adding_on_step_and_a_context_window,
    renaming_a_models_tools_with_aliases,
    renaming_tools_with_aliases,
    adding_an_argument_with_a_default,
    changing_a_return_type,
    adding_a_call_after_the_pause,
    adding_a_plan,
    adding_a_plan_with_a_condition,
    reordering_plans,
    renaming_a_plan_with_an_alias,
    renaming_a_chosen_plan_with_an_alias,
    adding_an_agent_to_an_orchestrator,
    retiring_an_agent_of_an_orchestrator,
    no_longer_offering_a_tool,
    adding_guards,
]
BLOCKING = [
    adding_a_call_before_the_pause,
    removing_a_call,
    removing_a_tool_whose_call_waits,
    renaming_a_tool_without_an_alias,
    adding_a_required_argument,
    renaming_a_plan_without_an_alias,
    removing_a_chosen_plan,
    removing_the_chosen_agent_from_an_orchestrator,
    renaming_a_delegate,
]


async def pause_and_approve(store, agent, **options):
    effects.clear()
    async with deployed(store, agent) as runtime:
        [item] = (await agent.run(TASK, run_id="r", **options)).pending
        await runtime.approve(item.id)


@pytest.mark.parametrize("change", SAFE + BLOCKING)
async def test_a_change_is_safe_or_blocks_until_a_rollback_and_a_check_says_which(change, store):
    await pause_and_approve(store, change(False))
    async with deployed(store) as runtime:
        [checked] = await runtime.check_runs(change(True))
        assert checked.ok == (change in SAFE), checked.error
        await runtime.start(change(True))
        result = await runtime.resume("r")
    if change in BLOCKING:
        assert isinstance(result.error, ReplayDiverged)
        assert effects == ["charge"]
        async with deployed(store, change(False)) as runtime:
            result = await runtime.resume("r")
    assert result.unwrap() == "shipped"
    assert effects == ["charge", "ship"]


async def test_a_renamed_root_agent_leaves_its_runs_to_one_of_the_old_name(store):
    await pause_and_approve(store, coded(charge, ship))
    async with deployed(store, coded(charge, ship, name="sales")) as runtime:
        assert await runtime.recover() == []
        await runtime.start(coded(charge, ship))
        assert [result.output for result in await runtime.recover()] == ["shipped"]


async def test_a_stored_policy_still_applies_to_a_renamed_tool(store):
    await pause_and_approve(store, coded(charge, ship), policy=Policy(forbidden_tools=["check"]))
    new = coded(charge, ship, renamed(check, alias=True), names=("charge", "ship", "check_v2"))
    async with deployed(store, new) as runtime:
        assert isinstance((await runtime.resume("r")).error, PolicyDenied)
    allowed = await new.run(TASK, policy=Policy(allowed_tools=["ch*", "ship"]), approver=bool)
    assert allowed.ok


def test_an_alias_that_collides_is_refused():
    alias = Tool("pay", handler=lambda arguments: 1, aliases=["charge"])
    for tools in ([charge, alias], [alias, charge], [alias, alias.replace(name="bill")]):
        with pytest.raises(UsageError, match="both go by the name 'charge'"):
            coded(*tools)
    with pytest.raises(UsageError, match="takes a list of names"):
        charge.replace(aliases="pay")
    with pytest.raises(UsageError, match="both go by the name 'main'"):
        planner("main", ("renamed", {"aliases": ["main"]}))
