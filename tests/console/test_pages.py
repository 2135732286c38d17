"""Signing in, the agents, the usage, and what holds for every page, in a real browser."""

import anyio
from fastapi import FastAPI
from playwright.async_api import expect

from agentkit import FunctionAgent, Price, Queue, Runtime, ToolCall, ToolError, tool
from agentkit.testing import ScriptedModel
from agentkit_http import Caller, create_app
from agentkit_loop import LoopAgent
from tests.console.agents import MARKUP, all_designs, button, refunder, submit
from tests.http.serving import CALLERS, listening
from tests.manual_runner import ROOT, reader_environment
from tests.support import ASK, metered


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def test_the_token_leaves_the_address_and_is_shared_with_new_tabs(console, page):
    client = await console()
    await expect(page.get_by_text("olga")).to_be_visible()
    assert page.url == f"{client.url}/console#/inbox"
    other = await page.context.new_page()
    await other.goto(f"{client.url}/console#/runs")
    await expect(other.get_by_text("There are no runs yet")).to_be_visible()
    await button(other, "Sign out").click()
    for each in (page, other):
        await expect(each.get_by_label("Access token")).to_be_visible()
        assert await each.evaluate("sessionStorage.length + localStorage.length") == 0


async def test_only_an_operator_gets_in_and_an_expired_token_loses_no_edit(console, page):
    callers = dict(CALLERS)

    async def sign_in(token):
        await page.get_by_label("Access token").fill(token)
        await page.keyboard.press("Enter")

    def authenticate(request):
        return callers.get(request.headers.get("authorization", "").removeprefix("Bearer "))

    client = await console(agent := refunder(), token="wrong", authenticate=authenticate)
    await submit(client, agent)
    await expect(page.get_by_role("alert")).to_contain_text("did not accept that token")
    await sign_in("sam")
    await expect(page.get_by_role("alert")).to_contain_text("for operators only")
    await sign_in("operator")
    await page.get_by_label("Cents").fill("300")
    callers["renewed"] = callers.pop("operator")
    await sign_in("renewed")
    await button(page, "Approve with changes").click()
    await expect(page.get_by_text("Approved with changes by olga")).to_be_visible()


async def test_it_works_under_any_path_with_the_cookies_of_the_application(page):
    def authenticate(request):
        return Caller(user_id="olga", operator=True) if "session" in request.cookies else None

    outer, echo = FastAPI(), FunctionAgent(lambda prompt: prompt.upper(), name="echo")
    async with Runtime() as runtime:
        outer.mount("/api/ai", create_app(runtime, agents=[echo], authenticate=authenticate))
        async with listening(outer) as url:
            await page.context.add_cookies([{"name": "session", "value": "1", "url": url}])
            await page.goto(f"{url}/api/ai/console/#/chat")
            await page.get_by_label("Message").fill("hello")
            await page.keyboard.press("Enter")
            await expect(page.locator(".reply")).to_contain_text("HELLO")
            await page.close()


async def test_each_design_has_its_view(console, page):
    client = await console(*(agents := all_designs()), token="root")
    for prompt in ("refund my order", "collect my parcel"):
        await submit(client, agents[0], prompt)
    await page.get_by_role("link", name="Agents").click()
    await page.get_by_role("link", name="Orchestrator").click()
    await expect(region(page, "Board")).to_contain_text("bike comes")
    await page.get_by_label("A request").fill("I forgot my password")
    await page.keyboard.press("Enter")
    await expect(region(page, "Try a route")).to_contain_text("It goes to accounts.")
    for agent, title, words in [
        ("refunds", "Beliefs", "limit50"),
        ("refunds", "Goals", "refundActive"),
        ("refunds", "Intentions", "by_card"),
        ("refunds", "Capabilities", "Refund an order"),
        ("couriers", "Workers", "vanReady"),
        ("couriers", "Bids", "van110Lost"),
        ("accounts", "Skills", "How to sign in again."),
    ]:
        await client.go(f"agents/{agent}")
        await expect(region(page, title)).to_contain_text(words)
    assert len(await client.runtime.runs(roots_only=True)) == 2  # trying a route runs nothing


async def test_usage_is_charted_with_the_queues_and_the_schedules(console, page):
    async def think(prompt, ctx):
        await ctx.call_model(metered(1000, name="big", price=Price(1000, 1000)), ASK)
        await anyio.sleep_forever()

    client = await console(agent := FunctionAgent(think))
    for _ in range(3):
        await client.runtime.submit(
            agent, "go", queue=Queue("orders", concurrency=1), tenant_id="acme"
        )
    await client.runtime.schedule("nightly", agent, "Reconcile", every=86_400, tenant_id="acme")
    await client.go("usage?range=30d")
    await expect(region(page, "By model")).to_contain_text("big11,000$1.00")
    await expect(region(page, "Queues").locator("td.number")).to_have_text(["1", "2"])
    await expect(region(page, "Schedules")).to_contain_text("Every day")
    chart = page.get_by_role("slider", name="Tokens over time")
    await chart.press("Home")
    await expect(region(page, "Tokens")).to_contain_text("Input 0")
    await expect(chart.locator("i")).to_have_count(2)


async def test_every_page_shows_markup_as_text_fits_a_phone_and_stays_on_its_host(console, page):
    long_markup = MARKUP + "W" * 300

    @tool(approval=lambda arguments, ctx: long_markup, description=long_markup)
    async def post(text: str) -> str:
        raise ToolError(text)

    call = ToolCall("1", "post", {"text": long_markup})
    model = ScriptedModel([call, long_markup, call], name=MARKUP)
    agent = LoopAgent("writer", model=model, tools=[post], description=long_markup)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    await page.set_viewport_size({"width": 360, "height": 700})
    client = await console(agent)
    options = {"user_id": MARKUP, "session_id": "chat"}
    done = await submit(client, agent, long_markup, approver=lambda item: True, **options)
    item = (await submit(client, agent, long_markup, **options)).pending[0]

    addresses = ["inbox", f"inbox/{item.id}", "runs", f"runs/{done.run_id}", f"runs/{item.run_id}"]
    for address in [*addresses, "chat/writer?session=chat", "agents", "agents/writer", "usage"]:
        await client.go(address)
        await page.reload()
        main = page.get_by_role("main")
        await expect(main).to_contain_text("<img src=x")
        await expect(page.get_by_label("Loading")).to_have_count(0)
        assert await main.locator("img, b, script").count() == 0
        assert await main.evaluate("main => main.scrollWidth") <= 360, address
    assert all(url.startswith(client.url) for url in requests)


async def test_the_theme_follows_the_system_until_one_is_chosen(console, page):
    await console()
    light, dark, main = "rgb(246, 247, 249)", "rgb(15, 18, 24)", page.get_by_role("main")
    await expect(main).to_have_css("background-color", light)
    await page.emulate_media(color_scheme="dark")
    await expect(main).to_have_css("background-color", dark)
    await button(page, "Theme: system").click()
    await page.reload()
    await expect(main).to_have_css("background-color", light)


async def test_an_outage_is_shown_and_the_page_recovers(console, page):
    client = await console(agent := refunder())
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    await page.context.set_offline(True)
    await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    await submit(client, agent)
    await page.context.set_offline(False)
    await expect(button(page, "Approve")).to_be_visible()
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_the_example_prints_a_link_to_a_console_with_runs(page, blocks):
    [command] = blocks
    command = f"exec {command.strip()} --embedder lexical"  # This embedder needs no download.
    options = {"cwd": ROOT, "env": reader_environment(), "stderr": None}
    async with await anyio.open_process(command, **options) as process:
        try:
            await page.goto((await process.stdout.receive()).split()[1].decode())
            await expect(button(page, "Approve")).to_be_visible()
            await page.get_by_role("link", name="Runs").click()
            for status in ("Completed", "Failed", "Waiting"):
                await expect(page.locator("tbody")).to_contain_text(status)
        finally:
            process.terminate()
