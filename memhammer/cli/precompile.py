"""Build all the kernels that a model needs into one bundle. No GPU is needed.

A serving process loads the bundle with `memhammer.load_bundle`, and then needs no TVM or linker.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import multiprocessing
import runpy
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from memhammer.arch import lookup
from memhammer.benchmarks.workers import default_count
from memhammer.cli._model import Model, make_models
from memhammer.errors import CompileError, issue
from memhammer.runtime.bundle import save_bundle
from memhammer.runtime.image import StoredImage
from memhammer.schedules import tuned
from memhammer.specialize import CachedImage

_DEFAULT_BLOCK_SIZE = 16
_WANTED: dict[str, CachedImage] = {}  # forked workers inherit it


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is no positive integer")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", nargs="?", type=Path, help="a Hugging Face config.json, or its folder")
    add("--arch", action="append", required=True, help="may be repeated, or a list with commas")
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add("-j", "--jobs", type=_positive, metavar="N", help="processes (default: the cores)")
    add("--script", type=Path, metavar="FILE.py", help="add what this calls on CPU tensors")
    add = parser.add_argument_group("the model, in place of or over its config.json").add_argument
    for name in ("heads", "kv-heads", "head-size", "value-size", "window"):
        add(f"--{name}", type=_positive, metavar="N")
    add("--dtype", choices=("float16", "bfloat16"))
    add("--softcap", type=float, metavar="X")
    add("--alibi", action=argparse.BooleanOptionalAction)
    add("--sinks", action=argparse.BooleanOptionalAction)
    add = parser.add_argument_group("how it is served").add_argument
    add("--block-size", type=_positive, action="append", metavar="N", help="default 16; may repeat")
    add("--cache-dtype", choices=("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"))
    add("--tensor-parallel", type=_positive, metavar="N", help="GPUs that share out the heads")
    add("--shards", type=_positive, metavar="N", help="also sharded_attention over N ranks")
    add("--transformers", action="store_true", help="also the Transformers integration")


def run(args: argparse.Namespace) -> int:
    from memhammer.cli._recording import recording

    names = (name.strip() for given in args.arch for name in given.split(","))
    archs, models = list(dict.fromkeys(lookup(name).name for name in names)), _models_of(args)
    _check_output(args)
    for model in models:
        print(f"attention with {model}", file=sys.stderr)
    _WANTED.clear()
    with tuned.trying() as asked:
        for arch in archs:
            with recording(arch, _WANTED):
                for model in models:
                    _serve(model, args)
                if args.script:
                    _run_script(args.script)
    if not _WANTED:
        raise ValueError(f"{args.script} calls no kernel")
    images = dict(zip(_WANTED, _compiled(args.jobs), strict=True))
    issue(warning for image in images.values() for warning in image.warnings)
    save_bundle(args.output, images, tuned.answers(asked))
    print(f"{args.output}: {len(_WANTED)} kernels for {', '.join(archs)}", file=sys.stderr)
    return 0


def _models_of(args: argparse.Namespace) -> list[Model]:
    fields = (field.name for field in dataclasses.fields(Model))
    chosen = {name: value for name in fields if (value := getattr(args, name, None)) is not None}
    served = args.block_size or args.tensor_parallel or args.shards or args.transformers
    if args.script and not (args.config or chosen or served):
        return []
    return [model.split(args.tensor_parallel or 1) for model in make_models(args.config, chosen)]


def _check_output(args: argparse.Namespace) -> None:
    """Now, and not after minutes of compiling."""
    if args.output.is_dir() or not args.output.resolve().parent.is_dir():
        raise ValueError(f"{args.output} must name a file in a folder that exists")
    inputs = (args.script, args.config, args.config and args.config / "config.json")
    if args.output.resolve() in (path.resolve() for path in inputs if path):
        raise ValueError(f"{args.output} is an input: choose another name for the output")


def _serve(model: Model, args: argparse.Namespace) -> None:
    from memhammer.cli import _recording

    for page in args.block_size or [_DEFAULT_BLOCK_SIZE]:
        _recording.serve_paged(model, page)
        if args.shards:
            _recording.serve_sharded(model, page, args.shards)
    if args.transformers:
        _recording.serve_transformers(model)


def _run_script(path: Path) -> None:
    """As `python` would. Its neighbours run again for each architecture, since they may call."""
    folder, imported = path.resolve().parent, set(sys.modules)
    arguments, sys.argv = sys.argv, [str(path)]
    sys.path.insert(0, str(folder))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise ValueError(f"{path} exited with {stop.code}") from None
    finally:
        sys.argv = arguments
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - imported:
            if _is_neighbour(name, folder):
                del sys.modules[name]


def _is_neighbour(module: str, folder: Path) -> bool:
    top = module.partition(".")[0]
    file = Path(str(getattr(sys.modules[module], "__file__", None)))
    return top != "memhammer" and (file == folder / f"{top}.py" or folder / top in file.parents)


def _compile(key: str) -> StoredImage:
    try:
        return _WANTED[key].stored
    except CompileError as error:
        raise CompileError(f"{error}\nwhile compiling {key}") from None


def _compiled(jobs: int | None) -> Iterator[StoredImage]:
    from tqdm import tqdm

    count = min(jobs or default_count(None), len(_WANTED))
    with contextlib.ExitStack() as stack:
        if count == 1:
            images: Iterator[StoredImage] = map(_compile, _WANTED)
        else:
            pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"))
            stack.callback(pool.shutdown, cancel_futures=True)
            images = pool.map(_compile, _WANTED)
        yield from tqdm(images, desc="compiling", total=len(_WANTED), disable=None)
