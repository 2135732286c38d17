"""Makes the site self-contained.

A link from a page to a file elsewhere in the repository works as it is in a checkout. For the
site, that file becomes a page too, and the link is changed to point to it. A link to a public
module points to its API reference instead.
"""

import logging
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

log = logging.getLogger("mkdocs.hooks.links")
# The target and the anchor of a relative link. The first two alternatives skip code.
_LINK = re.compile(r"(?s:```.*?```)|`[^`\n]*`|\]\((?![a-z]+:|/)([^)#\s]+)(#[^)\s]*)?\)")
_REMOTE_RESOURCE = re.compile(
    r"""<(?:img|script|link|iframe|video|audio|source)\b[^>]*\b(?:src|href)=["']((?:https?:)?//[^"']*)"""
)
_NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add a page for each repository file that the manual links to, and redirect the links."""
    docs = Path(config.docs_dir).resolve()
    root = docs.parent
    # Each page, with the folder that its links are relative to. The list grows in the loop.
    pages = [(file, (docs / file.src_uri).parent) for file in files.documentation_pages()]

    def page_for(path: Path) -> str:
        if path.is_relative_to(docs):
            return path.relative_to(docs).as_posix()
        name = path.relative_to(root).as_posix()
        module = name.removeprefix("plugins/").removesuffix(".py").removesuffix("/__init__")
        reference = f"reference/{module.replace('/', '.')}.md"
        if path.suffix == ".py" and files.get_file_from_path(reference):
            return reference
        # MkDocs leaves out a file or a folder whose name begins with a dot.
        uri = f"repository/{name}.md".replace("/.", "/dot-")
        if not files.get_file_from_path(uri):
            content, inclusion = _as_markdown(path, name), InclusionLevel.NOT_IN_NAV
            files.append(file := File.generated(config, uri, content=content, inclusion=inclusion))
            pages.append((file, path if path.is_dir() else path.parent))
        return uri

    for file, folder in pages:

        def redirect(link: re.Match[str], file: File = file, folder: Path = folder) -> str:
            if link[1] is None:
                return link[0]
            path = (folder / link[1]).resolve()
            if not (path.exists() and path.is_relative_to(root)):
                return link[0]  # MkDocs reports it as broken.
            target = posixpath.relpath(page_for(path), posixpath.dirname(file.src_uri) or ".")
            return f"]({target}{link[2] or ''})"

        file.content_string = _LINK.sub(redirect, file.content_string)


def on_post_page(output: str, page: Page, **_: object) -> None:
    """Warn, which fails the build, if a page would make the browser contact another host."""
    for url in _REMOTE_RESOURCE.findall(output):
        log.warning("%s loads %s from another host. Copy it into docs/.", page.file.src_uri, url)


def _as_markdown(path: Path, name: str) -> str:
    """Return a page that shows a file, or that lists a folder."""
    if path.is_dir():
        children = sorted(c for c in path.iterdir() if not c.name.startswith((".", "__pycache__")))
        body = "\n".join(f"- [`{child.name}`]({child.name})" for child in children)
    elif b"\0" in (data := path.read_bytes()):
        body = "This file is not text. Open it in a checkout of the repository."
    elif path.suffix == ".md":
        return data.decode()
    else:
        body = f"``````{path.suffix[1:]}\n{data.decode(errors='replace')}\n``````"
    return f"{_NOT_SEARCHED}# `{name}`\n\n{body}\n"
