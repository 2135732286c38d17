"""Wraps tools so that their reach is limited and their caller never sees their raw output."""

import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar, Unpack, cast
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
from agentkit.plugin import ToolLike, ToolOptions, current_context, require, safe_message, suggest
from agentkit_blackboard._board import Board
from agentkit_blackboard._entries import TOOL_OUTPUT
from agentkit_blackboard._safety._contracts import checked_domains
from agentkit_blackboard._safety._isolation import isolated

log = logging.getLogger("agentkit")
MethodT = TypeVar("MethodT")
PathLike = str | os.PathLike[str]
MAX_BYTES = 2 * 1024 * 1024
_MAX_REDIRECTS = 5
_TIMEOUT = 30.0
_OPTIONS_THAT_BYPASS_THE_BOARD = ("external", "reconcile", "undo")
_HEADERS = {"accept-encoding": "gzip"}
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS  # zlib then tells the two apart by their headers.
_PATH_NAME = re.compile(
    r"(?:path|(?<!pro)file|dir|directory|directories|folder)(?:[-_]?name)?s?$", re.I
)
_PATH_TEXT = re.compile(r"(?:/|~/|file:/|(?:\S*/)?\.\./)\S+", re.I)


def _shown_to_models(description: str) -> Callable[[MethodT], MethodT]:
    """Set what a method says as a tool. It is hashed into snapshot ids, so it must not change."""

    def decorate(method: MethodT) -> MethodT:
        method.__doc__ = description
        return method

    return decorate


class SandboxedTool(Tool):
    """A tool that `Sandbox.wrap` made. An orchestrator has its critic review the output."""


class RetriableError(ToolError):
    """Stands for an error that a wrapped tool's `retry` names, since the error is withheld."""


class Sandbox:
    """Limits which hosts and files a tool may be asked to reach. By default it allows none.

    This limits what a model can ask of a tool. Only `isolation="process"` limits the tool's code.

    Args:
        allowed_domains: The domains that may be reached. A domain includes its subdomains.
        read: The files and folders that may be read.
        write: The files and folders that may be read and written.
        isolation: With `"process"`, each call runs in a new process under bubblewrap, on Linux,
            with no network and with only the allowed paths.

    Raises:
        UsageError: An option has a bad value, or `allowed_domains` is combined with isolation.
    """

    def __init__(
        self,
        *,
        allowed_domains: Iterable[str] = (),
        read: Iterable[PathLike] = (),
        write: Iterable[PathLike] = (),
        isolation: Literal["none", "process"] = "none",
    ) -> None:
        self._policy = Policy(
            allowed_domains=checked_domains(allowed_domains or (), "allowed_domains")
        )
        if isolation not in ("none", "process"):
            raise UsageError(f"isolation must be 'none' or 'process', but got {isolation!r}.")
        if isolation == "process" and self._policy.allowed_domains:
            raise UsageError("An isolated process has no network. Leave out allowed_domains.")
        self._read, self._write = _roots(read, "read"), _roots(write, "write")
        self._isolation = isolation

    def wrap(
        self,
        function: ToolLike,
        /,
        *,
        content: Iterable[str] = (),
        **options: Unpack[ToolOptions],
    ) -> Tool:
        """Return a tool whose arguments are checked, and whose output goes to the board.

        The output is posted as an untrusted `tool_output` entry. The caller gets the position of
        that `entry`, and under an orchestrator with a critic also the critic's `finding`.

        Args:
            function: A function or a tool. The new tool keeps its name and its options.
            content: The names of arguments that are content, such as the body of a message. Links
                and paths in them are not checked. The `text` of `write_file` always is content.
            **options: The options of any tool.

        Returns:
            The wrapped tool.

        Raises:
            UsageError: `content` names no argument of the tool, or the tool has `undo`,
                `reconcile` or `external`. Or, with process isolation, bubblewrap is missing or the
                function is not a plain one.
        """
        is_write_file = getattr(function, "__func__", None) is Sandbox.write_file
        if self._isolation == "process":
            options.setdefault("timeout", _TIMEOUT)
            function = isolated(function, read=self._read, write=self._write)
        inner = tool(function, **options)
        kept_options = _options_for_wrapper(inner)
        unchecked = _content_arguments(inner, content) | ({"text"} if is_write_file else set())

        async def run(arguments: Mapping[str, Any], ctx: Context[Any]) -> dict[str, Any]:
            accesses = {name: value for name, value in arguments.items() if name not in unchecked}
            self._policy.check_call(inner.name, accesses)
            for path in _paths_in(accesses):
                self._resolve(path, (*self._read, *self._write))
            board, call = Board(ctx), {"tool": inner.name, "arguments": arguments}
            try:
                output = await inner.invoke(arguments, ctx)
            except (InvalidArguments, LimitExceeded):
                raise
            except Exception as error:  # Its text may quote the source, so it is withheld too.
                if not isinstance(error, AgentkitError):
                    log.error("Tool %r raised", inner.name, exc_info=error)
                failure = call | {"error": safe_message(error)}
                entry = await board.post(failure, kind="error", severity="error", trust="untrusted")
                raise self._error_class(inner, error)(
                    f"Tool {inner.name!r} failed. The cause is entry {entry.position} of the board."
                ) from None
            entry = await board.post(call | {"output": output}, kind=TOOL_OUTPUT, trust="untrusted")
            return {"entry": entry.position, "note": "The output is on the board, for the critic."}

        return SandboxedTool(
            inner.name,
            handler=run,
            parameters=inner.parameters,
            description=inner.description,
            **kept_options,
        )

    def _error_class(self, wrapped: Tool, error: Exception) -> type[AgentkitError]:
        """Return the class of a withheld error. It keeps what `retry` and `once` need to know."""
        for kind in (PolicyDenied, OutcomeUnknown):
            if isinstance(error, kind):
                return kind
        if wrapped.retry is not None and isinstance(error, wrapped.retry.on or ()):
            return RetriableError
        # Every exception in an isolated process arrives as a `ToolError`.
        had_no_effect = isinstance(error, ToolError) and self._isolation == "none"
        return OutcomeUnknown if wrapped.once and not had_no_effect else ToolError

    @_shown_to_models(
        "GET a page of up to 2 MiB. Each redirect must pass the allow-list and every policy."
    )
    async def fetch(self, url: str) -> str:
        """Get a web page. Call this from a tool, or wrap it as one.

        Args:
            url: An `http` or `https` URL. It and each of up to 5 redirects must be allowed by the
                sandbox and by the run's policies.

        Returns:
            The page's text, of up to 2 MiB.

        Raises:
            PolicyDenied: A host is not allowed.
            ToolError: The request failed, the server was silent for 30 s, or the page is too large.
        """
        httpx = require("httpx", extra="blackboard")
        try:
            async with httpx.AsyncClient(timeout=_TIMEOUT, headers=_HEADERS) as client:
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

    @_shown_to_models(
        "Read a UTF-8 file of up to 2 MiB. Links are followed, and must end in an allowed path."
    )
    async def read_file(self, path: str) -> str:
        """Read a text file. Call this from a tool, or wrap it as one.

        Args:
            path: The file. After following links, it must be under a `read` or `write` path.

        Returns:
            The file's text.

        Raises:
            PolicyDenied: The path is not allowed.
            ToolError: It is not a UTF-8 file of up to 2 MiB.
        """
        real = self._resolve(path, (*self._read, *self._write))
        if not os.path.isfile(real):
            raise ToolError(f"{path!r} is not a file.")
        try:
            async with await anyio.open_file(real, "rb") as file:
                return _within_limit(await file.read(MAX_BYTES + 1)).decode()
        except (OSError, UnicodeDecodeError) as error:
            raise ToolError(f"{path!r} could not be read as UTF-8 text: {error}") from error

    @_shown_to_models("Write text to a file, which must be under one of the `write` paths.")
    async def write_file(self, path: str, text: str) -> None:
        """Create or replace a text file. Call this from a tool, or wrap it as one.

        Args:
            path: The file. After following links, it must be under a `write` path.
            text: Its new content, which is written as UTF-8.

        Raises:
            PolicyDenied: The path is not allowed.
            ToolError: The file could not be written.
        """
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
        with suppress(ValueError):  # A malformed URL, or a character that no path can hold.
            named = unquote(urlsplit(path).path) if path.lower().startswith("file:") else path
            real = Path(os.path.realpath(os.path.expanduser(named)))
            if any(real.is_relative_to(root) for root in roots):
                return real
        raise PolicyDenied(f"The path {path!r:.200} is not among those that the sandbox allows.")


async def _text_of(response: Any) -> str:
    if not response.is_success:
        raise ToolError(f"The server answered {response.status_code}.")
    body = bytearray()
    async for chunk in response.aiter_raw():  # httpx would unpack the page whatever its size.
        body += chunk
        _within_limit(body)
    content = _unpacked(body, response.headers.get("content-encoding", "").strip().lower())
    try:
        return content.decode(response.encoding, errors="replace")
    except (LookupError, UnicodeError):
        raise ToolError(
            f"The page's charset, {response.encoding!r}, is not one for text."
        ) from None


def _unpacked(body: bytearray, encoding: str) -> bytes | bytearray:
    if encoding in ("br", "zstd") or "," in encoding:
        raise ToolError(f"The page has the unsupported encoding {encoding!r:.60}.")
    if encoding not in ("gzip", "deflate"):
        return body
    try:
        return _within_limit(zlib.decompressobj(_GZIP_OR_ZLIB).decompress(body, MAX_BYTES + 1))
    except zlib.error:
        raise ToolError(f"The page is not valid {encoding} data.") from None


def _within_limit(data: bytes | bytearray) -> bytes | bytearray:
    if len(data) > MAX_BYTES:
        raise ToolError("The content is past the sandbox's limit of 2 MiB.")
    return data


def _options_for_wrapper(wrapped: Tool) -> ToolOptions:
    """Return the options that the wrapper takes over, or refuse one that it cannot honour."""
    for option in _OPTIONS_THAT_BYPASS_THE_BOARD:
        if getattr(wrapped, option):
            raise UsageError(
                f"Tool {wrapped.name!r} has {option}=, which a sandbox cannot honour, because the "
                "tool's output goes only to the board. Leave that option out, or do not wrap it."
            )
    # The wrapper's own output is only a position on the board, so it is not untrusted.
    names = ToolOptions.__optional_keys__ - {"untrusted"}
    options = cast(ToolOptions, {name: getattr(wrapped, name) for name in names})
    if wrapped.retry is not None and wrapped.retry.on is not None:
        options["retry"] = replace(wrapped.retry, on=RetriableError)
    return options


def _content_arguments(wrapped: Tool, names: Iterable[str]) -> set[str]:
    if isinstance(names, str):
        raise UsageError(f"content takes a collection of argument names. Write [{names!r}].")
    names, known = set(names), wrapped.parameters.get("properties", {})
    if unknown := sorted(names - known.keys()):
        raise UsageError(
            f"content names {unknown[0]!r}, but tool {wrapped.name!r} has no such argument. "
            f"{suggest(unknown[0], known)}"
        )
    return names


def _roots(paths: Iterable[PathLike], option: str) -> tuple[Path, ...]:
    if isinstance(paths, str | os.PathLike):
        raise UsageError(f"{option} takes a collection of paths. Write [{str(paths)!r}].")
    return tuple(Path(path).expanduser().resolve() for path in paths)


def _paths_in(value: object, name: str = "") -> Iterator[str]:
    """Yield the strings that are named like paths, or could lead out of the working folder."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _paths_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _paths_in(item, name)
    elif isinstance(value, str) and value:
        looks_like_path = len(value) < 4096 and _PATH_TEXT.fullmatch(value) and not _is_url(value)
        if looks_like_path or _PATH_NAME.search(name):
            yield value


def _is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))
