"""Inputs that are past a limit, and a server that sends them."""

import zlib
from contextlib import asynccontextmanager
from functools import cache

import anyio
from starlette.responses import StreamingResponse

from tests.http.serving import listening

MIB = 2**20
DEEP_TEXT = "[" * 400_000 + "]" * 400_000


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def doubling_schema(levels=60):
    """A small schema that takes 2**levels steps to check in full."""
    steps = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(levels)}
    definitions = steps | {str(levels): {"type": "object"}}
    return {"type": "object", "$defs": definitions, "$ref": "#/$defs/0"}


def sparse_file(path):
    """Make a file of 4 GiB, which takes no room on the disk."""
    with path.open("wb") as file:
        file.truncate(4096 * MIB)
    return path


async def endless():
    while True:
        yield b" " * MIB
        await anyio.sleep(0)


@cache
def _compressed_spaces():
    """Return the start of a gzip stream, and a block of 1 MiB of spaces that can follow it."""
    packer = zlib.compressobj(wbits=31)
    return [packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2)]


def oversized_reply(kind, media_type="application/json"):
    """Return a reply that never ends, or one that is small but holds 4 GiB once it is unpacked."""
    if kind == "endless":
        return StreamingResponse(endless(), media_type=media_type)
    start, block = _compressed_spaces()
    body, encoding = start + block * 4096, "gzip"
    if kind == "gzip twice":
        body, encoding = zlib.compress(body, wbits=31), "gzip, gzip"
    headers = {"content-encoding": encoding}
    return StreamingResponse(iter([body]), media_type=media_type, headers=headers)


@asynccontextmanager
async def replying(make_reply):
    """Yield the URL of a server on loopback that gives every request `make_reply()`."""

    async def app(scope, receive, send):
        await make_reply()(scope, receive, send)

    async with listening(app) as url:
        yield url
