def test_a_warning_fails_only_a_strict_check_and_an_empty_folder_fails_any(cli):
    cli.write("skills/stock/SKILL.md", "---\nname: other\ndescription: Counts [b]pens\n---\nCount.")
    lenient = cli("skills", "check", "skills")
    assert lenient.code == 0 and "Counts [b]pens" in lenient.out and "warning" in lenient.out
    assert cli("skills", "check", "skills", "--strict").code == 1
    cli.write("empty/notes.txt", "")
    empty = cli("skills", "check", "empty")
    assert empty.code != 0 and empty.err.startswith("error: There is no SKILL.md")


def test_a_skill_that_is_left_out_is_reported_once(cli):
    cli.write("skills/good/SKILL.md", "---\nname: good\ndescription: Counts pens\n---\nCount.")
    cli.write("skills/bad/SKILL.md", "No frontmatter.")
    app = """
from agentkit.testing import ScriptedModel
from agentkit_loop import LoopAgent
agent = LoopAgent("clerk", model=ScriptedModel(["hi"]), skills="skills")
"""
    done = cli("run", cli.write("skilled.py", app), "go")
    assert (done.code, done.err.count("is left out")) == (0, 1)
