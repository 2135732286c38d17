"""Apart from the others, whose shared connection keeps an asyncio loop running."""

import os
from functools import partial

import anyio
import pytest
from mcp import Client
from mcp.server import Server

from agentkit import (
    OutcomeUnknown,
    ToolError,
)
from agentkit_mcp import mcp_tools
from tests.mcp.test_tools import SHOP, use
from tests.support import jumping_clock


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_command_is_started_again_after_dying_and_ends_with_the_block(monkeypatch):
    monkeypatch.setenv("SHOP_PRIVATE", "secret")
    async with mcp_tools(SHOP, env={"SHOP_GIVEN": "yes"}) as tools:
        died = await use(tools, "die")
        assert isinstance(died.error, OutcomeUnknown) and died.calls[0].in_doubt
        about = (await use(tools, "about")).unwrap()
    assert (about["given"], about["private"]) == ("yes", None)
    with pytest.raises(ProcessLookupError):
        os.kill(about["pid"], 0)
    assert "block has ended" in str((await use(tools, "about")).error)


@jumping_clock
async def test_a_server_that_never_lists_is_given_up():
    async def never(*_):
        await anyio.sleep_forever()

    with pytest.raises(ToolError, match="did not list its tools in 30 s"):
        async with mcp_tools(partial(Client, Server("mute", on_list_tools=never))):
            pass
