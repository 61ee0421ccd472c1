"""Compile paged attention for six AMD chips, and check a run against PyTorch. Needs no GPU."""

from __future__ import annotations

import argparse
import itertools
from typing import TYPE_CHECKING, Any

import memhammer as mh

if TYPE_CHECKING:
    from torch import Tensor

_QUERIES, _KEYS = (40, 1, 19), (40, 75, 50)  # a prompt, a decode step, and a continued prompt
_HEADS, _KV_HEADS, _SIZE, _PAGE = 8, 2, 128, 16
_TOLERANCE = 4e-3  # float16 rounds the weights and the output
_ROW = "{:<9} {:>9} {:>9} {:>6} {:>10}  {:<40} {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", nargs="+", help="take these chips instead")


def _batch() -> dict[str, Any]:
    """The arguments of `unified_attention`, as vLLM would pass them."""
    import torch

    seed, width = torch.Generator().manual_seed(0), -(-max(_KEYS) // _PAGE)
    pages = len(_KEYS) * width
    q = torch.randn(sum(_QUERIES), _HEADS, _SIZE, generator=seed).half()
    k, v = torch.randn(2, pages, _PAGE, _KV_HEADS, _SIZE, generator=seed).half()
    return {
        "q": q,
        "k": k,
        "v": v,
        "out": torch.full_like(q, torch.nan),
        "cu_seqlens_q": torch.tensor([0, *itertools.accumulate(_QUERIES)]).int(),
        "max_seqlen_q": max(_QUERIES),
        "seqused_k": torch.tensor(_KEYS).int(),
        "max_seqlen_k": max(_KEYS),
        "softmax_scale": _SIZE**-0.5,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": torch.randperm(pages, generator=seed).view(-1, width).int(),
        "softcap": 0.0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
    }


def _by_pytorch(batch: dict[str, Any]) -> Tensor:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    outputs = []
    for q, pages, keys in zip(batch["q"].split(_QUERIES), batch["block_table"], _KEYS, strict=True):
        k, v = (batch[name][pages].flatten(0, 1)[:keys] for name in "kv")
        seen = torch.ones(len(q), keys, dtype=torch.bool).tril(keys - len(q))
        q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
        outputs.append(scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def run(args: argparse.Namespace) -> int:
    from memhammer.arch import AMD_FAMILIES, lookup

    chips = [lookup(name).name for name in args.arch or AMD_FAMILIES]
    expected, errors = _by_pytorch(_batch()), []
    print(
        f"Paged attention in float16: {_HEADS} query and {_KV_HEADS} kv heads of size {_SIZE},"
        f" {_QUERIES} queries on {_KEYS} keys.\nEach kernel is compiled to a binary, then run on"
        " the simulator and compared with PyTorch.\n"
    )
    titles = ("registers", "LDS bytes", "spills", "waves/SIMD", "matrix instructions", "error")
    print(_ROW.format("chip", *titles), flush=True)
    for chip in chips:
        batch = _batch()
        with mh.simulate(chip) as simulation:
            mh.kernels.unified_attention(**batch)
        errors.append(float((batch["out"] - expected).abs().max()))
        report = simulation.launches[0].report
        matrix = ", ".join(f"{n} {name}" for name, n in report.matrix_instructions.items())
        figures = (report.registers, report.lds_bytes, report.spills, f"{report.occupancy:g}")
        print(_ROW.format(chip, *figures, matrix, f"{errors[-1]:.1e}"), flush=True)
    right = all(error <= _TOLERANCE for error in errors)
    print(f"\n{'All match' if right else 'FAILED: not all match'} PyTorch within {_TOLERANCE}.")
    return 0 if right else 1
