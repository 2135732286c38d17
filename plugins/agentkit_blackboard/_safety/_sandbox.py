"""Tools whose output is kept from the agent that calls them, and whose reach is bounded."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Unpack
from urllib.parse import unquote, urlsplit

import anyio

from agentkit import (
    AgentkitError,
    Context,
    InvalidArguments,
    LimitExceeded,
    OutcomeUnknown,
    Policy,
    PolicyDenied,
    Tool,
    ToolError,
    UsageError,
    tool,
)
from agentkit.plugin import ToolLike, ToolOptions, current_context, require, safe_message
from agentkit_blackboard._board import Board
from agentkit_blackboard._entries import RAW
from agentkit_blackboard._safety._isolation import isolated

log = logging.getLogger("agentkit")
PathLike = str | os.PathLike[str]
MAX_BYTES = 2 * 1024 * 1024
_MAX_REDIRECTS = 5
_TIMEOUT = 30.0
_PATH_NAME = re.compile(
    r"(?:path|(?<!pro)file|dir|directory|directories|folder)(?:[-_]?name)?s?$", re.I
)
_PATH_TEXT = re.compile(r"(?:/|~/|file:/|(?:\S*/)?\.\./)\S+", re.I)


class Sandbox:
    """What wrapped tools may reach: by default no host and no file. See docs/guides/sandbox.md.

    It bounds what a model can ask of a tool. Only `isolation="process"` bounds the tool's code.
    """

    def __init__(
        self,
        *,
        allowed_domains: Iterable[str] = (),
        read: Iterable[PathLike] = (),
        write: Iterable[PathLike] = (),
        isolation: Literal["none", "process"] = "none",
    ) -> None:
        self._policy = Policy(allowed_domains=allowed_domains or ())
        if isolation not in ("none", "process"):
            raise UsageError(f"isolation is 'none' or 'process', not {isolation!r}.")
        if isolation == "process" and self._policy.allowed_domains:
            raise UsageError("An isolated process has no network. Leave out allowed_domains.")
        self._read, self._write = _roots(read, "read"), _roots(write, "write")
        self._isolation = isolation

    def wrap(self, function: ToolLike, /, **options: Unpack[ToolOptions]) -> Tool:
        """The tool, but its output goes to the board as untrusted, and its caller gets a number."""
        if self._isolation == "process":
            options.setdefault("timeout", _TIMEOUT)
            function = isolated(function, read=self._read, write=self._write)
        inner = tool(function, **options)

        async def run(arguments: Mapping[str, Any], ctx: Context[Any]) -> dict[str, Any]:
            self._policy.check_call(inner.name, arguments)
            for path in _paths_in(arguments):
                self._resolve(path, (*self._read, *self._write))
            board, call = Board(ctx), {"tool": inner.name, "arguments": arguments}
            try:
                output = await inner.invoke(arguments, ctx)
            except (InvalidArguments, LimitExceeded):
                raise
            except Exception as error:  # its text may quote the source, so it is withheld too
                if not isinstance(error, AgentkitError):
                    log.error("Tool %r raised", inner.name, exc_info=error)
                failure = call | {"error": safe_message(error)}
                entry = await board.post(failure, kind="error", severity="error", trust="untrusted")
                kinds = (k for k in (PolicyDenied, OutcomeUnknown) if isinstance(error, k))
                why = (
                    f"Tool {inner.name!r} failed. The cause is entry {entry.position} of the board."
                )
                raise next(kinds, ToolError)(why) from None
            entry = await board.post(call | {"output": output}, kind=RAW, trust="untrusted")
            return {"entry": entry.position, "note": "The output is on the board, for the critic."}

        return Tool(
            inner.name,
            handler=run,
            parameters=inner.parameters,
            description=inner.description,
            approval=inner.approval,
            idempotent=inner.idempotent,
            sensitive=inner.sensitive,
            timeout=inner.timeout,
            metadata=inner.metadata,
        )

    async def fetch(self, url: str) -> str:
        """GET a page of up to 2 MiB. Each redirect must pass the allow-list and every policy."""
        httpx = require("httpx", extra="blackboard")
        try:
            async with httpx.AsyncClient(timeout=_TIMEOUT) as client:
                request = client.build_request("GET", url)
                for _ in range(_MAX_REDIRECTS + 1):
                    self._check_url(request.url.scheme, request.url.netloc.decode())
                    response = await client.send(request, stream=True)
                    try:
                        if (request := response.next_request) is None:
                            return await _text_of(response)
                    finally:
                        await response.aclose()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ToolError(f"The page could not be fetched: {type(error).__name__}.") from error
        raise ToolError(f"The page redirects more than {_MAX_REDIRECTS} times.")

    async def read_file(self, path: str) -> str:
        """Read a UTF-8 file of up to 2 MiB. Links are followed, and must end in an allowed path."""
        real = self._resolve(path, (*self._read, *self._write))
        if not os.path.isfile(real):
            raise ToolError(f"{path!r} is not a file.")
        try:
            async with await anyio.open_file(real, "rb") as file:
                return _within_limit(await file.read(MAX_BYTES + 1)).decode()
        except (OSError, UnicodeDecodeError) as error:
            raise ToolError(f"{path!r} could not be read as UTF-8 text: {error}") from error

    async def write_file(self, path: str, text: str) -> None:
        """Write text to a file, which must be under one of the `write` paths."""
        real, data = self._resolve(path, self._write), text.encode()
        try:
            await anyio.Path(real).write_bytes(data)
        except OSError as error:
            raise ToolError(f"{path!r} could not be written: {error.strerror}.") from error

    def _check_url(self, scheme: str, authority: str) -> None:
        if scheme not in ("http", "https"):
            raise PolicyDenied("The sandbox fetches only http and https URLs.")
        self._policy.check_url(url := f"{scheme}://{authority}/")
        if (ctx := current_context()) is not None:
            ctx.check_url(url)

    def _resolve(self, path: str, roots: Iterable[Path]) -> Path:
        with suppress(ValueError):  # a malformed URL, or a character that no path can hold
            named = unquote(urlsplit(path).path) if path.lower().startswith("file:") else path
            real = Path(os.path.realpath(os.path.expanduser(named)))
            if any(real.is_relative_to(root) for root in roots):
                return real
        raise PolicyDenied(f"The path {path!r:.200} is not among those that the sandbox allows.")


async def _text_of(response: Any) -> str:
    if not response.is_success:
        raise ToolError(f"The server answered {response.status_code}.")
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        _within_limit(body)
    try:
        return body.decode(response.encoding, errors="replace")
    except (LookupError, UnicodeError):
        raise ToolError(
            f"The page's charset, {response.encoding!r}, is not one for text."
        ) from None


def _within_limit(data: bytes | bytearray) -> bytes | bytearray:
    if len(data) > MAX_BYTES:
        raise ToolError("The content is past the sandbox's limit of 2 MiB.")
    return data


def _roots(paths: Iterable[PathLike], option: str) -> tuple[Path, ...]:
    if isinstance(paths, str | os.PathLike):
        raise UsageError(f"{option} takes a collection of paths. Write [{str(paths)!r}].")
    return tuple(Path(path).expanduser().resolve() for path in paths)


def _paths_in(value: object, name: str = "") -> Iterator[str]:
    """The strings that are named as paths, or that could lead out of the working folder."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _paths_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _paths_in(item, name)
    elif isinstance(value, str) and value:
        looks_so = len(value) < 4096 and _PATH_TEXT.fullmatch(value) and not _is_url(value)
        if looks_so or _PATH_NAME.search(name):
            yield value


def _is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))
