"""Runtimes on one Redis server cope with a burst of tasks, and with clocks that disagree."""

import pytest

from agentkit import Runtime
from tests.doubles import at_once
from tests.skew import check_live_owner_is_left_alone
from tests.support import agent


async def test_a_burst_larger_than_a_mailbox_completes(redis_url):
    done = []

    @agent()
    async def worker():
        done.append(1)

    async with (
        Runtime(bus=redis_url, lease=60) as near,
        Runtime(bus=redis_url, lease=60) as far,
    ):
        await far.start(worker)
        results = await at_once(1200, lambda: near.remote("worker").run("go"))
    assert ({result.error for result in results}, len(done)) == ({None}, 1200)


@pytest.mark.parametrize(("owner", "rival"), [(-60, 60), (60, -60)])
async def test_a_live_owner_keeps_its_run_and_its_lead(redis_url, owner, rival):
    await check_live_owner_is_left_alone(redis_url, owner_skew=owner, rival_skew=rival, lease=3)
