"""No public name or signature is removed or narrowed. `python -m tests.test_api` lists new ones."""

import dataclasses
import dis
import importlib
import inspect
import itertools
import json
import re
import sys
import tempfile
import typing
from pathlib import Path

import pytest
import typer

import agentkit
from agentkit._cli._app import _assemble
from tests.entry_points import add_missing_entry_points

LISTED = Path(__file__).with_name("api.json")
PLUGINS = sorted(
    path.name for path in (Path(__file__).parent.parent / "plugins").glob("agentkit_*")
)
MODULES = ["agentkit", "agentkit.plugin", "agentkit.testing", *PLUGINS]
# Users get these, and never make them.
GIVEN = {"Context", "File", "GoalQueue", "Intention", "Procedure", "RunHandle"}
SYNTAX = re.compile(r"__(a?enter|a?iter|add|await|call|contains|getitem|len)__")


def signature(function, method=False):
    """Parameters in order, as `name`, `name=default`, `*name` for keyword-only, or `name/`."""
    found = []
    for p in [*inspect.signature(function).parameters.values()][method:]:
        if p.kind is p.VAR_KEYWORD and typing.get_origin(p.annotation) is typing.Unpack:
            options = typing.get_args(p.annotation)[0]
            found += [f"*{name}=" for name in sorted(getattr(options, "__optional_keys__", ()))]
        elif p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            found.append("**" if p.kind is p.VAR_KEYWORD else "...")
        elif not p.name.startswith("_"):
            plain = isinstance(p.default, str | int | float | type(None))
            default = "" if p.default is p.empty else f"={p.default!r}" if plain else "="
            name = "/" if p.kind is p.POSITIONAL_ONLY else p.name
            found.append(f"{'*' * (p.kind is p.KEYWORD_ONLY)}{name}{default}")
    return ["async" if inspect.iscoroutinefunction(function) else "sync", *found]


def assigned_to_self(function):
    for load, store in itertools.pairwise(dis.get_instructions(function)):
        # Python 3.13 and later load the value and `self` in one instruction.
        target = load.argval[-1] if "_LOAD_FAST" in load.opname else load.argval
        if store.opname == "STORE_ATTR" and target == "self":
            yield store.argval


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("agentkit")]
    shared = kind is not agentkit.BaseAgent and agentkit.BaseAgent in own  # listed there
    for base in reversed([b for b in own if not (shared and b is agentkit.BaseAgent)]):
        functions = filter(inspect.isfunction, vars(base).values())
        assigned = [name for function in functions for name in assigned_to_self(function)]
        for name in [*inspect.get_annotations(base), *vars(base), *assigned]:
            made = name == "__init__" and kind.__name__ not in GIVEN
            if made or not name.startswith("_") or SYNTAX.fullmatch(name):
                yield name, inspect.getattr_static(kind, name, None)


def surface():
    api = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            api[path] = signature(value) if inspect.isfunction(value) else []
            if typing.get_origin(value) is typing.Literal:
                api |= {f"{path} may be {each}": [] for each in typing.get_args(value)}
            if not inspect.isclass(value) or name.endswith("Conformance"):
                continue
            for base in value.__mro__[1:] if issubclass(value, BaseException) else ():
                api[f"{path} is {base.__name__}"] = []
            for member, held in members(value):
                method, held = inspect.isfunction(held), getattr(held, "__func__", held)
                ours = inspect.isfunction(held) and (
                    held.__module__.startswith("agentkit") or dataclasses.is_dataclass(value)
                )
                if ours or member != "__init__":
                    api[f"{path}.{member}"] = signature(held, method) if ours else []
    commands = [("agentkit", typer.main.get_command(_assemble()))]
    for path, command in commands:
        commands += [(f"{path} {n}", c) for n, c in getattr(command, "commands", {}).items()]
        flags = [flag for p in command.params for flag in p.opts if flag.startswith("-")]
        api |= {f"{path} {flag}".strip(): [] for flag in ["", *flags]}
    return {path: value for path, value in api.items() if " is _" not in path}


def narrowed(old, new):
    """Whether some call that fitted the old signature would now fail, or mean something else."""
    if not old or not new:
        return old != new

    def parts(entries):
        named = [e.partition("=") for e in entries[1:]]
        return [n for n in named if n[0][0] != "*"], {n[0].lstrip("*"): n for n in named}

    (old_order, old_named), (new_order, new_named) = parts(old), parts(new)
    renamed = any(a[0] not in ("/", b[0]) for a, b in zip(old_order, new_order, strict=False))
    changed = any(
        name not in new_named or (has_default and new_named[name][1:] != (has_default, default))
        for name, (_, has_default, default) in old_named.items()
    )
    demanded = any(n not in (*old_named, "", "...") and not e[1] for n, e in new_named.items())
    return old[0] != new[0] or len(new_order) < len(old_order) or renamed or changed or demanded


def test_nothing_public_is_removed_or_narrowed_and_all_of_it_is_listed():
    listed, now = json.loads(LISTED.read_text()), surface()
    assert [p for p, old in listed.items() if p not in now or narrowed(old, now[p])] == []
    assert listed == now, "Run `python -m tests.test_api` to list what is new."


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda x, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_the_check_tells_a_break_from_an_addition(changed, breaks):
    assert narrowed(signature(lambda a, b=1, *, c=2: None), signature(changed)) is breaks


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        add_missing_entry_points(folder)
        listed, now = json.loads(LISTED.read_text()), surface()
    if broken := [p for p, old in listed.items() if p not in now or narrowed(old, now[p])]:
        sys.exit(f"These would break users' programs: {', '.join(broken)}")
    lines = [f"{json.dumps(path)}: {json.dumps(now[path])}" for path in sorted(now)]
    LISTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
