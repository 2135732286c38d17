"""Lets the tests find a plugin that was added after the project was installed.

An editable install follows changes to the source, but keeps the entry points that it began with.
"""

import os
import sys
import tomllib
from importlib.metadata import entry_points
from pathlib import Path


def add_missing_entry_points(folder):
    """Declare in `folder` the plugins that are in pyproject.toml and are not installed."""
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    installed = entry_points(group="agentkit").names
    declared = project["project"]["entry-points"]["agentkit"]
    missing = [f"{name} = {module}" for name, module in declared.items() if name not in installed]
    if missing:
        metadata = Path(folder, "agentkit_new_plugins-0.dist-info")
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: agentkit-new-plugins\nVersion: 0\n")
        (metadata / "entry_points.txt").write_text("\n".join(["[agentkit]", *missing]))
        sys.path.append(folder)
        paths = [os.environ.get("PYTHONPATH"), folder]  # Child processes need them too.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
