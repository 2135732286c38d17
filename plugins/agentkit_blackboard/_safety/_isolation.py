"""Runs a function under bubblewrap, with no network and only the allowed paths."""

import inspect
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from types import FunctionType
from typing import Any

import anyio

from agentkit import DataError, ToolError, UsageError, tool
from agentkit.plugin import from_json, require

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default, an annotation that is imported only under TYPE_CHECKING raises NameError.
    _signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _signature = inspect.signature

_MAX_REPLY_BYTES = 2 * 1024 * 1024
_SYSTEM_PATHS = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_PARTS_OF_A_PYTHON_INSTALLATION = ("bin", "lib", "lib64", "pyvenv.cfg")
# Pickles go in, and only JSON comes out: loading a pickle would run the child's code here.
_CHILD = """
import json, os, pickle, sys
reply = os.fdopen(os.dup(1), "w")
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
try:
    sys.path[:] = pickle.load(sys.stdin.buffer)
    function, values = pickle.load(sys.stdin.buffer)
    output = function(**values)
    if hasattr(output, "__await__"):
        import asyncio
        output = asyncio.run(output)
    text = json.dumps({"output": output})
except Exception as error:
    text = json.dumps({"error": f"{type(error).__name__}: {error}"})
reply.write(text)
reply.flush()
"""


def isolated(
    function: object, *, read: Sequence[Path], write: Sequence[Path]
) -> Callable[..., Any]:
    """Return a function with the same signature, which runs this one in a process of its own."""
    if not isinstance(function, FunctionType):
        raise UsageError(f"Process isolation takes a plain function, but got {function!r}.")
    if _signature(function).parameters.keys() - tool(function).parameters["properties"].keys():
        raise UsageError(f"{function.__name__} must take only JSON arguments, and no Context.")
    if (bwrap := shutil.which("bwrap")) is None:
        raise UsageError(
            "isolation='process' needs bubblewrap, and there is no bwrap on PATH. "
            "Install it (Linux only); the tool is never run without it."
        )
    pickler = require("cloudpickle", extra="blackboard")
    # cloudpickle sends an importable function by name, and the child cannot import the user's
    # module. A copy is not importable, so its code is sent instead.
    copy = FunctionType(function.__code__, function.__globals__, None, None, function.__closure__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__

    @wraps(function)
    async def run(**values: Any) -> Any:
        import_path = [os.path.abspath(folder) for folder in sys.path]
        request = pickler.dumps(import_path) + pickler.dumps((copy, values))
        return _output(await _exchange(_command(bwrap, read, write), request))

    return run


def _command(bwrap: str, read: Sequence[Path], write: Sequence[Path]) -> list[str]:
    command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--dev", "/dev", "--tmpfs", "/tmp"]
    prefixes = dict.fromkeys((sys.base_prefix, sys.prefix))
    python = [
        os.path.join(prefix, part)
        for prefix in prefixes
        for part in _PARTS_OF_A_PYTHON_INSTALLATION
    ]
    for path in (*_SYSTEM_PATHS, *python, *map(str, read)):
        command += ["--ro-bind-try", path, path]
    for path in map(str, write):
        command += ["--bind", path, path]
    command += ["--dir", os.getcwd(), "--chdir", os.getcwd(), "--remount-ro", "/"]
    return [*command, sys.executable, "-I", "-c", _CHILD]


async def _exchange(command: Sequence[str], request: bytes) -> bytes:
    reply = bytearray()
    process = await anyio.open_process(command, stderr=subprocess.STDOUT, env={"LANG": "C.UTF-8"})
    assert process.stdin is not None and process.stdout is not None
    try:
        with suppress(anyio.BrokenResourceError, ConnectionError):  # Its reply will say why.
            await process.stdin.send(request)
            await process.stdin.aclose()
        async for chunk in process.stdout:
            reply += chunk
            if len(reply) > _MAX_REPLY_BYTES:
                raise ToolError("The output is past the sandbox's limit of 2 MiB.")
    finally:
        with anyio.CancelScope(shield=True):
            with suppress(ProcessLookupError):
                process.kill()
            await process.aclose()
    return bytes(reply)


def _output(reply: bytes) -> Any:
    try:
        answer = from_json(reply)
    except DataError:
        answer = None
    if not isinstance(answer, dict):
        said = reply[:500].decode(errors="replace").strip()
        raise ToolError(f"The isolated process ended without an answer. {said}")
    if "output" not in answer:
        raise ToolError(f"The isolated function raised {answer.get('error')!s:.500}")
    return answer["output"]
