"""Read a program's vectors, such as `A[T.ramp(i, 1, 4)]`, as loops over their elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.read import Reader, dtype_of
from memhammer.ir.stmt import Alloc, For, Stmt, Store, buffers_read

_Target = Callable[[], tuple[Buffer, tuple[Expr, ...], int]]


def _length(node: Any) -> int:
    return dtypes.split(dtype_of(node))[1]


class VectorReader(Reader):
    def __init__(self) -> None:
        super().__init__()
        self.position = const(0)  # of the element that a vector stands for just now
        self.vectors: dict[Any, Buffer] = {}  # by the variable that names each

    def _checked(self, dtype: str) -> str:
        return super()._checked(dtypes.split(dtype)[0])

    def _statement(self, node: Any) -> Iterator[Stmt]:
        kind = type(node).__name__
        if kind == "BufferStore" and _length(node.value) > 1:
            yield from self._store(node.value, lambda: self._element(node.buffer, node.indices))
        elif kind == "Bind" and _length(node.value) > 1:
            held = self.vectors[node.var] = self._holder(str(node.var.name), node.value)
            yield Alloc(held, site=self.site)
            yield from self._store(node.value, lambda: (held, (self.position,), 1))
        else:
            yield from super()._statement(node)

    def _holder(self, name: str, vector: Any) -> Buffer:
        return Buffer(name, self._checked(dtype_of(vector)), (const(_length(vector)),), "local")

    def _store(self, vector: Any, target: _Target) -> Iterator[Stmt]:
        """All of a vector is computed before any of it is stored."""
        length, site = _length(vector), self.site

        def loop(make: Callable[[], Store]) -> For:
            index = self.position = var("element", "int32", 0, length - 1)
            return For(index, const(length), body=(make(),), site=site)

        direct = loop(lambda: Store(*target()[:2], self.expr(vector), site=site))
        buffer, indices, _ = target()
        if any(buffer in index.buffers for index in indices):
            raise site.error("a vector's indices are read from it", "write it as a loop", buffer)
        if buffer not in buffers_read(*direct.body):
            yield direct
            return
        held = self._holder(f"{buffer.name}_new", vector)
        yield Alloc(held, site=site)
        yield loop(lambda: Store(held, (self.position,), self.expr(vector), site=site))
        yield loop(lambda: Store(*target()[:2], ops.load(held, [self.position]), site=site))

    def _at(self, position: Expr, node: Any) -> Expr:
        outer, self.position = self.position, position
        value = self.expr(node)
        self.position = outer
        return value

    def _element(self, source: Any, nodes: Any) -> tuple[Buffer, tuple[Expr, ...], int]:
        length = dtypes.split(str(source.ty.dtype.dtype))[1]
        indices = [self._at(self.position // length, index) for index in nodes]
        indices = [i if i.dtype in dtypes.INDEX_TYPES else ops.cast(i, "int64") for i in indices]
        return (*self.views[source](indices + [self.position % length] * (length > 1)), 1)

    def expr(self, node: Any) -> Expr:
        match type(node).__name__:
            case "Ramp":
                base = self.expr(node.base)
                step = ops.cast(self.expr(node.stride), base.dtype)
                distance = ops.binary("mul", step, ops.cast(self.position, base.dtype))
                return ops.binary("add", base, distance)
            case "Broadcast":
                return self.expr(node.value)
            case "Shuffle":
                every = [(vector, i) for vector in node.vectors for i in range(_length(vector))]
                *others, value = (every[int(index)] for index in node.indices)
                chosen = self._at(const(value[1]), value[0])
                for position, (vector, i) in enumerate(others):
                    element = self._at(const(i), vector)
                    chosen = ops.select(ops.eq(self.position, position), element, chosen)
                return chosen
            case "Var" if node in self.vectors:
                return ops.load(self.vectors[node], [self.position])
            case "Let" if _length(node.value) > 1:
                fix = "name it in a statement of its own"
                raise self.site.error("a vector is named inside an expression", fix)
        return super().expr(node)

    def _call(self, name: str, args: list[Any], dtype: str) -> Expr:
        element, length = dtypes.split(dtype)
        if name == "reinterpret" and _length(args[0]) != length:
            return self._regrouped(args[0], self._checked(element), length)
        return super()._call(name, args, element)

    def _regrouped(self, source: Any, dtype: str, length: int) -> Expr:
        """The same bits in elements of another size, the lowest first."""
        old, new = dtypes.BITS[self._checked(dtype_of(source))], dtypes.BITS[dtype]
        position = self.position if length > 1 else const(0)

        def bits(index: Expr) -> Expr:
            return ops.reinterpret(self._at(index, source), f"uint{old}")

        if old > new:
            shift = ops.cast(position % (old // new) * new, f"uint{old}")
            word = ops.cast(ops.binary("shr", bits(position // (old // new)), shift), f"uint{new}")
        else:
            parts = (bits(position * (new // old) + i) for i in range(new // old))
            wide = (ops.cast(part, f"uint{new}") for part in parts)
            word = ops.fold("bitor", (ops.binary("shl", x, i * old) for i, x in enumerate(wide)))
        return ops.reinterpret(word, dtype)
