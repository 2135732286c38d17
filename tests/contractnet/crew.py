import anyio

from agentkit import FunctionAgent, Message
from agentkit_contractnet import Worker


def worker(name, price=1, *, takes=0, fails=False, net="pool", log=None, offers=(), **options):
    """A worker that answers with its name and the prompt."""

    async def work(prompt):
        if log is not None:
            log.append(name)
        await anyio.sleep(takes)
        if fails:
            raise RuntimeError(f"{name} broke down")
        return f"{name}: {prompt}"

    options.setdefault("bid", lambda task: price)
    return Worker(FunctionAgent(work, name=name, capabilities=offers), net=net, **options)


def inform(sender, content):
    return Message("inform", sender=sender, content=content)


async def all_results(pool, tasks, **options):
    async with pool.map(tasks, **options) as results:
        return [result async for result in results]
