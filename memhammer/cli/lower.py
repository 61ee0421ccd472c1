"""Print the per-thread TensorIR of a file's programs."""

from __future__ import annotations

import argparse
from pathlib import Path

from memhammer.cli._source import add_source_arguments, builds_of, save
from memhammer.errors import issue

_IMPORTS = "from tvm.script import ir as I\nfrom tvm.script import tirx as T\n\n\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="write it to a file instead")


def run(args: argparse.Namespace) -> int:
    builds = builds_of(args)
    import tvm

    distinct = len({build.name for build in builds.values()}) == len(builds)
    functions = {}
    for label, build in builds.items():
        issue(build.warnings)
        name = build.name if distinct else label.replace(".", "_")
        functions[name] = build.lowered.with_attr("global_symbol", name)
    script = tvm.IRModule(functions).script()
    text = f"{_IMPORTS}{script[script.index('@I.ir_module') :]}\n"
    if args.output:
        save(args, args.output, text.encode())
    else:
        print(text, end="")
    return 0
