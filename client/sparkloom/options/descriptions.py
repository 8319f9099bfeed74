"""Reads what the source says of each option, for `help()`, the command line and pyspark.ml."""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
from functools import cache
from itertools import zip_longest
from typing import Any, TypeVar

from typing_extensions import is_typeddict

Class = TypeVar("Class", bound=type)


def described(owner: Any) -> dict[str, str]:
    """For the keys of a TypedDict, or else for the entries under "Args:" or "Attributes:" in a docstring."""
    if is_typeddict(owner):
        return {name: text for name, (_, text) in _keys(owner).items()}
    return _entries(owner.__doc__ or "")


@cache
def _entries(docstring: str) -> dict[str, str]:
    entries = re.findall(r"(?m)^    (\w+): (.*(?:\n {8}.*)*)", inspect.cleandoc(docstring))
    return {name: " ".join(text.split()) for name, text in entries}


def spells_out_options(cls: Class) -> Class:
    """Lists each `**options: Unpack[...]` in its method's docstring and signature.

    Editors read the annotation, but `help()` and a notebook's completion do not.
    """
    for method in filter(inspect.isfunction, vars(cls).values()):
        if named := re.fullmatch(r"Unpack\[(\w+)\]", method.__annotations__.get("options", "")):
            options, signature = method.__globals__[named[1]], inspect.signature(method)
            *own, rest = signature.parameters.values()
            added = (
                inspect.Parameter(key, rest.KEYWORD_ONLY, default=None) for key in options.__annotations__
            )
            vars(method)["__signature__"] = signature.replace(parameters=[*own, *added])
            method.__doc__ = f"{inspect.cleandoc(method.__doc__ or '')}\n\n{_section(options)}".strip()
    return cls


@cache
def _section(options: Any) -> str:
    entries = (f"    {name} ({kind}): {text}" for name, (kind, text) in _keys(options).items())
    return "\n".join(["Options:", *(textwrap.fill(each, 100, subsequent_indent=" " * 8) for each in entries)])


@cache
def _keys(options: Any) -> dict[str, tuple[str, str]]:
    """The type and the docstring of each key. A key without one takes its class's."""
    body, found = _classes(options.__module__).get(options.__name__, []), {}
    for key, after in zip_longest(body, body[1:]):
        if isinstance(key, ast.AnnAssign):
            text = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else options.__doc__ or ""
            kind = ast.unparse(key.annotation).removesuffix(" | None")
            found[ast.unparse(key.target)] = kind, " ".join(text.split())
    for base in filter(is_typeddict, options.__orig_bases__):
        found |= _keys(base)
    return found


@cache
def _classes(module: str) -> dict[str, list[ast.stmt]]:
    """Python keeps no docstring of a key, so they come from the source. A frozen program has none."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except OSError:
        return {}
    return {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}
