import pytest

from agentkit import Context, ModelError, Rejected, Runtime, UsageError
from agentkit.testing import FakeEmbedder, ScriptedModel, open_context, override, refuse_real_models
from tests.support import ASK, agent, bank


async def test_an_override_reaches_nested_and_remote_agents_and_keeps_the_guards():
    (pay, paid), faked, asked = bank(approval=True, untrusted=True), [], []

    @agent("leaf", tools=[pay])
    async def leaf(ctx):
        await ctx.call_tool("pay", {"cents": 3})
        return (await ctx.call_model("nowhere:model", ASK)).text

    top = agent("top", approver=lambda item: not asked.append(item.tool))(
        lambda ctx: ctx.delegate(ctx.runtime.remote("leaf"), "go")
    )
    async with Runtime() as runtime:
        await runtime.start(top, leaf)
        with override(
            model=ScriptedModel(["fake"]), tools={"pay": lambda cents: faked.append(cents)}
        ):
            result = await top.run("go")
        assert (result.output, result.trust, faked, paid, asked) == (
            "fake",
            "untrusted",
            [3],
            [],
            ["pay"],
        )
        assert "nowhere" in str((await top.run("go")).error)
    assert paid == [3]


async def test_real_models_can_be_refused():
    class Real:
        async def complete(self, request):
            raise ModelError("reached")

    worker = agent()(lambda ctx: ctx.call_model(Real(), ASK))
    with refuse_real_models():
        assert isinstance((await worker.run("go")).error, UsageError)
        with override(model=ScriptedModel(["fake"])):
            assert (await worker.run("go")).ok
    assert str((await worker.run("go")).error) == "reached"


async def test_a_test_context_is_a_real_one():
    async def whoami(ctx: Context) -> list[str]:
        return [ctx.user_id, ctx.deps]

    async with open_context(tools=[whoami, bank(approval=True)[0]], user_id="u", deps="db") as ctx:
        assert await whoami(ctx) == await ctx.call_tool("whoami") == ["u", "db"]
        with pytest.raises(Rejected):
            await ctx.call_tool("pay", {"cents": 1})
        assert [call.status for call in ctx.calls] == ["completed", "denied"]


async def test_the_fake_embedder_puts_shared_words_near():
    query, near, far = await FakeEmbedder().embed(
        ["my refund", "Refund, please", "ferns like shade"]
    )
    cosines = [sum(a * b for a, b in zip(query, other, strict=True)) for other in (near, far)]
    assert cosines == pytest.approx([0.5, 0])


async def test_a_script_that_runs_out_says_so():
    with pytest.raises(ModelError, match="request 1"):
        await ScriptedModel([]).complete(ASK)
