from copy import deepcopy
from dataclasses import replace

import anyio
import pytest

from agentkit import (
    BudgetExceeded,
    FunctionAgent,
    MemoryStore,
    Policy,
    PolicyDenied,
    Put,
    Runtime,
    RunTimeout,
    StoreError,
    UsageError,
    tool,
)
from agentkit_blackboard import AuditTrail, Contract, Metacognition, Sandbox
from tests.blackboard.desk import REFUND, billing, desk_of, shipping
from tests.support import ASK, bank, jumping_clock, metered

KEYS = {"desk": "the key of the desk", "billing": "the key of billing"}


async def pay_twice(ctx):
    for cents in (1, 2):
        await ctx.call_tool("pay", {"cents": cents})


def under(contract, *agents, **options):
    return desk_of(*agents, contracts={"billing": contract}, signing_keys=KEYS, **options)


async def test_a_forbidden_tool_never_runs_and_the_attempt_is_on_the_trail():
    pay, paid = bank()
    agents = billing(pay_twice, tools=[pay]), shipping(pay_twice, tools=[pay])
    desk = under(Contract(forbidden_tools=["pay"]), *agents)
    result = await desk.run("refund my order")
    assert isinstance(result.error, PolicyDenied) and paid == []
    [trail] = await desk.audit(result.run_id)
    assert trail.records[1]["body"]["status"] == "denied" and trail.verify(KEYS) == []
    free = await desk.run("track my parcel")
    assert free.ok and await desk.audit(free.run_id) == []


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://EVIL.test:8443/x", False),
        ("https://good.test@a.evil.test./", False),
        ("https://notevil.test/", True),
        ("https://evil.test.good.test/", True),
        ("https://evil.test@good.test/", True),
    ],
)
async def test_forbidden_domains_go_by_the_parsed_host(url, allowed):
    async def note(link: str) -> None: ...

    async def handle(ctx):
        await ctx.call_tool("note", {"link": url})

    desk = under(Contract(forbidden_domains=["evil.test"]), billing(handle, tools=[note]))
    assert (await desk.run("refund my order")).ok == allowed


async def test_max_tokens_holds_across_a_pause(store_url):
    model = metered(100)

    async def think(ctx):
        await ctx.call_model(model, ASK)
        await ctx.ask("Go on?")
        while True:
            await ctx.call_model(model, ASK)

    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := under(Contract(max_tokens=300), billing(think)))
        paused = await desk.run("refund my order")
        assert "no seal" in (await desk.audit(paused.run_id))[0].verify(KEYS)[0]
        await runtime.approve(paused.pending[0].id)
        assert isinstance((await runtime.resume(paused.run_id)).error, BudgetExceeded)
        [trail] = await desk.audit(paused.run_id)
    assert len(model.requests) == 3 and trail.verify(KEYS) == []


async def test_the_verifier_reports_a_provider_that_overshot_the_cap():
    async def think(ctx):
        await ctx.call_model(metered(500), ASK)

    desk = under(Contract(max_tokens=300), billing(think))
    [trail] = await desk.audit((await desk.run("refund my order")).run_id)
    assert trail.verify(KEYS) == ["It took 500 tokens of 300 allowed."]


async def test_below_the_minimum_trust_no_tool_runs():
    pay, paid = bank(untrusted=True)
    desk = under(Contract(min_trust="verified"), billing(pay_twice, tools=[pay]))
    assert isinstance((await desk.run("refund my order")).error, PolicyDenied) and paid == [1]


async def test_an_agent_does_not_sign_away_a_tool_that_it_needs():
    pay, _ = bank()
    needy = billing(pay_twice, tools=[pay], capabilities=[replace(REFUND, required_tools=["pay"])])
    desk = under(Contract(forbidden_tools=["pay"]), needy)
    assert "cannot sign" in str((await desk.run("refund my order")).error)
    desk.add(billing(name="other", capabilities=[replace(REFUND, cost=9)]))
    assert (await desk.run("refund my order")).agent == "other"


async def test_the_verifier_reports_a_forbidden_call_that_nothing_stopped(monkeypatch):
    pay, paid = bank()
    desk = under(Contract(forbidden_tools=["pay"]), billing(pay_twice, tools=[pay]))
    with monkeypatch.context() as patch:
        patch.setattr(Policy, "check_call", lambda *args, **options: None)
        result = await desk.run("refund my order")
    [trail] = await desk.audit(result.run_id)
    assert len(paid) == 2
    assert trail.verify(KEYS) == ["A call broke the contract. Policy forbids the tool 'pay'."] * 2


async def test_any_edit_removal_reordering_or_truncation_is_detected():
    desk = under(Contract(), billing(pay_twice, tools=[bank()[0]]))
    trails = [await desk.audit((await desk.run("refund my order")).run_id) for _ in "12"]
    records, others = (found[0].records for found in trails)
    assert len(records) == 4 and AuditTrail(records).verify(KEYS) == []

    forged = [[{}], [None]]
    for n in range(4):
        edited = deepcopy(records)
        edited[n]["body"]["note"] = "added"
        swapped = list(records)
        swapped[n - 1], swapped[n] = swapped[n], swapped[n - 1]
        spliced = [*records[:n], others[n], *records[n + 1 :]]
        forged += [edited, swapped, spliced, records[:n], records[:n] + records[n + 1 :]]
    assert all(AuditTrail(each).verify(KEYS) for each in forged)
    wrong = AuditTrail(records).verify(KEYS | {"billing": "not the key of billing"})
    assert wrong[0] == "The contract is not signed by 'billing'."


@jumping_clock
async def test_a_cancelled_turn_still_seals_its_trail():
    @tool
    async def hang() -> None:
        await anyio.sleep_forever()

    async def handle(ctx):
        await ctx.call_tool("hang")

    desk = under(Contract(), billing(handle, tools=[hang]))
    result = await desk.run("refund my order", timeout=5)
    [trail] = await desk.audit(result.run_id)
    assert isinstance(result.error, RunTimeout) and trail.verify(KEYS) == []
    assert trail.records[1]["body"]["status"] == "unknown"


def test_a_contract_for_a_misspelt_name_is_pointed_out(caplog):
    desk_of(billing(), contracts={"biling": Contract()}, signing_keys=KEYS)
    assert "contract for 'biling'" in caplog.text


def test_a_contract_needs_a_key_for_each_party():
    with pytest.raises(UsageError, match="signing_keys"):
        desk_of(billing(), contracts=Contract())
    with pytest.raises(UsageError, match="'shipping'"):
        desk_of(shipping(), contracts=Contract(), signing_keys=KEYS)
    with pytest.raises(UsageError, match="collection"):
        Contract(forbidden_tools="pay")


async def test_a_turn_that_the_orchestrator_itself_fails_in_still_seals_its_trail():
    class Faulty(Metacognition):
        def decide(self, metrics):
            raise ZeroDivisionError

    desk = under(Contract(), billing(), observer=Faulty())
    result = await desk.run("refund my order")
    [trail] = await desk.audit(result.run_id)
    assert isinstance(result.error, ZeroDivisionError) and trail.verify(KEYS) == []
    assert trail.records[-1]["body"]["outcome"] == "failed"


@jumping_clock
@pytest.mark.parametrize("hangs", [False, True])
async def test_a_store_that_cannot_take_the_seal_does_not_hide_the_cancellation(hangs, caplog):
    class Failing(MemoryStore):
        async def commit(self, writes):
            if any(isinstance(w, Put) and b'"seal"' in w.data for w in writes):
                await anyio.sleep(1000 * hangs)
                raise StoreError("The disk is full.")
            return await super().commit(writes)

    async def hang():
        await anyio.sleep_forever()

    async with Runtime(store=Failing()) as runtime:
        await runtime.start(desk := under(Contract(), billing(hang)))
        result = await desk.run("refund my order", timeout=5)
        [trail] = await desk.audit(result.run_id)
    assert isinstance(result.error, RunTimeout) and result.duration <= 15
    assert "no seal" in trail.verify(KEYS)[0] and "was not sealed" in caplog.text


async def test_a_missing_key_is_the_verifiers_mistake_and_not_a_fault_of_the_trail():
    desk = under(Contract(), billing())
    [trail] = await desk.audit((await desk.run("refund my order")).run_id)
    with pytest.raises(UsageError, match="no key for 'billing'"):
        trail.verify({"desk": KEYS["desk"]})


@pytest.mark.parametrize(("name", "arguments"), [("pay", {"cents": "all"}), ("pay_more", {})])
async def test_a_forbidden_call_that_was_refused_as_malformed_is_no_breach(name, arguments):
    pay, paid = bank()

    async def handle(ctx):
        await ctx.call_tool(name, arguments)

    desk = under(Contract(forbidden_tools=["pay*"]), billing(handle, tools=[pay]))
    result = await desk.run("refund my order")
    [trail] = await desk.audit(result.run_id)
    assert (result.ok, paid, trail.verify(KEYS)) == (False, [], [])


@pytest.mark.parametrize("pattern", ["*", "evil.*", "*evil.test", "a.*.test", ""])
def test_a_domain_pattern_that_would_match_nothing_is_refused(pattern):
    with pytest.raises(UsageError, match="forbidden_domains takes domain names"):
        Contract(forbidden_domains=[pattern])
    with pytest.raises(UsageError, match="allowed_domains takes domain names"):
        Sandbox(allowed_domains=[pattern])
    assert Contract(forbidden_domains=["*.evil.test"]).forbidden_domains == ("evil.test",)


@pytest.mark.parametrize("way", ["delegate", "tool", "tool of the delegate"])
async def test_a_contract_binds_its_agent_when_another_delegates_to_it(way):
    pay, paid = bank()
    payer = bound = billing(pay_twice, tools=[pay])
    if way == "tool of the delegate":
        helper = FunctionAgent(pay_twice, name="helper", tools=[pay]).as_tool()

        async def ask_helper(ctx):
            await ctx.call_tool(helper, {"prompt": "pay"})

        bound = billing(ask_helper)

    async def track(ctx):
        if way == "tool":
            return await ctx.call_tool(payer.as_tool(), {"prompt": "pay"})
        return await ctx.delegate(bound, "pay")

    desk = under(Contract(forbidden_tools=["pay"]), bound, shipping(track))
    result = await desk.run("track my parcel")
    assert isinstance(result.error, PolicyDenied) and paid == []
    [trail] = await desk.audit(result.run_id)
    assert trail.records[0]["body"]["parties"] == ["desk", "billing"] and len(trail.records) == 3
    assert trail.verify(KEYS) == []


async def test_max_tokens_binds_a_delegate_across_a_pause(store_url):
    model = metered(100)

    async def think(ctx):
        await ctx.call_model(model, ASK)

    async def track(ctx):
        while (result := await ctx.delegate(thinker, "think")).ok:
            if ctx.steps == 1:
                await ctx.ask("Go on?")
        return result

    thinker = billing(think)
    async with Runtime(store=store_url) as runtime:
        await runtime.start(desk := under(Contract(max_tokens=300), thinker, shipping(track)))
        paused = await desk.run("track my parcel")
        await runtime.approve(paused.pending[0].id)
        assert isinstance((await runtime.resume(paused.run_id)).error, BudgetExceeded)
        [trail] = await desk.audit(paused.run_id)
    assert len(model.requests) == 3 and trail.records[-1]["body"]["tokens"] == 300


async def test_an_answer_below_the_minimum_trust_is_a_breach():
    fetch, _ = bank(untrusted=True)

    async def repeat(ctx):
        return await ctx.call_tool(fetch, {"cents": 1})

    desk = under(Contract(min_trust="verified"), billing(repeat))
    result = await desk.run("refund my order")
    [trail] = await desk.audit(result.run_id)
    assert isinstance(result.error, PolicyDenied) and result.output is None
    assert trail.verify(KEYS) == ["The answer is untrusted, but the contract requires verified."]
