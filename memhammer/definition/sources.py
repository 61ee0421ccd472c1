"""A digest of all that a kernel's function reads, found without running it or importing TVM.

It covers the function's file, the files that this imports (inside functions too) and the values of
the globals and closure variables that the function reaches. Comments and paths are not in it.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from memhammer._lazy import IMPORTED
from memhammer.definition import keys

# The cache checks memhammer and TVM itself, and a bundle outlives upgrades of all of these.
_PLATFORM = frozenset({"memhammer", "tvm", "tvm_ffi", "torch", "numpy", *sys.stdlib_module_names})
_OUTSIDE_INPUTS = {"environ", "getenv", "open", "read_bytes", "read_text"}
_INSTALLED = {"site-packages", "dist-packages"}


class UnknownSourceError(Exception):
    """Only writing the program can tell what it is. The text says why."""


class Source:
    """Make it when the function is defined, so that a later edit of its file shows."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        self._package = str(namespace.get("__name__")).partition(".")[0]
        file = namespace.get("__file__")
        self._loaded = {file: _stamp(file)} if file and os.path.isfile(file) else {}

    def digest(self, *values: Any) -> str:
        """The classes of `values` count too, as their methods may shape the program."""
        walk = _Walk(self._package, self._loaded)
        classes = [*keys.classes_in(values)]
        facts = [walk.value(self._function, "the function"), walk.value(classes, "an argument")]
        return _sha([facts, sorted(walk.files.values())])


class _Walk:
    def __init__(self, package: str, loaded: dict[str, tuple[int, int]]) -> None:
        self.package, self.loaded = package, loaded
        self.files: dict[str, str] = {}  # the digest of each, by its path
        self.seen: dict[int, tuple[int, Any]] = {}

    def value(self, value: Any, name: str, attributes: tuple[str, ...] = ()) -> Any:
        """JSON data that changes whenever the value does. Of a module, only `attributes` count."""
        if isinstance(value, ModuleType):
            return self._module(value, attributes)
        if callable(value) and _is_platform(getattr(value, "__module__", None)):
            if hasattr(value, "__name__"):
                return value.__name__
        if isinstance(value, functools.partial):
            return self.value([value.func, value.args, value.keywords], name)
        if isinstance(value, FunctionType | type | list | dict):
            if id(value) in self.seen:
                return {"again": self.seen[id(value)][0]}
            self.seen[id(value)] = len(self.seen), value
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if hasattr(value, "__wrapped__"):
            return self.value(value.__wrapped__, name)
        if isinstance(value, list | range | dict):
            items = value.items() if isinstance(value, dict) else value
            return [self.value(item, name) for item in items]
        if (inside := keys.members(value)) is not None:
            return [self.value(item, name) for item in (type(value), *inside)]
        try:
            return keys.plain(frozenset(value) if isinstance(value, set) else value)
        except TypeError:
            raise UnknownSourceError(f"it reads {name}, a {type(value).__name__}") from None

    def _module(self, module: ModuleType, attributes: tuple[str, ...]) -> Any:
        if _is_platform(module.__name__):
            return module.__name__
        found = [name for name in attributes if name in vars(module)]
        others = tuple(name for name in attributes if name not in found)
        return [self.value(vars(module)[name], f"'{name}'", others) for name in found]

    def _class(self, kind: type) -> Any:
        """A class that is made by a function has no file of its own, but its methods do."""
        facts: list[Any] = [kind.__name__, *(self.value(base, "") for base in kind.__bases__)]
        for name, member in vars(kind).items():
            member = getattr(member, "fget", getattr(member, "__func__", member))
            is_data = isinstance(member, int | float | str | tuple | list | dict)
            is_written = isinstance(member, FunctionType) and not name.startswith("__")
            if is_written or (is_data and not name.startswith("_")):
                facts.append(self.value(member, f"'{name}'"))
        return facts

    def _function(self, function: FunctionType) -> Any:
        code, namespace = function.__code__, function.__globals__
        tree = self._file(namespace.get("__file__"), namespace.get("__package__"))
        codes = list(_nested(code))
        attributes = tuple(dict.fromkeys(name for each in codes for name in each.co_names))
        if outside := sorted(_OUTSIDE_INPUTS.intersection(attributes)):
            raise UnknownSourceError(f"'{code.co_name}' uses '{outside[0]}'")
        loads = (x for each in codes for x in dis.get_instructions(each) if "GLOBAL" in x.opname)
        read = {x.argval: namespace[x.argval] for x in loads if x.argval in namespace}
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        try:
            read |= dict(zip(code.co_freevars, cells, strict=True))
        except ValueError:
            raise UnknownSourceError(f"'{code.co_name}' has a variable without a value") from None
        read["defaults"] = function.__defaults__, function.__kwdefaults__
        # Which of the file's functions it is. Lambdas may share a line.
        defined = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
        place: Any = sum(node.lineno < code.co_firstlineno for node in defined)
        if code.co_name == "<lambda>":
            constants = [x for each in codes for x in each.co_consts if type(x) is not CodeType]
            place = [each.co_code.hex() for each in codes], attributes, repr(constants)
        return [place, *(self.value(x, f"'{name}'", attributes) for name, x in read.items())]

    def _file(self, file: str | None, package: str | None) -> ast.Module:
        if not file or not os.path.isfile(file):
            raise UnknownSourceError("its source is in no file")
        stamp = _stamp(file)
        is_recent = IMPORTED < stamp[0] / 1e9 <= time.time()
        if self.loaded[file] != stamp if file in self.loaded else is_recent:
            raise UnknownSourceError(f"{file} was edited while this process ran")
        tree, digest = _parsed(file, stamp)
        if (path := os.path.realpath(file)) not in self.files:
            self.files[path] = digest
            for name in _imports(tree, package):
                for spec in self._modules_along(name):
                    self._file(spec.origin, spec.parent)
        return tree

    def _modules_along(self, name: str) -> Iterator[ModuleSpec]:
        """The author's own Python files for `a`, `a.b` and so on, without importing any."""
        top, *rest = name.split(".")
        try:
            spec = None if _is_platform(top) else importlib.util.find_spec(top)
        except (ImportError, ValueError):
            spec = None
        while spec and (
            top == self.package or _INSTALLED.isdisjoint(Path(spec.origin or "").parts)
        ):
            if (spec.origin or "").endswith(".py"):
                yield spec
            folders = list(spec.submodule_search_locations or ())
            spec = PathFinder.find_spec(f"{spec.name}.{rest.pop(0)}", folders) if rest else None


def _is_platform(module: Any) -> bool:
    return str(module).partition(".")[0] in _PLATFORM


def _stamp(file: str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_mtime_ns, status.st_size


def _sha(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


@functools.cache
def _parsed(file: str, stamp: tuple[int, int]) -> tuple[ast.Module, str]:
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        raise UnknownSourceError(f"{file} cannot be read: {error}") from None
    return tree, _sha(_structure(tree))


def _structure(node: Any) -> Any:
    """Like `ast.dump`, but the same in each version of Python, which adds empty fields."""
    if isinstance(node, list):
        return [*map(_structure, node)]
    if not isinstance(node, ast.AST):
        return repr(node)
    filled = {name: _structure(x) for name, x in ast.iter_fields(node) if x not in (None, [])}
    return [type(node).__name__, filled]


def _imports(tree: ast.Module, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            with contextlib.suppress(ImportError):  # which running that line would raise too
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
