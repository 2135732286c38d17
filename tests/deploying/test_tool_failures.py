"""A tool's `retry`, `reconcile` and `once`."""

import threading
from contextlib import suppress

import anyio
import pytest

from agentkit import (
    Context,
    FunctionAgent,
    MemoryBus,
    MemoryStore,
    NotExecuted,
    OutcomeUnknown,
    PolicyDenied,
    Retry,
    Runtime,
    ToolCall,
    ToolCrashed,
    ToolError,
    UsageError,
    tool,
)
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_loop import LoopAgent
from tests.deploying.shop import deployed

HANG = object()


class Bank:
    """`pay` first meets each of `faults`: an error, or `HANG`. `keys` has one for each attempt."""

    def __init__(self, *faults, **options):
        self.faults, self.keys, self.hanging = [*faults], [], anyio.Event()

        @tool(**options)
        async def pay(ctx: Context, invoice: str = "A", cents: int = 5) -> str:
            self.keys.append(ctx.idempotency_key)
            attempt = await ctx.step("attempt", lambda: len(self.keys))
            await anyio.sleep(0)
            if (fault := self.faults.pop(0) if self.faults else None) is HANG:
                self.hanging.set()
                await anyio.sleep_forever()
            if fault is not None:
                raise fault
            return f"receipt {attempt}"

        self.pay = pay
        self.agent = FunctionAgent(lambda ctx: ctx.call_tool(pay), name="payer")

    async def crash(self, store):
        async with deployed(store, self.agent) as runtime:
            await runtime.submit(self.agent, "pay", run_id="r")
            await self.hanging.wait()


# Retry


async def test_attempts_share_an_approval_and_a_key_and_back_off_durably(store, clock, spans):
    retry = Retry(attempts=4, delay=60, backoff=2, on=ConnectionError)
    bank, asked = Bank(ConnectionError("a"), ConnectionError("b"), approval=True, retry=retry), []
    bank.agent.approver = lambda item: not asked.append(item)
    async with deployed(store, bank.agent):
        assert (await bank.agent.run("pay", run_id="r")).status == "paused"
    for seconds, attempts in ((50, 1), (10, 2), (110, 2), (10, 3)):
        async with deployed(store, bank.agent, tracer_provider=spans.provider) as runtime:
            await clock.advance(seconds)
            assert len(bank.keys) == attempts
            result = (await runtime.inspect("r")).result
    assert (result.unwrap(), len(asked), len({*bank.keys})) == ("receipt 3", 1, 1)
    assert [error[-1] for error in result.calls[0].retries] == ["a", "b"]
    retries = [span for span in spans() if span.name == "retry pay"]
    assert [span.attributes["agentkit.attempt"] for span in retries] == [2, 3]


@pytest.mark.parametrize(
    ("faults", "options", "attempts", "error"),
    [
        ([ConnectionError()] * 5, {}, 3, ToolCrashed),
        ([ValueError()], {}, 1, ToolCrashed),
        ([OutcomeUnknown()], {"retry": Retry(delay=0, on=Exception)}, 1, OutcomeUnknown),
        ([HANG], {"retry": Retry(delay=0, on=Exception), "timeout": 0.05}, 1, OutcomeUnknown),
        (
            [HANG, ValueError()],
            {"retry": Retry(delay=0), "timeout": 0.2, "idempotent": True},
            3,
            None,
        ),
    ],
)
async def test_only_errors_that_are_safe_are_retried(faults, options, attempts, error):
    bank = Bank(*faults, **{"retry": Retry(delay=0.001, on=ConnectionError)} | options)
    result = await bank.agent.run("pay")
    assert (len(bank.keys), result.error and type(result.error)) == (attempts, error)


async def test_a_crash_during_a_retry_is_in_doubt_and_a_run_retry_gets_all_attempts_again(store):
    down = ConnectionError()
    bank = Bank(down, HANG, down, down, retry=Retry(attempts=2, delay=0, on=ConnectionError))
    await bank.crash(store)
    async with deployed(store, bank.agent) as runtime:
        [item] = (await runtime.resume("r")).pending
        await runtime.approve(item.id)
        assert isinstance((await runtime.resume("r")).error, ToolCrashed)
        assert (await runtime.retry("r")).ok
    assert (len(bank.keys), len({*bank.keys})) == (5, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Bank(retry=Retry()), "not idempotent, so another attempt"),
        (lambda: Bank(retry=3), "takes a Retry"),
        (lambda: Retry(attempts=0), "attempts"),
        (lambda: Retry(delay=-1), "delay"),
        (lambda: Retry(backoff=0.5), "backoff"),
        (lambda: Retry(on="ConnectionError"), "exception class"),
        (lambda: Bank(once=["invoce"]), "Did you mean 'invoice'"),
        (lambda: Bank(once="invoice"), "list of names"),
        (lambda: Bank(undo=lambda arguments: None), r"\(arguments, output, ctx\)"),
        (lambda: Bank(reconcile="find"), r"\(arguments, ctx\)"),
    ],
)
async def test_bad_options_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


# Reconcile


def finder(*answers):
    def find(arguments, ctx):
        find.keys.append(ctx.idempotency_key)
        if isinstance(answer := answers[min(len(find.keys), len(answers)) - 1], Exception):
            raise answer
        return answer

    find.keys = []
    return find


async def test_what_reconcile_returns_is_the_output_of_a_crashed_call(store, spans):
    bank = Bank(HANG, reconcile=(find := finder("found")))
    await bank.crash(store)
    async with deployed(store, bank.agent, tracer_provider=spans.provider) as runtime:
        result = await runtime.resume("r")
    assert (result.output, result.calls[0].reconciled) == ("found", "executed")
    assert find.keys == bank.keys
    assert "reconcile pay" in [span.name for span in spans()]


@pytest.mark.parametrize(("later", "attempts"), [(NotExecuted(), 2), ("found late", 1)])
async def test_not_executed_counts_only_once_the_attempt_must_have_ended(
    later, attempts, store, clock
):
    bank = Bank(HANG, reconcile=finder(NotExecuted(), later))
    await bank.crash(store)
    async with deployed(store, bank.agent) as runtime:
        assert [wait.kind for wait in (await runtime.resume("r")).waiting_for] == ["timer"]
        await clock.advance(60)
        assert (await runtime.wait("r")).ok
    assert len(bank.keys) == attempts


async def test_if_reconcile_fails_a_person_is_asked(store):
    bank = Bank(HANG, reconcile=finder(ConnectionError()))
    await bank.crash(store)
    async with deployed(store, bank.agent) as runtime:
        [item] = (await runtime.resume("r")).pending
        await runtime.resolve(item.id, "by hand")
        result = await runtime.resume("r")
    assert (result.output, result.calls[0].reconciled) == ("by hand", "failed")


@pytest.mark.parametrize(
    ("faults", "answer", "outcome"),
    [
        ([HANG], "found", "found"),
        ([OutcomeUnknown()], NotExecuted(), "receipt 2"),
        ([OutcomeUnknown()] * 3, NotExecuted(), ToolError),
        ([HANG], ValueError(), OutcomeUnknown),
    ],
)
async def test_a_timeout_or_an_unknown_outcome_is_reconciled_at_once(faults, answer, outcome):
    result = await Bank(*faults, reconcile=finder(answer), timeout=0.3).agent.run("pay")
    assert (result.output or type(result.error)) == outcome


async def test_a_thread_that_timed_out_may_still_take_effect(clock):
    release, find = threading.Event(), finder(NotExecuted(), "found late")

    @tool(reconcile=find, timeout=0.2)
    def pay() -> None:
        release.wait(30)

    async with Runtime() as runtime:
        await runtime.start(agent := FunctionAgent(lambda ctx: ctx.call_tool(pay), name="payer"))
        paused = await agent.run("pay", run_id="r")
        release.set()
        await clock.advance(60)
        assert (paused.status, (await runtime.wait("r")).output) == ("paused", "found late")


# Once


async def test_a_fallback_plan_does_not_pay_again_or_ask_again(runtime):
    bank, ops, asked = Bank(once=["invoice"], approval=True), BDIAgent("ops"), []

    @ops.plan("settle")
    async def first(it):
        await it.ctx.call_tool(bank.pay, {"invoice": "A"})
        raise ToolError("The ledger is closed.")

    ops.plan("settle", name="second")(lambda it: it.ctx.call_tool(bank.pay, {"cents": "5"}))
    await runtime.start(ops)
    result = await ops.run("settle", approver=lambda item: not asked.append(item))
    assert (result.output, len(bank.keys), len(asked)) == ("receipt 1", 1, 1)
    assert (await ops.run("settle", approver=bool)).output == "receipt 2"


async def test_a_model_that_repeats_itself_gets_the_first_output_or_a_refusal():
    bank = Bank(once=["invoice"])
    calls = ['{"invoice": "A"}'] * 2 + ['{"invoice": "A", "cents": 9}', '{"invoice": "B"}']
    replies = [*(ToolCall(str(n), "pay", each) for n, each in enumerate(calls)), "done"]
    chat = LoopAgent("chat", model=FunctionModel(lambda _: replies.pop(0)), tools=[bank.pay])
    result = await chat.run("pay")
    assert [call.output for call in result.calls] == ["receipt 1", "receipt 1", None, "receipt 2"]
    assert "runs once for each invoice" in result.calls[2].error


async def test_workers_in_several_processes_pay_once_together(store_url, store):
    store, bank, bus = (
        store if store_url == "memory://" else store_url,
        Bank(once=True),
        MemoryBus(),
    )

    async def boss(ctx):
        async def ask(branch):
            return (await branch.delegate(ctx.runtime.remote("payer"), "pay")).unwrap()

        return await ctx.gather(ask, ask, ask, lambda branch: branch.call_tool(bank.pay))

    async with (
        deployed(store, bank.agent, bus=bus),
        deployed(store, bank.agent.clone(), bus=bus),
        deployed(store, agent := FunctionAgent(boss), bus=bus) as runtime,
    ):
        assert (await agent.run("pay")).unwrap() == ["receipt 1"] * 4
        await runtime.prune(older_than=-1)
        assert not await runtime.store.list("once/")


def twice(bank):
    async def payer(ctx):
        with pytest.raises(ToolError):
            await ctx.call_tool(bank.pay)
        return await ctx.call_tool(bank.pay)

    return FunctionAgent(payer)


@pytest.mark.parametrize("fault", [ToolError("Declined."), ConnectionError()])
async def test_it_may_run_again_after_an_error_that_shows_it_had_no_effect(fault):
    bank = Bank(fault, once=True, retry=Retry(attempts=1, on=ConnectionError))
    assert (await twice(bank).run("pay")).output == "receipt 2"


@pytest.mark.parametrize("fault", [ValueError(), OutcomeUnknown()])
async def test_after_any_other_error_the_earlier_call_is_in_doubt(fault, runtime):
    bank = Bank(fault, once=True)
    await runtime.start(agent := twice(bank))
    [item] = (await agent.run("pay", run_id="r")).pending
    await runtime.approve(item.id)
    assert (item.kind, (await runtime.resume("r")).output) == ("in_doubt", "receipt 2")
    assert len({*bank.keys}) == 1


async def test_the_earlier_call_is_reconciled_by_its_own_key():
    bank = Bank(ValueError(), once=True, reconcile=(find := finder("found")))
    assert ((await twice(bank).run("pay")).output, find.keys) == ("found", bank.keys)


async def test_it_holds_across_retries(runtime):
    bank, arguments = Bank(ValueError(), once=["invoice"]), [{}, {"cents": 1}]

    async def payer(ctx):
        return [await ctx.call_tool(bank.pay, each) for each in arguments]

    await runtime.start(agent := FunctionAgent(payer))
    await agent.run("pay", run_id="r")
    [item] = (await runtime.retry("r")).pending
    await runtime.resolve(item.id, "found")
    refused = await runtime.retry("r")
    assert isinstance(refused.error, PolicyDenied)
    arguments[1] = {"cents": 5}
    assert (await runtime.retry(refused.run_id)).unwrap() == ["found", "found"]
    assert len(bank.keys) == 1


async def test_repeated_calls_with_once_read_the_journal_only_once():
    class CountingStore(MemoryStore):
        items_read = 0

        async def read(self, key, **options):
            self.items_read += len(items := await super().read(key, **options))
            return items

    async def pay_twice(ctx):
        for invoice in [*"ABCDEFGH"] * 2:
            await ctx.call_tool(pay, {"invoice": invoice})

    @tool(once=True)
    async def pay(invoice: str) -> None:
        paid.append(invoice)

    store, paid = CountingStore(), []
    async with Runtime(store=store) as runtime:
        await runtime.start(payer := FunctionAgent(pay_twice))
        (await payer.run("go", run_id="r")).unwrap()
        assert paid == [*"ABCDEFGH"]
        assert store.items_read <= len(await store.read("run/r"))


@pytest.mark.parametrize(("is_inside", "attempts"), [(True, 1), (False, 2)])
async def test_only_a_doubt_inside_a_tool_keeps_it_from_being_tried_again(is_inside, attempts):
    began, is_in_doubt, tries = anyio.Event(), anyio.Event(), []

    @tool
    async def wire() -> None:
        raise OutcomeUnknown("The bank hung up.")

    async def call_wire(ctx):
        await began.wait()
        with suppress(OutcomeUnknown):
            await ctx.call_tool(wire, {})
        is_in_doubt.set()

    @tool(retry=Retry(attempts=2, delay=0, on=ConnectionError))
    async def notify(ctx: Context) -> None:
        tries.append(ctx.idempotency_key)
        began.set()
        await (call_wire(ctx) if is_inside else is_in_doubt.wait())
        raise ConnectionError

    async def work(ctx):
        await ctx.gather(lambda ctx: ctx.call_tool(notify, {}), *([] if is_inside else [call_wire]))

    assert not (await FunctionAgent(work).run("go")).ok
    assert len(tries) == attempts
