"""Choose the multiply-adds that round once, so that the simulator and the machine round alike.

The back ends fuse nothing themselves. A product is fused only into its sole use. Otherwise it would
have two values, and `x * c - max(x * c)` would not be 0 at the maximum.
"""

from __future__ import annotations

from collections import Counter

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Expr, node
from memhammer.ir.stmt import Body, Let, Stmt, statements, with_bodies, with_exprs

_FUSED_TYPES = ("float32", "float64")  # in narrower types the skipped rounding would show


def fuse_multiply_adds(body: Body) -> Body:
    """`body` has a name for each value that is used more than once."""
    lets = (stmt for stmt in statements(body) if isinstance(stmt, Let))
    products = {let.var: let.value for let in lets if _is_product(let.value)}
    uses = _count_uses(body, frozenset(products))

    def block(stmts: Body) -> Body:
        movable: dict[Expr, Expr] = {}  # this block's named products that have one use
        moved: set[Expr] = set()

        def take(term: Expr) -> Expr | None:
            if term in movable:
                moved.add(term)
            return term if _is_product(term) else movable.get(term)

        def visit(expr: Expr) -> Expr:
            if not expr.args or expr.dtype in dtypes.INDEX_TYPES:
                return expr
            args = tuple(map(visit, expr.args))
            if expr.op in ("add", "sub") and expr.dtype in _FUSED_TYPES:
                left, right = args
                subtracts = expr.op == "sub"
                if not (subtracts and _share_a_factor(*(products.get(x, x) for x in args))):
                    if product := take(right):
                        a, b = product.args
                        return ops.call("fma", expr.dtype, _negated(a) if subtracts else a, b, left)
                    if product := take(left):
                        term = _negated(right) if subtracts else right
                        return ops.call("fma", expr.dtype, *product.args, term)
            return expr if args == expr.args else node(expr.op, expr.dtype, args, expr.value)

        result: list[Stmt] = []
        for stmt in stmts:
            result.append(new := with_bodies(with_exprs(stmt, visit), block))
            if isinstance(new, Let) and uses[new.var] == 1 and not new.value.buffers:
                movable[new.var] = new.value
        return tuple(s for s in result if not (isinstance(s, Let) and s.var in moved))

    return block(body)


def _is_product(expr: Expr) -> bool:
    return expr.op == "mul" and expr.dtype in _FUSED_TYPES


def _share_a_factor(a: Expr, b: Expr) -> bool:
    """`x * c - y * c` stays apart, so that it is 0 where x is y."""
    return _is_product(a) and _is_product(b) and not set(a.args).isdisjoint(b.args)


def _negated(value: Expr) -> Expr:
    return ops.binary("mul", value, -1)


def _count_uses(body: Body, names: frozenset[Expr]) -> Counter[Expr]:
    uses: Counter[Expr] = Counter()
    stack = [expr for stmt in statements(body) for expr in stmt.exprs()]
    while stack:
        expr = stack.pop()
        if expr in names:
            uses[expr] += 1
        elif not names.isdisjoint(expr.vars):
            stack += expr.args
    return uses
