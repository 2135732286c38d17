"""semantic-router, with its default index."""

from semantic_router import IndexedRouter, Route
from semantic_router.encoders import DenseEncoder

from tests.benchmarks import routes, workloads


class Lookup(DenseEncoder):
    def __call__(self, docs):
        return [routes.VECTORS[text] for text in docs]

    async def acall(self, docs):
        return self(docs)


async def routing():
    known = [Route(name=name, utterances=examples) for name, examples in routes.ROUTES.items()]
    router = IndexedRouter(Lookup(name="lookup"), known)

    async def route(query):
        return (await router.acall(query)).name

    return await routes.measure(route)


if __name__ == "__main__":
    workloads.main(routing)
