"""A server made with the SDK alone: `python shop.py [PORT]`."""

import os
import sys

import anyio
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("shop", log_level="WARNING")
sold = []


class Stock(BaseModel):
    item: str
    count: int


@server.tool(name="stock.count", annotations=types.ToolAnnotations(idempotent_hint=True))
def count(item: str) -> Stock:
    """How many there are."""
    if item == "unicorn":
        raise ToolError("We never had a unicorn.")
    return Stock(item=item, count=3 - sold.count(item))


@server.tool()
def sell(item: str) -> int:
    sold.append(item)
    return len(sold)


@server.tool(structured_output=False)
def photo():
    return ["the shop", Image(data=b"\x89PNG", format="png")]


@server.tool()
def about(ctx: Context) -> dict[str, str | int | None]:
    request = ctx.request_context.request
    return {
        "pid": os.getpid(),
        "given": os.environ.get("SHOP_GIVEN"),
        "private": os.environ.get("SHOP_PRIVATE"),
        "header": request and request.headers.get("x-shop"),
    }


@server.tool()
def long(size: int) -> str:
    return "é" * size


@server.tool()
async def hang() -> None:
    await anyio.sleep_forever()


@server.tool()
def die() -> None:
    os._exit(1)


if len(sys.argv) > 1:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run("stdio")
