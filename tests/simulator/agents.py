"""Build a scenario's agents for one process, and perform their steps."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy
import trio

from agentkit import (
    Append,
    Capability,
    Context,
    FunctionAgent,
    ModelResponse,
    OutcomeUnknown,
    Policy,
    PolicyDenied,
    Retry,
    SignalTimeout,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from agentkit.plugin import current_context, peek_record
from agentkit.testing import FunctionModel
from agentkit_bdi import BDIAgent
from agentkit_blackboard import LexicalEmbedder, Metacognition, Orchestrator
from agentkit_contractnet import Coordinator, Worker
from agentkit_loop import LoopAgent
from tests.simulator.failures import receipt_for, reconcile, undo
from tests.simulator.ledger import Answer, Ledger
from tests.simulator.scenario import AGENTS, LEASE, REMOTE_LEASE

PROMPT = "ship the order"
JOB = Capability("job", examples=[PROMPT])
POLICY = Policy(forbidden_tools={"*_forbidden*"}, approval_tools={"*_reviewed*"})
WRITES_KEY = "simulator/writes"
TOOL_TIMEOUT = 0.6


class CachedLexicalEmbedder(LexicalEmbedder):
    """The lexical embedder, which would otherwise embed the same texts in every simulation."""

    def __init__(self):
        self.vectors = {}

    async def embed(self, texts):
        for text in texts:
            if text not in self.vectors:
                self.vectors[text] = numpy.array((await super().embed([text]))[0], "float32")
        return [self.vectors[text] for text in texts]


EMBEDDER = CachedLexicalEmbedder()


def tool_for(node):
    traits = [node.get(each, False) for each in ("forbidden", "idempotent", "timeout", "retried")]
    traits += is_undoable(node), is_reconciled(node), has_once(node)
    return make_tool(node.get("approval"), *map(bool, traits))


def is_undoable(node):
    return node.kind == "tool" and node.get("undo") and not node.get("idempotent")


def is_reconciled(node):
    """A stall makes `reconcile` fail, which would change what a timeout gives."""
    return node.get("reconciled") and not node.get("fails") and not node.get("timeout")


def has_once(node):
    """After an undo or a `ToolError` the tool could rightly run again, so it has neither."""
    return node.get("once") and not any(map(node.get, ("fails", "undo", "timeout", "approval")))


@cache
def make_tool(approval, forbidden, idempotent, timeout, retried, undoable, reconciled, once):
    """Tools hold no state, so all simulations share them. `POLICY` matches their names."""

    async def act(name: str, ctx: Context) -> str:
        return await ctx.deps.act(name)

    traits = {
        "_guarded": approval == "tool",
        "_reviewed": approval == "policy",
        "_forbidden": forbidden,
        "_idempotent": idempotent,
        "_timed": timeout,
        "_r": retried,
        "_u": undoable,
        "_c": reconciled,
        "_o": once,
    }
    return tool(
        name="act" + "".join(trait for trait, present in traits.items() if present),
        approval=approval == "tool",
        idempotent=idempotent,
        timeout=TOOL_TIMEOUT if timeout else None,
        retry=Retry(attempts=2, delay=0.05, on=ConnectionError) if retried else None,
        undo=undo if undoable else None,
        reconcile=reconcile if reconciled else None,
        reconcile_after=1,
        once=once,
    )(act)


@tool(idempotent=True)
async def perform(step: str, ctx: Context) -> str:
    """Let a model take a step that is not a tool call, such as a delegation."""
    return await ctx.deps.perform(ctx.deps.nodes[step], ctx)


async def rival(ctx):
    """Compete with the scenario's run for the place in its queue, before and after a pause."""
    await ctx.step("work", partial(trio.sleep, 0.05))
    with suppress(SignalTimeout):
        await ctx.wait_for_signal("never", timeout=0.05)
    await ctx.step("work", partial(trio.sleep, 0.05))


class Agents:
    """Each kind of agent has a `build_KIND` method, and each kind of step a `do_KIND` method."""

    def __init__(self, process):
        self.process = process
        self.nodes = process.cluster.nodes
        self.by_name = {}
        self.to_start = []

    @property
    def ledger(self):
        """The shared ledger. What a dead process writes goes to one that nobody reads."""
        return Ledger() if self.process.dead else self.process.cluster.ledger

    def build(self):
        """Build the agents that can run in this process, and return those to start."""
        root = self.process.cluster.scenario.root
        self.visit(root, root.get("hosts", (0,)), served=True)
        if self.process.cluster.scenario.get("queue"):
            self.by_name["rival"] = FunctionAgent(rival, timeout=None)
            self.to_start.append(self.by_name["rival"])
        return self.to_start

    def visit(self, node, hosts, *, served=False):
        for child in node.children:
            if node.get("remote"):
                self.visit(child, child.get("hosts", (0,)), served=True)
            elif node.kind == "auction":
                self.visit(child, {host for hosts in workers_of(node) for host in hosts})
            else:
                self.visit(child, hosts)
        if node.kind in AGENTS and self.process.number in hosts:
            build = getattr(self, f"build_{node.kind}")
            self.by_name[node.name] = agent = build(
                node, timeout=None, capabilities=[JOB], undo_on_failure=node.get("undoes", False)
            )
            reacts = node.kind == "bdi" and any(n.kind == "reaction" for n in node.walk())
            if served or reacts or node.kind == "auction":
                self.to_start.append(agent)
        if node.kind == "auction":
            self.to_start += self.build_workers(node)

    def build_function(self, node, **options):
        async def function(ctx):
            output = await self.perform_all(node, ctx)
            if node.get("hands_back") and ctx.handed_by:
                ctx.hand_back()
            return output

        return FunctionAgent(function, name=node.name, **options)

    def build_loop(self, node, **options):
        calls = [step for reply in node.children for step in reply.children]
        tools = {each.name: each for each in (tool_for(s) for s in calls if s.kind == "tool")}
        model = FunctionModel(partial(self.answer, node))
        options["handoffs"] = [self.target_of(step) for step in calls if step.kind == "transfer"]
        return LoopAgent(
            node.name, model=model, tools=[perform, *tools.values()], builtins=False, **options
        )

    def build_bdi(self, node, **options):
        if node.get("preempt"):
            options |= {"max_intentions": 1, "preempt": True}
        agent = BDIAgent(node.name, **options)
        self.add_plans(agent, node, lambda goal: goal.name in (PROMPT, JOB.name))
        return agent

    def add_plans(self, agent, goal, trigger):
        for position, plan in enumerate(goal.children):
            fallback_on = () if plan.get("is_last_resort") else None
            body = self.plan_body(goal, position)
            agent.plan(
                trigger,
                name=plan.name,
                fallback_on=fallback_on,
                undo_on_failure=plan.get("undoes", False),
            )(body)
            for step in plan.children:
                if step.kind == "subgoal":
                    self.add_plans(agent, step, step.name)
                elif step.kind == "reaction":
                    self.add_reaction(agent, step)

    def add_reaction(self, agent, node):
        """Each request is a belief `NAME.asked.ID`, and `NAME.answered.ID` counts its answers."""

        def unanswered(beliefs):
            asked = beliefs.query(f"{node.name}.asked.")
            return [key for key in asked if key.replace("asked", "answered") not in beliefs]

        async def answer(it):
            await it.ctx.step("work", partial(trio.sleep, node.get("delay", 0)))
            for key in unanswered(it.beliefs) if it.change is None else [it.change.key]:
                key = key.replace("asked", "answered")
                if it.change is None:
                    await it.beliefs.set(key, 1)
                elif await it.beliefs.update(key, lambda count: count + 1, default=0) > 1:
                    self.ledger.repeated_beliefs.add(key)

        options = {"name": node.name, "priority": 9}
        if node.get("maintained"):
            agent.maintain(lambda beliefs: not unanswered(beliefs), **options)(answer)
        else:
            agent.on_belief(f"{node.name}.asked.*", **options)(answer)

    def plan_body(self, goal, position):
        async def body(it):
            key = (goal.name, it.ctx.run_id)
            if self.ledger.unknown_plans.get(key, position) < position:
                self.ledger.unsafe_fallbacks.add(goal.name)
            try:
                plan = goal.children[position]
                if not (plan.get("continues") and ends_with_subgoal(plan)):
                    return await self.perform_all(plan, it.ctx, it)
                await self.perform_all(replace(plan, children=plan.children[:-1]), it.ctx, it)
                return it.continue_with(plan.children[-1].name)
            except OutcomeUnknown:
                if not it.ctx.suspending:
                    self.ledger.unknown_plans[key] = position
                raise

        return body

    def build_auction(self, node, **options):
        options["max_bidders"] = node.get("max_bidders")
        options["wait_for_best"] = node.get("wait_for_best", False)
        return Coordinator(node.name, lease=REMOTE_LEASE, **options)

    def build_workers(self, node):
        """All workers do the same work, so a careless second award repeats an effect."""
        return [
            Worker(
                self.by_name[node.children[0].name],
                net=node.name,
                name=f"{node.name}w{position}",
                bid=lambda task, bid=position: bid,
                timeout=node.get("timeout"),
            )
            for position, hosts in enumerate(workers_of(node))
            if self.process.number in hosts
        ]

    def build_orchestrator(self, node, **options):
        # Which parallel calls count as the last ten depends on timing, so errors must not kill.
        observer = Metacognition(max_errors=None)
        agents = [self.by_name[node.children[0].name]]
        return Orchestrator(
            node.name, agents=agents, embedder=EMBEDDER, observer=observer, **options
        )

    async def answer(self, node, request):
        """Be the model of a loop: ask for each reply's calls in turn, and then sum them up."""
        roles = [message.role for message in request.messages]
        turn = request.messages[len(roles) - roles[::-1].index("user") :]
        turn = own_messages(node, turn)
        position = sum(message.role == "assistant" for message in turn)
        reply = node.children[position] if position < len(node.children) else node
        if request.on_reasoning is not None:  # A fault can now leave half a reply.
            request.on_reasoning("Let me see.")
        try:
            await trio.sleep(node.get("slow", 0))
        except trio.Cancelled:
            self.ledger.replies_cut |= not (self.process.dead or current_context().suspending)
            raise
        tokens, receipt = reply.get("tokens", 100), f"<answer {len(self.ledger.answers)}>"
        run_id, cut_off = current_context().run_id, self.process.seconds_cut_off > LEASE / 2
        self.ledger.answers.append(Answer(reply.name, run_id, tokens, receipt, cut_off))
        self.process.log(f"MODEL {reply.name} gives {receipt} for {tokens} tokens")
        usage = Usage(tokens - 1, 1)
        if reply is node:
            results = " ".join(message.text for message in turn if message.role == "tool")
            return ModelResponse(f"{receipt}({results})", usage=usage)
        return ModelResponse(receipt, tool_calls=[*map(tool_call, reply.children)], usage=usage)

    async def act(self, name):
        """Be the body of every tool."""
        node, ledger = self.nodes[name], self.ledger
        ledger.tool_starts.append((name, trio.current_time(), name in ledger.approved))
        if node.get("retried") and name not in self.process.cluster.ledger.refused_once:
            ledger.refused_once.add(name)
            raise ConnectionError
        ledger.running_tools[name] += 1
        try:
            if node.get("late"):
                await trio.sleep(node.get("slow", 0))
            if node.get("fails") != "before":
                self.ledger.effects[name] += 1
                self.process.log(f"EFFECT {name}")
            if not node.get("late"):
                await trio.sleep(node.get("slow", 0))
        finally:
            ledger.running_tools[name] -= 1
        if node.get("fails"):
            raise ToolError(f"{name} failed.")
        return receipt_for(name)

    async def perform_all(self, node, ctx, it=None):
        if (change := self.process.change) is not None and ctx.replaying and peek_record(ctx):
            # New runs do not take this path, since the rollback would then block those.
            ctx.record("changed", dict)
            if change == "bug":
                raise KeyError(node.name)
            await ctx.step("added", partial(self.ledger.crashes.append, "An added call was made."))
        if self.process.change is not None:
            ctx.patched("a marker that the old code passes over")
        return "(" + " ".join([await self.perform(step, ctx, it) for step in node.children]) + ")"

    async def perform(self, node, ctx, it=None):
        """Perform a step, and return its part of the output. `it` is the intention, in a plan."""
        return await getattr(self, f"do_{node.kind}")(node, ctx, it)

    async def do_tool(self, node, ctx, it):
        try:
            if has_once(node):
                await ctx.call_tool(tool_for(node), {"name": node.name})
            return await ctx.call_tool(tool_for(node), {"name": node.name})
        except (ToolError, PolicyDenied) as error:
            if node.get("uncaught"):
                raise
            return f"{node.name}:{type(error).__name__}"

    def target_of(self, node):
        if node.get("remote"):
            return self.process.runtime.remote(node.children[0].name, lease=REMOTE_LEASE)
        return self.by_name[node.children[0].name]

    async def do_delegate(self, node, ctx, it):
        name, give = node.children[0].name, ctx.hand_off if node.get("handoff") else ctx.delegate
        result = await give(self.target_of(node), PROMPT, timeout=node.get("timeout"))
        if result is None:
            return f"{name}:handed back"
        if result.ok:
            return result.output
        self.ledger.failures.add(type(result.error).__name__)
        self.process.log(f"delegate {name} failed: {result.error!r}")
        if node.get("uncaught"):
            raise result.error
        return f"{name}:{type(result.error).__name__}"

    async def do_gather(self, node, ctx, it):
        async def branch(steps, inner):
            try:
                return await self.perform_all(steps, inner)
            except Exception as error:
                self.ledger.branches_cut = True
                names = {each.name for each in node.walk()}
                self.ledger.tools_cut |= names & {*+self.ledger.running_tools}
                self.ledger.in_failed_gathers |= names
                raise BranchFailed from error

        try:
            return "|".join(await ctx.gather(*(partial(branch, each) for each in node.children)))
        except BranchFailed:
            return f"{node.name}:failed"

    async def do_step(self, node, ctx, it):
        def draw():
            if node.get("raises"):
                raise ValueError(f"{node.name} failed.")
            return len(self.ledger.timeline)  # It is different on every attempt.

        try:
            value = await ctx.step(node.name, draw)
        except ValueError:
            return f"{node.name}:ValueError"
        self.ledger.step_values[node.name, ctx.run_id].add(value)
        return node.name

    async def do_charge(self, node, ctx, it):
        key, tokens = (node.name, ctx.run_id), node.get("tokens", 100)
        self.ledger.charges[key] = tokens
        self.process.log(f"CHARGE {node.name} of {tokens} tokens")
        charge = ctx.charge(tokens=tokens)
        if node.get("awaited"):
            await charge
            self.ledger.awaited_charges.add(key)
        return node.name

    async def do_write(self, node, ctx, it):
        await ctx.store.commit([Append(WRITES_KEY, [[node.name, ctx.run_id]])])
        self.ledger.writes.add((node.name, ctx.run_id))
        return node.name

    async def do_ask(self, node, ctx, it):
        decision = await ctx.ask("Go on?", arguments={"name": node.name})
        return f"{node.name}:{decision.action}"

    async def do_sleep(self, node, ctx, it):
        began = self.ledger.sleeps_begun.setdefault((node.name, ctx.run_id), trio.current_time())
        await ctx.sleep(node.get("seconds", 0))
        if trio.current_time() < began + node.get("seconds", 0) - 1e-4:
            self.ledger.early_wakes.add(node.name)
        return node.name

    async def do_signal(self, node, ctx, it):
        if node.get("expires"):
            with suppress(SignalTimeout):
                return await ctx.wait_for_signal("never", timeout=node.get("expires"))
            return node.name
        wait = f"{node.name} in {ctx.run_id}"
        if wait not in self.ledger.signals_wanted and not self.process.dead:
            self.ledger.signals_wanted.add(wait)
            self.process.cluster.driver.send_signal(wait, node.get("delay", 0))
        payload = await ctx.wait_for_signal("news")
        self.ledger.consumers[payload].add(wait)
        return node.name

    async def do_fail(self, node, ctx, it):
        raise ToolError(f"{node.name} failed.")

    async def do_subgoal(self, node, ctx, it):
        return await it.achieve(node.name)

    async def do_believe(self, node, ctx, it):
        await it.beliefs.update(node.name, lambda runs: [*runs, ctx.run_id], default=[])
        if it.beliefs.get(node.name, []).count(ctx.run_id) > 1:
            self.ledger.repeated_beliefs.add(node.name)
        return node.name

    async def do_reaction(self, node, ctx, it):
        asker = ctx.idempotency_key  # Unlike the run's id, this is the same in a retry.
        await it.beliefs.replace(f"{node.name}.asked.{asker}.", {"a": 1, "b": 2})
        answers = f"{node.name}.answered.{asker}."
        await it.wait_until(lambda beliefs: len(beliefs.query(answers)) == 2, durable=True)
        return node.name

    async def do_suspend(self, node, ctx, it):
        async def resume_later():
            await trio.sleep(0.05)
            await it.agent.goals.resume(it.goal)

        ctx.runtime.start_soon(resume_later)
        await it.agent.goals.suspend(it.goal)
        return node.name


def ends_with_subgoal(plan):
    """The shrinker may have removed the sub-goal with which a plan was to continue."""
    return bool(plan.children) and plan.children[-1].kind == "subgoal"


class BranchFailed(Exception):
    """Hides which branch of a gather failed first, since that is a race."""


def workers_of(auction):
    """For each worker, the processes that start it."""
    return auction.get("workers", ((0,), (0,)))


def own_messages(loop, messages):
    """Leave out the calls that came with a handoff, and their results."""
    own = {tool_call(step).arguments for reply in loop.children for step in reply.children}
    ids = {call.id for message in messages for call in message.tool_calls if call.arguments in own}
    return [m for m in messages if m.tool_call_id in ids or any(c.id in ids for c in m.tool_calls)]


def tool_call(step):
    if step.kind == "transfer":
        name = f"transfer_to_{step.children[0].name}"
        return ToolCall(step.name, name, json.dumps({"reason": step.name}))
    if step.kind == "tool":
        return ToolCall(step.name, tool_for(step).name, json.dumps({"name": step.name}))
    return ToolCall(step.name, perform.name, json.dumps({"step": step.name}))
