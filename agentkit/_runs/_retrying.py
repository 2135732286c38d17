"""Continuing a failed run as a new run: `Runtime.retry`."""

from contextlib import suppress
from typing import Any

from agentkit._runs._config import RunConfig
from agentkit._runs._manager import RunManager
from agentkit._runs._options import RetryOptions, timeout_seconds
from agentkit._runs._request import RunRequest
from agentkit._storage._header_store import StoredHeader
from agentkit._storage._headers import RunHeader, public_status
from agentkit._storage._listing import list_runs
from agentkit._storage._retries import store_retry
from agentkit._values._errors import Conflict, UsageError
from agentkit._values._json import digest

_CARRIED_OVER = ("trust", "model", "needs", "cause", "auto", "events", "queue", "remote")
_ADVICE = {
    "blocked": "Resume it with code that matches its journal.",
    "cancelled": "Start a new run instead.",
    "completed": "Its result stands.",
    "undoing": "Its calls are being undone, so start a new run instead.",
}


async def retry_request(manager: RunManager, run_id: str, options: RetryOptions) -> RunRequest:
    """Store the retry of a run unless it exists, and return the request that executes it.

    Raises:
        NotFound: There is no such run, or its agent is not started here.
        UsageError: The run cannot be retried, or an option is wrong.
    """
    if unknown := options.keys() - RetryOptions.__optional_keys__:
        raise UsageError(
            f"A retry has no option {min(unknown)!r}. It takes budget, timeout, deps, approver "
            "and model, and keeps the other options of the run that failed."
        )
    services, headers = manager.services, manager.services.repository.headers
    if isinstance(model := options.get("model"), str):
        services.find_model(model)  # a misspelling must not use up the retry
    await headers.make_current()
    while "retried_as" not in (failed := await headers.get(run_id)).header:
        await _check_can_retry(manager, failed)
        header = _header_of_retry(manager, failed, options)
        new_id = "retry-" + digest([run_id, failed.header["started"]])
        with suppress(Conflict):  # somebody else has retried it
            await store_retry(services.store, headers, failed, new_id, header)
    retry = await headers.get(failed.header["retried_as"])
    objects: Any = {name: options.get(name) for name in ("deps", "approver", "model")}
    return await manager.unattended_request(retry.run_id, retry.header, objects)


async def _check_can_retry(manager: RunManager, failed: StoredHeader) -> None:
    run_id, header, _ = failed
    if (status := public_status(header)) != "failed":
        advice = _ADVICE.get(status, "It is still open, so resume it or wait for it.")
        raise UsageError(
            f"Run {run_id!r} is {status}, and only a failed run can be retried. {advice}"
        )
    if "parent" in header:
        raise UsageError(
            f"Run {run_id!r} is a child of run {header['parent']!r}. Retry that run, which "
            "continues its children."
        )
    if (later_id := await _later_turn(manager, failed)) is not None:
        raise UsageError(
            f"Run {run_id!r} cannot be retried, because its session has moved on with run "
            f"{later_id!r}. Send the prompt again as a new turn."
        )


async def _later_turn(manager: RunManager, failed: StoredHeader) -> str | None:
    """Return the id of a later run in the same session, unless it failed before any reply."""
    repository, config = manager.services.repository, failed.header["terms"]
    filters = {"session_id": config.get("session_id") or "", "is_root": True}
    tenant_id, after = config.get("tenant_id"), None
    while page := await list_runs(
        manager.services.store,
        repository.headers,
        filters,
        tenant_id=tenant_id,
        limit=20,
        after=after,
    ):
        for after, header, _ in page:
            if after == failed.run_id:
                return None
            if any(
                header["terms"].get(name) != config.get(name) for name in ("tenant_id", "user_id")
            ):
                continue
            if (
                header["status"] != "failed"
                or (await repository.load(after, header)).result().steps
            ):
                return after
    return None


def _header_of_retry(manager: RunManager, failed: StoredHeader, options: RetryOptions) -> RunHeader:
    """The run is stored as paused, so that another process goes on with it if this one dies."""
    old, leases = failed.header, manager.services.leases
    agent, now = manager.resume_request(failed.run_id, old).agent, leases.clock.estimate()
    header = RunHeader(
        agent=old["agent"],
        task=old["task"],
        terms={**old["terms"]},
        status="paused",
        started=now,
        timeout=timeout_seconds(options["timeout"]) if "timeout" in options else old.get("timeout"),
        version=agent.version,
        pending=[],
        waits=[],
        wake={"event": now + leases.ttl},
    )
    header.update({name: old[name] for name in _CARRIED_OVER if name in old})  # type: ignore[literal-required,typeddict-item]
    if "budget" in options:
        config = RunConfig()
        config.add_budgets(options["budget"] or ())
        header["terms"]["budgets"] = config.dump().get("budgets", [])
    return header
