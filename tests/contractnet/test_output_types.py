"""A coordinator's caller gets the type that the winning worker declares."""

import enum
import sys
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Generic, TypeVar

import pytest
from pydantic import BaseModel, Field

from agentkit import FunctionAgent, MemoryStore, Runtime, Task
from agentkit.plugin import describe_output_type, load_output
from agentkit_contractnet import Coordinator, Worker
from tests.contractnet.crew import inform
from tests.doubles import two_runtimes
from tests.support import jumping_clock

T = TypeVar("T")


class Quote(BaseModel):
    cents: int = Field(alias="amountInCents")


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclass
class Parcel:
    due: date


class Size(enum.Enum):
    LARGE = "large"


QUOTE = Quote(amountInCents=5)


def returning(kind, value, name="clerk", **options):
    async def work() -> kind:
        return value

    return Worker(FunctionAgent(work, name=name), net="pool", **options)


@jumping_clock
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Quote, QUOTE),
        (Quote | None, QUOTE),
        (Annotated[Quote, "a quote"], QUOTE),
        (list[Quote], [QUOTE]),
        (dict[str, tuple[Quote, ...]], {"a": (QUOTE,)}),
        (Page[Quote], Page[Quote](items=[QUOTE])),
        (Parcel, Parcel(date(2030, 1, 2))),
        (Size, Size.LARGE),
        (Decimal, Decimal("1.50")),
        (set[int], {1, 2}),
        (dict, {"amountInCents": 5}),
    ],
)
async def test_every_kind_of_caller_gets_the_type(kind, value):
    seen = []

    async def boss(ctx):
        seen.append((await ctx.delegate(pool, "go")).output)
        await ctx.ask("Go on?")

    async with two_runtimes() as (near, far):
        await near.start(pool := Coordinator("pool"), top := FunctionAgent(boss))
        await far.start(returning(kind, value), standby := Coordinator("pool"))
        seen += [(await pool.run("go", run_id="job")).output for _ in ("first", "stored")]
        seen += [pool.results["run/job"].output, (await standby.run("go")).output]
        paused = await top.run("go")
        await near.approve(paused.pending[0].id)
        assert (await near.resume(paused.run_id)).ok
    assert [(type(each), each) for each in seen] == [(type(value), value)] * 6


async def test_each_worker_has_its_own_type_and_a_task_may_ask_for_another(runtime):
    class Local(BaseModel):
        amountInCents: int

    def step(task, state) -> Local | None:
        return Local(amountInCents=7)

    await runtime.start(
        pool := Coordinator("pool"),
        returning(Quote, QUOTE, can_claim=lambda task: task.prompt == "quote"),
        Worker(step=step, name="stepper", net="pool", can_claim=lambda t: t.prompt == "step"),
    )
    assert (await pool.run("quote")).output == QUOTE
    assert (await pool.run("step")).output == Local(amountInCents=7)
    assert (await pool.run(Task("step", output_type=dict[str, int]))).output == {"amountInCents": 7}


@jumping_clock
async def test_a_streamed_task_has_the_type_here_and_is_published_as_json():
    async with (
        Runtime(store=MemoryStore()) as runtime,
        runtime.bus.subscribe("pool.results") as out,
    ):
        await runtime.start(pool := Coordinator("pool"), returning(Quote, QUOTE))
        for _ in ("first", "again"):
            await runtime.bus.send("pool", inform("shop", {"task.1": "go"}))
            assert (await out.receive()).content == {"result.1": {"amountInCents": 5}}
            assert pool.results["1"].output == QUOTE


@pytest.mark.parametrize(
    "description", ["colorsys:Quote", "subprocess:Popen", "datetime:Missing", [], ["union"], 7]
)
def test_a_type_that_is_not_an_imported_data_class_is_ignored(description, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert load_output({"args": "x"}, description) == {"args": "x"}
    assert "colorsys" not in sys.modules


def test_an_output_that_does_not_fit_stays_as_it_is():
    description = describe_output_type(Task("go", output_type=Quote))
    assert load_output({"other": 1}, description) == {"other": 1}
