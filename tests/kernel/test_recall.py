import pytest

from agentkit import ModelError, ModelResponse, UsageError
from agentkit.plugin import SearchIndex, compaction_point, summarise
from agentkit.testing import ScriptedModel


def keys(hits):
    return [hit.key for hit in hits]


def test_search_ranks_by_rare_words_in_any_form_or_script():
    index = SearchIndex()
    for key, text in {
        "a": "The user likes hiking",
        "b": "The user has allergies",
        "c": "住在東京",
    }.items():
        index.add(key, text)
    assert keys(index.search("the ALLERGY")) == ["b", "a"]
    assert (keys(index.search("hikes")), keys(index.search("東京")), index.search("zebra")) == (
        ["a"],
        ["c"],
        [],
    )
    assert keys(index.search("user", where=lambda key: key != "a")) == ["b"]
    index.add("b", "replaced")
    assert (index.search("allergy"), len(index)) == ([], 3)


def test_vectors_find_what_words_cannot():
    index = SearchIndex()
    for n in range(20):
        index.add(f"filler{n}", "filler", [0, 1, n / 20])
    index.add("cat", "owns a cat", [1, 0, 0])
    index.remove("filler3")
    assert keys(index.search("pets", [2, 0.1, 0], limit=1)) == ["cat"]
    with pytest.raises(UsageError, match="embedder"):
        index.search("pets", [1, 0])


@pytest.mark.parametrize(
    ("sizes", "point"), [([], 0), ([50, 50], 0), ([30, 30, 20, 25], 2), ([10, 500], 1)]
)
def test_compaction_folds_whole_old_groups_and_keeps_the_newest(sizes, point):
    assert compaction_point(sizes, limit=100) == point


async def test_a_summary_is_the_models_or_else_structural_and_bounded():
    texts = [f"entry {n} " + "word " * 100 for n in range(500)]
    assert await summarise(texts, max_tokens=100, call=ScriptedModel(["short"]).complete) == "short"
    summary = await summarise(
        texts, max_tokens=100, previous="before", call=ScriptedModel([ModelError("down")]).complete
    )
    assert (summary.startswith("before\n["), "entry 499" in summary, len(summary) <= 410) == (
        True,
        True,
        True,
    )


async def test_a_refusal_does_not_become_the_summary(caplog):
    model = ScriptedModel([ModelResponse("I cannot help.", finish_reason="content_filter")])
    assert await summarise(["paid A1"], max_tokens=100, call=model.complete) == "paid A1"
    assert "refused" in caplog.text
