"""Round exponentials to bfloat16 more cheaply, on chips that have no instruction for it.

To send a tie to the even neighbour takes almost twice the instructions of sending it up, and a
softmax rounds every weight. An exponential is only good to its last place, so its ties are chance.
"""

from __future__ import annotations

from memhammer.arch import Arch
from memhammer.ir import intrinsics, ops
from memhammer.ir.expr import Expr
from memhammer.ir.rewrite import transform
from memhammer.ir.stmt import Body, Let, rewrite, statements, with_exprs


def round_exponentials_up(body: Body, arch: Arch) -> Body:
    if arch.platform != "rocm" or "bf16_convert" in arch.features:
        return body
    names = {s.var for s in statements(body) if isinstance(s, Let) and _is_exponential(s.value)}

    def change(expr: Expr) -> Expr:
        if expr.op == "cast" and (expr.args[0] in names or _is_exponential(expr.args[0])):
            return ops.cast(ops.call(intrinsics.ROUND_TIES_UP, "float32", *expr.args), expr.dtype)
        return expr

    def in_bfloat16(expr: Expr) -> Expr:
        return transform(expr, change, lambda part: part.dtype.startswith("bfloat16"))

    return rewrite(body, lambda stmt: [with_exprs(stmt, in_bfloat16)])


def _is_exponential(value: Expr) -> bool:
    return (value.op, value.value, value.dtype) == ("call", "exp2", "float32")
