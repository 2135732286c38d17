"""Generates a page of the API reference for each public module, from the names in its `__all__`."""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
# A code span that holds only a name. The first alternative skips those that must not become links.
_NAME_IN_CODE = re.compile(r"<(a|autoref|pre|h\d)\b.*?</\1>|<code>([\w.]+)</code>", re.DOTALL)

_paths_by_name: dict[str, str] = {}
"""The full path of each public name, such as `agentkit.Budget.refresh` for `Budget.refresh`."""


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the generated pages under reference/."""
    modules = _public_modules()
    documented = {module[name].canonical_path for module in modules for name in module.exports}
    _paths_by_name.clear()
    for module in modules:
        content = _module_page(module, documented)
        files.append(File.generated(config, f"reference/{module.path}.md", content=content))
        for name in module.exports:
            if name[0].isupper():  # A lower-case word such as `tool` often means something else.
                _paths_by_name.setdefault(name, f"{module.path}.{name}")


def on_page_content(html: str, **_: object) -> str:
    """Link each code span that names a public class, or one of its members, to the reference."""

    def link(match: re.Match[str]) -> str:
        name, dot, member = (match[2] or "").partition(".")
        if name not in _paths_by_name:
            return match[0]
        path = _paths_by_name[name] + dot + member
        return f'<autoref identifier="{path}" optional>{match[0]}</autoref>'

    return _NAME_IN_CODE.sub(link, html)


def _public_modules() -> list[griffe.Module]:
    plugins = sorted(path.parent.name for path in ROOT.glob("plugins/*/__init__.py"))
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "plugins"], allow_inspection=False)
    for package in ["agentkit", *plugins]:
        loader.load(package)
    names = ["agentkit", "agentkit.plugin", "agentkit.testing", *plugins]
    return [loader.modules_collection[name] for name in names]


def _module_page(module: griffe.Module, documented: set[str]) -> str:
    """Return a module's page, and add the option types that it describes to `documented`."""
    sections: dict[str, dict[str, str]] = {
        title: {} for title in ("Classes", "Functions", "Types", "Errors", "Keyword options")
    }
    for name in sorted(module.exports, key=str.lower):
        item = module[name]
        sections[_section_of(item)][item.path] = _directive(item, documented)
        for options in _option_types(item):
            if options.path not in documented:
                documented.add(options.path)
                sections["Keyword options"][options.path] = _directive(options, documented)

    parts = [f"# {module.path}", module.docstring.value]
    for title, directives in sections.items():
        if directives:
            parts += [f"## {title}", *directives.values()]
    return "\n\n".join(parts)


def _section_of(item: griffe.Alias) -> str:
    if not item.is_class:
        return "Functions" if item.is_function else "Types"
    return (
        "Errors" if any(base.name == "AgentkitError" for base in [item, *item.mro()]) else "Classes"
    )


def _directive(item: griffe.Alias | griffe.Class, documented: set[str]) -> str:
    """Return the lines that make mkdocstrings document one name.

    A member that is inherited from a private class is shown, since it has no other page.
    """
    inherited = [
        name
        for name, member in item.inherited_members.items()
        if member.final_target.parent.path not in documented and not name.startswith("_")
    ]
    options = ["heading_level: 3", f"inherited_members: {inherited}"]
    if item.is_class:  # Unlike a type alias's value, an attribute's is only internal code.
        options.append("show_attribute_values: false")
    return f"::: {item.path}\n    options:" + "".join(f"\n      {line}" for line in options)


def _option_types(item: griffe.Alias) -> Iterator[griffe.Class]:
    """Yield each `X` in the `**options: Unpack[X]` of a function, or of a class's methods."""
    for function in item.all_members.values() if item.is_class else [item]:
        if function.is_function and (function.name == "__init__" or function.name[0] != "_"):
            for parameter in function.parameters:
                if str(parameter.annotation).startswith("Unpack["):
                    found = item.modules_collection[parameter.annotation.slice.canonical_path]
                    yield found.final_target if found.is_alias else found
