"""Importing optional dependencies, and saying how to install one that is missing."""

import json
import re
import shlex
from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentkit._values._errors import MissingExtra

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_DISTRIBUTION = "agentkit-platform"


def require(module: str, *, extra: str) -> Any:
    """Import a module that one of agentkit's extras installs.

    Args:
        module: The module's full name.
        extra: The name of the extra that installs it.

    Returns:
        The module.

    Raises:
        MissingExtra: The module is not installed. The message gives the command to install it.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs the {extra!r} extra ({error.name} is not installed). {_advice(extra)}"
        ) from error


def _advice(extra: str) -> str:
    """Say how to add an extra. agentkit is not on PyPI, so that depends on where it came from."""
    from importlib.metadata import PackageNotFoundError, distribution

    try:
        installed = distribution(_DISTRIBUTION)
    except PackageNotFoundError:
        arguments = []
    else:
        arguments = _original_source(installed, extra) or _requirements(installed, extra)
    if not arguments:
        return f"In a clone of agentkit, run: pip install '.[{extra}]'"
    pip = "uv pip" if (installed.read_text("INSTALLER") or "").strip() == "uv" else "pip"
    return f"Run: {pip} install {shlex.join(arguments)}"


def _original_source(installed: "Distribution", extra: str) -> list[str]:
    """Return pip's arguments to install from the same source again, if it is known and exists."""
    from pathlib import Path
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    try:
        origin = json.loads(installed.read_text("direct_url.json") or "")
        url = origin["url"]
    except (ValueError, KeyError):
        return []
    subdirectory = origin.get("subdirectory", "")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif url.startswith("file:"):
        path = Path(url2pathname(urlsplit(url).path), subdirectory)
        if not path.exists():
            return []
        editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
        return [*editable, f"{path}[{extra}]"]
    if subdirectory:
        url += f"#subdirectory={subdirectory}"
    return [f"{_DISTRIBUTION}[{extra}] @ {url}"]


def _requirements(installed: "Distribution", extra: str) -> list[str]:
    """Return the packages that the extra consists of."""
    marker = re.compile(rf"""\bextra\s*==\s*['"]{re.escape(extra)}['"]""")
    return [
        line.partition(";")[0].strip() for line in installed.requires or () if marker.search(line)
    ]
