"""One namespace over the REST API: the only module that knows httpx."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import anyio

from agentkit import StoreError
from agentkit.plugin import require, to_json
from agentkit_cloudflare._pace import Allowance

if TYPE_CHECKING:
    import httpx

_LISTED = 1000
_READ = 100
_WRITTEN = 10_000
_REQUEST_BYTES = 90_000_000
_WAITS = (1.0, 2.0, 4.0)
_LONGEST_WAIT = 10.0


class Namespace:
    """Calls run in threads, on one sync client, so that any event loop can make them."""

    def __init__(self, url: str, token: str, *, timeout: float, max_calls: int) -> None:
        self._url = url
        self._token = token
        self._timeout = timeout
        self._allowance = Allowance(max_calls)
        self._client: httpx.Client | None = None

    async def names(self, prefix: str) -> list[str]:
        names: list[str] = []
        query: dict[str, Any] = {"prefix": prefix, "limit": _LISTED}
        while True:
            reply = await self._call("GET", "/keys", params=query)
            with self._reading(reply) as body:
                names += [key["name"] for key in body["result"]]
                query["cursor"] = (body.get("result_info") or {}).get("cursor")
            if not query["cursor"]:  # an empty page is not the end
                return names

    async def texts(self, names: Sequence[str]) -> dict[str, str]:
        """The values of those keys that have one."""
        found: dict[str, str] = {}
        for at in range(0, len(names), _READ):
            found |= await self._some_texts(names[at : at + _READ])
        return found

    async def put(self, texts: Mapping[str, str]) -> None:
        pairs = {name: to_json({"key": name, "value": text}) for name, text in texts.items()}
        await self._change("PUT", "/bulk", pairs)

    async def delete(self, names: Iterable[str]) -> None:
        await self._change("POST", "/bulk/delete", {name: to_json(name) for name in names})

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.close()

    async def _some_texts(self, names: Sequence[str]) -> dict[str, str]:
        reply = await self._call("POST", "/bulk/get", content=to_json({"keys": names}))
        if reply.status_code == 413:  # together they are more than one reply may hold
            if half := len(names) // 2:
                return await self._some_texts(names[:half]) | await self._some_texts(names[half:])
            reply = await self._call("GET", f"/values/{quote(names[0], safe='')}")
            if reply.is_success:
                return {names[0]: reply.text}
        with self._reading(reply) as body:
            return {k: text for k, text in body["result"]["values"].items() if text is not None}

    async def _change(self, method: str, path: str, parts: Mapping[str, bytes]) -> None:
        for names in _batches(parts):
            for wait in (*_WAITS, None):
                content = b"[%b]" % b",".join(parts[name] for name in names)
                with self._reading(await self._call(method, path, content=content)) as body:
                    failed = set((body["result"] or {}).get("unsuccessful_keys") or ())
                if not failed:
                    break
                if wait is None:
                    raise StoreError(
                        f"Workers KV did not take {len(failed)} of {len(parts)} writes, such as "
                        f"that of {min(failed)!r}. Others may have been applied."
                    )
                names = [name for name in names if name in failed] or names
                await self._allowance.back_off(wait)

    async def _call(self, method: str, path: str, **options: Any) -> "httpx.Response":
        """The reply to the last try. Every call is safe to repeat."""
        http = require("httpx", extra="cloudflare")
        if (client := self._client) is None:
            headers = {"authorization": f"Bearer {self._token}", "content-type": "application/json"}
            client = self._client = http.Client(headers=headers, timeout=self._timeout)
        send: partial[httpx.Response] = partial(client.request, method, self._url + path, **options)
        waits = iter(_WAITS)
        while True:
            self._allowance.spend()
            wait = next(waits, None)
            try:
                reply = await anyio.to_thread.run_sync(send, abandon_on_cancel=True)
            except http.RequestError as error:
                if wait is None:
                    raise StoreError(f"Workers KV cannot be reached: {error!r}") from None
            else:
                asked = reply.headers.get("retry-after", "")
                passing = reply.status_code == 429 or reply.is_server_error
                if wait is None or not passing:
                    return reply
                if (wait := max(wait, int(asked) if asked.isdecimal() else 0)) > _LONGEST_WAIT:
                    return reply
            await self._allowance.back_off(wait)

    @contextmanager
    def _reading(self, reply: "httpx.Response") -> Iterator[Any]:
        """The body of a reply. A refusal, or a body of another shape, is a `StoreError`."""
        try:
            if reply.is_success and (body := reply.json())["success"]:
                yield body
                return
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        words = " ".join(reply.text[:2000].replace(self._token, "[hidden]")[:500].split())
        if asked := reply.headers.get("retry-after"):
            words += f" (It asks for a wait of {asked} s.)"
        raise StoreError(f"Workers KV answered {reply.status_code}: {words}")


def _batches(parts: Mapping[str, bytes]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for name, part in parts.items():
        if batch and (len(batch) == _WRITTEN or size + len(part) > _REQUEST_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(name)
        size += len(part)
    if batch:
        yield batch
