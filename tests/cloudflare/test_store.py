import inspect
import re

import anyio
import pytest

from agentkit import Append, Check, DataError, Delete, Put, Runtime, StoreError, UsageError
from agentkit.testing import StoreConformance
from agentkit_cloudflare import KVStore
from tests.cloudflare.server import HANG_UP, MIB, TOKEN, Refusal

CONFORMANCE = [
    name
    for name, test in vars(StoreConformance).items()
    if name.startswith("test_")
    and not re.search(r'_skip_unless_atomic|"log_keys"|"import_entries"', inspect.getsource(test))
]


@pytest.mark.parametrize(("lag", "anyio_backend"), [(0, "asyncio"), (60, "trio")])
@pytest.mark.parametrize("name", CONFORMANCE)
async def test_it_conforms_but_for_atomicity_also_while_kv_lags(kv, store, name, lag):
    kv.lag = lag
    await getattr(StoreConformance(), name)(store)


@pytest.mark.parametrize("given", ["cloudflare-kv://acc/ns", None])
async def test_a_runtime_refuses_it_for_journals(kv, store, given):
    with pytest.raises(UsageError, match="cannot hold journals"):
        Runtime(store=given or store)
    assert kv.calls == []


@pytest.mark.parametrize(
    "write", [Put("a", 1, expect=0), Append("a", [1], expect=0), Check("a", expect=0)]
)
async def test_a_conditional_write_is_refused_whole(kv, store, write):
    with pytest.raises(UsageError, match="compare-and-set"):
        await store.commit([Put("b", 1), write])
    assert kv.calls == []


@pytest.mark.parametrize(
    ("key", "size", "words"),
    [("k" * 511, 1, "512"), ("k", 25 * MIB, "25 MiB")],
    ids=["key", "value"],
)
async def test_a_write_past_a_limit_is_refused_whole(kv, store, key, size, words):
    with pytest.raises(DataError, match=words):
        await store.commit([Put("b", 1), Put(key, "x" * size)])
    assert kv.calls == []


async def test_a_key_that_is_too_long_to_write_is_absent(store):
    await store.commit([Delete(key := "k" * 600)])
    assert (await store.get(key), await store.list(key), await store.read(key)) == (None, [], [])


async def test_many_keys_are_written_listed_read_and_deleted_in_batches(kv, store, connect):
    keys = [f"t/{n:05}" for n in range(10_050)]
    await store.commit([Put(key, key) for key in keys])
    assert [entry.value for entry in await connect().list("t/")] == keys
    await store.commit([Delete(key) for key in keys[:-1]])
    assert [entry.value for entry in await connect().list("t/")] == keys[-1:]  # past empty pages
    assert len(kv.calls) < 140


async def test_values_too_large_for_one_reply_are_read_apart(store, connect):
    await store.commit([Put("t/a", "a" * 25_100_000), Put("t/b", "b")])
    assert [len(entry.value) for entry in await connect().list("t/")] == [25_100_000, 1]


async def test_writes_to_one_key_wait_a_second_and_others_do_not(kv, store):
    for n in range(3):
        await store.commit([Put(f"other{n}", n), Append("log", [n])])
    assert kv.now == 0
    for n in range(3):
        await store.commit([Put("a", n)])
    assert [at for at, _ in kv.history["v:a"]] == [0, 1, 2]


async def test_it_stops_short_of_the_call_limit_and_goes_on_later(kv, connect):
    store = connect(max_calls=3)
    for _ in range(3):
        await store.get("a")
    with pytest.raises(StoreError, match="room again in 300 s"):
        await store.get("a")
    kv.now += 300
    assert await store.get("a") is None and len(kv.calls) == 4


async def test_two_writers_that_cannot_see_each_other_lose_no_item(kv, connect):
    kv.lag, one, other = 60, connect(), connect()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(one.commit, [Append("log", ["a1", "a2"])])
        tasks.start_soon(other.commit, [Append("log", ["b1"])])
    assert await one.read("log") == ["a1", "a2"]
    kv.now += 60
    assert sorted(await one.read("log")) == ["a1", "a2", "b1"]
    assert await one.read("log") == await other.read("log")


async def test_its_own_writes_give_way_to_later_ones_of_others(kv, connect):
    one, other = connect(), connect()
    await one.commit([Put("a", 1), Put("b", 1)])
    kv.now += 1
    await other.commit([Put("a", 2), Delete("b")])
    assert (await one.get("a")).value == 2
    kv.now += 120
    assert await one.get("b") is None


async def test_only_the_keys_that_failed_are_written_again(kv, store):
    kv.failing = {"v:b": 2}
    await store.commit([Put("a", 1), Put("b", 2)])
    assert {key: len(past) for key, past in kv.history.items()} == {"v:a": 1, "v:b": 1}
    kv.failing = {"v:c": 99}
    with pytest.raises(StoreError, match="refused 1 of 2 writes"):
        await store.commit([Put("c", 1), Put("d", 1)])
    assert await store.get("c") is None


async def test_passing_failures_are_retried_after_the_wait_asked_for(kv, store):
    kv.script += [HANG_UP, Refusal(503, "busy").reply]
    kv.script += [Refusal(429, "slow down", {"retry-after": "9"}).reply]
    await store.commit([Put("a", 1)])
    assert [at for at, _ in kv.calls] == [0, 1, 3, 12] and "v:a" in kv.held


@pytest.mark.parametrize(
    ("replies", "words"),
    [
        ([Refusal(429, "blocked", {"retry-after": "300"}).reply], "blocked.*300 s"),
        ([Refusal(500, "broken").reply] * 4, "500.*broken"),
        ([Refusal(200, "no").reply], "200.*no"),
        ([HANG_UP] * 4, "cannot be reached"),
        ([(200, b"<html>Sign in</html>", {})], "Sign in"),
        ([(200, {"success": True, "result": []}, {})], "answered 200"),
    ],
)
async def test_a_lasting_failure_is_a_store_error(kv, store, replies, words):
    kv.script += replies
    with pytest.raises(StoreError, match=words):
        await store.get("a")
    assert len(kv.calls) == len(replies)


async def test_a_wrong_namespace_or_token_is_an_error_that_hides_the_token(connect):
    with pytest.raises(StoreError, match="namespace not found"):
        await connect("other").get("a")
    with pytest.raises(StoreError, match="401") as caught:
        await (store := connect(api_token="a-wrong-secret")).get("a")
    assert "a-wrong-secret" not in f"{caught.value!r} {store!r}"


async def test_prefixes_keep_programs_apart(kv, connect):
    kv.history["v:a"] = [(0, "someone else's text")]
    with pytest.raises(StoreError, match="prefix="):
        await connect().get("a")
    async with Runtime() as runtime:
        await runtime.open_store("cloudflare-kv://acc/ns?prefix=my%20app/").commit([Put("a", 1)])
    assert [(e.key, e.value) for e in await connect(prefix="my app/").list("")] == [("a", 1)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"api_token": None}, "API token"),  # the environment's is not for a given address
        ({"api_token": "two\nlines"}, "API token"),
        ({"namespace_id": "My Sessions"}, "not their names"),
        ({"base_url": "127.0.0.1"}, "HTTP address"),
        ({"timeout": 0}, "timeout"),
        ({"max_calls": 0}, "max_calls must be at least 1"),
    ],
)
def test_a_bad_option_is_explained(kv, options, words):
    good = {"account_id": "acc", "namespace_id": "ns", "base_url": kv.url, "api_token": TOKEN}
    with pytest.raises(UsageError, match=words):
        KVStore(**good | options)


def test_a_bad_url_is_explained_and_not_shown():
    with pytest.raises(UsageError, match="ACCOUNT_ID/NAMESPACE_ID") as caught:
        Runtime().open_store("cloudflare-kv://secret@acc/ns")
    assert "secret" not in str(caught.value)
