"""agentkit: one kernel under which any kind of agent can call any other."""

import logging

from agentkit._agents._base import AgentOptions, BaseAgent
from agentkit._agents._context import Context
from agentkit._agents._facts import AgentConfig, AgentInfo, AgentStats
from agentkit._agents._function import FunctionAgent
from agentkit._agents._runtime import Runtime
from agentkit._backends._memory_bus import MemoryBus
from agentkit._backends._memory_store import MemoryStore
from agentkit._backends._sqlite import SQLiteStore
from agentkit._calls._middleware import Call, Middleware, Proceed
from agentkit._guards._budget import Budget
from agentkit._guards._policy import Policy
from agentkit._ports._bus import Bus, Inbox
from agentkit._ports._model import Embedder, Model, ModelChoice, StreamingModel, Tier
from agentkit._ports._store import Append, Check, Delete, Entry, Put, Store, Write
from agentkit._runs._checking import RunCheck
from agentkit._runs._handle import RunHandle
from agentkit._runs._options import RunOptions
from agentkit._storage._headers import RunInfo, RunStatus
from agentkit._storage._schedules import ScheduleInfo
from agentkit._tools._registry import ToolRegistry
from agentkit._tools._tool import Tool, tool
from agentkit._tracing._configure import configure_tracing
from agentkit._tracing._spans import TracedRun, TracedSpan
from agentkit._tracing._store import TraceStore
from agentkit._tracing._tree import format_trace
from agentkit._values._chat import (
    ChatMessage,
    Image,
    ModelRequest,
    ModelResponse,
    Text,
    ToolCall,
    ToolSpec,
)
from agentkit._values._errors import (
    AgentkitError,
    AgentLost,
    AgentStopped,
    BudgetExceeded,
    BusError,
    Conflict,
    ContextOverflow,
    DataError,
    DepthExceeded,
    HandedBack,
    InvalidArguments,
    InvalidOutput,
    LeaseLost,
    LimitExceeded,
    MailboxFull,
    MissingExtra,
    ModelError,
    NoRoute,
    NotExecuted,
    NotFound,
    OutcomeUnknown,
    PolicyDenied,
    Rejected,
    RemoteError,
    ReplayDiverged,
    RunCancelled,
    RunConflict,
    RunPaused,
    RunTimeout,
    SessionPaused,
    SignalTimeout,
    StoreError,
    ToolCrashed,
    ToolError,
    UnknownReceiver,
    UnknownTool,
    UsageError,
)
from agentkit._values._events import (
    AgentFinishedEvent,
    AgentStartedEvent,
    DecisionEvent,
    Event,
    PartialOutputEvent,
    PausedEvent,
    ReasoningEvent,
    ResultEvent,
    RunStartedEvent,
    TextEvent,
    TextResetEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from agentkit._values._files import File
from agentkit._values._limits import Queue, RateLimit
from agentkit._values._message import Message, Performative
from agentkit._values._pending import Approver, Decision, Pending, PendingKind
from agentkit._values._result import CallRecord, Result
from agentkit._values._retry import Retry
from agentkit._values._task import Capability, Task
from agentkit._values._trust import Trust
from agentkit._values._usage import Price, Usage
from agentkit._values._waits import Wait, WaitKind

__all__ = [
    "AgentConfig",
    "AgentFinishedEvent",
    "AgentInfo",
    "AgentLost",
    "AgentOptions",
    "AgentStartedEvent",
    "AgentStats",
    "AgentStopped",
    "AgentkitError",
    "Append",
    "Approver",
    "BaseAgent",
    "Budget",
    "BudgetExceeded",
    "Bus",
    "BusError",
    "Call",
    "CallRecord",
    "Capability",
    "ChatMessage",
    "Check",
    "Conflict",
    "Context",
    "ContextOverflow",
    "DataError",
    "Decision",
    "DecisionEvent",
    "Delete",
    "DepthExceeded",
    "Embedder",
    "Entry",
    "Event",
    "File",
    "FunctionAgent",
    "HandedBack",
    "Image",
    "Inbox",
    "InvalidArguments",
    "InvalidOutput",
    "LeaseLost",
    "LimitExceeded",
    "MailboxFull",
    "MemoryBus",
    "MemoryStore",
    "Message",
    "Middleware",
    "MissingExtra",
    "Model",
    "ModelChoice",
    "ModelError",
    "ModelRequest",
    "ModelResponse",
    "NoRoute",
    "NotExecuted",
    "NotFound",
    "OutcomeUnknown",
    "PartialOutputEvent",
    "PausedEvent",
    "Pending",
    "PendingKind",
    "Performative",
    "Policy",
    "PolicyDenied",
    "Price",
    "Proceed",
    "Put",
    "Queue",
    "RateLimit",
    "ReasoningEvent",
    "Rejected",
    "RemoteError",
    "ReplayDiverged",
    "Result",
    "ResultEvent",
    "Retry",
    "RunCancelled",
    "RunCheck",
    "RunConflict",
    "RunHandle",
    "RunInfo",
    "RunOptions",
    "RunPaused",
    "RunStartedEvent",
    "RunStatus",
    "RunTimeout",
    "Runtime",
    "SQLiteStore",
    "ScheduleInfo",
    "SessionPaused",
    "SignalTimeout",
    "Store",
    "StoreError",
    "StreamingModel",
    "Task",
    "Text",
    "TextEvent",
    "TextResetEvent",
    "Tier",
    "Tool",
    "ToolCall",
    "ToolCallEvent",
    "ToolCrashed",
    "ToolError",
    "ToolRegistry",
    "ToolResultEvent",
    "ToolSpec",
    "TraceStore",
    "TracedRun",
    "TracedSpan",
    "Trust",
    "UnknownReceiver",
    "UnknownTool",
    "Usage",
    "UsageError",
    "Wait",
    "WaitKind",
    "Write",
    "configure_tracing",
    "format_trace",
    "tool",
]

# Without a handler of its own, Python would print the library's warnings to stderr.
logging.getLogger("agentkit").addHandler(logging.NullHandler())
