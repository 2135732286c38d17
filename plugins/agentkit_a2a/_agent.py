"""An agent that stands for an outside one, which it reaches over A2A."""

import math
import re
from base64 import b64decode
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack
from urllib.parse import urlsplit

from agentkit import (
    AgentOptions,
    BaseAgent,
    Context,
    File,
    Rejected,
    Task,
    Tool,
    ToolError,
    UsageError,
)
from agentkit.plugin import digest, require, to_data

if TYPE_CHECKING:
    from agentkit_a2a._client import Connection, Snapshot

_ANY_OBJECT = {"type": "object"}


class A2AAgent(BaseAgent[Any]):
    """Stands for an outside A2A agent. Run it, delegate to it, or use it as a tool.

    Each message is a call of the tool `a2a_send`, so policies apply to it, and a replay does not
    send it again. The output is untrusted. If the outside agent needs input, the run pauses.

    Args:
        url: Where the agent is. Its card must be at `/.well-known/agent-card.json` below this.
        name: Identifies the agent in runs and traces. By default it is the URL's host and path.
        headers: Are sent with every request, such as `Authorization`. They are never stored.
        usd_per_task: What each task costs. It is charged to the run's budgets, in addition to
            the usage that the agent reports if agentkit serves it.
        **options: The options of any agent.

    Raises:
        UsageError: The URL is not a plain `http` or `https` URL, or an option is not valid.
        MissingExtra: The `a2a` extra is not installed.
    """

    def __init__(
        self,
        url: str,
        *,
        name: str | None = None,
        headers: Mapping[str, str] | None = None,
        usd_per_task: float = 0.0,
        **options: Unpack[AgentOptions],
    ) -> None:
        require("a2a.client", extra="a2a")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("url must be an address such as 'https://example.com/a2a/helper'.")
        if "@" in parts.netloc or parts.query:
            raise UsageError("The URL cannot have a password or a query. Use headers= instead.")
        if not 0 <= usd_per_task < math.inf:
            raise UsageError(f"usd_per_task must be 0 or more, but got {usd_per_task!r}.")
        super().__init__(name or f"{parts.hostname}{parts.path}".rstrip("/"), **options)
        self._url = url
        self._headers = dict(headers or {})
        self._usd_per_task = usd_per_task

    def settings(self) -> Mapping[str, Any]:
        return {"url": self._url}

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        from agentkit_a2a._client import Connection

        ctx.check_url(self._url)
        exchange = _Exchange(Connection(self._url, self._headers), ctx)
        # The outside agent learns neither who the user is nor our id for the session.
        context_id = digest([ctx.tenant_id, ctx.user_id, ctx.session_id, self._url])
        await exchange.send(_values_in(task), context_id=context_id)
        if self._usd_per_task:
            ctx.charge(usd=self._usd_per_task)
        return await exchange.finish()


def _values_in(task: Task[Any]) -> list[Any]:
    values: list[Any] = [task.prompt or None, dict(task.data) or None, *task.files]
    for image in task.images:
        if embedded := re.fullmatch(r"data:([^;,]+);base64,(.*)", image.url, re.DOTALL):
            values.append(File.from_bytes(b64decode(embedded[2]), embedded[1]))
        else:
            values.append({"url": image.url, "media_type": "image/*"})
    return values


class _Exchange:
    """One task of the outside agent, from the first message to its end."""

    def __init__(self, connection: "Connection", ctx: Context[Any]) -> None:
        self._connection = connection
        self._ctx = ctx
        self._task: Snapshot
        self._tokens, self._usd = 0, 0.0

    async def send(self, values: list[Any], **ids: Any) -> None:
        async def send(arguments: dict[str, Any], ctx: Context[Any]) -> Any:
            parts = [*arguments["parts"], *files] or [""]
            return await self._connection.send(parts, message_id=ctx.idempotency_key, **ids)

        tool = Tool("a2a_send", handler=send, parameters=_ANY_OBJECT, untrusted=True)
        files = [value for value in values if isinstance(value, File)]  # too large for arguments
        parts = [value for value in values if not isinstance(value, File | None)]
        task = to_data(await self._ctx.call_tool(tool, {"parts": parts}))
        if not (isinstance(task, dict) and {"id", "state"} <= task.keys()):
            # The call was in doubt, and a person has supplied the agent's answer.
            task = {"id": "", "state": "completed", "output": task}
        empty: Any = {"context_id": "", "message": "", "pending": [], "tokens": 0, "usd": 0.0}
        self._task = empty | task

    async def finish(self) -> Any:
        """Wait for the task, answer its questions, and return its output."""
        try:
            while await self._wait() == "input_required":
                await self._answer()
        except BaseException:
            if not self._ctx.suspending:  # otherwise the run will come back for the task
                await self._connection.cancel(self._task["id"])
            raise
        if self._task["state"] != "completed":
            state, why = self._task["state"].replace("_", " "), self._task["message"][:1000]
            raise ToolError(f"The A2A agent's task has the state {state!r}. {why}".strip())
        return self._task["output"]

    async def _wait(self) -> str:
        from agentkit_a2a._client import is_working

        if is_working(self._task):
            wait = partial(self._connection.wait, self._task["id"])
            self._task = await self._ctx.record_wait("a2a_task", wait)
        tokens, usd = self._task["tokens"] - self._tokens, self._task["usd"] - self._usd
        if tokens > 0 or usd > 0:
            self._ctx.charge(tokens=max(tokens, 0), usd=max(usd, 0))
            self._tokens, self._usd = self._task["tokens"], self._task["usd"]
        return self._task["state"]

    async def _answer(self) -> None:
        """The run's own user answers a question, but only an operator answers an approval."""
        task = self._task
        item = task["pending"][0] if task["pending"] else {"kind": "external"}
        answer: Any
        if item.get("kind") == "external":
            question = {"question": task["message"], "details": item.get("arguments")}
            reply = Tool("a2a_reply", handler=lambda _: None, parameters=_ANY_OBJECT, external=True)
            answer = await self._ctx.call_tool(reply, question)
        else:
            details = {"tool": item.get("tool"), "arguments": item.get("arguments")}
            decision = await self._ctx.ask(task["message"], arguments=details)
            if decision.arguments not in (None, details):
                raise Rejected("The arguments of an outside agent's call cannot be edited.")
            answer = {"approved": bool(decision), "reason": decision.reason}
        named = {"pendingId": str(item["id"])} if "id" in item else None
        await self.send([answer], task_id=task["id"], context_id=task["context_id"], metadata=named)
