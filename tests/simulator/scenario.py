"""Turn a seed into a scenario: plain data that describes a tree of agents and some faults."""

import itertools
from dataclasses import dataclass, field, replace
from random import Random

LEASE = 6.0  # Seconds after which a silent process loses its runs.
REMOTE_LEASE = 48.0  # Seconds after which a caller gives up on a silent remote agent.
SHORT, LONG, VERY_LONG = 1.0, 9.0, 55.0  # Within both leases, between them, and beyond both.


@dataclass(frozen=True)
class Node:
    """An agent, a step or a group of steps.

    Leaving an option out always gives the simplest behaviour, which the shrinker relies on.
    """

    kind: str
    name: str
    options: dict = field(default_factory=dict)
    children: tuple = ()

    def get(self, option, default=None):
        return self.options.get(option, default)

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def describe(self, depth=0):
        lines = [f"{'  ' * depth}{self.kind} {self.name} {describe_options(self.options)}".rstrip()]
        return lines + [line for child in self.children for line in child.describe(depth + 1)]


@dataclass(frozen=True)
class Fault:
    """A fault. `at` places it among the operations of the fault-free run, from 0 to 1."""

    kind: str
    at: float
    options: dict = field(default_factory=dict)

    def get(self, option, default=None):
        return self.options.get(option, default)


@dataclass(frozen=True)
class Scenario:
    """Everything that decides a simulation. The seed also orders its tasks and makes its ids."""

    seed: int
    root: Node
    faults: tuple = ()
    options: dict = field(default_factory=dict)

    def get(self, option, default=None):
        return self.options.get(option, default)

    def size(self):
        parts = [self, *self.root.walk(), *self.faults]
        return sum(1 + len(part.options) for part in parts)

    def describe(self):
        faults = [
            f"fault {f.kind} at {f.at:.3f} {describe_options(f.options)}" for f in self.faults
        ]
        heading = f"seed {self.seed} {describe_options(self.options)}"
        return "\n".join(line.rstrip() for line in [heading, *self.root.describe(1), *faults])


def describe_options(options):
    return " ".join(key if value is True else f"{key}={value}" for key, value in options.items())


# Each table gives the relative frequency of a kind. `Generator` has a method of the same name.
AGENTS = {"function": 4, "loop": 2, "bdi": 2, "auction": 2, "orchestrator": 1}
STEPS = {"tool": 8, "delegate": 7, "gather": 2, "step": 2, "charge": 2, "write": 1, "ask": 1}
STEPS |= {"sleep": 2, "signal": 3}
PLAN_STEPS = STEPS | {"subgoal": 3, "believe": 3, "reaction": 5, "suspend": 1}
MODEL_STEPS = {"tool": 9, "delegate": 3, "sleep": 1, "signal": 1}
NESTING_STEPS = {"delegate", "gather", "subgoal"}

# For each kind of fault: its relative frequency, and the durations that it may have.
FAULTS = {
    "error": (4, [0, 0, 0, SHORT, LONG]),
    "lost_reply": (4, [0]),
    "kill": (5, [0, 0, SHORT, LONG] * 3 + [VERY_LONG]),
    "stall": (4, [SHORT, LONG, LONG] * 3 + [VERY_LONG]),
    "close": (3, [0, 0, SHORT, LONG]),
    "cancel_caller": (1, [0]),
    "cancel_run": (2, [0]),
    "deploy": (4, [SHORT, LONG, LONG]),
}


def generate(seed):
    """Return the scenario of a seed."""
    return Generator(seed).scenario()


class Generator:
    """Draws one scenario. It stops nesting once the tree has reached the size that it drew."""

    def __init__(self, seed):
        self.seed = seed
        self.random = Random(seed)
        self.numbers = itertools.count(1)
        self.nesting_left = self.random.randint(1, 5)

    def scenario(self):
        root = self.agent(hosts=self.hosts())
        faults = [self.fault() for _ in range(self.random.choice([1, 1, 2, 2, 3]))]
        options = {
            "local_budget": self.chance(0.4),
            "keyed_budget": self.chance(0.5),
            "store_clock": self.chance(0.6),
            "session": self.chance(0.5),
            "resume": self.chance(0.5),  # The operator calls resume() instead of recover().
            "queue": self.chance(0.2),  # The run shares a queue with two others.
            "auto_recover": self.chance(0.25),  # The operator only answers questions.
            "retry": self.chance(0.7),  # If the run fails, it is retried under the same faults.
            "watched": self.chance(0.75 if has_child_that_speaks(root) else 0.2),
            "latency": self.chance(0.25) and 0.002,
        }
        if root.kind == "auction" and self.chance(0.3):
            # The run begins on the coordinator that stands by, which forwards it to the leader.
            root = replace(root, options={**root.options, "hosts": (1, 0)})
        return Scenario(self.seed, root, tuple(faults), without_defaults(options))

    def fault(self):
        kind = self.pick({kind: weight for kind, (weight, _) in FAULTS.items()})
        options = {
            "seconds": self.random.choice(FAULTS[kind][1]),
            "after": kind in ("kill", "stall") and self.chance(0.5),
            "other_process": kind in ("kill", "close", "cancel_run") and self.chance(0.35),
            "has_bug": kind == "deploy" and self.chance(0.5),  # Otherwise it adds a call.
        }
        return Fault(kind, round(self.random.random(), 3), without_defaults(options))

    def agent(self, **options):
        kinds = AGENTS if self.nesting_left > 0 else {"function": 2, "loop": 1, "bdi": 1}
        return getattr(self, self.pick(kinds))(undoes=self.chance(0.25), **options)

    def function(self, **options):
        steps = self.steps(STEPS, may_fail=0.1)
        return self.node("function", steps, hands_back=self.chance(0.4), **options)

    def loop(self, **options):
        replies = [
            self.node("reply", self.steps(MODEL_STEPS), tokens=self.tokens())
            for _ in range(self.random.choice([1, 1, 2]))
        ]
        if self.nesting_left > 0 and self.chance(0.3):
            self.nesting_left -= 1
            replies.append(self.node("reply", [self.transfer()], tokens=self.tokens()))
        return self.node("loop", replies, tokens=self.tokens(), slow=self.duration(), **options)

    def bdi(self, **options):
        return self.node("bdi", self.plans(), preempt=self.chance(0.3), **options)

    def auction(self, **options):
        self.nesting_left -= 1
        workers = tuple(self.hosts() or (0,) for _ in range(self.random.choice([2, 2, 3])))
        timeout = self.chance(0.15) and 0.5
        options["max_bidders"] = self.random.choice([None, None, 1, 2])
        options["wait_for_best"] = self.chance(0.35)
        return self.node("auction", [self.agent()], workers=workers, timeout=timeout, **options)

    def orchestrator(self, **options):
        self.nesting_left -= 1
        return self.node("orchestrator", [self.agent()], **options)

    def plans(self):
        chances = self.random.choice([[0.1], [0.8, 0.1]])
        return [self.plan(may_fail) for may_fail in chances]

    def plan(self, may_fail):
        steps = self.steps(PLAN_STEPS, 2, may_fail=may_fail)
        continues = steps[-1].kind == "subgoal" and self.chance(0.5)
        options = {"is_last_resort": self.chance(0.1), "undoes": self.chance(0.25)}
        return self.node("plan", steps, continues=continues, **options)

    def steps(self, kinds, most=3, may_fail=0.0):
        steps = []
        for _ in range(self.random.randint(1, most)):
            if self.nesting_left <= 0:
                kinds = {kind: kinds[kind] for kind in kinds if kind not in NESTING_STEPS}
            kind = self.pick(kinds)
            self.nesting_left -= kind in NESTING_STEPS
            steps.append(getattr(self, kind)())
        return [*steps, self.node("fail")] if self.chance(may_fail) else steps

    def tool(self):
        approval = self.chance(0.25) and self.random.choice(["tool", "policy"])
        slow = self.duration()
        return self.node(
            "tool",
            undo=self.chance(0.6) and self.random.choice(["works", "works", "fails"]),
            reconciled=self.chance(0.3),
            retried=self.chance(0.15),  # Its first attempt is refused.
            once=self.chance(0.15),  # It is called twice.
            slow=slow,
            late=slow and self.chance(0.5),  # The effect comes after the wait, not before it.
            timeout=slow > 1 and self.chance(0.2),
            idempotent=self.chance(0.25),
            approval=approval,
            rejected=approval and self.chance(0.3),
            forbidden=self.chance(0.08),
            fails=self.chance(0.15) and self.random.choice(["before", "after"]),
            uncaught=self.chance(0.2),
        )

    def delegate(self):
        remote = self.chance(0.6)
        return self.node(
            "delegate",
            [self.agent(hosts=remote and self.hosts())],
            remote=remote,
            handoff=self.chance(0.25),
            timeout=self.chance(0.15) and self.random.choice([0.02, 0.5]),
            uncaught=self.chance(0.3),
        )

    def transfer(self):
        """A loop's model hands the conversation over."""
        remote = self.chance(0.4)
        return self.node("transfer", [self.agent(hosts=remote and self.hosts())], remote=remote)

    def gather(self):
        branches = [self.node("branch", self.steps(STEPS, 2, may_fail=0.1)) for _ in range(2)]
        return self.node("gather", branches)

    def subgoal(self):
        return self.node("subgoal", self.plans())

    def step(self):
        return self.node("step", raises=self.chance(0.4))

    def charge(self):
        return self.node("charge", tokens=self.tokens(), awaited=self.chance(0.5))

    def write(self):
        return self.node("write")

    def believe(self):
        return self.node("believe")

    def reaction(self):
        """The plan writes a request, and waits durably until a reaction has answered it."""
        delay = self.random.choice([0, 0.05, SHORT])
        return self.node("reaction", delay=delay, maintained=self.chance(0.4))

    def suspend(self):
        return self.node("suspend")

    def ask(self):
        return self.node("ask", rejected=self.chance(0.3))

    def sleep(self):
        return self.node("sleep", seconds=self.random.choice([0.03, SHORT, LONG]))

    def signal(self):
        """The waits compete for signals of one name. A wait with a timeout gets none."""
        if self.chance(0.2):
            return self.node("signal", expires=self.random.choice([0.03, SHORT]))
        return self.node("signal", delay=self.random.choice([0, 0, 0.003, 0.01, 0.05, SHORT]))

    def node(self, kind, children=(), **options):
        return Node(kind, f"n{next(self.numbers)}", without_defaults(options), tuple(children))

    def hosts(self):
        """The processes that start an agent. None stands for process 0."""
        return self.random.choice([None, None, (1,), (1,), (0, 1)])

    def duration(self):
        return self.random.choice([0, 0.05, 0.05, 0.05, 1.2] * 5 + [LONG])

    def tokens(self):
        return self.random.randint(100, 9999)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]


def has_child_that_speaks(root):
    """Whether a model answers inside a child run. Such scenarios are rare, so most are watched."""
    callers = (node for node in root.walk() if node.get("remote") or node.kind == "auction")
    return any(node.kind == "loop" for caller in callers for node in caller.walk())


def without_defaults(options):
    return {name: value for name, value in options.items() if value}
