"""The `memhammer` command. Each public module here is one subcommand, with `add_arguments(parser)`
and `run(args) -> int`, and its docstring's first line as help."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

import memhammer


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("memhammer", description="GPU kernels from TensorIR loops.")
    parser.add_argument("--version", action="version", version=memhammer.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            summary = (module.__doc__ or "").partition("\n")[0]
            command = commands.add_parser(found.name, help=summary, description=module.__doc__)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (memhammer.CompileError, memhammer.SimulationError, ValueError, OSError) as error:
        print(f"memhammer: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
