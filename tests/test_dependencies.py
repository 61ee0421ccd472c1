"""TVM crashes on some versions of apache-tvm-ffi that its own metadata allows."""

import sys
import types

import tvm
from tvm import s_tir, te
from tvm.s_tir import meta_schedule as ms

from tests.support import parse

COPY = """
@T.prim_func(s_tir=True)
def copy(a: T.handle, b: T.handle):
    A, B = T.match_buffer(a, (4,), offset_factor=1), T.match_buffer(b, (4,), offset_factor=1)
    with T.sblock("root"):
        T.reads(A[0:4])
        T.writes(B[0:4])
        {}
"""
BY_ELEMENTS = """for i in range(4):
            with T.sblock("element"):
                v = T.axis.spatial(4, i)
                B[v] = A[v]"""


def test_metaschedule_and_tensorize_work(monkeypatch):
    # A TuneContext imports every intrinsic that TVM has, which takes more than a minute.
    monkeypatch.setitem(sys.modules, "tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))
    a = te.placeholder((8,))
    func = te.create_prim_func([a, te.compute((8,), lambda i: a[i], "B")])
    context = ms.TuneContext(func, target="llvm", num_threads=1)
    tvm.ir.assert_structural_equal(tvm.ir.load_json(tvm.ir.save_json(context.mod)), context.mod)
    ways = (parse(COPY.format(body)) for body in (BY_ELEMENTS, "for i in range(4): B[i] = A[i]"))
    s_tir.TensorIntrin.register("tests.copy", *ways, override=True)
    sch = s_tir.Schedule(func)
    sch.tensorize(sch.split(*sch.get_loops("B"), [None, 4])[1], "tests.copy")
    assert "T.match_buffer" in sch.mod.script()
