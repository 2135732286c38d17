import signal

import pytest

# Each model call uses 1,000 tokens, and costs ten cents.
APP = """
from agentkit import Budget, ChatMessage, FunctionAgent, ModelRequest, ModelResponse, Price, Usage
from app import mark, wait

class Model:
    name, price = "fixed", Price(100, 100)

    async def complete(self, request):
        mark("calls")
        return ModelResponse("ok", usage=Usage(500, 500))

async def ask(prompt, ctx):
    text = "word " * (4000 if prompt == "long" else 400)
    request = ModelRequest(messages=[ChatMessage("user", text)])
    await ctx.call_model(Model(), request)
    return await wait(prompt, ctx) if prompt == "slow" else prompt

agent = FunctionAgent(ask)
"""
RUN = ("run", "paid.py", "--json")


@pytest.fixture(autouse=True)
def paid_app(cli):
    cli.write("paid.py", APP)


def statuses(child):
    return [record["status"] for record in child.records]


def test_a_single_task_stays_within_its_budget(cli):
    for option in ("--budget-tokens", "100"), ("--budget-usd", "0.01"):
        ran = cli(*RUN, "a", *option)
        assert (ran.code, ran.records[0]["error"]["type"]) == (1, "BudgetExceeded")
    assert cli.lines("calls") == []
    assert cli(*RUN, "a", "--budget-usd", "1").code == 0


@pytest.mark.parametrize("option", [("--budget-tokens", "2200"), ("--budget-usd", "0.22")])
def test_lines_share_the_budget_and_a_later_command_runs_the_rest(stored, option, blocks):
    command = (*RUN, "--input", stored.tasks(*"abcde"), "--concurrency", "1")
    first = stored(*command, *option)
    assert statuses(first) == ["completed", "completed", "failed", "skipped", "skipped"]
    assert first.code == 1 and "it skipped 2 lines" in first.err
    assert first.err.endswith("2 completed, 1 failed, 2 skipped; spent 2,000 tokens, $0.2000.\n")

    second = stored(*command, "--retry-failed", "--budget-tokens", "9000")
    [summary] = blocks
    assert second.err.splitlines()[-1] == summary.strip()
    assert stored(*command, "--budget-tokens", "0").code == 0
    assert len(stored.lines("calls")) == 5


def test_an_agents_own_budget_fails_only_its_line(cli):
    cli.write("paid.py", APP.replace("(ask)", "(ask, budget=Budget(tokens=2000))"))
    tasks = cli.tasks("long", "b")
    ran = cli(*RUN, "--input", tasks, "--concurrency", "1", "--budget-tokens", "90000")
    assert statuses(ran) == ["failed", "completed"]


@pytest.mark.parametrize("store", ["memory://", "sqlite:///a.db"])
def test_an_interrupted_batch_counts_what_unfinished_lines_spent(cli, store):
    tasks = cli.tasks("a", "slow")
    child = cli.start(*RUN, "--input", tasks, "--concurrency", "1", "--store", store)
    cli.wait_for("waiting")
    assert child.signal(signal.SIGINT).wait().code == 130
    assert child.err.endswith("1 completed, 1 unfinished; spent 2,000 tokens, $0.2000.\n")
