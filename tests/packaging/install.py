"""Install the project outside the checkout, as users do, and see each extra work alone.

It also follows the README's commands, and the advice that `MissingExtra` gives after each
kind of installation.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.manual_runner import blocks_for

ROOT = Path(__file__).resolve().parents[2]
GIT_URL = f"git+file://localhost{ROOT}"
FAST = ["-q", "--no-compile"]


class Venv:
    """A new virtual environment in `folder`, which replaces the previous one."""

    def __init__(self, folder, *, with_pip=False):
        self.folder = folder
        path = folder / "venv"
        seed = ["--seed"] if with_pip else []
        command = ["uv", "venv", "-q", "--clear", *seed, "--python", sys.executable, path]
        subprocess.run(command, check=True)
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            "PATH": f"{path / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "VIRTUAL_ENV": str(path),
            "UV_PYTHON": str(path),  # nox sets this to its own environment.
        }

    def run(self, *command):
        """Run a command as if the environment were activated, and return its output."""
        return subprocess.check_output(command, cwd=self.folder, env=self.environment, text=True)

    def smoke(self, *arguments):
        return self.run("python", "-I", "smoke.py", *arguments)


def check_extra(folder, requirement, extra):
    venv = Venv(folder)
    venv.run("uv", "pip", "install", "-q", requirement)
    venv.smoke(extra)
    print(f"works: {requirement}", flush=True)


def check_readme(folder):
    """Run the README's first commands in a clone, and then use every extra that they installed."""
    [commands] = blocks_for("check_readme")
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    # uv stands in for pip, which would take a minute longer. `check_advice` uses the real pip.
    script = f'pip() {{ uv pip "$@" -q; }}\n{commands}cd ..\npython -I smoke.py all'
    unwanted = ("PYTHONPATH", "UV_PYTHON", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    command = ["bash", "-e", "-c", script]
    output = subprocess.check_output(command, cwd=folder / "clone", env=environment, text=True)
    assert "5 requests" in output, output
    print("works: the commands in the README", flush=True)


def check_advice(folder, installer, source, extra, *, names, delete_source=False):
    """Install the kernel alone, run the command that `MissingExtra` gives, and use the extra."""
    venv = Venv(folder, with_pip=installer == "pip")
    venv.run(*installer.split(), "install", *FAST, source)
    if delete_source:
        source.unlink()
    message = venv.smoke(extra, "--missing").strip()
    command = message.partition("Run: ")[2]
    assert command.startswith(f"{installer} install ") and names in command, message
    venv.run(*shlex.split(command), *FAST)
    venv.smoke(extra)
    print(f"works: {command}", flush=True)


def main(extras):
    with tempfile.TemporaryDirectory(prefix="with space ") as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("smoke.py"), folder)
        subprocess.run(["uv", "build", "-q", "--out-dir", folder, ROOT], check=True)
        [wheel] = folder.glob("*.whl")
        check_extra(folder, wheel, "kernel")
        for extra in extras:
            check_extra(folder, f"{wheel}[{extra}]", extra)
        check_readme(folder)

        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
        for installer in ("uv pip", "pip"):
            check_advice(folder, installer, wheel, "models", names=str(wheel))
            check_advice(folder, installer, GIT_URL, "models", names=f"{ROOT}@{commit}")
        # The loop extra includes the models extra, whose packages must be listed too.
        check_advice(folder, "uv pip", wheel, "loop", names="httpx-sse", delete_source=True)


if __name__ == "__main__":
    main(sys.argv[1:])
