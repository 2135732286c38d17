"""Fingerprints and the order of sets, both of which end up in journal keys."""

import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, computed_field
from pydantic.alias_generators import to_camel

from agentkit import Task
from agentkit._values._json import same_data, stable_data
from agentkit.plugin import digest, to_data

WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen"]


@pytest.mark.parametrize(
    ("data", "released"),
    [
        ("é 🙂", "53b1ed8b3606c0b78bc9"),
        ({"b": [1, 2.5, None], "a": {"é": True}}, "4d66855bb3b2b1fd0d51"),
        ([math.nan, math.inf, -0.0, 10**30], "d8c0f4ddcecf29a25c06"),
    ],
)
def test_a_digest_is_the_one_that_release_0_1_stored(data, released):
    assert digest(data) == released


@dataclass
class Basket:
    fruit_names: set[str]


@dataclass(frozen=True)
class Point:
    x: int
    y: int


class Order(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, extra="allow")

    hidden: int = Field(0, exclude=True)
    item_names: frozenset[str]
    in_order: list[str] = Field(serialization_alias="kept")
    basket: Basket

    @computed_field
    def all_names(self) -> set[str]:
        return set(self.item_names)


def test_a_set_is_sorted_wherever_it_is_and_a_list_never():
    words, backwards = set(WORDS), WORDS[::-1]
    order = Order(item_names=words, in_order=backwards, basket=Basket(words), more=words)
    value = {1: (words, backwards), "order": [order], "root": RootModel[set[str]](words)}
    assert Task("Go", data=value).data == {
        "1": [WORDS, backwards],
        "order": [
            {
                "itemNames": WORDS,
                "kept": backwards,
                "basket": {"fruitNames": WORDS},
                "more": WORDS,
                "allNames": WORDS,
            }
        ],
        "root": WORDS,
    }


def test_a_task_has_the_same_data_under_any_hash_seed():
    program = (
        "import datetime, json, agentkit\n"
        "mixed = {None, 1, 2.5, float('nan'), 'a', 'b', ('c', 1), frozenset('xyz')}\n"
        "days = {datetime.date(2020, 1, day) for day in range(1, 9)}\n"
        "print(json.dumps(agentkit.Task('Go', data={'mixed': mixed, 'days': days}).data))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(outputs) == 1
    assert len(json.loads(outputs.pop())["mixed"]) == 8


@pytest.mark.parametrize("kind", [int, float, Decimal, lambda n: UUID(int=n), lambda n: (n, 1)])
def test_a_set_of_numbers_keeps_its_order_unless_asked(kind):
    numbers = {kind(n) for n in (1, 8, 2, 16, 3, 40)}
    in_order = stable_data(numbers, sort_numbers=True)
    assert stable_data(numbers, sort_numbers=False) == to_data(numbers) != in_order
    assert in_order == stable_data({kind(n) for n in (40, 3, 16, 2, 8, 1)}, sort_numbers=True)


def test_a_set_of_frozen_dataclasses_of_numbers_keeps_its_order():
    points = {Point(n, n) for n in range(9)}
    assert stable_data(points, sort_numbers=False) == to_data(points)


def test_nan_is_the_same_as_nan_and_as_nothing_else():
    def data(last):
        return {"a": [1, float("nan")], "b": last}

    assert same_data(data(float("nan")), data(float("nan")))
    for other in None, 0.0, math.inf, "NaN", [math.nan]:
        assert not same_data(data(math.nan), data(other))
    assert not same_data([math.nan], [math.nan, 1])
    assert not same_data({"a": math.nan}, {"b": math.nan})
