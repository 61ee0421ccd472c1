"""Print, build, or run and check GEMM, convolution, permute and attention problems.

PROBLEM is a key, a file with one key on each line, or - for standard input. rocMLIR's older forms
are translated. Each problem's canonical key is printed. A line that is bad or unsupported is
reported, and the others still run.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import memhammer as mh
from memhammer._files import write_atomically

if TYPE_CHECKING:
    from memhammer.problems import Entry, Problem

_USUAL_ARCH = "gfx942"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--build | --run] [--arch ARCH] [--output FOLDER] PROBLEM..."
    parser.allow_abbrev = False
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--build", action="store_true", help="compile each problem's kernel")
    action.add_argument(
        "--run", dest="check", action="store_true", help="run each, and check it against PyTorch"
    )
    parser.add_argument(
        "--arch", help=f"build for this, or simulate it (default: the GPU, else {_USUAL_ARCH})"
    )
    parser.add_argument(
        "--output", type=Path, metavar="FOLDER", help="where --build saves binaries"
    )
    parse_options = parser.parse_known_args

    def parse_all(args: Any = None, namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        """An unquoted key looks like unknown options."""
        parsed, words = parse_options(args, namespace)
        parsed.words = [word for word in words if word != "--"]
        if not parsed.words:
            parser.error("give a key, or a file of keys")
        if parsed.output and not parsed.build:
            parser.error("--output needs --build")
        if parsed.arch and not (parsed.build or parsed.check):
            parser.error("--arch needs --build or --run")
        return parsed, []

    parser.parse_known_args = parse_all  # type: ignore[method-assign,assignment]


def run(args: argparse.Namespace) -> int:
    arch = _arch(args) if args.build or args.check else None
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    failed = False
    for where, problem, error in _entries(args.words):
        try:
            if problem is None:
                raise ValueError(error)
            if args.build:
                print(f"{problem}  # {_build(problem, arch or '', args.output)}", flush=True)
            elif args.check:
                print(f"{problem}  # {_check(problem, arch)}", flush=True)
            else:
                print(problem)
        except (ValueError, MemoryError, mh.CompileError, mh.SimulationError) as fault:
            print(
                f"memhammer: {where}: {fault}" + f"\n  in {problem}" * bool(problem),
                file=sys.stderr,
            )
            failed = True
    return int(failed)


def _entries(words: Sequence[str]) -> Iterator[Entry]:
    from memhammer.problems import Entry, read_problems

    def is_lone_flag(word: str) -> bool:
        return word[:1] == "-" and word != "-" and len(word.split()) == 1

    unquoted = any(is_lone_flag(word) and not os.path.exists(word) for word in words)
    if unquoted and any(map(os.path.isfile, words[:1])):
        raise ValueError(f"{next(filter(is_lone_flag, words))} is no option of this command")
    for source in [" ".join(words)] if unquoted else words:
        try:
            yield from read_problems(source)
        except OSError as error:
            yield Entry(source, None, error.strerror)


def _arch(args: argparse.Namespace) -> str | None:
    """None stands for running on the GPU."""
    from memhammer.arch import lookup

    if args.arch:
        return lookup(args.arch).name
    import torch

    if not torch.cuda.is_available():
        return _USUAL_ARCH
    return mh.current_arch(torch.empty(1, device="cuda")) if args.build else None


def _build(problem: Problem, arch: str, folder: Path | None) -> str:
    from memhammer.arch import lookup
    from memhammer.kernels import _run_problem

    with mh.simulate(arch, launcher=lambda *_: None) as built:
        _run_problem.launch(problem, _run_problem.operands(problem, filled=False))
    if not built.launches:
        return "empty, so there is nothing to build"
    binaries = dict.fromkeys(launch.binary for launch in built.launches)
    outcome = f"built for {arch}: {' + '.join(str(len(binary)) for binary in binaries)} bytes"
    if folder is None:
        return outcome
    suffix = ".cubin" if lookup(arch).platform == "cuda" else ".hsaco"
    digest = hashlib.sha256(problem.key.encode()).hexdigest()[:12]
    numbers = [f"-{number + 1}" * (len(binaries) > 1) for number in range(len(binaries))]
    paths = [folder / f"{problem.KIND}-{digest}{number}-{arch}{suffix}" for number in numbers]
    for path, binary in zip(paths, binaries, strict=True):
        write_atomically(path, binary)
    return f"{outcome} in {', '.join(map(str, paths))}"


def _check(problem: Problem, arch: str | None) -> str:
    import torch

    from memhammer.kernels import _run_problem

    views = _run_problem.operands(problem, "cpu" if arch else "cuda")
    if arch:
        with mh.simulate(arch):
            _run_problem.launch(problem, views)
    else:
        _run_problem.launch(problem, views)
    try:
        _run_problem.check(problem, views)
    except torch.OutOfMemoryError:
        raise MemoryError("there is no memory for the float64 reference") from None
    return f"ok on {f'the simulated {arch}' if arch else torch.cuda.get_device_name()}"
