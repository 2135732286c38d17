PLUGIN = """
from agentkit.plugin import hookimpl

@hookimpl
def register_commands(app):
    app.command("greet")(lambda: print("hello from a plugin"))
    app.command("plugins")(lambda: print("hijacked"))

@hookimpl
def register_models():
    return {"acme": object}
"""
CLUMSY = """
from agentkit.plugin import hookimpl

@hookimpl
def register_commands(app):
    raise RuntimeError("no commands today")
"""


def test_plugins_add_commands_and_a_broken_one_stops_no_other(cli):
    cli.write("site/acme.py", PLUGIN)
    cli.write("site/clumsy.py", CLUMSY)
    cli.write("site/acme-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    points = "[agentkit]\nacme = acme\nclumsy = clumsy\nlost = no_such_module\n"
    cli.write("site/acme-1.dist-info/entry_points.txt", points)
    cli.env["PYTHONPATH"], cli.forks = str(cli.folder / "site"), None

    greeted = cli("greet")
    assert (greeted.code, greeted.out) == (0, "hello from a plugin\n")
    assert "no commands today" in greeted.err
    rows = dict(line.partition(" ")[::2] for line in cli("plugins").out.splitlines())
    assert rows["acme"].strip() == "models: acme; commands: greet, plugins"
    assert rows["lost"].strip() == "broken: No module named 'no_such_module'"
    assert "agent types: loop" in rows["loop"]


def test_with_no_arguments_it_lists_the_commands(cli):
    shown = cli()
    assert shown.code == 0
    assert {"run", "chat", "serve", "runs", "trace", "plugins", "skills"} <= set(shown.out.split())
