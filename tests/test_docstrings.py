"""Everything public has a docstring that is enough to make the call.

The API reference is generated from these docstrings, so this reads them with griffe, as the
reference does. `python -m tests.test_docstrings` lists every gap.
"""

import functools
import re
import textwrap
from pathlib import Path

import griffe
import pytest

from tests.test_api import GIVEN, MODULES

ROOT = Path(__file__).parent.parent


def described(item, *kinds):
    """Return the names that the given sections of an object's docstring describe."""
    sections = item.docstring.parse("google", warnings=False) if item.docstring else []
    entries = [entry for section in sections if section.kind in kinds for entry in section.value]
    return {entry.name.lstrip("*") for entry in entries if entry.description.strip()}


def definitions(cls, name):
    """Return each definition of a member, from the class itself to its furthest base."""
    return [base.members[name] for base in [cls, *cls.mro()] if name in base.members]


def is_own(member, cls):
    """Return whether a member is checked with this class, and not with a public base class."""
    return member.parent.path == cls.canonical_path or member.parent.path not in public_classes()


def parameter_gaps(path, function, names):
    for parameter in function.parameters:
        if str(parameter.annotation).startswith("Unpack["):  # Each key of a TypedDict is an option.
            options = function.modules_collection[parameter.annotation.slice.canonical_path]
            if options.canonical_path not in public_classes():
                yield from class_gaps(f"{path}.{parameter.name}", options)
        if parameter.name not in {"self", "cls", *names} and not parameter.name.startswith("_"):
            yield path, f"Args does not describe `{parameter.name}`"


def function_gaps(path, function):
    if not function.docstring:
        yield path, "no docstring"
        return
    names = described(function, "parameters")
    # A method of a protocol need not repeat its arguments, if it says "See `Store.get`".
    for target in re.findall(rf"See\s+`(\w+\.{function.name})`", function.docstring.value):
        names |= described(public_modules()["agentkit"][target], "parameters")
    yield from parameter_gaps(path, function, names)


def class_gaps(path, cls):
    if not cls.docstring:
        yield path, "no docstring"
    if cls.name.endswith("Conformance"):  # The methods of a suite are tests, which nobody calls.
        return
    fields = set().union(*(described(c, "attributes", "parameters") for c in [cls, *cls.mro()]))
    is_dataclass = "dataclass" in cls.labels
    constructor = next(iter(definitions(cls, "__init__")), None)
    if constructor and not is_dataclass and is_own(constructor, cls) and cls.name not in GIVEN:
        names = described(cls, "parameters") | described(constructor, "parameters")
        yield from parameter_gaps(path, constructor, names)
    for name in cls.all_members:
        if name.startswith("_"):
            continue
        # An override that has no docstring of its own keeps the contract of its base.
        candidates = definitions(cls, name)
        member = next((each for each in candidates if each.docstring), candidates[0])
        if not is_own(member, cls):
            continue
        if member.is_function:
            yield from function_gaps(f"{path}.{name}", member)
        elif not member.docstring and name not in fields:
            yield f"{path}.{name}", "no docstring, and no entry under Attributes"


def gaps(module):
    """Yield the path of each public name whose documentation is incomplete, and what it lacks."""
    for name in module.exports:
        path, item = f"{module.path}.{name}", module[name]
        if item.is_alias and not item.target_path.startswith("agentkit"):
            continue  # Another library documents it.
        item = item.final_target if item.is_alias else item
        if item.is_class:
            yield from class_gaps(path, item)
        elif item.is_function:
            yield from function_gaps(path, item)
        elif not item.docstring:
            yield path, "no docstring"


@functools.cache
def public_modules():
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "plugins"], allow_inspection=False)
    for package in {name.partition(".")[0] for name in MODULES}:
        loader.load(package)
    return {name: loader.modules_collection[name] for name in MODULES}


@functools.cache
def public_classes():
    exported = [module[name] for module in public_modules().values() for name in module.exports]
    ours = [
        item for item in exported if not item.is_alias or item.target_path.startswith("agentkit")
    ]
    return {item.canonical_path for item in ours if item.is_class}


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_is_documented(name):
    found = [f"{path}: {gap}" for path, gap in gaps(public_modules()[name])]
    assert not found, "\n".join(found)


def test_the_check_finds_each_kind_of_gap():
    source = textwrap.dedent('''
        from dataclasses import dataclass

        __all__ = ["Order", "Shop", "pay", "ship"]

        @dataclass
        class Order:
            """An order.

            Attributes:
                id: Its id.
            """
            id: str
            cents: int
            note: str
            """What the customer wrote."""

        class Base:
            def inherited(self): ...

        class Shop(Base):
            def __init__(self, name): ...
            def open(self): ...
            def _private(self): ...

        def pay(order, *, cents):
            """Pay `cents` for an order.

            Args:
                order: The order to pay for.
            """

        def ship(): ...
    ''')
    with griffe.temporary_visited_package("shop", {"__init__.py": source}) as module:
        assert sorted(gaps(module)) == [
            ("shop.Order.cents", "no docstring, and no entry under Attributes"),
            ("shop.Shop", "Args does not describe `name`"),
            ("shop.Shop", "no docstring"),
            ("shop.Shop.inherited", "no docstring"),
            ("shop.Shop.open", "no docstring"),
            ("shop.pay", "Args does not describe `cents`"),
            ("shop.ship", "no docstring"),
        ]


if __name__ == "__main__":
    for module in public_modules().values():
        for path, gap in gaps(module):
            print(f"{path}: {gap}")
