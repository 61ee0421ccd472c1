"""Blocks that are tensorized with TVM's wmma intrinsics run on each chip's matrix instruction."""

import ast
import functools
import sys
import types
from pathlib import Path

import pytest
import torch
import tvm
from tvm import s_tir, te
from tvm.s_tir import dlight

import memhammer as mh

PACKAGE = "tvm.s_tir.tensor_intrin"


@functools.cache
def makers():
    """TVM's module of CUDA intrinsics, but for the hundreds that it parses on import."""
    path = Path(s_tir.__file__).parent / "tensor_intrin" / "cuda.py"
    tree, module = ast.parse(path.read_text()), types.ModuleType(f"{PACKAGE}.cuda")
    tree.body = [s for s in tree.body if isinstance(s, ast.ImportFrom | ast.FunctionDef)]
    for definition in tree.body:
        definition.decorator_list = []
    exec(compile(tree, path, "exec"), vars(module))
    return module


@functools.cache
def intrinsics(load_scope, store_scope, in_dtype, out_dtype, trans_b):
    size, made = (16, 16, 16), makers()
    group = {
        "load_a": made.get_wmma_load_intrin(*size, in_dtype, load_scope, False, False),
        "load_b": made.get_wmma_load_intrin(*size, in_dtype, load_scope, True, trans_b),
        "init": made.get_wmma_fill_intrin(*size, out_dtype),
        "compute": made.get_wmma_sync_intrin(*size, in_dtype, out_dtype, trans_b),
        "store": made.get_wmma_store_intrin(*size, out_dtype, store_scope),
    }
    names = {role: f"tests.{role}.{load_scope}.{trans_b}.{out_dtype}" for role in group}
    for role, pair in group.items():
        s_tir.TensorIntrin.register(names[role], *pair, override=True)
    return names


def matmul(m, n, k, transposed):
    a, b = (
        te.placeholder((m, k), "float16"),
        te.placeholder((n, k) if transposed else (k, n), "float16"),
    )
    r = te.reduce_axis((0, k))

    def element(i, j):
        right = b[j, r] if transposed else b[r, j]
        return te.sum(a[i, r].astype("float32") * right.astype("float32"), r)

    return te.create_prim_func([a, b, te.compute((m, n), element, "C")])


def check(func, arch, m, n, k, transposed):
    torch.manual_seed(0)
    a, b = torch.randint(-4, 5, (m, k)).half(), torch.randint(-4, 5, (k, n)).half()
    c = torch.zeros(m, n)
    with mh.simulate(arch) as run:
        mh.jit(lambda _: func)(arch)(a, b.T.contiguous() if transposed else b, c)
    assert torch.equal(c, a.float() @ b.float())
    return run.launches[0]


@pytest.mark.parametrize(
    ("arch", "transposed", "instruction"),
    [("gfx942", False, "mfma"), ("gfx1151", True, "wmma"), ("sm_80", False, "mma")],
)
def test_a_tensorized_product(arch, transposed, instruction):
    sch = s_tir.Schedule(matmul(32, 32, 48, transposed))
    names = intrinsics("shared", "global", "float16", "float32", transposed)
    (i, rows), (j, columns), (k, depth) = (sch.split(x, [None, 16]) for x in sch.get_loops("C"))
    sch.reorder(i, j, k, rows, columns, depth)
    sch.bind(i, "blockIdx.x")
    sch.bind(j, "threadIdx.y")
    for operand, side in enumerate("ab"):
        staged = sch.cache_read("C", operand, "shared")
        sch.compute_at(fragment := sch.cache_read("C", operand, f"wmma.matrix_{side}"), k)
        sch.compute_at(staged, k)
        sch.bind(sch.split(sch.fuse(*sch.get_loops(staged)[-2:]), [None, 32])[1], "threadIdx.x")
        sch.tensorize(sch.get_loops(fragment)[-2], names[f"load_{side}"])
    sch.reverse_compute_at(result := sch.cache_write("C", 0, "wmma.accumulator"), j)
    sch.tensorize(sch.get_loops(sch.decompose_reduction("C", k))[-2], names["init"])
    sch.tensorize(rows, names["compute"])
    sch.tensorize(sch.get_loops(result)[-2], names["store"])
    launch = check(sch, arch, 32, 32, 48, transposed)
    assert any(instruction in name for name in launch.report.matrix_instructions)


def test_dlights_tensorized_product_runs_on_amd(monkeypatch):
    cuda = types.SimpleNamespace(get_wmma_intrin_group=intrinsics)
    monkeypatch.setitem(sys.modules, f"{PACKAGE}.cuda", cuda)
    with mh.target("sm_80"):
        module = tvm.IRModule({"main": matmul(100, 128, 128, True)})
        module = dlight.ApplyDefaultSchedule(dlight.gpu.Matmul())(module)
    with pytest.warns(mh.CompileWarning, match="software_pipeline_stage") as warned:
        launch = check(module, "gfx942", 100, 128, 128, True)
    assert all("software_pipeline_stage" in str(warning.message) for warning in warned)
    assert launch.report.matrix_instructions
