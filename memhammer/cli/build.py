"""Compile a file's program to an AMD code object or a cubin."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from memhammer.cli._source import add_source_arguments, builds_of, save
from memhammer.errors import issue

_SUFFIXES = {"rocm": (".hsaco", ".s"), "cuda": (".cubin", ".ptx")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, help="default: the file's name, in this folder"
    )
    parser.add_argument("-S", "--assembly", action="store_true", help="write assembly instead")


def run(args: argparse.Namespace) -> int:
    builds = builds_of(args)
    if len(builds) > 1:
        raise ValueError(
            f"{args.file} has several programs: give --func one of {', '.join(builds)}"
        )
    (build,) = builds.values()
    output = args.output or Path(args.file.stem + _SUFFIXES[build.chip.platform][args.assembly])
    data = build.assembly.encode() if args.assembly else build.binary
    issue(build.warnings)
    save(args, output, data)
    print(
        f"{output}: kernel {build.name} for {build.arch}, {len(data)} bytes; launch it with"
        f" block {build.block} and {build.dynamic_lds} bytes of dynamic LDS",
        file=sys.stdout if output.is_file() else sys.stderr,
    )
    return 0
