from dataclasses import replace

from pydantic import BaseModel

from agentkit import FunctionAgent, InvalidOutput, Runtime, Task, ToolError, UsageError
from agentkit.testing import ScriptedModel
from agentkit_blackboard import Board
from tests.blackboard.desk import REFUND, billing, clerk, desk_of, shipping
from tests.support import bank


class Receipt(BaseModel):
    cents: int


TASK = Task("refund my order", output_type=Receipt)
DEAR = [replace(REFUND, cost=9)]


async def test_an_answer_that_does_not_fit_is_retried_with_the_reason():
    def run(retries):
        return desk_of(clerk(model, output_retries=0), retries=retries).run(TASK)

    model = ScriptedModel(['{"cents": "a lot"}'] * 2 + ['{"cents": 5}'])
    assert isinstance((await run(0)).error, InvalidOutput)
    assert (await run(1)).output == Receipt(cents=5)
    assert "was refused" in model.requests[2].system and "cents" in model.requests[2].system


async def test_then_another_agent_that_fits_is_tried_and_none_that_does_not():
    sloppy, unrelated = billing(lambda: "five"), shipping(lambda: {"cents": 1})
    desk = desk_of(sloppy, unrelated)
    assert isinstance((await desk.run(TASK)).error, InvalidOutput) and sloppy.stats.runs == 2
    desk.add(billing(lambda: {"cents": 5}, name="careful", capabilities=DEAR))
    result = await desk.run(TASK)
    assert (result.agent, result.output, sloppy.stats.runs) == ("careful", Receipt(cents=5), 4)


async def test_a_retry_repeats_no_effect_even_across_a_pause(store_url):
    pay, paid = bank()

    async def handle(ctx):
        retry = await Board(ctx).read(kind="verification")
        if retry:
            await ctx.ask("Go on?")
            try:
                await ctx.call_tool("pay", {"cents": 6})
            except ToolError as error:
                assert '{"cents":5}' in str(error)
        said = await ctx.call_tool("pay", {"cents": 5})
        return {"cents": said[-1]} if retry else said

    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := desk_of(billing(handle, tools=[pay])))
        paused = await desk.run(TASK)
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).output == Receipt(cents=5)
    assert paid == [5]


async def test_no_other_agent_is_tried_after_an_effect():
    pay, paid = bank()

    async def handle(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    other = billing(handle, name="other", tools=[pay], capabilities=DEAR)
    result = await desk_of(billing(handle, tools=[pay]), other).run(TASK)
    assert isinstance(result.error, InvalidOutput) and paid == [5]


async def test_there_is_no_retry_after_an_effect_of_a_delegate():
    pay, paid = bank()

    async def payer(ctx):
        return await ctx.call_tool("pay", {"cents": 5})

    async def handle(ctx):
        return await ctx.delegate(FunctionAgent(payer, tools=[pay]), "pay")

    assert not (await desk_of(billing(handle)).run(TASK)).ok and paid == [5]


async def test_the_schema_binds_only_the_agent_that_posts_the_answer():
    desk = desk_of()
    desk.add(billing(lambda: "five"), posts="notes")
    assert isinstance((await desk.run(TASK)).error, InvalidOutput)
    desk.add(FunctionAgent(lambda: {"cents": 5}, name="writer"), on="notes", posts="result")
    assert (await desk.run(TASK)).output == Receipt(cents=5)


async def test_a_reference_to_a_schema_elsewhere_is_not_followed(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    task = Task("refund my order", output_schema={"$ref": (tmp_path / "any.json").as_uri()})
    error = (await desk_of(billing()).run(task)).error
    assert isinstance(error, UsageError) and "not inside the schema" in str(error)


async def test_a_retry_makes_a_call_again_if_it_was_undone():
    pay, paid = bank(undo=lambda arguments, output, ctx: paid.append(-arguments["cents"]))
    answers = iter(["five", {"cents": 5}])

    async def handle(ctx):
        await ctx.call_tool("pay", {"cents": 5})
        return next(answers)

    result = await desk_of(billing(handle, tools=[pay], undo_on_failure=True)).run(TASK)
    assert (result.output, paid) == (Receipt(cents=5), [5, -5, 5])
