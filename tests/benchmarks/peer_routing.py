"""semantic-router with its default index."""

import asyncio

import _common as c
import routes
from semantic_router import IndexedRouter, Route
from semantic_router.encoders import DenseEncoder


class Lookup(DenseEncoder):
    def __call__(self, docs):
        return [routes.VECTORS[text] for text in docs]

    async def acall(self, docs):
        return self(docs)


router = IndexedRouter(
    Lookup(name="lookup"), [Route(name=k, utterances=v) for k, v in routes.ROUTES.items()]
)


async def route(query):
    return (await router.acall(query)).name


c.emit("semantic-router", "routing", asyncio.run(routes.measure(route)))
