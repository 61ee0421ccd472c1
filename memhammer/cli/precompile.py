"""Build all the kernels that a model needs into one bundle. No GPU is needed.

A serving process loads the bundle with `memhammer.load_bundle`, and then needs no TVM or linker.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path

from memhammer.arch import lookup
from memhammer.deploy.models import Model, make_models

_DEFAULT_BLOCK_SIZE = 16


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
    from memhammer.deploy.precompile import Serving, precompile

    names = (name.strip() for given in args.arch for name in given.split(","))
    archs, models = list(dict.fromkeys(lookup(name).name for name in names)), _models_of(args)
    _check_output(args)
    for model in models:
        print(f"attention with {model}", file=sys.stderr)
    serving = Serving(
        pages=tuple(args.block_size or [_DEFAULT_BLOCK_SIZE]),
        shards=args.shards,
        transformers=args.transformers,
    )
    count = precompile(args.output, archs, models, serving, script=args.script, jobs=args.jobs)
    print(f"{args.output}: {count} kernels for {', '.join(archs)}", file=sys.stderr)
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
