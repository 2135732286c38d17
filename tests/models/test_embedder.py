import pytest

from agentkit import ModelError, Runtime, UsageError
from agentkit_models import OpenAIEmbedder
from tests.models.server import Reply


def lengths(request):
    rows = [{"index": n, "embedding": [len(t), 1]} for n, t in enumerate(request.body["input"])]
    return {"data": rows[::-1]}


async def test_vectors_come_in_the_order_of_the_texts_across_batches_and_retries(server, waits):
    server.will(lengths, Reply({}, 503))
    server.default = lengths
    embedder = OpenAIEmbedder("e", base_url=server.url, batch_size=2)
    vectors = await embedder.embed(["aa", "aaa", "", "aaaa", "aaaaa"])
    assert vectors == [[2, 1], [3, 1], [1, 1], [4, 1], [5, 1]]
    assert [len(body["input"]) for body in server.bodies] == [2, 2, 2, 1]


async def test_long_texts_are_split_under_the_limit_of_one_request(server):
    server.default = lengths
    embedder = Runtime().embedder(f"ollama:e@{server.url}")
    assert await embedder.embed([]) == []
    assert len(await embedder.embed(["日" * 8000] * 20)) == 20
    assert [len(body["input"]) for body in server.bodies] == [12, 8]
    assert server.requests[0].path == "/v1/embeddings"


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"data": [{"embedding": [1]}]}, "1 vectors for 2 texts"),
        ({"data": [{"embedding": None}] * 2}, "not a list of embeddings"),
        ({"error": {"message": "No such model"}}, "No such model"),
    ],
)
async def test_a_wrong_reply_is_a_model_error(server, reply, words):
    server.will(reply)
    with pytest.raises(ModelError, match=words):
        await OpenAIEmbedder("e", base_url=server.url).embed(["a", "b"])


async def test_one_string_is_not_taken_for_a_list_of_letters(server):
    with pytest.raises(UsageError, match="list of texts"):
        await OpenAIEmbedder("e", base_url=server.url).embed("text")


@pytest.mark.parametrize("batch_size", [0, 10**6])
def test_a_bad_batch_size_is_refused(server, batch_size):
    with pytest.raises(UsageError, match="batch_size must be between 1 and"):
        OpenAIEmbedder("e", base_url=server.url, batch_size=batch_size)
