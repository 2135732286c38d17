"""The libraries that agentkit is compared with. Each has a module here, and its own environment."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

ENVIRONMENTS = Path(__file__).parents[3] / ".nox" / "peers"
PYDANTIC = "pydantic==2.14.4"
REQUIREMENTS = {
    "agentspeak": ["agentspeak==0.2.2"],
    "agno": ["agno==3.1.10", PYDANTIC],
    "autogen": ["autogen-core==0.7.5", PYDANTIC],
    "dbos": ["dbos==3.9.0"],
    "langgraph": [
        "langgraph==1.3.6",
        "langgraph-checkpoint==4.4.2",
        "langgraph-checkpoint-sqlite==3.1.2",
        "langgraph-prebuilt==1.2.0",
        "langchain==1.7.1",
        "langchain-core==1.9.6",
        PYDANTIC,
    ],
    "openai_agents": ["openai-agents==0.28.0", "openai==3.76.1", PYDANTIC],
    "semantic_router": ["semantic-router==1.1.1"],
}
NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "AUTOGEN_DISABLE_RUNTIME_TRACING": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
"""Environment variables that keep the peers from tracing, and from using the network."""


@functools.cache
def python_for(peer):
    """Install a peer in its own virtual environment, and return that environment's Python."""
    if shutil.which("uv") is None:
        sys.exit("The peers are installed with uv. Run `pip install uv` first.")
    folder = ENVIRONMENTS / peer
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run(["uv", "venv", "-q", "--python", sys.executable, folder], check=True)
    install = ["uv", "pip", "install", "-q", "--compile-bytecode", "--python", python]
    subprocess.run([*install, *REQUIREMENTS[peer]], check=True)
    return python
