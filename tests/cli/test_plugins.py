from importlib.metadata import version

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


def test_the_version_is_printed(cli):
    shown = cli("--version")
    assert (shown.code, shown.out) == (0, f"agentkit {version('agentkit-platform')}\n")


def test_ctrl_c_while_plugins_are_loading_prints_no_traceback(cli):
    cli.install_plugin(
        "import signal\n"
        # A background job inherits an ignored SIGINT, and the test suite may be one.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "signal.raise_signal(signal.SIGINT)\n"
    )
    stopped = cli("plugins")
    assert (stopped.code, stopped.out, stopped.err) == (130, "", "")


def test_a_run_works_if_a_plugin_has_replaced_standard_error_with_no_file(cli):
    cli.install_plugin("import io, sys\nsys.stderr = io.TextIOWrapper(io.BytesIO())\n")
    ran = cli("run", "app.py:echo", "hi")
    assert (ran.code, ran.out.splitlines()[-1]) == (0, "hi")
