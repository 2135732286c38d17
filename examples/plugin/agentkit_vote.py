"""An agent type, and middleware, as a third party would ship them."""

import logging
from collections import Counter

from agentkit import BaseAgent
from agentkit.plugin import digest, hookimpl


class Vote(BaseAgent):
    """Asks every voter at once, and passes on the commonest answer."""

    workflow = True

    def __init__(self, name, *, voters, **options):
        super().__init__(name, **options)
        self.voters = list(voters)

    async def handle(self, task, ctx):
        ballots = [lambda slot, voter=voter: slot.delegate(voter, task) for voter in self.voters]
        results = await ctx.gather(*ballots)
        votes = Counter(digest(result.output) for result in results if result.ok)
        if not votes:
            return results[0]
        winner, count = votes.most_common(1)[0]
        with ctx.span("vote", {"agentkit.reason": f"{count} of {len(results)} agreed"}):
            return next(r for r in results if r.ok and digest(r.output) == winner)


async def audit(call, proceed):
    logging.getLogger("vote").info("%s calls the %s %s", call.ctx.agent.name, call.kind, call.name)
    return await proceed(call)


@hookimpl
def register_agent_types():
    return {"vote": Vote}


@hookimpl
def register_middleware():
    return [audit]
