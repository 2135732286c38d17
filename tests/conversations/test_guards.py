"""An agent's guards decide what it reads and what others get from it."""

import dataclasses

import pytest

from agentkit import FunctionAgent, PolicyDenied, Runtime, Task, UsageError
from tests.conversations.helpers import SlowModel, shown, streamed, watched
from tests.doubles import approve_and_resume, two_runtimes
from tests.support import ASK, agent, bank

CARD = "4111"


def redact_task(task, ctx):
    return dataclasses.replace(task, prompt=task.prompt.replace(CARD, "****"))


async def redact(output, ctx):
    return output.replace(CARD, "****")


def echo(**options):
    return FunctionAgent(lambda prompt: prompt, name="echo", **options)


def teller(**options):
    @agent("teller", **options)
    async def tell(ctx):
        return (await ctx.call_model(SlowModel(f"card {CARD} it is", 0), ASK)).text

    return tell


@pytest.mark.parametrize("guard", [redact_task, lambda task, ctx: "card ****"])
async def test_the_agent_gets_the_guarded_task_and_the_run_keeps_the_original(guard):
    async with Runtime() as runtime:
        await runtime.start(worker := echo(input_guard=guard))
        result = await worker.run(f"card {CARD}")
        assert result.output == "card ****"
        assert (await runtime.inspect(result.run_id)).task.prompt == f"card {CARD}"


async def test_listeners_get_only_the_guarded_text():
    events = await streamed(teller(output_guard=redact))
    assert shown(events) == events[-1].result.output == "card **** it is"
    assert not any(CARD in event.to_json() for event in events)


async def test_a_guard_also_holds_back_the_text_of_a_remote_delegate():
    async with two_runtimes() as (near, far):
        await far.start(teller())

        @agent(output_guard=redact)
        async def boss(ctx):
            return await ctx.delegate(near.remote("teller"), "go")

        await near.submit(boss, "go", run_id="r", record_events=True)
        assert shown(await watched(near, "r")) == "card **** it is"


@pytest.mark.parametrize("which", ["input_guard", "output_guard"])
@pytest.mark.parametrize("error", [PolicyDenied("Not allowed."), KeyError(CARD), None])
async def test_a_guard_that_raises_or_returns_nothing_fails_the_run(which, error, caplog):
    def guard(value, ctx):
        if error is not None:
            raise error

    events = await streamed(teller(**{which: guard}))
    result = events[-1].result
    assert (type(result.error), result.output, shown(events)) == (PolicyDenied, None, "")
    assert repr(CARD) not in events[-1].to_json()
    assert ("KeyError" in caplog.text) == isinstance(error, KeyError)


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_failed_task_shows_no_unguarded_partial_output(is_wrapped):
    @agent(output_guard=redact)
    async def worker():
        error = UsageError("It broke.")
        error.partial_output = f"card {CARD}"
        if is_wrapped:
            raise RuntimeError("So did this.") from error
        raise error

    @agent("boss")
    async def boss(ctx):
        return (await ctx.delegate(worker, "go")).unwrap()

    for each in (worker, boss):
        ending = (await streamed(each))[-1]
        assert ending.result.output is None and f"card {CARD}" not in ending.to_json()


async def test_guards_are_not_called_again_after_a_pause_in_another_process(shared_store):
    calls, (pay, _) = [], bank(approval=True)

    def counted(task, ctx):
        calls.append("input")
        return f"call {len(calls)}"

    def check(output, ctx):
        calls.append("output")
        return f"{output}, checked"

    @agent()
    async def boss(ctx):
        first = await ctx.delegate(echo(input_guard=counted, output_guard=check), "go")
        await pay.call(ctx, cents=1)
        return first.output

    @agent("outer", input_guard=counted)
    async def outer(prompt, ctx):
        return [prompt, (await ctx.delegate(boss, prompt)).output]

    async with Runtime(store=shared_store) as first:
        await first.start(outer)
        paused = await outer.run("go")
    async with Runtime(store=shared_store) as second:
        await second.start(outer)
        result = await approve_and_resume(second, paused)
    assert (result.output, calls) == (["call 1", "call 2, checked"], ["input", "input", "output"])


async def test_a_guard_can_wait_for_a_person():
    async def ask_first(output, ctx):
        await ctx.confirm("May this be sent?")
        return output

    async with Runtime() as runtime:
        await runtime.start(worker := echo(output_guard=ask_first))
        paused = await worker.run("hello")
        assert paused.output is None
        assert (await approve_and_resume(runtime, paused)).output == "hello"


async def test_an_output_guard_gets_and_returns_the_requested_type():
    @dataclasses.dataclass
    class Total:
        cents: int

    worker = FunctionAgent(
        lambda: {"cents": 900}, name="w", output_guard=lambda out, ctx: Total(min(out.cents, 5))
    )
    assert (await worker.run(Task("go", output_type=Total))).output == Total(5)


def test_a_guard_must_be_a_function():
    with pytest.raises(UsageError, match="output_guard must be a function"):
        echo(output_guard="redact")


@pytest.mark.parametrize("guard", ["input_guard", "output_guard"])
def test_a_guard_with_the_wrong_parameters_is_refused_at_once(guard):
    with pytest.raises(UsageError, match=rf"{guard} is called with \(\w+, ctx\)"):
        echo(**{guard: lambda value: value})


@pytest.mark.parametrize("verdict", [True, False])
async def test_a_verdict_does_not_replace_the_output(verdict):
    result = await echo(output_guard=lambda output, ctx: verdict).run("hello")
    assert isinstance(result.error, PolicyDenied) and result.output is None
    assert "must return the value to use" in str(result.error)


async def test_the_guard_of_a_boolean_output_may_return_a_boolean():
    judge = FunctionAgent(lambda: True, name="judge", output_guard=lambda output, ctx: False)
    assert (await judge.run("go")).output is False
