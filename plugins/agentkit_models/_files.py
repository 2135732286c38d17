"""Turn the files of a request into parts that every wire format has."""

import warnings
from dataclasses import replace

from agentkit import File, Image, ModelError, ModelRequest, Text

PDF = "application/pdf"
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_ENDINGS = ("/json", "+json", "/xml", "+xml", "/yaml", "/x-yaml", "/x-ndjson", "/toml", "/sql")


def files_in(request: ModelRequest) -> list[File]:
    contents = (m.content for m in request.messages if not isinstance(m.content, str))
    return [part for content in contents for part in content if isinstance(part, File)]


def with_sendable_files(request: ModelRequest, model: str) -> ModelRequest:
    """Return a request whose only files are PDFs. A text file becomes text, and a picture an image.

    An older file of another type is replaced by a note, or it would fail every later turn too.

    Raises:
        ModelError: The newest prompt or tool results have a file of another type.
    """
    messages = list(request.messages)
    newest = len(messages) - 1
    while newest and messages[newest].role == messages[newest - 1].role == "tool":
        newest -= 1
    for index, message in enumerate(messages):
        if not isinstance(message.content, str):
            parts = [
                _convert(part, model, is_new=index >= newest) if isinstance(part, File) else part
                for part in message.content
            ]
            messages[index] = replace(message, content=parts)
    return replace(request, messages=messages)


def _convert(file: File, model: str, *, is_new: bool) -> Text | Image | File:
    label = f"the file {file.name!r}" if file.name else "a file"
    if file.media_type == PDF:
        return file
    if file.media_type in _IMAGES:
        return Image(data_url(file))
    problem = f"its type is {file.media_type}. It takes PDFs, text, and PNG, JPEG, GIF and WebP"
    if file.media_type.startswith("text/") or file.media_type.endswith(_TEXT_ENDINGS):
        try:
            return Text(f"[The content of {label} follows.]\n{file.data.decode('utf-8-sig')}")
        except UnicodeDecodeError:
            problem = f"its type is {file.media_type}, but it is not encoded as UTF-8"
    message = f"Model {model!r} cannot be sent {label}, because {problem}."
    if is_new:
        raise ModelError(f"{message} Convert the file first.")
    warnings.warn(f"{message} It is left out of the conversation.", stacklevel=2)
    return Text(f"[This is where {label} was attached. It cannot be read.]")


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{file.base64}"


def file_name(file: File) -> str:
    """Return a name for a PDF, since OpenAI refuses one that has none."""
    return file.name or "document.pdf"
