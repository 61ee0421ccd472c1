"""The serial reading of TVMScript statements, by running them as the Python that they are.

This shares nothing with the compiler, and is several times quicker than a CPU build by TVM.
"""

import ast
import contextlib
import itertools
import types

import ml_dtypes
import numpy as np


def numpy_type(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


_T = types.SimpleNamespace(
    grid=lambda *extents: itertools.product(*map(range, extents)),
    serial=lambda extent, annotations: range(extent),
    thread_binding=lambda extent, thread: range(extent),
    sblock=lambda name="": contextlib.nullcontext(),
    sblock_attr=lambda notes: None,
    sblock_alloc_buffer=lambda shape, dtype, scope: np.full(shape, 99, numpy_type(dtype)),
    axis=types.SimpleNamespace(remap=lambda kinds, values: values, spatial=lambda _, x: x),
    max=max,
    min=min,
)


def _called(node):
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""


class _AsPython(ast.NodeTransformer):
    def visit_Call(self, node):
        self.generic_visit(node)
        match _called(node):
            case "if_then_else":
                return ast.IfExp(*node.args)
            case "Cast":
                return ast.Call(ast.Name(node.args[0].value, ast.Load()), node.args[1:], [])
        return node

    def visit_With(self, node):
        self.generic_visit(node)
        if (
            _called(node.items[0].context_expr) == "init"
        ):  # the reduction's axis is always called vk
            return ast.If(ast.parse("vk == 0", mode="eval").body, node.body, [])
        if _called(getattr(node.body[0], "value", None)) == "where":
            return ast.If(node.body[0].value.args[0], node.body[1:], [])
        return node.body


def run_in_order(statements, names, dtypes):
    """Arrays among `names` are updated in place."""
    tree = ast.fix_missing_locations(_AsPython().visit(ast.parse(statements)))
    casts = {dtype: numpy_type(dtype).type for dtype in dtypes}
    exec(compile(tree, "<program>", "exec"), {"T": _T, **casts, **names})
