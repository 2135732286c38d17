"""The JSON bodies of the console's own routes. `frontend/src/api/types.ts` has the same shapes."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from agentkit_http import _models as api


class Session(BaseModel):
    """Who is signed in, and the server's time."""

    user_id: str | None
    tenant_id: str | None
    now: float
    id_prefix: str
    """Begins the id of each session that this operator has started."""


class Item(api.PendingItem):
    """A pending item, with what a person needs in order to answer it."""

    prompt: str
    tool_description: str
    may_answer: bool


class RunDetails(api.RunSummary):
    """A run without its calls, which its steps show."""

    data: dict[str, Any]
    output: Any
    tokens: int
    usd: float
    duration: float
    trust: str
    version: str | None
    queue: str | None
    questions: list[Item]
    signals: list[dict[str, Any]]
    files: list[str]


class ToolSummary(BaseModel):
    name: str
    description: str
    parameters: list[str]
    traits: list[str]


class PanelSummary(BaseModel):
    title: str
    empty: str
    input_label: str | None
    needs_input: bool


class AgentSummary(api.Agent):
    design: str
    state: str
    tool_count: int
    examples: list[str]
    """Prompts to try."""


class AgentDetails(AgentSummary):
    tools: list[ToolSummary]
    tool_sources: list[str]
    panels: list[PanelSummary]
    has_hidden_panels: bool


class PanelRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    agent: str
    title: str
    text: str = Field(default="", max_length=10_000)


class PanelContent(BaseModel):
    notes: list[str]
    rows: list[dict[str, Any]]
    is_cut_short: bool


class Spending(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    calls: int = 0


class UsageReport(BaseModel):
    """What was spent in each of several equal periods, and by each agent and model."""

    total: Spending
    periods: list[Spending]
    agents: dict[str, Spending]
    models: dict[str, Spending]


class QueueSummary(BaseModel):
    name: str
    waiting: int = 0
    running: int = 0
    oldest_at: float | None = None


class ScheduleSummary(BaseModel):
    name: str
    agent: str
    prompt: str
    cron: str | None
    timezone: str | None
    every: float | None
    next_at: float
    last_run_id: str | None


class Workload(BaseModel):
    queues: list[QueueSummary]
    is_cut_short: bool
    """Only the newest runs were counted."""
    schedules: list[ScheduleSummary]
