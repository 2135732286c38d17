"""Check that our extras install beside the current versions of other popular packages.

A resolver that meets a conflict often picks an old release without saying so. So each package is
resolved alone and then with all our extras, and must get the same version. Nothing is installed.
"""

import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
NEIGHBOURS = [
    # These share tokenizers, huggingface-hub or onnxruntime with the blackboard extra.
    "fastembed",
    "litellm",
    "sentence-transformers",
    "transformers",
    # Programs that use agentkit often run inside these.
    "celery",
    "django",
    "fastapi",
    "flask",
    "streamlit",
]


def resolve(requirement, *arguments):
    """Return the version that a requirement resolves to, or exit with uv's explanation."""
    command = ["uv", "pip", "compile", "-q", "--python", sys.executable, "--only-binary=:all:"]
    command += ["--no-header", "--no-annotate", "-", *arguments]
    done = subprocess.run(command, input=requirement, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{requirement} could not be resolved.")
    versions = dict(line.split("==") for line in done.stdout.splitlines())
    return versions[canonicalize_name(Requirement(requirement).name)]


def main(neighbours):
    problems = []
    for neighbour in neighbours:
        alone = resolve(neighbour)
        with_extras = resolve(neighbour, "pyproject.toml", "--extra=all")
        if with_extras == alone:
            print(f"fits: {neighbour} {alone}", flush=True)
        else:
            problems.append(f"Our requirements push {neighbour} from {alone} to {with_extras}.")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main(sys.argv[1:] or NEIGHBOURS)
