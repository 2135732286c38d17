"""The tests that every `Store` must pass."""

import time
from collections.abc import Sequence
from typing import Any, NoReturn

import anyio

from agentkit import Append, Check, Conflict, Delete, Entry, Put, Store, Write

_VALUES: list[object] = [
    *(None, True, False, 0, -1, 2**53 + 1, 0.1 + 0.2, "", "12", 'é "🙂"\n\0'),
    *([], {}, {"list": [], "object": {}, "deep": [[{"a": None}]]}),
]
_KEYS = [
    "t/a",
    "t/A",
    "t/a/b",
    "t/a b",
    "t/a%2Fb",
    "t/*",
    "t/_",
    "t/é",
    "t/\uffee",
    "t/🙂",
    "t/'\"",
]


class StoreConformance:
    """Tests that check an implementation of `Store`.

    Subclass this in a pytest module, and provide a fixture named `store` that returns an empty
    store. The tests are async, so mark the subclass for anyio's pytest plugin, or set `anyio_mode`.
    The tests of conditional and concurrent writes are skipped if the store has `atomic = False`,
    and the test of an optional method is skipped if the store lacks that method.
    """

    async def test_what_was_never_written_is_absent(self, store: Store) -> None:
        assert await store.get("t/a") is None
        assert list(await store.list("t/")) == []
        assert list(await store.read("t/a")) == []

    async def test_values_and_items_come_back_as_they_were_written(self, store: Store) -> None:
        puts = [Put(f"t/{at:02}", value) for at, value in enumerate(_VALUES)]
        await store.commit([*puts, Append("log", _VALUES)])
        got = [await _value(store, put.key) for put in puts]
        listed = [entry.value for entry in await store.list("t/")]
        # Compare them as text, since 0 == False and 1 == 1.0.
        assert repr(got) == repr(listed) == repr(list(await store.read("log"))) == repr(_VALUES)

    async def test_a_megabyte_fits_in_a_value_and_in_an_item(self, store: Store) -> None:
        text = "é" * 500_000
        await store.commit([Put("t/a", text), Append("t/b", [text])])
        assert await _value(store, "t/a") == text
        assert list(await store.read("t/b")) == [text]

    async def test_changing_what_was_read_changes_nothing_stored(self, store: Store) -> None:
        await store.commit([Put("t/a", [1]), Append("t/a", [[1]])])
        for value in (await store.list("t/"))[0].value, (await store.read("t/a"))[0]:
            value.append(2)
        assert await _value(store, "t/a") == [1]
        assert list(await store.read("t/a")) == [[1]]

    async def test_a_value_has_the_revision_of_its_commit(self, store: Store) -> None:
        first = await store.commit([Put("t/a", 1), Put("t/b", 1)])
        second = await store.commit([Put("t/b", 2)])
        assert 0 < first < second
        found = [(entry.key, entry.value, entry.version) for entry in await store.list("t/")]
        assert found == [("t/a", 1, first), ("t/b", 2, second)]
        assert await store.get("t/b") == (await store.list("t/b"))[0]

    async def test_a_deleted_key_never_gets_an_old_version_back(self, store: Store) -> None:
        first = await store.commit([Put("t/a", 1)])
        await store.commit([Delete("t/a")])
        assert await store.commit([Put("t/a", 1)]) > first

    async def test_any_text_is_a_key_and_keys_list_in_code_point_order(self, store: Store) -> None:
        await store.commit([Put(key, key) for key in _KEYS])
        assert await _keys(store, "t/") == sorted(_KEYS)
        assert [await _value(store, key) for key in _KEYS] == _KEYS

    async def test_a_prefix_is_plain_text(self, store: Store) -> None:
        await store.commit([Put(key, 1) for key in [*_KEYS, "t", "t0", "s/a", "u/a"]])
        assert await _keys(store, "t/a") == ["t/a", "t/a b", "t/a%2Fb", "t/a/b"]
        for key in "t/*", "t/_", "t/a%2Fb", "t/🙂":
            assert await _keys(store, key) == [key]
        assert await _keys(store, "t") == sorted([*_KEYS, "t", "t0"])
        assert len(await _keys(store, "")) == len(_KEYS) + 4

    async def test_a_listing_can_be_paged(self, store: Store) -> None:
        await store.commit([Put(key, 1) for key in ["s/a", "t/a", "t/b", "t/bb", "t/c", "u/a"]])
        assert await _keys(store, "t/", limit=2) == ["t/a", "t/b"]
        assert await _keys(store, "t/", after="t/b", limit=1) == ["t/bb"]
        assert await _keys(store, "t/", after="t/ba") == ["t/bb", "t/c"]
        assert await _keys(store, "t/", after="a", limit=1) == ["t/a"]
        assert await _keys(store, "t/a", after="t/a") == []
        assert await _keys(store, "t/", after="t/c") == await _keys(store, "t/", after="z") == []
        assert await _keys(store, "t/", limit=0) == []

    async def test_a_log_keeps_its_order_and_is_read_by_position(self, store: Store) -> None:
        for items in range(9), (), range(9, 12):
            await store.commit([Append("t/a", items)])
        assert list(await store.read("t/a")) == list(range(12))
        assert list(await store.read("t/a", start=10)) == [10, 11]
        assert list(await store.read("t/a", start=8, limit=2)) == [8, 9]
        assert list(await store.read("t/a", start=11, limit=5)) == [11]
        assert list(await store.read("t/a", start=12)) == []
        assert list(await store.read("t/a", limit=0)) == []

    async def test_a_key_holds_a_value_and_a_log_apart(self, store: Store) -> None:
        await store.commit([Append("t/a", [1]), Append("t/b", [1])])
        assert await store.get("t/a") is None
        await store.commit([Put("t/a", "value")])
        assert await _keys(store, "t/") == ["t/a"]
        assert list(await store.read("t/a")) == [1]

    async def test_delete_removes_the_value_and_the_log_of_one_key(self, store: Store) -> None:
        for key in "t/a", "t/a/b":
            await store.commit([Put(key, 1), Append(key, [1])])
        await store.commit([Delete("t/a"), Delete("t/missing")])
        assert await store.get("t/a") is None
        assert list(await store.read("t/a")) == []
        assert await _keys(store, "t/") == ["t/a/b"]
        assert list(await store.read("t/a/b")) == [1]

    async def test_the_writes_of_a_commit_apply_in_order(self, store: Store) -> None:
        await store.commit([Put("t/a", 1), Put("t/a", 2), Put("t/b", 1), Delete("t/b")])
        await store.commit(
            [Append("t/c", [1]), Delete("t/c"), *(Append("t/c", [n]) for n in (2, 3))]
        )
        await store.commit([])
        assert [(entry.key, entry.value) for entry in await store.list("t/")] == [("t/a", 2)]
        assert list(await store.read("t/c")) == [2, 3]

    async def test_it_works_again_after_it_is_closed(self, store: Store) -> None:
        await store.commit([Put("t/a", 1)])
        await store.aclose()
        await store.aclose()
        assert await _value(store, "t/a") == 1

    async def test_its_clock_counts_seconds_since_the_epoch(self, store: Store) -> None:
        now = _optional_method(store, "now")
        first = await now()
        await anyio.sleep(0.02)
        assert first < await now()
        # The server's clock may be wrong, but a wrong unit or epoch is off by far more than a day.
        assert abs(first - time.time()) < 24 * 3600

    async def test_it_can_name_every_log(self, store: Store) -> None:
        log_keys = _optional_method(store, "log_keys")
        keys = ["", *_KEYS, *(f"u/{n}" for n in range(1100))]
        await store.commit([*(Append(key, [1, 2]) for key in keys), Put("t/a", 1)])
        await store.commit([Put("value", 1), Append("empty", []), Append("gone", [1])])
        await store.commit([Delete("gone")])
        assert sorted([key async for key in log_keys()]) == sorted(keys)

    async def test_imported_values_keep_their_versions(self, store: Store) -> None:
        import_entries = _optional_method(store, "import_entries")
        await store.commit([Put("t/b", "old"), Append("t/b", [1])])
        assert await _keys(store, "t/") == ["t/b"]
        entries, revision = [Entry("t/a", {"é": 1}, 7), Entry("t/b", None, 2**52)], 2**52 + 5
        await import_entries(entries, revision=revision)
        await import_entries([], revision=1)
        assert list(await store.list("t/")) == entries
        assert list(await store.read("t/b")) == [1]
        assert await store.commit([]) >= revision
        assert await store.commit([Put("t/a", 2, expect=7)]) > revision

    async def test_a_put_can_expect_absence_or_a_version(self, store: Store) -> None:
        _skip_unless_atomic(store)
        first = await store.commit([Put("t/a", 1, expect=0)])
        assert await _conflict(store, [Put("t/a", 2, expect=0)]) == "t/a"
        await store.commit([Put("t/a", 3, expect=first)])
        assert await _conflict(store, [Put("t/a", 4, expect=first)]) == "t/a"
        assert await _value(store, "t/a") == 3

    async def test_an_append_can_expect_a_length(self, store: Store) -> None:
        _skip_unless_atomic(store)
        await store.commit([Put("t/a", 1), Append("t/a", [1, 2], expect=0)])
        for wrong in 0, 1, 3:
            assert await _conflict(store, [Append("t/a", [9], expect=wrong)]) == "t/a"
        await store.commit([Append("t/a", [3], expect=2)])
        assert list(await store.read("t/a")) == [1, 2, 3]

    async def test_a_check_and_a_delete_can_expect_a_version(self, store: Store) -> None:
        _skip_unless_atomic(store)
        version = await store.commit([Put("t/a", 1)])
        await store.commit([Check("t/a", expect=version), Check("t/b", expect=0)])
        for kind in Check, Delete:
            assert await _conflict(store, [kind("t/a", expect=version + 1)]) == "t/a"
            assert await _conflict(store, [kind("t/b", expect=version)]) == "t/b"
        await store.commit([Delete("t/a", expect=version)])
        assert await _keys(store, "t/") == []

    async def test_a_conflict_names_its_first_key_and_writes_nothing(self, store: Store) -> None:
        _skip_unless_atomic(store)
        await store.commit([Put("t/a", 1), Put("t/b", 1), Append("t/c", [1])])
        before = list(await store.list("t/"))
        writes: list[Write] = [Put("t/new", 1), Delete("t/a"), Append("t/c", [2])]
        writes += [Check("t/b", expect=0), Check("t/a", expect=0), Put("t/last", 1)]
        assert await _conflict(store, writes) == "t/b"
        assert list(await store.list("t/")) == before
        assert list(await store.read("t/c")) == [1]

    async def test_expectations_see_the_state_before_the_commit(self, store: Store) -> None:
        _skip_unless_atomic(store)
        await store.commit([Put("t/a", 1, expect=0), Put("t/a", 2, expect=0)])
        await store.commit([Append("t/b", [1], expect=0), Append("t/b", [2], expect=0)])
        assert await _conflict(store, [Delete("t/a"), Put("t/a", 3, expect=0)]) == "t/a"

    async def test_a_commit_can_hold_ten_thousand_writes(self, store: Store) -> None:
        _skip_unless_atomic(store)
        keys = [f"t/{n:05}" for n in range(10_000)]
        await store.commit([*(Put(key, 1, expect=0) for key in keys), Append("log", keys)])
        assert await _keys(store, "t/") == list(await store.read("log")) == keys

    async def test_concurrent_writers_lose_no_update(self, store: Store) -> None:
        _skip_unless_atomic(store)

        async def count() -> None:
            for _ in range(5):
                while True:
                    entry = await store.get("t/a")
                    n, version = (entry.value, entry.version) if entry else (0, 0)
                    await anyio.sleep(0)
                    writes: list[Write] = [Append("t/a", [n]), Put("t/a", n + 1, expect=version)]
                    if await _conflict(store, writes) is None:
                        break

        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(count)
        assert list(await store.read("t/a")) == list(range(40))

    async def test_a_reader_never_sees_half_a_commit(self, store: Store) -> None:
        _skip_unless_atomic(store)

        async def write() -> None:
            for n in range(1, 31):
                await store.commit([Put("t/a", n), Put("t/b", n)])
                await anyio.sleep(0)

        await store.commit([Put("t/a", 0), Put("t/b", 0)])
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write)
            while (values := [entry.value for entry in await store.list("t/")]) != [30, 30]:
                assert values[0] == values[1], values
                await anyio.sleep(0)

    async def test_a_cancelled_commit_is_whole_or_absent(self, store: Store) -> None:
        _skip_unless_atomic(store)
        for n in range(20):
            with anyio.move_on_after(n / 10_000):
                await store.commit([Append("t/a", [n]), Append("t/b", [n])])
                await store.read("t/a")
        await store.commit([Append("t/a", ["end"]), Append("t/b", ["end"])])
        assert list(await store.read("t/a")) == list(await store.read("t/b"))


def _skip_unless_atomic(store: Store) -> None:
    if not getattr(store, "atomic", True):
        _skip("The store has atomic = False.")


def _optional_method(store: Store, name: str) -> Any:
    if not hasattr(store, name):
        _skip(f"The store has no {name}() method.")
    return getattr(store, name)


def _skip(reason: str) -> NoReturn:
    import pytest

    pytest.skip(reason)


async def _value(store: Store, key: str) -> object:
    entry = await store.get(key)
    assert entry is not None and entry.key == key, f"get({key!r}) gave {entry!r}"
    return entry.value


async def _keys(
    store: Store, prefix: str, *, after: str | None = None, limit: int | None = None
) -> list[str]:
    return [entry.key for entry in await store.list(prefix, after=after, limit=limit)]


async def _conflict(store: Store, writes: Sequence[Write]) -> str | None:
    try:
        await store.commit(writes)
    except Conflict as conflict:
        return conflict.key
    return None
