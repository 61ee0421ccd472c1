"""The `memhammer` command. Each public module here is one subcommand, with `add_arguments(parser)`
and `run(args) -> int`, and its docstring's first line as help."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

import memhammer
from memhammer import _toolchain

_AS_A_SERVER = ("selftest", "bench", "setup-compiler")  # these see the environment as it is


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("memhammer", description="GPU kernels from TensorIR loops.")
    parser.add_argument("--version", action="version", version=memhammer.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            summary = (module.__doc__ or "").partition("\n")[0]
            name = found.name.replace("_", "-")
            command = commands.add_parser(name, help=summary, description=module.__doc__)
            module.add_arguments(command)
            command.set_defaults(run=module.run, command=name)
    args = parser.parse_args(argv)
    if args.command not in _AS_A_SERVER and (private := _toolchain.private_compiler()):
        sys.path.insert(0, str(private))  # no vLLM is in this process, so it needs no child
    try:
        status = int(args.run(args))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (memhammer.CompileError, memhammer.SimulationError, ValueError, OSError) as error:
        text = str(error)
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename}: {error.strerror}"
        print(f"memhammer: {text}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:  # a serving machine may have no compiler
        package = "apache-tvm" if error.name == "tvm" else error.name
        hint = f"install it, or run `{_toolchain.SET_UP}`"
        print(f"memhammer: this needs {package}, which is not installed: {hint}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
