"""Build all the kernels that a model needs into one bundle. No GPU is needed.

A serving process loads the bundle with `memhammer.load_bundle`, and then needs no TVM or linker.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from memhammer.arch import lookup
from memhammer.deploy.models import Model, make_models

if TYPE_CHECKING:
    from memhammer.deploy.vllm_server import Server

_VLLM_PAGE = 64
_DEFAULT_PAGES = (16, _VLLM_PAGE)
_DTYPES = {"auto": None, "half": "float16", "float16": "float16", "bfloat16": "bfloat16"}
_VLLM_CACHES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")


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
    add("--dtype", choices=_DTYPES)
    add("--softcap", type=float, metavar="X")
    add("--alibi", action=argparse.BooleanOptionalAction)
    add("--sinks", action=argparse.BooleanOptionalAction)
    add = parser.add_argument_group("how it is served").add_argument
    text = "may be repeated (default: 16 and 64; with --vllm, 64)"
    add("--block-size", type=_positive, action="append", metavar="N", help=text)
    add("--cache-dtype", choices=("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"))
    names = "--tensor-parallel", "--tensor-parallel-size", "-tp"
    add(*names, type=_positive, metavar="N", help="GPUs that share out the heads")
    add("--shards", type=_positive, metavar="N", help="also sharded_attention over N ranks")
    add("--transformers", action="store_true", help="also the Transformers integration")
    add = parser.add_argument_group("by a vLLM server, with these options of its own").add_argument
    add("--vllm", action="store_true", help="build what --attention-backend MEMHAMMER calls")
    add("--kv-cache-dtype", choices=_VLLM_CACHES, action="append", help="may be repeated")
    add("--batch-invariant", action="store_true", help="for VLLM_BATCH_INVARIANT=1")
    add("--fuse-attn-quant", action="store_true", help="for the compilation pass of that name")


def run(args: argparse.Namespace) -> int:
    from memhammer.deploy.precompile import Serving, precompile
    from memhammer.deploy.vllm_server import layers_of

    args.dtype = _DTYPES.get(args.dtype)
    names = (name.strip() for given in args.arch for name in given.split(","))
    archs, models = list(dict.fromkeys(lookup(name).name for name in names)), _models_of(args)
    server = _server_of(args)
    _check_output(args)
    shown = (
        [x for m in models for a in archs for x in layers_of(m, server, a)] if server else models
    )
    for model in dict.fromkeys(shown):
        print(f"attention with {model}", file=sys.stderr)
    serving = Serving(
        pages=tuple(args.block_size or ([_VLLM_PAGE] if server else _DEFAULT_PAGES)),
        shards=args.shards,
        transformers=args.transformers,
        vllm=server,
    )
    count = precompile(args.output, archs, models, serving, script=args.script, jobs=args.jobs)
    print(f"{args.output}: {count} kernels for {', '.join(archs)}", file=sys.stderr)
    return 0


def _models_of(args: argparse.Namespace) -> list[Model]:
    fields = (field.name for field in dataclasses.fields(Model))
    chosen = {name: value for name in fields if (value := getattr(args, name, None)) is not None}
    served = args.block_size or args.tensor_parallel or args.shards or args.transformers
    if args.script and not (args.config or chosen or served or args.vllm):
        return []
    return [model.split(args.tensor_parallel or 1) for model in make_models(args.config, chosen)]


def _server_of(args: argparse.Namespace) -> Server | None:
    from memhammer.deploy.vllm_server import make_server

    if not args.vllm:
        for option in ("kv-cache-dtype", "batch-invariant", "fuse-attn-quant"):
            if getattr(args, option.replace("-", "_")):
                raise ValueError(f"--{option} describes a vLLM server: add --vllm")
        return None
    if args.cache_dtype:
        raise ValueError("vLLM picks the fp8 format: give --kv-cache-dtype fp8, not --cache-dtype")
    if args.value_size:
        raise ValueError("--value-size does not go with --vllm, whose K and V have one size")
    if any(size % 16 for size in args.block_size or ()):
        raise ValueError("the vLLM back end takes a --block-size that is a multiple of 16")
    server = make_server(args.config, args.dtype, args.kv_cache_dtype or ["auto"])
    if server.latent and args.batch_invariant:
        raise ValueError("the back end for MLA is not batch invariant")
    return dataclasses.replace(
        server, is_batch_invariant=args.batch_invariant, quantizes_output=args.fuse_attn_quant
    )


def _check_output(args: argparse.Namespace) -> None:
    """Now, and not after minutes of compiling."""
    if args.output.is_dir() or not args.output.resolve().parent.is_dir():
        raise ValueError(f"{args.output} must name a file in a folder that exists")
    inputs = (args.script, args.config, args.config and args.config / "config.json")
    if args.output.resolve() in (path.resolve() for path in inputs if path):
        raise ValueError(f"{args.output} is an input: choose another name for the output")
