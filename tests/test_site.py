"""The site's build follows the folders, shows linked repository files, and refuses faults.

These tests build a small manual with the same configuration. `nox -s docs` builds the real one.
"""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def build(folder, files):
    config = {
        "INHERIT": str(ROOT / "mkdocs.yml"),
        "hooks": [str(ROOT / "docs/hooks" / name) for name in ("links.py", "navigation.py")],
        "watch": [],
    }
    for name, text in {"mkdocs.yml": json.dumps(config), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "mkdocs", "build"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_new_pages_and_the_repository_files_that_they_link_to_are_in_the_site(tmp_path):
    files = {
        "docs/index.md": "# Home\n\nRead [this](guides/zebra.md#this--that) first.",
        "docs/guides/ant.md": "# Ant\n\nThis is not a link: `[code](missing.md)`.",
        "docs/guides/zebra.md": "# Zebra\n\n## This & that\n\nSee the [examples](../../examples).",
        "examples/README.md": "# Examples\n\nBack to the [guide](../docs/guides/ant.md).",
        "examples/refund.py": "refund_the_order()",
    }

    done = build(tmp_path, files)

    assert done.returncode == 0, done.stderr
    site = tmp_path / "site"
    assert 'href="../../repository/examples/"' in (site / "guides/zebra/index.html").read_text()
    assert "refund_the_order" in (site / "repository/examples/refund.py/index.html").read_text()
    home = (site / "index.html").read_text()
    assert home.index('href="guides/zebra/"') < home.index('href="guides/ant/"')


def test_each_kind_of_fault_fails_the_build(tmp_path):
    files = {
        "docs/index.md": (
            "[a](no-page.md) [b](../no-file.py) [c](other.md#no-anchor) "
            "![d](https://example.invalid/logo.png)"
        ),
        "docs/other.md": "::: shop.pay",
        "shop.py": 'def pay(order):\n    """Pay.\n\n    Args:\n        invoice: The bill.\n    """',
    }

    done = build(tmp_path, files)

    assert done.returncode != 0
    warnings = "\n".join(line for line in done.stderr.splitlines() if "WARNING" in line)
    for fault in ("no-page.md", "no-file.py", "#no-anchor", "logo.png", "'invoice'"):
        assert fault in warnings
