"""Each store, against two dicts, over random sequences of calls."""

import asyncio
import uuid

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from agentkit import Append, Check, Conflict, Delete, MemoryStore, Put, SQLiteStore
from agentkit_postgres import PostgresStore
from agentkit_redis import RedisStore

# Few keys, so that calls meet. They begin one another, or sort differently in UTF-16.
KEYS = ["a", "a/", "a/b", "a/b\0", "a/%", "a/\uffff", "a/😀", "ab", "B/*"]
# These differ only after the part that fits in an index of PostgreSQL.
KEYS += ["a/" + "é" * 511 + end for end in ("", "a", "b", "c")]
keys = st.sampled_from(KEYS)
prefixes = st.sampled_from(["", "a/_", "b", *KEYS])
limits = st.none() | st.integers(0, 3)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=3,
)
expectations = st.sampled_from([None, None, "current", "current", "current", "zero", "stale"])
drafts = st.tuples(
    st.sampled_from([Put, Put, Append, Append, Delete, Check]),
    keys,
    expectations,
    st.lists(values, max_size=2),
)


class StoreAndModel(RuleBasedStateMachine):
    def __init__(self, store, run):
        super().__init__()
        self.store, self.run = store, run
        self.values, self.logs, self.older, self.revision = {}, {}, {}, 0

    def measure(self, kind, key):
        return len(self.logs.get(key, [])) if kind is Append else self.values.get(key, (0, 0))[1]

    def write(self, kind, key, how, items):
        now = self.measure(kind, key)
        stale = now + 1 if kind is Append else self.older.get(key, now + 1)
        expect = {"current": now, "zero": 0, "stale": stale, None: now if kind is Check else None}
        payload = {Put: [items[0] if items else None], Append: [items]}.get(kind, [])
        return kind(key, *payload, expect=expect[how])

    @rule(batch=st.lists(drafts, max_size=4))
    def commit(self, batch):
        writes = [self.write(*draft) for draft in batch]
        unmet = [w.key for w in writes if w.expect not in (None, self.measure(type(w), w.key))]
        if unmet:
            with pytest.raises(Conflict) as raised:
                self.run(self.store.commit(writes))
            assert raised.value.key == unmet[0]
        else:
            self.apply(batch, self.run(self.store.commit(writes)))
        for write in writes:
            self.get(write.key)
            self.read(write.key, 0, None)

    def apply(self, batch, revision):
        if any(kind is Put for kind, *_ in batch):
            assert revision > self.revision
            self.revision = revision
        for kind, key, _, items in batch:
            if kind in (Put, Delete) and key in self.values:
                self.older[key] = self.values.pop(key)[1]
            if kind is Put:
                self.values[key] = (items[0] if items else None, revision)
            elif kind is Append:
                self.logs[key] = self.logs.get(key, []) + items
            elif kind is Delete:
                self.logs.pop(key, None)

    # By repr, since 1, 1.0 and True are equal.
    def get(self, key):
        entry = self.run(self.store.get(key))
        assert repr(entry and (entry.value, entry.version)) == repr(self.values.get(key))

    @rule(key=keys, start=st.integers(0, 4), limit=limits)
    def read(self, key, start, limit):
        items = self.run(self.store.read(key, start=start, limit=limit))
        assert repr(list(items)) == repr(self.logs.get(key, [])[start:][:limit])

    @rule(prefix=prefixes, after=st.none() | prefixes, limit=limits)
    def listing(self, prefix, after, limit):
        found = self.run(self.store.list(prefix, after=after, limit=limit))
        wanted = [k for k in sorted(self.values) if k.startswith(prefix) and k > (after or "")]
        assert [(e.key, e.value, e.version) for e in found] == [
            (key, *self.values[key]) for key in wanted[:limit]
        ]

    @rule(batch=st.lists(drafts, min_size=1, max_size=4))
    def commit_after_closing(self, batch):
        self.run(self.store.aclose())
        self.commit(batch)

    def teardown(self):
        try:
            self.listing("", None, None)
        finally:
            self.run(self.store.aclose())


@pytest.mark.parametrize("kind", ["memory", "sqlite", "redis", "postgres"])
def test_a_store_behaves_as_the_model_does(kind, request, tmp_path):
    def empty_store():
        name = uuid.uuid4().hex
        if kind == "redis":
            return RedisStore(request.getfixturevalue("redis_url") + name)
        if kind == "postgres":
            return PostgresStore(request.getfixturevalue("postgres_url") + name)
        if kind == "sqlite":
            return SQLiteStore(tmp_path / name, synchronous="normal")
        return MemoryStore()

    seeded = settings(
        derandomize=True,
        max_examples=5 if kind == "postgres" else 15,  # Each of its reconnections forks a server.
        stateful_step_count=30,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with asyncio.Runner() as runner:
        run_state_machine_as_test(lambda: StoreAndModel(empty_store(), runner.run), settings=seeded)
