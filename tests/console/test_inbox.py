"""Answering pending items, in a real browser."""

import anyio
import pytest
from playwright.async_api import expect

from agentkit import FunctionAgent, Runtime, ToolError, tool
from tests.console.agents import Address, button, calling, refunder, submit


def note_answers(page):
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.url))
    return sent


async def test_an_item_appears_live_and_is_approved_with_edits(console, page):
    account = 2**63 - 1  # a JavaScript number would round it
    client = await console(agent := refunder(account=account, items=["kettle", "lid"]))
    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    paused = await submit(client, agent, "My kettle broke", user_id="sam")

    question = page.get_by_role("article")
    for words in ("Give money back.", "It is a large refund.", "sam (acme)", "My kettle broke"):
        await expect(question).to_contain_text(words)
    assert page.url.endswith(f"#/inbox/{paused.pending[0].id}")
    await expect(page.get_by_label("Account")).to_have_value(str(account))
    await page.get_by_label("Cents").fill("300")
    await page.get_by_label("Form").select_option(label="credit")
    await page.get_by_label("Urgent").select_option(label="Yes")
    await page.get_by_label("Note").fill("two\nlines")
    await button(page, "Remove Items 1").click()
    await button(page, "Fill in").click()
    await page.get_by_label("City").fill("Oslo")
    await page.get_by_label("Extra").fill('{"fee": 2}')
    await button(page, "Approve with changes").click()

    await expect(question).to_contain_text("Approved with changes by olga")
    assert (await client.runtime.wait(paused.run_id)).output == "refunded 300"
    edited = {"cents": 300, "account": account, "form": "credit", "urgent": True}
    edited |= {"note": "two\nlines", "items": ["lid"], "address": Address(city="Oslo")}
    assert agent.calls == [edited | {"extra": {"fee": 2}}]
    await client.go(f"runs/{paused.run_id}")
    await expect(page.get_by_role("region", name="Answers")).to_contain_text("by olga")


async def test_an_edit_that_does_not_fit_is_shown_beside_its_field_and_not_sent(console, page):
    client = await console(agent := refunder(address={"city": "Oslo"}, extra={"fee": 2}))
    await submit(client, agent)
    sent = note_answers(page)
    for label, text, advice in [
        ("Cents", "many", "Enter a number, such as 1250."),
        ("Cents", "1.5", "Enter a whole number."),
        ("Cents", "0", "Enter more than 0."),
        ("Cents", "", "Fill this in."),
        ("City", "", "Fill this in."),
        ("Floor", "2.5", "Enter a whole number."),
        ("Extra", "{", "This is not valid JSON."),
        ("Extra", '{"fee": "high"}', "fee: "),
    ]:
        field = page.get_by_label(label)
        await field.fill(text)
        await button(page, "Approve with changes").click()
        await expect(field).to_be_focused()
        await expect(page.locator(".field", has=field)).to_contain_text(advice)
        await expect(page.get_by_role("alert")).to_have_count(1)
        await button(page, "Discard changes").click()
    assert sent == []
    await button(page, "Approve").click()
    await expect(page.get_by_text("Approved by olga")).to_be_visible()
    assert len(sent) == 1


async def test_a_failed_request_keeps_what_was_typed(console, page):
    client = await console(agent := refunder())
    paused = await submit(client, agent)
    await page.get_by_label("Cents").fill("300")
    await button(page, "Reject").click()
    await page.get_by_label("Reason").fill("Too late")
    await page.route("**/reject", lambda route: route.abort(), times=1)
    await button(page, "Confirm: reject").click()

    await expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    await expect(page.get_by_label("Cents")).to_have_value("300")
    await button(page, "Confirm: reject").click()
    await expect(page.get_by_text("Rejected by olga")).to_be_visible()
    assert "Too late" in str((await client.runtime.wait(paused.run_id)).error)


async def test_items_are_answered_oldest_first_with_the_keyboard_alone(console, page):
    @tool(external=True)
    async def pick_colour() -> str: ...

    async def ask(prompt, ctx):
        return bool(await ctx.ask("Is it urgent?"))

    async def tab_to(locator):
        await expect(locator).to_be_visible()
        for _ in range(30):
            if await locator.evaluate("element => element === document.activeElement"):
                return
            await page.keyboard.press("Tab")
        raise AssertionError(f"The keyboard does not reach {locator}.")

    client = await console(asker := FunctionAgent(ask), picker := calling(pick_colour, {}))
    first, second = await submit(client, asker), await submit(client, picker)
    await tab_to(button(page, "Yes"))
    await page.keyboard.press("Enter")
    await tab_to(page.get_by_role("link", name="Next item"))
    await page.keyboard.press("Enter")
    await tab_to(page.get_by_label("Result", exact=True))
    await page.keyboard.type("red")
    await tab_to(button(page, "Send result"))
    await page.keyboard.press("Enter")

    await expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    assert [(await client.runtime.wait(run.run_id)).output for run in (first, second)] == [
        True,
        "red",
    ]


@pytest.mark.parametrize(
    ("choice", "charges", "output"),
    [("It happened", 1, "receipt 7"), ("It did not happen", 2, "charged")],
)
async def test_a_call_in_doubt_is_explained(console, page, tmp_path, choice, charges, output):
    url, made, began = f"sqlite:///{tmp_path}/runs.db", [], anyio.Event()

    @tool
    async def charge_card() -> str:
        made.append(1)
        if len(made) == 1:
            began.set()
            await anyio.sleep_forever()
        return "charged"

    with anyio.CancelScope() as crash:
        async with Runtime(store=url) as first:
            await first.submit(calling(charge_card, {}), "go", run_id="order", tenant_id="acme")
            await began.wait()
            crash.cancel()
            await anyio.sleep_forever()
    client = await console(calling(charge_card, {}), runtime=Runtime(store=url))
    await client.runtime.resume("order")

    question = page.get_by_role("article", name="Did “Charge card” happen?")
    await expect(question).to_contain_text("Doing it again could do it twice.")
    await expect(question).to_contain_text("began and left no outcome")
    await question.get_by_role("radio", name=choice).check()
    if charges == 1:
        await page.get_by_label("Its result").fill("receipt 7")
    await button(page, "Confirm").click()
    await expect(question).to_contain_text("by olga")
    assert ((await client.runtime.wait("order")).output, len(made)) == (output, charges)


async def test_the_choices_for_a_failed_undo_say_what_they_do_there(console, page):
    tries = []

    async def release(arguments, output, ctx):
        tries.append(1)
        if len(tries) == 1:
            raise ToolError("The warehouse is down.")

    @tool(undo=release)
    async def reserve() -> str:
        return "reserved"

    async def order(prompt, ctx):
        await ctx.call_tool("reserve", {})
        raise ToolError("The card was declined.")

    client = await console(agent := FunctionAgent(order, tools=[reserve], undo_on_failure=True))
    await submit(client, agent, run_id="order")
    await client.go("runs/order")
    await expect(page.get_by_text("is reversing what it did")).to_be_visible()
    question = page.get_by_role("article", name="Was “Reserve” reversed?")
    await expect(question).to_contain_text("Approve to try the undo again")
    await question.get_by_role("radio", name="Try again").check()
    await button(page, "Confirm").click()
    await expect(page.get_by_text("This run failed.")).to_be_visible()
    assert len(tries) == 2


async def test_the_application_decides_who_may_answer(console, page):
    client = await console(agent := refunder(), may_answer=lambda caller, item: False)
    await submit(client, agent)
    await expect(page.get_by_text("You may not answer this.")).to_be_visible()
    await expect(button(page, "Approve")).to_have_count(0)
