import anyio

from agentkit import FunctionAgent, Runtime


def test_schedules_are_listed_and_removed(stored):
    async def add_schedules():
        async with Runtime(store=stored.env["AGENTKIT_STORE"]) as runtime:
            agent = FunctionAgent(lambda prompt: prompt, name="books")
            await runtime.schedule("nightly", agent, "sum", cron="0 3 * * *", timezone="Asia/Tokyo")
            await runtime.schedule("often", agent, "check", every=5400)

    anyio.run(add_schedules)
    _, nightly, often = stored("schedules").out.splitlines()
    assert "0 3 * * * (Asia/Tokyo)" in nightly and "every 90m" in often

    url, stored.env["AGENTKIT_STORE"] = stored.env["AGENTKIT_STORE"], "sqlite:///other.db"
    assert stored("schedules", "--store", url, "remove", "often").code == 0
    assert "no schedule 'often'" in stored("schedules", "remove", "often", "--store", url).err
    [left] = stored("schedules", "--store", url, "--json").records
    assert (left["name"], left["task"]["prompt"]) == ("nightly", "sum")
    assert left["next_at"] % 86400 == 18 * 3600


def test_usage_is_filtered_by_owner_and_time(stored):
    stored("run", "app.py:splitter", "1", "--tenant", "acme", "--user", "sam")
    stored("run", "app.py:splitter", "2", "--tenant", "acme", "--user", "kim")
    assert stored("usage").out.split()[-5:] == ["total", "tokens", "20", "cost", "$1.000000"]
    for options, usd in {
        "--tenant acme --user sam --agent splitter": 0.5,
        "--tenant other": 0,
        "--model other": 0,
        "--since 1h": 1,
        "--since 2001-01-01 --until 1h": 0,
        "--until 2999-01-01T00:00+01:00": 1,
    }.items():
        assert stored("usage", *options.split(), "--json").records[0]["usd"] == usd, options
    for moment in ("2026-03-01T09:00", "yesterday"):
        ran = stored("usage", "--since", moment)
        assert ran.code == 2 and "a time with its offset" in ran.err


def test_erase_deletes_nothing_until_it_is_confirmed(stored):
    for user in ("sam", "kim"):
        stored("run", "app.py:refunds", "1", "--tenant", "acme", "--user", user, "--run-id", user)

    def left():
        return [run["run_id"] for run in stored("runs", "list", "--json").records]

    sam = ("erase", "--tenant", "acme", "--user", "sam")
    for answer in ("", "\n", "no\n"):
        ran = stored(*sam, input=answer)
        assert ran.code == 2 and "the user 'sam' of the tenant 'acme'? [y/N]" in ran.err
    assert stored("erase", "--yes").code == 2
    assert stored("erase", "--tenant", "acme", "--user", "", "--yes").code == 2
    assert "again with --tenant" in stored("erase", "--user", "sam", "--yes").err
    assert left() == ["kim", "sam"]

    assert "including 1 run." in stored(*sam, input="y\n").out
    assert left() == ["kim"]
    assert stored("erase", "--tenant", "acme", "--yes").code == 0
    assert left() == []
