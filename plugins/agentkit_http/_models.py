"""The JSON bodies of requests and replies, from which the OpenAPI document is made."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from agentkit import CallRecord, Decision, PendingKind, RunStatus, Trust, Usage, Wait

MAX_ID_LENGTH = 256
ChosenId = Annotated[
    str, Field(min_length=1, max_length=MAX_ID_LENGTH, pattern=r"^[^/\x00-\x1f]+$")
]


class _Request(BaseModel):
    # An unknown field is refused, so a client that sends `user_id` learns that it has no effect.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class _Reply(BaseModel):
    model_config = ConfigDict(
        use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )


class NewFile(_Request):
    """A document or an image for a model to read."""

    data: str = Field(json_schema_extra={"contentEncoding": "base64"})
    """The content, encoded as base64."""
    media_type: str
    """The format, such as `application/pdf`."""
    name: str | None = None


class NewRun(_Request):
    """A task for an agent."""

    agent: str = Field(min_length=1, max_length=200)
    """The agent's name."""
    prompt: str
    """What to do. It may be empty if there is other input."""
    data: dict[str, Any] | None = None
    """Structured input."""
    files: list[NewFile] | None = Field(default=None, max_length=100)
    """They count towards the limit on the size of the body."""
    session_id: ChosenId | None = None
    """Runs that have the same session id are one conversation. By default a new one begins."""
    run_id: ChosenId | None = None
    """Makes the request safe to repeat: the same id and task give the same run."""


class Approval(_Request):
    """Lets a call go ahead, or answers yes."""

    arguments: dict[str, Any] | None = None
    """All of the arguments to use instead of those that were asked for."""


class Rejection(_Request):
    """Refuses a call, or answers no."""

    reason: str | None = None
    """Why. The agent is told."""


class Resolution(_Request):
    """Supplies the outcome of an external tool, or of a call that is in doubt."""

    output: Any
    """What the call returned."""


class FieldProblem(_Reply):
    """What is wrong with one field of a request."""

    field: str
    message: str


class ErrorReply(_Reply):
    """Why a request was refused."""

    # An application that mounts ours answers some malformed paths itself, with only `detail`.
    model_config = ConfigDict(json_schema_serialization_defaults_required=False)

    detail: str
    fields: list[FieldProblem] = []
    """The fields that are wrong, if the request was malformed."""


class RunError(_Reply):
    """Why a run failed or is blocked."""

    type: str
    """The name of the exception's class, such as `BudgetExceeded`."""
    message: str
    """An operator gets the whole message. Others get only what is safe to show."""


class PendingItem(_Reply):
    """A question that a run has put to a person."""

    id: str
    kind: PendingKind
    run_id: str
    agent: str
    tool: str | None
    arguments: dict[str, Any]
    reason: str
    created_at: float
    expires_at: float | None
    user_id: str | None
    tenant_id: str | None
    session_id: str | None
    call_id: str | None
    schema_: dict[str, Any] | None = Field(alias="schema")
    """The JSON Schema that edited arguments must fit."""
    undoing: Literal["call", "undo"] | None
    """If the run is undoing its calls, whether the doubt is about a call or about its undo."""
    decision: Decision | None


class AcceptedRun(_Reply):
    """A run that is stored, and goes on in the background."""

    run_id: str
    """The run's full id. If the client chose one, this ends with it."""
    session_id: str | None
    """Send this with the next run to continue the conversation."""


class RunSummary(_Reply):
    """A run, as it is listed. Times are in seconds since the epoch."""

    run_id: str
    agent: str
    status: RunStatus
    prompt: str
    user_id: str | None
    tenant_id: str | None
    session_id: str | None
    parent_id: str | None
    retry_of: str | None
    retried_as: str | None
    started_at: float
    updated_at: float
    waiting_for: list[Wait]
    error: RunError | None
    records_events: bool
    """Whether the run has an event stream. Every run that was started over HTTP has one."""


class Run(RunSummary):
    """A run with its outcome, or its totals so far."""

    data: dict[str, Any]
    output: Any
    usage: Usage
    trust: Trust
    pending: list[PendingItem]
    """The items that wait for an answer."""
    calls: list[CallRecord]
    """The tool calls. It is empty unless the caller is an operator."""
    trace_id: str | None


class RunResult(_Reply):
    """How a run ended."""

    status: Literal["completed", "failed", "paused"]
    output: Any
    agent: str
    """The agent that gave the answer."""
    run_id: str
    session_id: str | None
    error: RunError | None
    usage: Usage
    trust: Trust
    calls: list[CallRecord]
    """The tool calls. It is empty unless the caller is an operator."""
    trace_id: str | None


class ResultEvent(_Reply):
    """The run ended. This is the last event of a stream."""

    type: Literal["result"] = "result"
    id: int | None
    agent: str
    run_id: str
    result: RunResult


class RunPage(_Reply):
    """Runs, newest first."""

    items: list[RunSummary]
    next: str | None
    """Pass this as `after` to get the next page. It is null on the last page."""


class PendingPage(_Reply):
    """Unanswered items, oldest first."""

    items: list[PendingItem]
    next: str | None
    """Pass this as `after` to get the next page. It is null on the last page."""


class Cancellation(_Reply):
    """The outcome of a request to cancel a run."""

    cancelled: bool
    """It is false if the run had already ended."""


class SentSignal(_Reply):
    """A signal that has been stored."""

    run_id: str
    name: str


class AgentCapability(_Reply):
    """Something that an agent can do."""

    name: str
    description: str


class Agent(_Reply):
    """An agent that the caller can start."""

    name: str
    description: str
    version: str
    capabilities: list[AgentCapability]


class AgentList(_Reply):
    """The agents that the caller can start."""

    items: list[Agent]


class Health(_Reply):
    """The server is taking work, and its store answers."""

    status: Literal["ok"] = "ok"
