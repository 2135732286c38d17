"""Programs that were written for release 0.1 run on today's code. `nox -s upgrade` runs this."""

import shutil
import subprocess
import sys

import pytest


@pytest.mark.timeout(1800)
def test_the_old_examples_manual_and_plugin_run(old_source, tmp_path):
    """The release's own tests run them, in a copy that lacks the release's code."""
    folder = shutil.copytree(old_source, tmp_path / "release1")
    for package in ("agentkit", "plugins"):
        shutil.rmtree(folder / package)
    # This is the only line that must change, and docs/operations/upgrading.md lists it. The page
    # asserted a security hole: that a critic's free text is verified, and unlocks sensitive tools.
    page, old = folder / "docs/sandbox.md", '("The total is 42", "verified")'
    assert page.read_text().count(old) == 1
    page.write_text(page.read_text().replace(old, old.replace("verified", "untrusted")))
    tests = ["tests/test_manual.py", "tests/test_example_plugin.py", "-k", "not links"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], cwd=folder, check=True)
