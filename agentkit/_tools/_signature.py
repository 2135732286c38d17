"""Reads a function's signature, annotations and docstring."""

import ast
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin, get_type_hints

# Since Python 3.14, annotations are evaluated when they are read. This format turns a name that
# is not defined into a `ForwardRef`, where the default format raises `NameError`.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _read_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    _read_annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    _read_signature = inspect.signature
    _read_annotations = inspect.get_annotations

_CONTEXT_AS_TEXT = re.compile(r"['\"]?(None \| |(\w+\.)?Optional\[)?(\w+\.)*Context\b")


class InjectedContext:
    """The base class of `Context`. A parameter of this type is filled in by the kernel."""

    __slots__ = ()


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return a function's signature, even if an annotation uses a name that is not defined."""
    return _read_signature(function)


def open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of a function, without those that `functools.partial` has bound.

    Raises:
        ValueError: The function has no signature, as some built-ins do not.
    """
    bound = bound_keywords(function)
    try:
        parameters = signature_of(_plain_partial(function)).parameters
    except ValueError as error:
        raise ValueError(
            f"its parameters cannot be read ({error}). Wrap it in a function of your own."
        ) from error
    return [parameter for name, parameter in parameters.items() if name not in bound]


def bound_keywords(function: Any) -> dict[str, Any]:
    """Return the keyword arguments that `functools.partial` has bound, also under decorators."""
    function = inspect.unwrap(function, stop=lambda each: isinstance(each, partial))
    if isinstance(function, partial):
        return bound_keywords(function.func) | function.keywords
    return {}


def _plain_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    """Undo `update_wrapper` on a partial, which makes `inspect` overlook its bound arguments."""
    if isinstance(function, partial):
        return partial(_plain_partial(function.func), *function.args, **function.keywords)
    return function


def underlying(function: Any) -> Any:
    """Return the callable inside a partial, or `function` itself if it is not a partial."""
    function = getattr(function, "func", function)
    return underlying(function) if isinstance(function, partial) else function


def annotated(function: Any) -> Any:
    """Return the function that holds the annotations of a partial or a callable object."""
    function = underlying(function)
    return function if inspect.isroutine(function) else function.__call__


def annotation_of(function: Callable[..., Any], name: str) -> Any:
    """Return the type of one parameter or of "return", which is `Any` if it is not annotated.

    Each annotation is evaluated separately, so a name that is missing from another one does no
    harm. A name may be a local variable of a calling frame, or be imported under `TYPE_CHECKING`.

    Raises:
        NameError: The annotation uses a name that cannot be found.
    """
    target = annotated(function)
    holder = SimpleNamespace(__annotations__={name: _read_annotations(target).get(name, Any)})
    source = inspect.unwrap(target)
    module = getattr(source if inspect.isroutine(source) else annotated(source), "__globals__", {})
    names = {each.__name__: each for each in getattr(target, "__type_params__", ())}
    while True:
        try:
            return get_type_hints(holder, module, names, include_extras=True)[name]
        except NameError as error:
            if error.name is None or error.name in names:
                raise
            caller_locals = _caller_locals(module)
            if error.name in caller_locals:
                names[error.name] = caller_locals[error.name]
            elif is_context(holder.__annotations__[name]):
                return InjectedContext
            else:
                names[error.name] = _import_for_type_checking(module, error.name)


def is_context(hint: Any) -> bool:
    """Return whether an annotation asks for the `Context`. It may still be unevaluated text."""
    if isinstance(hint, ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        return _CONTEXT_AS_TEXT.match(hint) is not None
    if get_origin(hint) is Annotated:
        return is_context(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return any(map(is_context, get_args(hint)))
    kind = get_origin(hint) or hint
    return isinstance(kind, type) and issubclass(kind, InjectedContext)


def _caller_locals(module: dict[str, Any]) -> dict[str, Any]:
    """Return the local variables of the functions of `module` that are on the call stack."""
    names: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is module:
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names


def _import_for_type_checking(module: dict[str, Any], name: str) -> Any:
    """Import one name that a module imports only under `if TYPE_CHECKING`.

    Values cannot be converted without their real type, so the import is no longer optional.
    """
    for statement in _type_checking_imports(module):
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) != name:
                continue
            statement.names = [alias]
            namespace = dict(module)
            try:
                exec(ast.unparse(statement), namespace)
            except ImportError as error:
                raise NameError(f"importing {name!r} failed ({error})") from error
            return namespace[name]
    raise NameError(f"the name {name!r} is not defined")


def _type_checking_imports(module: dict[str, Any]) -> Iterator[ast.Import | ast.ImportFrom]:
    source = "".join(linecache.getlines(module.get("__file__") or "", module))
    for block in ast.parse(source).body:
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            for statement in block.body:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    yield statement


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """Parse a docstring in the Google, NumPy or Sphinx style.

    Returns:
        The text before the first section, and the description of each parameter by name.
    """
    text = inspect.getdoc(underlying(function)) or ""
    if "\n" not in text:
        return text, {}
    from docstring_parser import parse

    parsed = parse(text)
    descriptions = {each.arg_name: each.description for each in parsed.params if each.description}
    return (parsed.description or "").strip(), descriptions


_TITLE = r"(?:Args|Arguments|Parameters|Params)"
_INDENTED_LINES = r"(?:\n*^[ \t]+.*\n?)*"
_PARAMETER_SECTION = re.compile(
    rf"^{_TITLE}:[ \t]*\n{_INDENTED_LINES}"  # Google
    rf"|^(?:Other )?{_TITLE}[ \t]*\n-+\n(?:(?!.+\n-+$).*(?:\n|\Z))*"  # NumPy, up to the next title
    rf"|^[:@](?:param|parameter|arg|argument|key|keyword|type) .*\n?{_INDENTED_LINES}",  # Sphinx
    re.MULTILINE,
)


def docstring_without_parameters(function: Callable[..., Any]) -> str:
    """Return a whole docstring, apart from the section that describes the parameters."""
    text = inspect.getdoc(underlying(function)) or ""
    if "\n" not in text:
        return text
    return re.sub(r"\n{3,}", "\n\n", _PARAMETER_SECTION.sub("", text)).strip()
