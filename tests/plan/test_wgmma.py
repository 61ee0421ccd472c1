"""Products that four waves run together, over every panel width and either order in memory."""

import contextlib

import pytest
import torch

import memhammer as mh
from tests.support import parse

PRODUCT = """
@T.prim_func(s_tir=True)
def product(
    A: T.Buffer({a_shape}, "float16"),
    B: T.Buffer({b_shape}, "float16"),
    C: T.Buffer(({waves} * {rows}, {columns}), "float32"),
):
    for wave in T.thread_binding({waves}, thread="threadIdx.y"):
        with T.sblock():
            As = T.sblock_alloc_buffer(({waves} * {rows}, {depth}), "float16", scope="shared")
            Bs = T.sblock_alloc_buffer(({columns}, {depth}), "float16", scope="shared")
            acc = T.sblock_alloc_buffer(({rows}, {columns}), "float32", scope="wmma.accumulator")
            for i, j in T.grid({rows}, {columns}):
                acc[i, j] = T.float32(0)
            for n in T.serial(5, annotations={{"num_stages": {stages}}}):
                with T.sblock("load"):
                    T.sblock_attr({{"auto_copy": 1}})
                    for x, k in T.grid({waves} * {rows}, {depth}):
                        As[x, k] = A[{a_index}]
                    for x, k in T.grid({columns}, {depth}):
                        Bs[x, k] = B[{b_index}]
                for i, j, k in T.grid({rows}, {columns}, {depth}):
                    acc[i, j] += T.float32(As[wave * {rows} + i, k]) * T.float32(Bs[j, k])
            for i, j in T.grid({rows}, {columns}):
                C[wave * {rows} + i, j] = acc[i, j]
"""
NAMES = ("waves", "rows", "columns", "depth", "stages")
TILES = [(4, 16, 16, 16, 1), (8, 16, 48, 48, 3), (8, 32, 96, 32, 4), (4, 16, 320, 32, 2)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("transposed", ["", "b", "ab"])
@pytest.mark.parametrize("tiles", TILES, ids=str)
def test_wgmma(tiles, transposed, device):
    fields = dict(zip(NAMES, tiles, strict=True))
    waves, rows, columns, depth, _ = tiles
    torch.manual_seed(0)
    a, b = (torch.randint(-3, 4, (size, 5 * depth)).half() for size in (waves * rows, columns))
    args = []
    for name, matrix in (("a", a), ("b", b)):
        step = -1 if name in transposed else 1
        args.append(matrix.permute((0, 1)[::step]).contiguous().to(device))
        fields[f"{name}_shape"] = tuple(args[-1].shape)
        fields[f"{name}_index"] = ", ".join(("x", f"n * {depth} + k")[::step])
    func, out = parse(PRODUCT.format(**fields)), torch.empty(len(a), len(b), device=device)
    if device == "cuda" and mh.current_arch(out) != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    with mh.simulate("sm_90a") if device == "cpu" else contextlib.nullcontext():
        mh.jit(lambda _: func)("sm_90a")(*args, out)
    assert torch.equal(out.cpu(), a.float() @ b.float().T)
    assert "mh_wgmma" in mh.lower(func, "sm_90a").script()
