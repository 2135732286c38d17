"""Builds the site's navigation from the folders under docs/."""

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import Files

_PARTS = ["index.md", "tutorial.md", "guides", "concepts", "operations", "reference"]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Make a section of each folder.

    Its pages are in the order in which docs/index.md links to them, and the others follow by name.
    """
    index = files.get_file_from_path("index.md")
    contents = index.content_string if index else ""

    def position(uri: str) -> tuple[int, bool, bool, int, str]:
        part = uri.partition("/")[0]
        rank = _PARTS.index(part) if part in _PARTS else len(_PARTS)
        linked_at = contents.rfind(f"]({uri}")
        is_generated = uri.startswith("reference/agentkit")
        return rank, is_generated, linked_at < 0, linked_at, uri.removesuffix(".md")

    uris = [file.src_uri for file in files.documentation_pages() if file.inclusion.is_in_nav()]
    config.nav = []
    sections: dict[str, list[str]] = {}
    for uri in sorted(uris, key=position):
        folder, is_nested, _ = uri.partition("/")
        if not is_nested:
            config.nav.append({"Home" if uri == "index.md" else uri[:-3].capitalize(): uri})
        elif folder in sections:
            sections[folder].append(uri)
        else:
            sections[folder] = [uri]
            config.nav.append({folder.capitalize(): sections[folder]})
