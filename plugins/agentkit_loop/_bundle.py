"""Lists and reads the files in a skill's folder, and never any file outside it."""

import os
from collections.abc import Iterator
from pathlib import Path

from agentkit import ToolError
from agentkit_loop._errors import SkillError

MAX_FILE_BYTES = 1024 * 1024


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "node_modules")


def read_text(path: Path) -> str:
    """Read a UTF-8 file, or raise a `SkillError` to which the caller adds the path."""
    try:
        if not path.is_file():  # Reading a named pipe could block forever.
            raise SkillError("It is not a regular file.")
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise SkillError(
                f"It is past the limit of {MAX_FILE_BYTES:,} bytes, with {size:,}. Split it into "
                "smaller files."
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise SkillError(f"It is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise SkillError(f"It cannot be read: {error.strerror}.") from None


def bundled_files(folder: Path) -> Iterator[str]:
    """Yield the relative paths of the files that a model may read, apart from SKILL.md."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        for name in sorted(files):
            path = Path(parent, name).relative_to(folder).as_posix()
            if path.lower() != "skill.md" and _resolve_inside(folder, path):
                yield path


def read_bundled(folder: Path, path: str) -> str:
    # A missing file and a forbidden one get the same message, so it reveals nothing about either.
    if (target := _resolve_inside(folder, path)) is None:
        raise ToolError(f"The skill has no file {path!r:.200}. Give a path inside its folder.")
    try:
        return read_text(target)
    except SkillError as error:
        raise ToolError(f"The file {path!r} was not read. {error}") from None


def _resolve_inside(folder: Path, path: str) -> Path | None:
    """Return the real path of a file, or None if it is missing, hidden or outside the folder."""
    try:
        root = folder.resolve()
        target = (root / path).resolve(strict=True)
        parts = target.relative_to(root).parts
    except (OSError, ValueError, RuntimeError):  # Before 3.13, a symlink loop is a RuntimeError.
        return None
    return target if target.is_file() and not any(map(is_hidden, parts)) else None
