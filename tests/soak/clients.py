"""The users and the operator. They reach the servers only over HTTP, and repeat what fails."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import httpx

FINAL = ("completed", "failed", "cancelled")


class Unexpected(Exception):
    """A server gave an answer that it should not have given."""


def expect(actual, wanted):
    if actual != wanted:
        raise Unexpected(f"expected {wanted!r}, but got {actual!r}")


@dataclass
class Job:
    """One piece of business, and what it should have caused once it is finished."""

    id: str
    kind: str
    effects: list[str] = field(default_factory=list)
    model_calls: int = 0
    tokens: int = 0
    """What its runs say that they spent."""
    run_ids: list[str] = field(default_factory=list)
    problem: str | None = "it did not finish"


class Clients:
    """Each name in `KINDS` is a method that takes one job from start to finish."""

    KINDS = ("conversation", "delivered", "lost", "cancelled", "invoice", "plan", "auction")

    def __init__(self, http, servers, ledger, random):
        self.jobs, self.counts, self.blocked = [], Counter(), set()
        self._http, self._servers, self._ledger, self._random = http, servers, ledger, random

    async def do_job(self):
        kind = self.KINDS[len(self.jobs) % len(self.KINDS)]
        self.jobs.append(job := Job(f"{kind}-{len(self.jobs)}", kind))
        try:
            await getattr(self, kind)(job)
        except Unexpected as error:
            job.problem = str(error)
            print(f"{job.id}: {error}", flush=True)
        else:
            job.problem = None

    # Jobs

    async def conversation(self, job):
        job.effects, job.model_calls = ["note", "credit"], 5
        for turn, name in enumerate(["", " note", " credit"], 1):
            run_id = await self._start(job, "chat", job.id + name, session_id=job.id)
            result = await self._follow(run_id)
            job.tokens += tokens_in(result)
            expect(result["output"] or result["error"], f"turn {turn}")

    async def delivered(self, job):
        job.effects, job.model_calls = ["charge", "book", "review"], 1
        run_id = await self._place_order(job, patience=3600)
        await anyio.sleep(self._random.uniform(0, 15))
        for _ in range(2):  # The run may have ended by the second, which gives a 404.
            path = f"/v1/runs/{run_id}/signals/delivered?key=van"
            await self.request("POST", path, job.id, allowed=[404])
        await self._finish(job, run_id, job.id)

    async def lost(self, job):
        job.effects = ["charge", "book", "refund"]
        await self._finish(job, await self._place_order(job, patience=8), "SignalTimeout")

    async def cancelled(self, job):
        job.effects = ["charge", "book", "refund"]
        run_id = await self._place_order(job, patience=3600)
        while not self._ledger.has(job.id, "book"):
            await anyio.sleep(1)
        await self.request("POST", f"/v1/runs/{run_id}/cancel")
        await self._finish(job, run_id, "RunCancelled")

    async def invoice(self, job):
        job.effects, job.model_calls = ["charge", "post"], 1
        run = await self._until(await self._start(job, "invoices", job.id))
        # If a kill hid the refusal, the operator has had the call made again, and it succeeded.
        run_id = await self._retry(job, run) if run["status"] == "failed" else run["run_id"]
        await self._finish(job, run_id, "done")

    async def plan(self, job):
        job.effects, job.model_calls = ["reserve", "dispatch"], 1
        planner = f"planner-{self._random.choice('ab')}"
        run_id = await self._start(job, planner, "restock", data={"job": job.id})
        await self._finish(job, run_id, "done")

    async def auction(self, job):
        job.effects, job.model_calls = ["haul"], 1
        run_id = await self._start(job, f"pool-{self._random.choice('ab')}", job.id)
        await self._finish(job, run_id, "done")

    async def _place_order(self, job, patience):
        """Return the order's run, once it is past the bug of the faulty release."""
        run_id = await self._start(job, "orders", job.id, data={"patience": patience})
        while not self._ledger.has(job.id, "charge"):
            await anyio.sleep(2)
            if (run := await self._get(run_id))["status"] in FINAL:
                if self._ledger.has(job.id, "charge"):
                    break
                expect(outcome_of(run), "KeyError")
                run_id = await self._retry(job, run)
        return run_id

    async def _retry(self, job, run):
        retry = await self.request("POST", f"/v1/runs/{run['run_id']}/retry")
        self.counts["retried runs"] += 1
        job.run_ids.append(retry["run_id"])
        return retry["run_id"]

    async def _finish(self, job, run_id, outcome):
        run = await self._until(run_id)
        job.tokens += tokens_in(run)
        if outcome_of(run) != outcome:
            raise Unexpected(f"run {run_id} ended with {run['output'] or run['error']!r}")

    # The operator

    async def answer_questions(self):
        """Approve calls, and settle those in doubt by looking at the ledger."""
        while True:
            await anyio.sleep(2)
            for item in (await self.request("GET", "/v1/pending"))["items"]:
                path, body = f"/v1/pending/{item['id']}/approve", None
                if item["kind"] == "in_doubt" and self._has_happened(item):
                    path, body = f"/v1/pending/{item['id']}/resolve", {"output": "done"}
                await self.request("POST", path, body, allowed=[404, 409])
                self.counts[f"{item['kind']} items"] += 1
            blocked = await self.request("GET", "/v1/runs?status=blocked")
            self.blocked.update(run["run_id"] for run in blocked["items"])

    def _has_happened(self, item):
        if item["tool"] is None:  # An auction's worker was lost.
            return self._ledger.has(item["arguments"]["task"]["prompt"], "haul")
        what = item["tool"].removesuffix("_card")
        is_refund = what == "charge" and "undo" in item["reason"].lower()
        return self._ledger.has(item["arguments"]["job"], "refund" if is_refund else what)

    async def probe(self):
        """Return the measurements of server 0, or None if another server took the run over."""
        body, server = {"agent": "probe", "prompt": "measure"}, self._servers[0]
        accepted = await self.request("POST", "/v1/runs", body, servers=[server])
        sample = (await self._until(accepted["run_id"]))["output"]
        return sample if sample and sample["process"] == server.process.pid else None

    # HTTP

    async def request(self, method, path, body=None, *, servers=None, allowed=()):
        while True:
            with suppress(httpx.TransportError):
                url = await self._choose(servers or self._servers)
                reply = await self._http.request(method, url + path, json=body)
                if reply.is_success or reply.status_code in allowed:
                    return reply.json()
                if reply.status_code != 503:
                    raise Unexpected(f"{method} {path} gave {reply.status_code}: {reply.text}")
            await anyio.sleep(1)

    async def _choose(self, servers):
        while not (urls := [server.url for server in servers if server.url]):
            await anyio.sleep(0.5)
        return self._random.choice(urls)

    async def _start(self, job, agent, prompt, **fields):
        body = {"agent": agent, "prompt": prompt, "run_id": f"{job.id}.{len(job.run_ids)}"} | fields
        servers = self._servers[1:] if agent.endswith("-b") else self._servers
        run_id = (await self.request("POST", "/v1/runs", body, servers=servers))["run_id"]
        job.run_ids.append(run_id)
        return run_id

    async def _get(self, run_id):
        return await self.request("GET", f"/v1/runs/{run_id}")

    async def _until(self, run_id):
        while (run := await self._get(run_id))["status"] not in FINAL:
            await anyio.sleep(3)
        return run

    async def _follow(self, run_id):
        """Read a run's events to its result, from any server, with none missing or repeated."""
        seen = 0
        while True:
            url = f"{await self._choose(self._servers)}/v1/runs/{run_id}/events"
            with suppress(httpx.TransportError):
                async with self._http.stream("GET", url, params={"after": seen}) as reply:
                    if reply.status_code != 503:
                        expect(reply.status_code, 200)
                    async for line in reply.aiter_lines():
                        if line.startswith("data: "):
                            event = json.loads(line.removeprefix("data: "))
                            expect(event["id"], seen := seen + 1)
                            if event["type"] == "result":
                                return event["result"]
            self.counts["reconnected streams"] += 1
            await anyio.sleep(1)


def outcome_of(run):
    return run["error"]["type"] if run["error"] else run["output"]


def tokens_in(run):
    return run["usage"]["input_tokens"] + run["usage"]["output_tokens"]
