"""Show what the compiler made of each copy, and what the kernel takes of the chip."""

from __future__ import annotations

import argparse
from pathlib import Path

from memhammer.cli._source import add_source_arguments, builds_of, save


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--html",
        nargs="?",
        const="",
        metavar="PAGE",
        help="also draw lanes and banks on one page (default: the file's name, in this folder)",
    )


def run(args: argparse.Namespace) -> int:
    reports = [build.report for build in builds_of(args).values()]
    parts = list(map(str, reports))
    if args.html is not None:
        from memhammer.report.page import render

        page = Path(args.html or f"{args.file.stem}.html")
        save(args, page, render(reports).encode())
        parts.append(f"wrote {page}")
    print("\n\n".join(parts))
    return 0
