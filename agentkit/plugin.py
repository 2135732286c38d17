"""This module has the names that plugins need in addition to those in `agentkit`."""

from agentkit._agents._base import has_default_timeout
from agentkit._agents._context import (
    current_context,
    forbidden_tools,
    inherited_terms,
    suspend_on_store_error,
)
from agentkit._agents._guarding import guard_output, has_guard, has_outer_guard
from agentkit._agents._inline_scope import InlineScope
from agentkit._agents._inspector import Inspector
from agentkit._agents._output_types import describe_output_type, set_output_type
from agentkit._agents._own_timeout import declare_own_timeout, own_timeout, watch_timeout_clock
from agentkit._agents._plugins import Hooks, hookimpl
from agentkit._agents._replay import (
    block_if_unreplayed,
    block_run,
    is_checking_runs,
    peek_record,
    read_recorded_values,
    redo_on_retry,
    resolve_scope_alias,
    undo_on_failure,
)
from agentkit._ports._store import key_parts, list_pages, store_key
from agentkit._recall._compaction import compaction_point, summarise
from agentkit._recall._search import Hit, SearchIndex
from agentkit._storage._files import FileStore
from agentkit._tools._registry import ToolLike
from agentkit._tools._source import ToolSource
from agentkit._tools._tool import ToolOptions
from agentkit._tracing._tree import printable
from agentkit._values._arguments import check_count, check_function
from agentkit._values._clock import wall_time
from agentkit._values._durations import positive_seconds
from agentkit._values._error_codec import dump_error, load_error
from agentkit._values._errors import safe_message, suggest
from agentkit._values._events import all_events
from agentkit._values._extras import require
from agentkit._values._json import digest, from_json, new_id, to_data, to_json
from agentkit._values._listening import listen_tcp
from agentkit._values._owner import DataOwner
from agentkit._values._panels import Panel, PanelQuery
from agentkit._values._per_loop import PerLoop
from agentkit._values._result import had_effect
from agentkit._values._schema import schema_errors
from agentkit._values._signal import Signal
from agentkit._values._trust import lowest_trust
from agentkit._values._type_names import load_output

__all__ = [
    "DataOwner",
    "FileStore",
    "Hit",
    "Hooks",
    "InlineScope",
    "Inspector",
    "Panel",
    "PanelQuery",
    "PerLoop",
    "SearchIndex",
    "Signal",
    "ToolLike",
    "ToolOptions",
    "ToolSource",
    "all_events",
    "block_if_unreplayed",
    "block_run",
    "check_count",
    "check_function",
    "compaction_point",
    "current_context",
    "declare_own_timeout",
    "describe_output_type",
    "digest",
    "dump_error",
    "forbidden_tools",
    "from_json",
    "guard_output",
    "had_effect",
    "has_default_timeout",
    "has_guard",
    "has_outer_guard",
    "hookimpl",
    "inherited_terms",
    "is_checking_runs",
    "key_parts",
    "list_pages",
    "listen_tcp",
    "load_error",
    "load_output",
    "lowest_trust",
    "new_id",
    "own_timeout",
    "peek_record",
    "positive_seconds",
    "printable",
    "read_recorded_values",
    "redo_on_retry",
    "require",
    "resolve_scope_alias",
    "safe_message",
    "schema_errors",
    "set_output_type",
    "store_key",
    "suggest",
    "summarise",
    "suspend_on_store_error",
    "to_data",
    "to_json",
    "undo_on_failure",
    "wall_time",
    "watch_timeout_clock",
]
