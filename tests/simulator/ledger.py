"""What really happened, as seen from outside the library."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import trio


@dataclass(frozen=True)
class Answer:
    """One answer of a model. Its text has a unique `receipt`, which shows whether it was stored."""

    name: str
    run_id: str
    tokens: int
    receipt: str
    lease_in_doubt: bool  # Its process had been cut off for long enough to lose its runs.


class Ledger:
    """Names are those of the scenario's nodes.

    A task that is awarded again runs under a new run id, and may then repeat everything but its
    tools' effects. So all other entries are kept by name and run id.
    """

    def __init__(self):
        self.timeline = []
        self.effects = Counter()
        self.tool_starts = []  # The name, the time, and whether it had been approved by then.
        self.running_tools = Counter()
        self.approved = set()
        self.answers = []
        self.charges = {}  # The tokens of every charge that was made.
        self.awaited_charges = set()
        self.step_values = defaultdict(set)
        self.writes = set()  # The writes that the library has acknowledged.
        self.repeated_beliefs = set()
        self.unknown_plans = {}  # For each goal, the plan that met an unknown outcome.
        self.unsafe_fallbacks = set()
        self.failures = set()  # The class names of the errors that delegates ended with.
        self.branches_cut = False
        self.replies_cut = False  # A model was cancelled, and not by a pause or a crash.
        self.tools_cut = set()  # The tools that were running when a branch of a gather failed.
        self.in_failed_gathers = set()  # All nodes of the gathers in which a branch failed.
        self.unresolvable_doubts = set()
        self.caller_cancelled = False
        self.cancelled_at = None
        self.crashes = []
        self.retry_refusal = None
        self.undone = Counter()
        self.running_undos = Counter()
        self.failed_once = set()  # The undos that have had their one failure.
        self.refused_once = set()  # The same for tools that are tried again.
        self.sleeps_begun = {}  # When each sleep was first reached.
        self.early_wakes = set()
        self.signals_wanted = set()
        self.consumers = defaultdict(set)  # The waits that got each signal.
        self.most_in_queue = 0  # The most runs of the queue that were stored as running at once.

    def log(self, who, text):
        self.timeline.append((trio.current_time(), who, text))

    def format_timeline(self):
        return "\n".join(f"{at:8.3f}  {who:<8} {text}" for at, who, text in self.timeline)
