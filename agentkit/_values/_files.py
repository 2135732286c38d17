"""Files and images, and the form that they have in JSON data.

In memory and on the bus, that form includes the content. A store keeps the content once, apart from
the records that refer to it, so `split_contents` takes it out and `join_contents` puts it back.
"""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from pydantic_core import SchemaSerializer, core_schema

from agentkit._values._errors import DataError, UsageError
from agentkit._values._json import to_json

MAX_FILE_BYTES = 10 * 1024 * 1024
_MAX_BASE64 = (MAX_FILE_BYTES + 2) // 3 * 4
FILE_KEY = "$agentkit.file"
"""Marks a file. Its value is the id of the content."""
IMAGE_KEY = "$agentkit.image"
"""Marks an image that a tool returned."""
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,99}/[a-z0-9][\w.+-]{0,99}", re.ASCII)
_CONTENT_ID = re.compile(r"[0-9a-f]{64}")
_MAX_NAME = 255
_AS_DATA = core_schema.plain_serializer_function_ser_schema(lambda file: file.to_data())


class File:
    """A document for a model to read. Create one with `from_bytes` or `from_path`.

    Put it in `Task(files=...)`, or return it from a tool. It may have up to 10 MiB.
    """

    __slots__ = ("_fields",)
    __pydantic_serializer__ = SchemaSerializer(core_schema.any_schema(serialization=_AS_DATA))

    def __init__(self, fields: Mapping[str, Any]) -> None:
        if not is_file(fields):
            raise UsageError("Create a File with File.from_bytes(...) or File.from_path(...).")
        self._fields = dict(fields)

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str, *, name: str | None = None) -> Self:
        """Create a file from its content.

        Args:
            data: The file's bytes.
            media_type: The file's format, such as `"application/pdf"` or `"text/csv"`.
            name: The name that the model is shown, such as `"bill.pdf"`.

        Raises:
            DataError: The content is larger than 10 MiB.
            UsageError: An argument is not valid.
        """
        if not isinstance(data, bytes | bytearray):
            raise UsageError(f"A file's data must be bytes, but got a {type(data).__name__}.")
        if not (name is None or (isinstance(name, str) and len(name) <= _MAX_NAME)):
            raise UsageError(
                f"A file's name must be a string of up to {_MAX_NAME} characters, but got "
                f"{name!r:.60}."
            )
        essence = media_type.partition(";")[0].strip().lower() if type(media_type) is str else ""
        if not _MEDIA_TYPE.fullmatch(essence):
            raise UsageError(
                f"media_type must look like 'application/pdf', but got {media_type!r:.60}."
            )
        if len(data) > MAX_FILE_BYTES:
            raise _too_large(name)
        content = b64encode(data).decode()
        name = name and name.encode(errors="replace").decode()
        fields = {"media_type": essence, "name": name, "size": len(data), "data": content}
        return cls({FILE_KEY: _content_id(content), **fields})

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str | None = None) -> Self:
        """Read a file from the disk.

        Args:
            path: Where the file is. Its last part becomes the file's name.
            media_type: The file's format. By default it is guessed from the name.

        Raises:
            OSError: The file cannot be read.
            DataError: The file is larger than 10 MiB.
            UsageError: `media_type` is not given, and the name does not show it.
        """
        import mimetypes

        name = Path(path).name
        with Path(path).open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        guessed, compression = mimetypes.guess_type(name)
        if (media_type := media_type or (None if compression else guessed)) is None:
            raise UsageError(f"The name {name!r} does not show the file's media type.")
        return cls.from_bytes(data, media_type, name=name)

    @property
    def media_type(self) -> str:
        """The file's format, in lower case and without parameters."""
        return str(self._fields["media_type"])

    @property
    def name(self) -> str | None:
        """The file's name, if it has one."""
        name: str | None = self._fields["name"]
        return name

    @property
    def size(self) -> int:
        """How many bytes the file has."""
        return int(self._fields["size"])

    @property
    def data(self) -> bytes:
        """The content. A file in `RunInfo.task` has none, and raises `DataError`."""
        return b64decode(self.base64)

    @property
    def base64(self) -> str:
        """The content, encoded as base64."""
        if "data" not in self._fields:
            raise DataError(
                f"The content of {self!r} is not loaded, because it comes from a listing of stored "
                "runs. An agent that is given the file for the same user gets its content."
            )
        return str(self._fields["data"])

    def to_data(self) -> dict[str, Any]:
        """Return the file as JSON data."""
        return dict(self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"File(name={self.name!r}, media_type={self.media_type!r}, size={self.size})"

    @property
    def _identity(self) -> tuple[object, ...]:
        return self._fields[FILE_KEY], self.media_type, self.name

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        def convert(value: object) -> File:
            if isinstance(value, Mapping) and is_file(value):
                return File(value)
            if isinstance(value, File):
                return value
            raise ValueError("this is not a File")

        return core_schema.no_info_plain_validator_function(
            convert, json_schema_input_schema=core_schema.dict_schema(), serialization=_AS_DATA
        )


def _too_large(name: str | None) -> DataError:
    return DataError(
        f"{f'The file {name!r}' if name else 'The file'} is larger than the limit of 10 MiB. Split "
        "it, or give the agent a tool that reads parts of it."
    )


def check_image_size(url: str) -> None:
    if len(url) - url.find(",") - 1 > _MAX_BASE64:
        raise _too_large(None)


def _content_id(content: str) -> str:
    return sha256(content.encode()).hexdigest()


def _has_content_id(data: Mapping[str, Any]) -> bool:
    return type(id_ := data.get(FILE_KEY)) is str and bool(_CONTENT_ID.fullmatch(id_))


def is_file(data: object) -> bool:
    """Return whether some JSON data is a file, with or without its content."""
    return (
        isinstance(data, Mapping)
        and _has_content_id(data)
        and type(data.get("media_type")) is str
        and type(data.get("size")) is int
        and isinstance(data.get("name", 0), str | None)
        and type(data.get("data", "")) is str
    )


def is_image(data: Mapping[str, Any]) -> bool:
    return IMAGE_KEY in data and type(data.get("url")) is str


def mentions_files(encoded: bytes) -> bool:
    """Return False if some JSON text has neither a file nor a tool's image. This is fast."""
    return b'"$agentkit.file"' in encoded or b'"$agentkit.image"' in encoded


def has_files(data: object) -> bool:
    return isinstance(data, (dict, list)) and mentions_files(to_json(data))


def map_files(data: Any, convert: Callable[[dict[str, Any]], Any]) -> Any:
    """Copy JSON data, with each file and each image of a tool replaced by what `convert` gives."""
    if isinstance(data, list):
        return [map_files(item, convert) for item in data]
    if not isinstance(data, dict):
        return data
    if (FILE_KEY in data and is_file(data)) or is_image(data):
        return convert(data)
    return {key: map_files(item, convert) for key, item in data.items()}


def split_contents(data: Any) -> tuple[Any, dict[str, str | None]]:
    """Take the contents of the files out of some JSON data.

    Returns:
        The rest of the data, and the contents by their ids. A content is None if the data only
        referred to it.
    """
    contents: dict[str, str | None] = {}

    def split(item: dict[str, Any]) -> dict[str, Any]:
        item = dict(item)
        if not is_image(item):
            content = item.pop("data", None)
        elif item["url"].startswith("data:") and "," in item["url"]:
            header, _, content = item["url"].partition(",")
            item["url"] = header + ","
        else:
            return item
        if content or not _has_content_id(item) or item.get("size") == 0:
            item[FILE_KEY] = _content_id(content or "")  # The data may come from anybody.
            contents[item[FILE_KEY]] = content or ""
        else:
            contents.setdefault(item[FILE_KEY], None)
        return item

    return map_files(data, split), contents


def join_contents(data: Any, contents: Mapping[str, str]) -> Any:
    """Put back the contents that `split_contents` took out."""

    def join(item: dict[str, Any]) -> dict[str, Any]:
        if not _has_content_id(item):
            return item
        if not is_image(item):
            return item | {"data": contents[item[FILE_KEY]]}
        rest = {key: value for key, value in item.items() if key != FILE_KEY}
        return rest | {"url": item["url"] + contents[item[FILE_KEY]]}

    return map_files(data, join)
