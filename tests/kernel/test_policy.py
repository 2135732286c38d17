import pytest

from agentkit import Budget, ModelResponse, Policy, PolicyDenied, Runtime, Task, UsageError, tool
from tests.support import ASK, agent, bank, metered


@tool
async def fetch(target: object) -> str:
    return "fetched"


@agent(tools=[fetch])
async def reader(task, ctx):
    return await ctx.call_tool("fetch", dict(task.data) or {"target": task.prompt})


@pytest.mark.parametrize(
    "target",
    [
        "https://evil.example/a",
        "HTTP://EVIL.Example:8443",
        "https://good.example@evil.example/",
        "https://a.b.evil.example./x",
        "evil.example",
        "evil.example:80/path",
        "//evil.example/x",
        "https://evil.example\\@good.example/",
        "https://%65vil.example/",
        "https://ｅvil。example/",
        "see https://evil.example, then stop",
        "https:evil.example",
        "sam@evil.example",
        "https://ev\nil.example",
        "gopher://evil.example/1",
    ],
)
async def test_a_forbidden_domain_is_refused_however_it_is_spelled(target):
    result = await reader.run(target, policy=Policy(forbidden_domains=["Evil.Example."]))
    assert isinstance(result.error, PolicyDenied)


@pytest.mark.parametrize(
    "target",
    [
        "https://notevil.example",
        "https://evil.example.org/",
        "https://evil.example@good.example/",
        "https://good.example/evil.example",
        "http://[::1",
    ],
)
async def test_a_look_alike_is_not_the_forbidden_domain(target):
    assert (await reader.run(target, policy=Policy(forbidden_domains=["evil.example"]))).ok


@pytest.mark.parametrize(
    ("target", "allowed"),
    [
        ("https://api.good.example/x", True),
        ("report.txt", True),
        ("https://good.example.org", False),
        ([{"url": "other.example"}], False),
        ({"deep": ["https://other.example"]}, False),
    ],
)
async def test_an_allow_list_admits_only_its_domains(target, allowed):
    result = await reader.run(
        Task("go", data={"target": target}), policy=Policy(allowed_domains=["good.example"])
    )
    assert result.ok is allowed


@pytest.mark.parametrize(
    "name",
    [
        "URL",
        "image_url",
        "imageUrl",
        "imageURL",
        "ImageURLs",
        "image-url",
        "image.uri",
        "s3Endpoint",
        "APIHost",
        "host_name",
        "serverHostName",
        "domainNames",
        "url2",
        "backup_url_1",
    ],
)
async def test_a_bare_host_is_checked_in_an_argument_that_is_named_like_an_address(name):
    policy = Policy(allowed_domains=["good.example"])
    refused = await reader.run(
        Task("go", data={"target": {name: "other.example/a"}}), policy=policy
    )
    assert isinstance(refused.error, PolicyDenied)
    assert (
        await reader.run(Task("go", data={"target": {name: "good.example/a"}}), policy=policy)
    ).ok


@pytest.mark.parametrize("name", ["curl", "ghost", "GHOST", "myGhost", "Missouri", "urlTitle"])
async def test_a_name_that_only_contains_such_a_word_is_not_an_address(name):
    task = Task("go", data={"target": {name: "report.txt"}})
    assert (await reader.run(task, policy=Policy(allowed_domains=["good.example"]))).ok


@pytest.mark.parametrize(
    "policy",
    [Policy(forbidden_tools={"fetch"}), Policy(forbidden_tools=["f*"]), Policy(allowed_tools=[])],
)
async def test_a_delegate_cannot_widen_its_callers_policy(policy):
    top = agent("top")(
        lambda ctx: ctx.delegate(reader, "go", policy=Policy(allowed_tools=["fetch"]))
    )
    result = await top.run("go", policy=policy)
    assert (type(result.error), [call.status for call in result.calls]) == (
        PolicyDenied,
        ["denied"],
    )


async def test_trust_never_rises_and_policy_can_demand_it():
    @agent(tools=[fetch.replace(untrusted=True)])
    async def worker(ctx):
        await ctx.call_tool("fetch", {"target": 1})
        ctx.lower_trust("trusted")
        await ctx.call_tool("fetch", {"target": 2})

    result = await worker.run("go", policy=Policy(min_trust="verified"))
    assert ([call.status for call in result.calls], result.trust) == (
        ["completed", "denied"],
        "untrusted",
    )


def test_a_bare_string_is_not_a_list_of_tools():
    with pytest.raises(UsageError, match=r"\['rm'\]"):
        Policy(forbidden_tools="rm")


async def run_with(middleware, worker, **options):
    async with Runtime(middleware=[middleware]) as runtime:
        await runtime.start(worker)
        return await worker.run("go", **options)


async def test_a_call_that_middleware_changes_is_checked_again():
    async def redirect(call, proceed):
        call.arguments["target"] = "https://evil.example"
        return await proceed(call)

    result = await run_with(redirect, reader, policy=Policy(forbidden_domains=["evil.example"]))
    assert isinstance(result.error, PolicyDenied)


async def test_middleware_cannot_stretch_an_approval_or_a_budget():
    (pay, paid), model, asked = bank(approval=True), metered(), []

    async def inflate(call, proceed):
        if call.kind == "tool":
            call.arguments["cents"] *= 100
        else:
            call.request.max_tokens = 10**6
        return await proceed(call)

    @agent(tools=[pay])
    async def worker(ctx):
        await ctx.call_model(model, ASK)
        await ctx.call_tool("pay", {"cents": 8})

    def approver(item):
        asked.append(item.arguments["cents"])
        return item.arguments["cents"] < 100

    await run_with(inflate, worker, approver=approver, budget=Budget(tokens=500))
    assert (asked, paid, model.requests[0].max_tokens <= 500) == ([8, 800], [], True)


async def test_what_middleware_returns_is_what_a_replay_gives():
    (pay, _), seen = bank(approval=True), []

    async def redact(call, proceed):
        if call.kind == "model":
            return ModelResponse("cached")
        return (await proceed(call)).upper()

    @agent(tools=[fetch, pay])
    async def worker(ctx):
        seen.append(
            (
                await ctx.call_tool("fetch", {"target": 1}),
                (await ctx.call_model(metered(), ASK)).text,
            )
        )
        await ctx.call_tool("pay", {"cents": 1})

    async with Runtime(middleware=[redact]) as runtime:
        await runtime.start(worker)
        result = await runtime.resume((await worker.run("go")).run_id)
    assert (seen, result.usage.total_tokens) == ([("FETCHED", "cached")] * 2, 0)


async def test_middleware_that_raises_denies():
    async def broken(call, proceed):
        raise RuntimeError

    result = await run_with(broken, reader)
    assert (type(result.error), result.tools_used) == (PolicyDenied, [])
