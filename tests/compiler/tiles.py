"""Short tile programs, written without their frame, and their check against the serial reading."""

import textwrap

import ml_dtypes
import numpy as np
from tvm.script import tirx as T

import memhammer as mh
from memhammer.compiler import start_build
from memhammer.ir.rewrite import walk
from memhammer.ir.stmt import Store, statements
from tests.support import in_order, parse, simulated

_SCOPES = {"shared": "shared", "local": "local", "a": "wmma.matrix_a", "b": "wmma.matrix_b"}


def data(*shape, dtype="float16"):
    """Small whole numbers, so that sums are exact in any order."""
    numbers = np.random.default_rng(shape).integers(0 if dtype[0] == "u" else -8, 9, shape)
    return numbers.astype(getattr(ml_dtypes, dtype, dtype))


def ints(*values):
    return np.array(values, "int32")


def _tile(scope):
    return lambda *shape, dtype="float16": T.sblock_alloc_buffer(shape, dtype, scope=scope)


def _expanded(line):
    """`copy NAME hint=1: i, j in 16, 8` stands for an auto_copy block and its loops."""
    text, indent = line.lstrip(), line[: len(line) - len(line.lstrip())]
    if text == "waves:":
        return [f'{indent}for ty in T.thread_binding(WAVES, thread="threadIdx.y"):']
    if not text.startswith("copy "):
        return [line]
    (_, name, *hints), loops = text.partition(": ")[0].split(), text.partition(": ")[2]
    notes = {"auto_copy": 1} | {hint.split("=")[0]: int(hint.split("=")[1]) for hint in hints}
    axes, _, extents = loops.partition(" in ")
    return [
        f'{indent}with T.sblock("{name}"):',
        f"{indent} T.sblock_attr({notes})",
        f"{indent} for {axes} in T.grid({extents}):",
    ]


def program(body, arguments, waves=2, groups=1, header=""):
    """`body` is one workgroup's. An argument is an array, a number or (array, its annotation)."""
    params = []
    for name, value in arguments.items():
        if isinstance(value, tuple):
            params.append(f"{name}: {value[1]}")
        elif isinstance(value, np.ndarray):
            params.append(f'{name}: T.Buffer({value.shape}, "{value.dtype}")')
        else:
            params.append(f"{name}: T.{'int32' if isinstance(value, int) else 'float32'}")
    lines = [new for line in textwrap.dedent(body).splitlines() for new in _expanded(line)]
    text = f"""
@T.prim_func(s_tir=True)
def main({", ".join(params)}):
{textwrap.indent(textwrap.dedent(header), " ")}
 with T.sblock("root"):
  T.sblock_attr({{"warp_execution": True}})
  for bx in T.thread_binding({groups}, thread="blockIdx.x"):
   with T.sblock("group"):
{textwrap.indent(chr(10).join(lines), "    ")}
"""
    tiles = {name: _tile(scope) for name, scope in _SCOPES.items()}
    return parse(text, WAVES=waves, accumulator=_tile("wmma.accumulator"), **tiles)


def values(arguments):
    return [value[0] if isinstance(value, tuple) else value for value in arguments.values()]


def check(func, arguments, *archs):
    """Assert that each architecture computes the serial reading. Returns their launches."""
    want, launches = in_order(func, *values(arguments)), []
    for arch in archs:
        got, launch = simulated(func, arch, *values(arguments))
        for name, a, b in zip(arguments, got, want, strict=True):
            np.testing.assert_array_equal(a, b, err_msg=f"{name} on {arch}")
        launches.append(launch)
    return launches


class Lowered:
    """What the per-thread TensorIR does."""

    def __init__(self, func, arch):
        build = start_build(mh.lower(func, arch), arch)
        self.frame, self.statements = build.frame, list(statements(build.frame.body))
        self.exprs = list(walk(*(expr for stmt in self.statements for expr in stmt.exprs())))

    def loads(self, name):
        return [e for e in self.exprs if e.op == "load" and e.value.name == name]

    def stores(self, name):
        return [s for s in self.statements if isinstance(s, Store) and s.buffer.name == name]

    def load_types(self, name):
        return {load.dtype for load in self.loads(name)}

    def store_types(self, name):
        return {store.value.dtype for store in self.stores(name)}

    def calls(self, *prefixes):
        found = (e for stmt in self.statements for e in stmt.exprs())
        return [e for e in found if e.op == "call" and e.value.startswith(prefixes)]
