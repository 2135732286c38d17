"""Mistakes of callers and of models, and writers that get in each other's way."""

import pytest

from agentkit import ReplayDiverged, Runtime, SQLiteStore, UsageError
from agentkit.testing import ScriptedModel
from agentkit_blackboard import Autonomy, board_tools
from tests.blackboard.desk import billing, call, clerk, desk_of, shipping, this_turn


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda: desk_of(observer=print), "must be a Metacognition"),
        (lambda: desk_of(contracts={"billing": "be nice"}), "must be a Contract"),
        (lambda: desk_of("billing"), "takes agents"),
        (lambda: desk_of().add(billing(), posts="reset"), "kinds of entry"),
        (lambda: desk_of().add(billing(), on=["task", ""]), "kinds of entry"),
        (lambda: desk_of().board(None), "belongs to a session"),
        (lambda: desk_of().board("s").subscribe(start="1"), "start is a position"),
        (lambda: Autonomy(threshold=2), "from 0 to 1"),
    ],
)
def test_a_mistake_in_setting_up_is_named(attempt, says):
    with pytest.raises(UsageError, match=says):
        attempt()


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda desk: desk.board("s").post("x", kind=""), "1 to 100 characters"),
        (lambda desk: desk.board("s").view(model=ScriptedModel([])), "only inside a run"),
        (lambda desk: desk.experience().notes("parcel", limit=0), "limit .* at least 1"),
        (lambda desk: desk.experience().episodes(None), "with a string"),
    ],
)
async def test_a_mistake_with_the_board_or_the_memory_is_named(attempt, says):
    with pytest.raises(UsageError, match=says):
        await attempt(desk_of())


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        (call("post_to_board", text="start again", kind="reset"), "Choose another"),
        (call("keep_note", fact=" "), "some text"),
        (call("keep_note", fact="x" * 4001), "limit of 4,000"),
    ],
)
async def test_a_model_is_told_why_a_board_tool_refused(mistake, says):
    desk = desk_of(clerk(lambda r: next(iter(this_turn(r)[1]), mistake), tools=board_tools()))
    assert says in (await desk.run("refund my order")).output


async def test_a_post_that_loses_a_race_with_another_process_takes_the_next_position(tmp_path):
    rivals = []

    class Contested(SQLiteStore):
        async def commit(self, writes):
            if rivals:
                await rivals.pop().post("theirs")
            return await super().commit(writes)

    store, elsewhere = (Contested(tmp_path / "agents.db") for _ in range(2))
    async with Runtime(store=store) as here, Runtime(store=elsewhere) as there:
        await here.start(ours := desk_of())
        await there.start(theirs := desk_of())
        rivals.append(theirs.board("s"))
        assert (await ours.board("s").post("ours")).position == 1
        assert [entry.content for entry in await ours.board("s").read()] == ["theirs", "ours"]


@pytest.mark.parametrize("autonomy", ["auto_aggressive", "supervised"])
async def test_a_paused_task_whose_agent_is_gone_is_blocked_until_it_is_back(autonomy, tmp_path):
    async def handle(ctx):
        await ctx.ask("Go on?")
        return "refunded"

    url = f"sqlite:///{tmp_path}/agents.db?synchronous=normal"
    async with Runtime(store=url) as runtime:
        await runtime.start(desk := desk_of(billing(handle), shipping(), autonomy=autonomy))
        [item] = (await desk.run("refund my order")).pending
    async with Runtime(store=url) as runtime:
        await runtime.start(desk := desk_of(other := shipping(), threshold=0, autonomy=autonomy))
        await runtime.approve(item.id)
        error = (await runtime.resume(item.run_id)).error
        assert isinstance(error, ReplayDiverged) and "'billing', which is not here" in str(error)
        assert (await runtime.inspect(item.run_id)).status == "blocked"
        desk.add(billing(handle))
        result = await runtime.resume(item.run_id, approver=lambda item: True)
    assert (result.output, other.stats.runs) == ("refunded", 0)
