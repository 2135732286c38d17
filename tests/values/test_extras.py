"""The advice for a missing extra fits the way in which agentkit was installed."""

import json

import pytest

from agentkit import MissingExtra
from agentkit.plugin import require

METADATA = """Metadata-Version: 2.4
Name: agentkit-platform
Version: 0.1.0
Requires-Dist: anyio>=4
Requires-Dist: rich>=13; extra == 'cli'
Requires-Dist: typer>=0.29; extra == 'cli'
Requires-Dist: mcp>=2; extra == 'mcp'
"""


@pytest.fixture
def advice(tmp_path, monkeypatch):
    """Return the advice for an installation that has the given direct_url.json."""

    def advice(origin, installer="pip"):
        info = tmp_path / "site" / "agentkit_platform-0.1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(METADATA)
        (info / "INSTALLER").write_text(f"{installer}\n")
        if origin is not None:
            (info / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.syspath_prepend(info.parent)
        with pytest.raises(MissingExtra, match="'cli' extra .no_such_module is not") as raised:
            require("no_such_module", extra="cli")
        return str(raised.value).partition("Run: ")[2]

    return advice


@pytest.mark.parametrize(("editable", "flag"), [(False, ""), (True, "-e ")])
def test_from_a_clone(advice, tmp_path, editable, flag):
    (clone := tmp_path / "my clone").mkdir()
    origin = {"url": clone.as_uri(), "dir_info": {"editable": editable}}
    assert advice(origin) == f"pip install {flag}'{clone}[cli]'"


def test_from_a_wheel_with_uv(advice, tmp_path):
    (wheel := tmp_path / "agentkit_platform-0.1.0-py3-none-any.whl").touch()
    origin = {"url": wheel.as_uri(), "archive_info": {}}
    assert advice(origin, installer="uv") == f"uv pip install '{wheel}[cli]'"


def test_from_git(advice):
    origin = {"url": "https://example.com/a.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    source = "git+https://example.com/a.git@abc"
    assert advice(origin) == f"pip install 'agentkit-platform[cli] @ {source}'"


def test_from_a_url(advice):
    origin = {"url": "https://example.com/a.zip", "archive_info": {}, "subdirectory": "src"}
    source = "https://example.com/a.zip#subdirectory=src"
    assert advice(origin) == f"pip install 'agentkit-platform[cli] @ {source}'"


@pytest.mark.parametrize("origin", [None, {"url": "file:///deleted.whl", "archive_info": {}}])
def test_from_a_source_that_is_unknown_or_gone(advice, origin):
    assert advice(origin) == "pip install 'rich>=13' 'typer>=0.29'"


def test_from_a_copy_that_was_never_installed(monkeypatch):
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **query: iter(()))
    with pytest.raises(MissingExtra, match=r"In a clone of agentkit, run: pip install '\.\[cli]'"):
        require("no_such_module", extra="cli")
