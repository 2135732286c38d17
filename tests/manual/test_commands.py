"""The manual's commands and files that need a server, a program or some stored runs."""

import runpy
import shlex
import sys

from agentkit import Context, FunctionAgent, Runtime, tool
from tests.blackboard.test_sandbox import use
from tests.cli.test_chat import words
from tests.manual.reader import replaced
from tests.models.server import Provider
from tests.postgres_server import find_program

SHOP = """
from agentkit import FunctionAgent, tool

outages = []

@tool
async def ship(order: str) -> str:
    if outages:
        raise outages.pop()
    return f"shipped {order}"

@FunctionAgent
async def fulfil(prompt, ctx):
    return await ship.call(ctx, prompt)
"""


async def test_failed_runs_are_retried_by_id_and_by_filter(reader, blocks):
    [commands] = blocks
    shop = runpy.run_path(str(reader.save("shop.py", SHOP)))
    failures = {"C3": ValueError("No."), "D4": ConnectionError("Down."), "E5": ValueError("No.")}
    async with Runtime(store=f"sqlite:///{reader.folder}/agents.db") as runtime:
        await runtime.start(shop["fulfil"])
        for order, error in failures.items():
            shop["outages"].append(error)
            await shop["fulfil"].run(order, run_id=f"order-{order}")

        reader.run(commands)

        assert {run.task.prompt for run in await runtime.runs(status="completed")} == {"C3", "D4"}


async def test_restored_runs_are_marked_and_then_cleared(reader, blocks, postgres_url):
    [block] = blocks
    mark, clear = replaced(block, "postgresql://db/shop", shlex.quote(postgres_url)).splitlines()

    @tool
    async def pay() -> str:
        return "paid"

    @FunctionAgent
    async def order(ctx: Context) -> str:
        await ctx.wait_for_signal("delivered")
        return await pay.call(ctx)

    async def deliver(run_id):
        async with Runtime(store=postgres_url) as runtime:
            await runtime.start(order)
            await runtime.signal(run_id, "delivered")
            return await runtime.wait(run_id)

    async with Runtime(store=postgres_url) as runtime:
        await runtime.start(order)
        for run_id in ("A7", "B2"):
            await order.run("Ship it", run_id=run_id)

    reader.run(mark)
    assert [item.kind for item in (await deliver("A7")).pending] == ["in_doubt"]
    reader.run(clear)
    assert (await deliver("B2")).output == "paid"


def test_both_forms_of_chat_answer(reader, blocks):
    [block] = blocks
    with_agent, with_model = block.splitlines()
    reader.save_files_of("reference/cli.md")
    reader.save_files_of("guides/skills.md")

    assert "HELLO" in reader.start(with_agent).finish("hello\n/exit\n")

    with Provider() as provider:
        provider.will(words("Good day."))
        chat = reader.start(with_model, OLLAMA_BASE_URL=provider.url)
        assert "Good day." in chat.finish("hello\n")
    system = provider.bodies[-1]["messages"][0]["content"]
    assert "Be brief." in system and "Refund a customer's order" in system


def test_the_packaged_plugin_is_found(reader, blocks):
    [project] = blocks
    reader.save_files_of("guides/plugins.md")
    reader.save("pyproject.toml", project)
    options = f"--offline --no-deps --no-build-isolation --python {shlex.quote(sys.executable)}"
    reader.run(f"uv pip install {options} --target installed .")
    (reader.folder / "agentkit_repeat.py").unlink()

    chat = "PYTHONPATH=installed:$PYTHONPATH agentkit chat --model repeat:3"

    assert "hahaha" in reader.start(chat).finish("ha\n")


async def test_the_isolated_function_reads_only_its_folder(reader, blocks, monkeypatch):
    find_program("bwrap", "bubblewrap")
    [source] = blocks
    reader.save("inbox/bill.txt", "The total is 42.")
    reader.save("notes.txt", "Private.")
    monkeypatch.chdir(reader.folder)
    count = runpy.run_path(str(reader.save("count.py", source)))["count"]

    assert (await use(count, path="inbox/bill.txt"))[1] == 4
    assert not (await use(count, path="notes.txt"))[0].ok
