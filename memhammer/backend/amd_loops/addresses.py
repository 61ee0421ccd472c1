"""Split the steady loop's global addresses, so that no vector instruction works on them.

    address  =  base  +  scalar offset  +  lane's offset

The base is 64 bits wide, so a tensor may have any size. It is the only part that moves, and all
loads from one tile or page share it. The offsets are 32 bits wide and are worked out before the
loop. Where their ranges don't prove that they fit, that is a condition of the steady loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, from_terms, terms, var
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import Let, Stmt

_MOST_OFFSET = 1 << 30  # bytes, so that the sum of two is still a positive int32


class Addresses:
    def __init__(
        self,
        formulas: Mapping[Expr, Expr],
        varies: Callable[[Expr], bool],
        moves: Callable[[Expr], bool],
    ) -> None:
        """`varies` says that lanes differ in a value, and `moves` that iterations do."""
        self.formulas, self.varies, self.moves = formulas, varies, moves
        self.before: list[Stmt] = []
        self.conditions: list[Expr] = []
        self._names: dict[Expr, Expr] = {}
        self._origins: dict[tuple[Buffer, Expr], Expr] = {}

    def split(self, buffer: Buffer, index: Expr) -> tuple[Expr, Expr, Expr] | None:
        """None if a lane's own part moves, or if all lanes read one place."""
        index = ops.cast(substitute(index, self.formulas), "int64")
        parts = terms(index)[0]
        own = from_terms({a: c for a, c in parts.items() if self.varies(a)}, 0, "int64")
        moving = from_terms({a: c for a, c in parts.items() if self.moves(a)}, 0, "int64")
        if own.is_const or self.moves(own):
            return None
        fixed, size = index - own - moving, dtypes.size(buffer.dtype)
        origin = self._origins.setdefault((buffer, moving), fixed)
        step = (fixed - origin) * size
        if not _likely_fits(step):
            origin, step = fixed, step * 0
        if not _likely_fits(own * size):
            return None
        base = ops.address(buffer, moving + self._named(origin))
        return base, self._offset(step), self._offset(own * size)

    def _named(self, value: Expr) -> Expr:
        if value.args and value not in self._names:
            self._names[value] = var("offset", value.dtype)
            self.before.append(Let(self._names[value], value))
        return self._names.get(value, value)

    def _offset(self, wide: Expr) -> Expr:
        fits = ops.all_of([ops.le(wide * 0, wide), ops.lt(wide, _MOST_OFFSET)])
        short = ops.cast(wide, "int32")
        if self.varies(fits):
            fits = ops.negate(ops.call(intrinsics.ANY, "bool", ops.negate(fits)))
        if not (short.is_const or self.varies(short)):
            short = ops.call(intrinsics.UNIFORM, "int32", short)
        self.conditions.append(fits)
        return self._named(short)


def _likely_fits(offset: Expr) -> bool:
    """Strides are seldom negative, so a minus sign would fail the test in every launch."""
    parts, constant = terms(offset)
    rises = constant >= 0 and all(c > 0 for c in parts.values())
    return (rises or offset.lo >= 0) and max([constant, *parts.values()]) < _MOST_OFFSET
