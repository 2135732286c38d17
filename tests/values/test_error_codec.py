"""An error that was stored and loaded is caught, and reads, as the original did."""

import json
import pickle
import subprocess
from dataclasses import dataclass

import httpx
import pytest
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError

from agentkit import Conflict, ModelError, RemoteError, Result, RunTimeout
from agentkit.plugin import dump_error, from_json, load_error, to_json


class Order(BaseModel):
    cents: list[int]
    payee: str


class PrivateText(Exception):
    def __init__(self, code):
        self._code = code

    def __str__(self):
        return f"code {self._code}"


class PrivateRepr(Exception):
    def __init__(self):
        self._code = 7

    def __repr__(self):
        return f"<{self._code}>"


class CustomNew(OSError):
    def __new__(cls, *, code):
        return super().__new__(cls, code)

    def __init__(self, *, code):
        super().__init__(f"code {code}")


class NoSubclasses(PrivateText):
    def __init_subclass__(cls):
        raise TypeError("This class is final.")


class Problems(ExceptionGroup):
    def __new__(cls, errors):
        return super().__new__(cls, "problems", errors)

    def __len__(self):
        return 0


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


def raised(function, *args, **options):
    with pytest.raises(Exception) as caught:
        function(*args, **options)
    return caught.value


def reloaded(error):
    return load_error(from_json(to_json(dump_error(error))))


REQUEST = httpx.Request("GET", "https://example.com")
ERRORS = [
    FileNotFoundError(2, "No such file", "a.txt", None, "b.txt"),
    raised(json.loads, "{"),
    raised(b"\xff".decode),
    raised("é".encode, "ascii"),
    raised(Order, cents=[1, "{many}"]),
    raised(httpx.Response(503, request=REQUEST).raise_for_status),
    raised(compile, "1 +", "a.py", "exec"),
    subprocess.CalledProcessError(3, ("ls", "-l"), output=b"\xff"),
    subprocess.TimeoutExpired("ls", 1.5),
    ExceptionGroup("two", [KeyError("a"), ExceptionGroup("one", [PrivateText(1)])]),
    KeyError((1, 2)),
    KeyError(object()),
    ValueError("x" * 30_000),
    PrivateText(7),
    PrivateRepr(),
    CustomNew(code=7),
    NoSubclasses(7),
    Problems([ValueError(1)]),
    Frozen(7),
    Conflict("a"),
    RunTimeout("Too slow."),
    ModelError("Busy.", status=429),
]
each_error = pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)


@each_error
def test_an_error_keeps_its_class_and_text_however_often_it_is_stored(error):
    once = reloaded(error)
    for loaded in once, reloaded(once):
        assert isinstance(loaded, type(error))
        assert str(loaded) == str(error)
        assert dump_error(loaded)["type"] == dump_error(error)["type"]
        assert repr(loaded)


@each_error
def test_an_error_as_release_0_1_stored_it_keeps_its_class_and_text(error):
    data = {k: v for k, v in dump_error(error).items() if k in ("type", "text", "args", "attrs")}
    loaded = load_error(data)
    assert isinstance(loaded, type(error)) and str(loaded) == str(error)


@each_error
def test_a_result_keeps_its_error(error):
    result = Result(status="failed", output=None, agent="a", run_id="r", error=error)
    assert isinstance(Result.from_data(from_json(to_json(result.to_data()))).error, type(error))


def test_the_attributes_that_handlers_read_are_kept():
    missing, bad_json, undecodable, _, invalid = map(reloaded, ERRORS[:5])
    assert (type(missing), missing.errno, missing.filename) == (FileNotFoundError, 2, "a.txt")
    assert (bad_json.lineno, bad_json.pos) == (1, 1)
    assert (undecodable.start, undecodable.reason) == (0, "invalid start byte")
    assert isinstance(invalid, ValidationError) and invalid.title == "Order"
    assert [(each["type"], each["loc"]) for each in invalid.errors()] == [
        ("int_parsing", ("cents", 1)),
        ("missing", ("payee",)),
    ]


def test_except_star_finds_the_members_of_a_group():
    caught = []
    try:
        raise reloaded(ExceptionGroup("two", [KeyError("a"), PrivateText(1)]))
    except* PrivateText as group:
        caught += map(str, group.exceptions)
    except* KeyError as group:
        caught += map(str, group.exceptions)
    assert caught == ["code 1", "'a'"]


def test_causes_are_kept_even_in_a_cycle():
    members = [ValueError(n) for n in range(20)]
    group = ExceptionGroup("many", members)
    for member in members:
        member.__cause__ = group
    assert str(reloaded(group).exceptions[3].__cause__) == str(group)
    assert len(to_json(dump_error(group))) < 10_000


def test_a_loaded_error_can_be_pickled():
    copy = pickle.loads(pickle.dumps(reloaded(PrivateText(7))))
    assert isinstance(copy, PrivateText) and str(copy) == "code 7"


def test_an_unknown_class_is_a_remote_error_that_is_stored_under_its_own_name():
    data = {"type": "shop.Declined", "text": "No funds.", "attrs": {"code": 51}}
    error = load_error(data)
    assert (type(error), str(error)) == (RemoteError, "shop.Declined: No funds.")
    assert dump_error(error) == data


def test_a_stored_exit_never_ends_the_process_that_loads_it():
    assert type(reloaded(SystemExit(2))) is RemoteError


def test_an_error_that_cannot_be_made_from_what_was_stored_keeps_its_text():
    stored = dump_error(PydanticCustomError("limit", "At most {n}.", {"n": 5}))
    del stored["args"]
    loaded = load_error(stored)
    assert type(loaded) is RemoteError and "PydanticCustomError: At most 5." in str(loaded)
