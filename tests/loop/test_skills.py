import errno
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from agentkit import NotFound, Policy, UsageError, tool
from agentkit_loop import Skill, SkillError, SkillRegistry, load_skills, parse_skill
from tests.loop.script import SAM, batch, call, looping, offered, results, sent, started
from tests.support import bank

CLEAN = "---\nname: stock\ndescription: Count the café's stock\n---\nCount.\n\n---\n\nReport.\n"


def write(folder, name="stock", text=None):
    (folder / name).mkdir(parents=True)
    data = CLEAN.replace("name: stock", f"name: {name}") if text is None else text
    (folder / name / "SKILL.md").write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n \n" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("---\n", "--- \n", 2),
        CLEAN.replace("name: stock\n", "# a comment\n"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, caplog):
    folder = write(tmp_path, text=text)
    wanted = Skill("stock", "Count the café's stock", "Count.\n\n---\n\nReport.", folder=folder)
    assert load_skills(tmp_path) == [parse_skill(text, folder=folder)] == [wanted]
    assert caplog.records == []


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("Stock checks: counts and gaps", "Stock checks: counts and gaps"),
        (">-\n  Stock checks:\n  counts and gaps", "Stock checks: counts and gaps"),
        ("|\n  One.\n  Two.", "One.\nTwo."),
        ("Stock checks\n  and: gaps", "Stock checks and: gaps"),
        ('"Say \\"hi\\""', 'Say "hi"'),
        ('"Quoted" words first', '"Quoted" words first'),
        ("[beta] Ticket #12, *all* @ 100%", "[beta] Ticket #12, *all* @ 100%"),
        ("no", "no"),
    ],
)
def test_a_description_is_read_as_its_author_meant(typed, read):
    extra = "argument-hint: [site] then a date\ntags: [a, b]\nmetadata:\n  version: 1.10"
    skill = parse_skill(f"---\nname: stock\ndescription: {typed}\n{extra}\n---\nCount.")
    assert skill.description == read
    assert skill.metadata == {
        "argument-hint": "[site] then a date",
        "tags": ["a", "b"],
        "metadata": {"version": "1.10"},
    }


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("ab :#-'\"[{>|\né", min_size=1, max_size=60).filter(str.strip), st.integers(8, 80))
def test_what_a_yaml_library_writes_is_read_back(description, width):
    head = yaml.safe_dump({"name": "a", "description": description}, width=width)
    assert parse_skill(f"---\n{head}---\nBody").summary == " ".join(description.split())


def test_a_flawed_skill_loads_with_a_warning(tmp_path, caplog):
    write(tmp_path, "other", f"---\nname: stock\ndescription: {'x' * 1100}\n---\n")
    [skill] = load_skills(tmp_path)
    assert (skill.name, len(skill.description)) == ("stock", 1100)
    assert "differs" in caplog.text and "1,024" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("Just words.", "frontmatter"),
        ("---\nname: bad\ndescription: x", "never ends"),
        ("---\nname: bad\n---\nBody", "no description"),
        ("---\ndescription: x\ndescription: y\n---\n", "twice"),
        (CLEAN.replace("name: stock", "name: a0"), "already has the name"),
        (CLEAN + "x" * 2**20, "limit"),
    ],
    ids=range(7),
)
def test_one_unreadable_skill_among_ten_gives_one_warning(tmp_path, caplog, text, cause):
    for n in range(9):
        write(tmp_path / "a-group", f"a{n}")
    bad = write(tmp_path, "bad", text)
    with pytest.warns(UserWarning, match="is left out") as warned:
        assert len(load_skills(tmp_path)) == 9
    [warning] = caplog.messages
    assert [(str(each.message), each.filename) for each in warned] == [(warning, __file__)]
    assert str(bad / "SKILL.md") in warning and cause in warning


def test_misuse_is_explained(tmp_path):
    with pytest.raises(SkillError, match="no folder"):
        load_skills(tmp_path / "missing")
    with pytest.raises(SkillError, match=r"SKILL\.md: It does not begin with frontmatter"):
        load_skills(write(tmp_path, "empty", ""))
    with pytest.raises(NotFound, match="Did you mean 'stock'"):
        load_skills(write(tmp_path), tools={"stok": []})
    with pytest.raises(SkillError, match="Two skills"):
        SkillRegistry([parse_skill(CLEAN), parse_skill(CLEAN)])
    with pytest.raises(SkillError, match="name must be one line"):
        Skill("two\nlines", "Count the stock")
    with pytest.raises(UsageError, match="another of that name"):
        looping(tools=[tool(lambda: 1, name="pay")], skills=[Skill("a", "b", tools=[bank()[0]])])


async def test_instructions_and_tools_come_only_with_load_skill_and_then_stay(reopened, tmp_path):
    (pay, paid), load = bank(), call("load_skill", name="stock")
    skills = load_skills(write(tmp_path), tools={"stock": [pay]})
    async with reopened() as runtime:
        replies = call("pay", cents=1), call("load_skill", name="stok"), load, load, "ok"
        await (agent := await started(runtime, *replies, skills=skills)).run("go", **SAM)
    early, misspelled, loaded, again = (result.text for result in results(agent))
    assert "Load that first" in early and "Did you mean 'stock'" in misspelled
    assert "Report." in loaded and "already loaded" in again
    prompt = agent.model.requests[-1].system
    assert "- stock: Count the café's stock" in prompt and "Report." not in prompt
    assert ["pay" in offered(agent, at) for at in range(5)] == [False] * 3 + [True] * 2
    async with reopened() as runtime:
        agent = await started(runtime, *[call("pay", cents=2), "ok"] * 2, skills=skills)
        await agent.run("go", **SAM)
        await agent.run("go", user_id="sam", session_id="another")
    assert paid == [2]


async def test_a_skill_added_to_a_registry_is_offered_from_the_next_turn():
    agent = looping(call("load_skill", name="stock"), "ok", skills=(registry := SkillRegistry()))
    registry.add(parse_skill(CLEAN))
    assert (await agent.run("go")).ok and "Report." in sent(agent)[-1]


async def test_bundled_files_are_listed_and_read_in_pages(tmp_path):
    (write(tmp_path) / "references").mkdir()
    (tmp_path / "stock/references/bins.md").write_text("a" * 200 + "end")
    read = {"skill": "stock", "path": "references/bins.md"}
    replies = call("read_skill_file", **read), call("read_skill_file", **read, offset=200), "ok"
    agent = looping(
        call("load_skill", name="stock"), *replies, skills=tmp_path, max_tool_output=400
    )
    await agent.run("go")
    loaded, first, rest = (result.text for result in results(agent))
    assert "references/bins.md" in loaded and "offset=200" in first and rest == "end"


@pytest.mark.parametrize(
    "path", ["../outside.txt", "{}/outside.txt", "link.txt", "up/outside.txt", ".env", "", "a\0"]
)
async def test_nothing_outside_the_folder_can_be_read_or_is_listed(tmp_path, path):
    folder = write(tmp_path)
    for private in tmp_path / "outside.txt", folder / ".env":
        private.write_text("private")
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    (folder / "up").symlink_to(tmp_path)
    read = call("read_skill_file", skill="stock", path=path.format(tmp_path))
    await (agent := looping(call("load_skill", name="stock"), read, "ok", skills=folder)).run("go")
    loaded, refused = results(agent)
    assert "Files" not in loaded.text and refused.text.startswith("The skill has no file")


def test_the_command_shows_what_loads_and_why_not(tmp_path):
    write(tmp_path)
    write(tmp_path, "bad", "Just words.")
    command = [sys.executable, "-m", "agentkit", "skills", "check", tmp_path]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 1 and "1 of 2 skills load." in done.stdout
    assert "stock: Count the café's stock" in done.stdout and "frontmatter" in done.stdout


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("---\ndescription: Count\n---\nCount.", "has no `name`"),
        ("---\njust words\nname: stock\n---\nCount.", "is not `key: value`"),
        (CLEAN.replace("Count the", "x" * 200_000), "frontmatter is past the limit"),
        (CLEAN + "x" * 2_000_000, "It is past the limit"),
    ],
    ids=["nameless", "prose", "long frontmatter", "long file"],
)
def test_text_that_is_no_skill_is_refused_with_the_cause(text, says):
    with pytest.raises(SkillError, match=says):
        parse_skill(text)


def searching(name, **options):
    async def search(query: str) -> str:
        return f"{name}: {query}"

    return Skill(name, f"Search the {name}", "Call search.", tools=[tool(search, **options)])


LOAD_BOTH = batch(call("load_skill", name="wiki"), call("load_skill", name="mail"))
SEARCH_BOTH = batch(call("search", query="a"), call("mail_search", query="b"))


@pytest.mark.parametrize("options", [{}, {"description": "Searches mail."}], ids=["alike", "not"])
async def test_two_skills_tools_of_one_name_are_both_reached_also_after_a_restart(
    reopened, options
):
    skills = [searching("mail", **options), searching("wiki")]
    for replies in (LOAD_BOTH, SEARCH_BOTH, "ok"), (SEARCH_BOTH, "ok"):
        async with reopened() as runtime:
            await (agent := await started(runtime, *replies, skills=skills)).run("go", **SAM)
        assert sent(agent)[-2:] == ["wiki: a", "mail: b"]
        assert offered(agent)[-2:] == ["search", "mail_search"]
    assert "search as mail_search" in results(agent)[1].text


async def test_a_policy_on_a_tools_name_holds_when_it_is_offered_under_another():
    skills, policy = [searching("mail"), searching("wiki")], Policy(forbidden_tools=["search"])
    await (agent := looping(LOAD_BOTH, SEARCH_BOTH, "ok", skills=skills, policy=policy)).run("go")
    assert ["forbids" in result.text for result in results(agent)[2:]] == [True, True]


async def test_a_paused_call_under_another_name_resumes_to_the_same_tool(reopened):
    skills = [searching("mail", approval=True), searching("wiki")]
    async with reopened() as runtime:
        agent = await started(runtime, LOAD_BOTH, SEARCH_BOTH, skills=skills)
        paused = await agent.run("go")
    async with reopened() as runtime:
        agent = await started(runtime, "ok", skills=skills)
        await runtime.approve(paused.pending[0].id)
        assert (await runtime.resume(paused.run_id)).ok
    assert sent(agent)[-2:] == ["wiki: a", "mail: b"]


async def test_clashing_tools_get_valid_and_distinct_names():
    skills = [searching(name, description=name) for name in ("经理", "会计", "出纳")]
    skills.append(Skill("notes", "Notes", tools=[tool(lambda: "mine", name="recall")]))
    loads = batch(*(call("load_skill", name=skill.name) for skill in skills))
    await (agent := looping(loads, call("notes_recall"), "ok", skills=skills)).run("go")
    assert offered(agent)[-4:] == ["search", "___search", "___search_2", "notes_recall"]
    assert sent(agent)[-1] == "mine"


async def test_a_function_that_two_skills_share_is_offered_once():
    def search(query: str) -> str:
        return query

    skills = [Skill(name, "Search", tools=[search]) for name in ("mail", "wiki")]
    await (agent := looping(LOAD_BOTH, "ok", skills=skills)).run("go")
    assert [name for name in offered(agent) if "search" in name] == ["search"]


async def test_a_replaced_skill_is_loaded_anew_by_an_open_session():
    load = call("load_skill", name="stock")
    agent = looping(*[batch(load, load), call("count"), "ok"] * 3, skills=SkillRegistry())
    for version in "one", "two", "one":
        count = tool(lambda: None, name="count", description=version)
        agent.skills.add(Skill("stock", "Count", f"Version {version}.", tools=[count]))
        await agent.run("go", **SAM)
        first, again, _ = results(agent)[-3:]
        assert f"Version {version}." in first.text and "already loaded" in again.text
        assert agent.model.requests[-1].tools[-1] == count.spec
        agent.skills.remove("stock")
    assert "has changed" in first.text


def test_a_skill_file_that_is_not_a_regular_file_is_refused(tmp_path):
    (tmp_path / "stock/SKILL.md").mkdir(parents=True)
    with pytest.raises(SkillError, match=r"SKILL\.md: It is not a regular file"):
        load_skills(tmp_path)


@pytest.mark.parametrize("method", ["iterdir", "read_text"], ids=["folder", "file"])
def test_a_skill_that_cannot_be_read_is_left_out_with_a_warning(tmp_path, monkeypatch, method):
    original = getattr(Path, method)

    def refuse(path, **options):  # File modes would not stop a test that runs as root.
        if path.is_relative_to(locked):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path, **options)

    write(tmp_path)
    locked = write(tmp_path, "locked")
    monkeypatch.setattr(Path, method, refuse)
    with pytest.warns(
        UserWarning, match="locked.* is left out. It cannot be read: Permission denied"
    ):
        assert [skill.name for skill in load_skills(tmp_path)] == ["stock"]
