"""Install the project outside the checkout, as users do, and see each extra work alone."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def check(folder, requirement, extra):
    venv = folder / "venv"
    python = venv / "bin" / "python"
    for command in (
        ["uv", "venv", "-q", "--clear", "--python", sys.executable, venv],
        ["uv", "pip", "install", "-q", "--python", python, requirement],
        [python, "-I", "smoke.py", extra],
    ):
        subprocess.run(command, cwd=folder, check=True)
    print(f"works: {requirement}", flush=True)


def main(extras):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("smoke.py"), folder)
        subprocess.run(["uv", "build", "-q", "--out-dir", folder, ROOT], check=True)
        [wheel] = folder.glob("*.whl")
        check(folder, wheel, "kernel")
        for extra in extras:
            check(folder, f"{wheel}[{extra}]", extra)
        check(folder, f"agentkit-platform[all] @ git+file://localhost{ROOT}", "all")


if __name__ == "__main__":
    main(sys.argv[1:])
