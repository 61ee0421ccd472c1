"""Find the programs in a Python file, for the commands that take one."""

from __future__ import annotations

import argparse
import contextlib
import linecache
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from memhammer._files import decode_text, write_atomically

if TYPE_CHECKING:
    from memhammer.compiler import Build

# (pattern, as it was, as TVM 0.27 has it)
_RESPELLED = (
    (r"from tvm\.script import .*\btir\b", "tir as T", "from tvm.script import tirx as T"),
    (r"\btir\.Schedule\b", "tvm.tir.Schedule", "tvm.s_tir.Schedule"),
    (r"\btvm\.tir\b(?!\.Schedule)|from tvm import .*\btir\b", "tvm.tir", "tvm.tirx"),
    (r"@T\.prim_func\b(?!.*s_tir)", "@T.prim_func", "@T.prim_func(s_tir=True)"),
    (r"\bT\.block\(", "T.block", "T.sblock"),
    (r"\bT\.block_attr\(", "T.block_attr", "T.sblock_attr"),
    (r"\bT\.alloc_buffer\(", "T.alloc_buffer", "T.sblock_alloc_buffer"),
    (r"\.get_block\(", "get_block", "get_sblock"),
)


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help="Python that defines a PrimFunc, module or schedule"
    )
    parser.add_argument("--arch", required=True, help="such as gfx942, gfx1151 or sm_90a")
    parser.add_argument("--func", metavar="NAME", help="which of the file's programs to take")


def builds_of(args: argparse.Namespace) -> dict[str, Build]:
    """The file's programs by name, or the one that --func asks for."""
    from memhammer.arch import lookup

    chip, text = lookup(args.arch), _read(args.file)
    from memhammer.compiler import Build

    found, usual = _programs(_execute(args.file, text))
    if not found:
        raise ValueError(f"{args.file} defines no PrimFunc, IRModule or Schedule at its top level")
    wanted, _, launch = (args.func or "").partition(".launch")
    partly = [name for name in found if wanted in name.split(".")]
    names = usual if args.func is None else [wanted] if wanted in found else partly
    if not names:
        raise ValueError(f"{args.file} has no '{args.func}', only {', '.join(found)}")
    builds = {
        name if build.part is None else f"{name}.launch{build.part}": build
        for name in filter(names.__contains__, found)
        for build in Build(found[name], name.split(".")[-1], chip).launched()
        if not launch or launch == str(build.part)
    }
    if not builds:
        raise ValueError(f"'{wanted}' in {args.file} has no launch {launch}")
    return builds


def save(args: argparse.Namespace, path: Path, data: bytes) -> None:
    if path.exists() and path.samefile(args.file):
        raise ValueError(f"{path} is the source file: choose another name for the output")
    write_atomically(path, data)


def _read(path: Path) -> str:
    text = decode_text(path.read_bytes())
    if text is None or "\0" in text:
        raise ValueError(f"{path} is not Python source text")
    return re.sub(r"\r\n?", "\n", text)


def _execute(path: Path, text: str) -> dict[str, Any]:
    """Run the file as an import would. Its prints go to stderr, to keep our output usable."""
    import tvm
    from tvm.script import ir, tirx

    name = str(path)
    module = sys.modules["__memhammer_file__"] = ModuleType("__memhammer_file__")
    # TVM prints its imports as comments, and its parser reads the text back through linecache.
    vars(module).update(__file__=name, tvm=tvm, T=tirx, I=ir)
    linecache.cache[name] = (len(text), None, f"{text}\n".splitlines(keepends=True), name)
    arguments, sys.argv = sys.argv, [name]
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(text, name, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise ValueError(_failure(name, error) + _old_spellings(text)) from None
    finally:
        sys.argv = arguments
        sys.path.remove(folder)
    return vars(module)


def _failure(name: str, error: BaseException) -> str:
    if type(error).__name__ == "DiagnosticError":  # which shows the line by itself
        return f"TVM cannot parse {name}: {str(error).removeprefix('error: ').rstrip()}"
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == name]
    return f"{name}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"


def _old_spellings(text: str) -> str:
    code = [line.partition("#")[0] for line in text.splitlines()]
    advice = []
    for pattern, old, new in _RESPELLED:
        if line := next((i for i, each in enumerate(code, 1) if re.search(pattern, each)), None):
            advice.append(f"\n  line {line}: {old}  ->  {new}")
    return "\nTVM 0.27 spells these differently:" * bool(advice) + "".join(advice)


def _programs(namespace: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Every function by name, and the names to take when none is asked for."""
    import tvm

    from memhammer.compiler import functions_of

    found, scheduled = {}, set[str]()
    for name, value in namespace.items():
        if isinstance(value, tvm.tirx.PrimFunc):
            found[name] = value
        elif isinstance(value, tvm.IRModule | tvm.s_tir.Schedule):
            functions = {f"{name}.{inner}": func for inner, func in functions_of(value).items()}
            found |= functions
            scheduled |= functions.keys() if isinstance(value, tvm.s_tir.Schedule) else set()
    # A schedule stands for the function that it was made from, and an alias for nothing new.
    symbols = {name: next(iter(functions_of(func))) for name, func in found.items()}
    replaced = {symbols[name] for name in scheduled}
    kept = [name for name in found if name in scheduled or symbols[name] not in replaced]
    return found, list({found[name]: name for name in reversed(kept)}.values())
