"""An agent that stands for one on the bus. Each task becomes a child run of the caller's."""

import math
import time
from typing import TYPE_CHECKING, Any, Unpack

import anyio

from agentkit._agents._base import AgentOptions, BaseAgent
from agentkit._agents._grant import Grant
from agentkit._agents._replies import CANCEL, TASK, Exchange, tell
from agentkit._calls._asking import decide, park
from agentkit._journal._headers import FINAL, cancel_tree, run_key, stored_result
from agentkit._journal._journal import Record, read_records
from agentkit._runs._context import Context
from agentkit._runs._messaging import bus_span
from agentkit._runs._root import Run
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import (
    AgentLost,
    AgentStopped,
    BusError,
    MailboxFull,
    OutcomeUnknown,
    RunCancelled,
    StoreError,
    UnknownReceiver,
)
from agentkit._values._events import load_event
from agentkit._values._json import digest, to_data
from agentkit._values._message import Message
from agentkit._values._pending import Pending, load_pending
from agentkit._values._result import Result, had_effect
from agentkit._values._task import Task
from agentkit._values._usage import dump_usage

if TYPE_CHECKING:
    from agentkit._agents._runtime import Runtime


class RemoteAgent(BaseAgent[Any]):
    def __init__(
        self, runtime: "Runtime", name: str, lease: float, **options: Unpack[AgentOptions]
    ) -> None:
        options.setdefault("timeout", None)
        super().__init__(name, **options)
        self._agentkit.remote = True
        self._agentkit.runtime = self._home = runtime
        self._lease = lease

    async def handle(self, task: Task[Any], ctx: Context[Any]) -> Any:
        child = _Child(self._home, self.name, self._lease, task, ctx)
        try:
            return await child.result()
        except BaseException:
            if not ctx.suspending:
                with anyio.move_on_after(5, shield=True):
                    await child.withdraw()
            raise
        finally:
            child.count()


class _Child:
    """The caller's side of a child run.

    Its one record holds the child's id, its totals as last reported, and then how it ended.
    """

    def __init__(
        self, home: "Runtime", name: str, lease: float, task: Task[Any], ctx: Context[Any]
    ) -> None:
        self._home, self._name, self._lease, self._task, self._ctx = home, name, lease, task, ctx
        run = self._run = ctx._run
        self._id = "child-" + digest([run.run_id, run.nonce, ctx._path])
        self._key = ctx._path + "/child"
        self._record: Record = run.journal.earlier.pop(self._key, {})
        self._grant = Grant(ctx, self._id, self._record)
        self._decisions: dict[str, Any] = {}
        self._address: str | None = None  # of the runtime that has the task
        self._here = False

    async def result(self) -> Any:
        ctx, record = self._ctx, self._record
        relayed = [
            r for key, r in self._run.journal.earlier.items() if key.startswith(self._key + "/")
        ]
        self._run.journal.take_under(self._key)
        self._decisions = {r["item"]["id"]: r["decision"] for r in relayed if "decision" in r}
        await self._relay([load_pending(r["item"]) for r in relayed if "decision" not in r])
        while "end" not in record:
            result = await self._attempt()
            if result is not None and result.status == "paused":
                fresh = [item for item in result.pending if item.id not in self._decisions]
                if len(waiting := await self._relay(fresh)) == len(fresh):
                    await park(ctx, waiting or result.pending)
        end = record["end"]
        ctx.lower_trust(end.get("trust", "trusted"))
        if "doubt" in end:
            return await self._settle_doubt(end["doubt"], load_error(end["error"]))
        error = load_error(end["error"]) if end.get("error") else None
        status: Any = "failed" if error else "completed"
        return Result(
            status=status, output=end.get("out"), error=error, agent=end["by"], run_id=self._id
        )

    def count(self) -> None:
        self._ctx._work.add_records([self._record])

    async def withdraw(self) -> None:
        """The caller has given up, so the child must stop, or never begin."""
        if not self._record or "end" in self._record:
            return
        if self._address is not None:
            notice = Message(
                "request", protocol=CANCEL, conversation_id=self._id, receiver=self._address
            )
            await tell(self._home.bus, notice)
        try:
            await self._fence(RunCancelled("The caller cancelled the task."))
        except StoreError:
            await self._grant.settle(None)

    async def _relay(self, items: list[Pending]) -> list[Pending]:
        """Make the child's questions the caller's too, and return those still open."""
        waiting = []
        for item in items:
            decision = await decide(self._ctx, f"{self._key}/{item.id}", item, stored=True)
            if decision is None:
                waiting.append(item)
            else:
                self._decisions[item.id] = to_data(decision)
        return waiting

    async def _attempt(self) -> Result[Any] | None:
        run, ctx = self._run, self._ctx
        run.active += 1
        try:
            await run.admit(ctx._path, f"call the remote agent {self._name!r}")
            first = not self._record
            self._note({"child": self._id})
            if run.journal.durable:
                await run.commit()
            async with self._home._replies.exchange(self._id, self._name, ctx) as exchange:
                try:
                    result = await self._converse(exchange, await self._message(), first)
                except AgentLost as error:
                    await self._fence(error)
                    return None
            await self._keep(result)
            return result
        except StoreError as error:
            await run.abort(error, resumable=True)
        finally:
            run.leave()
            if run.suspending:
                await self._grant.release()

    async def _message(self) -> Message:
        run, ctx = self._run, self._ctx
        terms = ctx._terms.dump() | {"budgets": await self._grant.hold()}
        left = anyio.current_effective_deadline() - anyio.current_time()
        content = {
            "task": self._task.to_data(),
            "run_id": self._id,
            "parent": run.run_id,
            "root": run.root_id,
            "timeout": None if math.isinf(left) else max(left, 0.001),
            "beat": min(self._lease, run.core.leases.ttl) / 4,
            "stream": ctx._terms.streaming,
            "decisions": self._decisions,
        }
        return Message(
            "request",
            protocol=TASK,
            content=content,
            conversation_id=self._id,
            reply_to=self._home._replies.address,
            trust=ctx.trust,
            terms=terms,
        )

    async def _converse(self, exchange: Exchange, message: Message, first: bool) -> Result[Any]:
        """Send the task, and again whenever its agent falls silent: a redelivery joins the run."""
        heard, interval, stopped = anyio.current_time(), message.content["beat"] * 3, False
        while (left := heard + self._lease - anyio.current_time()) > 0:
            try:
                with bus_span(self._run.telemetry, "send", self._name, message):
                    await self._home.bus.send(self._name, message)
            except BusError as error:
                gone = isinstance(error, UnknownReceiver)
                if gone and stopped:
                    break
                if first and (
                    gone or isinstance(error, MailboxFull)
                ):  # others may have got through
                    await self._grant.release()
                    self._note({"end": {"error": dump_error(error), "by": self._name}})
                    raise
            first, wait = False, min(interval, left)
            while True:
                reply = None
                with anyio.move_on_after(wait):
                    reply = await exchange.feed.get()
                if reply is None:
                    break
                if isinstance(reply, BaseAgent):
                    return await self._run_here(reply)
                heard, wait = anyio.current_time(), interval
                if (result := self._read(reply)) is not None:
                    return result
                if stopped := reply.performative == "failure":
                    await anyio.sleep(0.01)
                    break
        raise AgentLost(f"Agent {self._name!r} stopped answering.")

    def _read(self, reply: Message) -> Result[Any] | None:
        content = reply.content if isinstance(reply.content, dict) else {}
        if "result" in content:
            return Result.from_data(content["result"])
        for event in content.get("events", ()):
            self._ctx._emit(load_event(event))
        if reply.performative == "confirm":
            if not self._record.get("taken"):
                self._note({"taken": True})
            self._address = content.get("address")
        if reply.performative != "failure" or content.get("stopped"):
            return None
        if "raised" in content:
            error = load_error(content["raised"])
        else:
            error = AgentStopped(str(content.get("error", reply.content)))
        return Result(status="failed", output=None, error=error, agent=self._name, run_id=self._id)

    async def _run_here(self, agent: BaseAgent[Any]) -> Result[Any]:
        """The task reached an agent of this runtime, so it runs under the live context."""
        ctx, core = self._ctx, self._run.core
        self._here = True
        await self._grant.release()
        child = Run(core, agent, self._task, ctx._terms.copy(), self._id, agent.timeout)
        child.parent, child.parent_id, child.root_id = self._run, ctx.run_id, self._run.root_id
        child.trust, child.rechecks = ctx.trust, ctx._rechecks
        result = await child.execute()
        if result.error is not None and child.interrupted(result):
            await self._run.abort(result.error, resumable=True)
        if result.ok and child.data is not None:
            result.output = child.data
        return result

    async def _keep(self, result: Result[Any], **end: Any) -> None:
        fields = {
            "usage": dump_usage(result.usage),
            "steps": result.steps,
            "calls": to_data(result.calls),
        }
        if result.status != "paused":
            error = result.error and dump_error(result.error)
            ending = {"out": to_data(result.output), "error": error, "trust": result.trust}
            fields["end"] = ending | {"by": result.agent} | end
        self._note(fields)
        await self._grant.settle(result.usage, charged=self._here)

    async def _fence(self, error: Exception) -> None:
        """End the child in the store, and keep whatever it is known to have done."""
        core, key = self._run.core, run_key(self._id)
        known = await core.store.get(key) is not None
        unborn = {
            "agent": self._name,
            "task": self._task.to_data(),
            "terms": {},
            "parent": self._run.run_id,
        }
        ended = await cancel_tree(
            core.store, self._id, error, unborn=unborn | {"started": time.time()}
        )
        await core.cancelled(ended, error)
        header = (await core.store.get(key)).value  # type: ignore[union-attr]
        records = await read_records(core.store, key)
        result = stored_result(self._id, header, records)
        if header["status"] in FINAL - {"cancelled"}:
            await self._keep(result)
        elif not known and self._record.get("taken"):  # it is on another store
            self._note({"end": {"error": dump_error(error), "doubt": ["unknown"]}})
            await self._grant.settle(None)
        else:
            effects = [call.tool for call in result.calls if had_effect(call)]
            effects += [
                "a remote call" for r in records.values() if "child" in r and "end" not in r
            ]
            await self._keep(result, **({"doubt": effects} if effects else {}))

    async def _settle_doubt(self, tools: list[str], error: Exception) -> Any:
        decision = await self._ctx.ask(
            f"Agent {self._name!r} was lost after it began {', '.join(dict.fromkeys(tools))}. "
            "Doing its task again could repeat that.",
            kind="in_doubt",
            arguments={"agent": self._name, "task": self._task.to_data(), "tools": tools},
        )
        if decision.action == "resolve":
            return decision.output
        if decision.action == "approve":
            raise error
        raise OutcomeUnknown(f"Agent {self._name!r} was lost, and its task's outcome is unknown.")

    def _note(self, fields: Record) -> None:
        self._record.update(fields)
        self._run.journal.add(self._key, fields)
