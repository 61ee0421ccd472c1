"""Inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from memhammer.backend.arithmetic import Value
from memhammer.backend.llvm import Generator
from memhammer.ir import dtypes
from memhammer.ir.expr import Expr, from_terms, terms

_CONSTRAINTS = {"i1": "b", "float": "f", "i32": "r", "i64": "l", "ptr": "l"}


def operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


class InlinePtx(Generator):
    def assembly(
        self,
        text: str,
        inputs: Sequence[Value] = (),
        results: int = 0,
        tied: Sequence[Value] = (),
        pure: bool = False,
        result_type: str = "float",
    ) -> list[Value]:
        """Results are numbered first; `tied` values start out in their registers."""
        results, each = results or len(tied), tied[0].type if tied else result_type
        fields = ", ".join([each] * results)
        kind = f"{{{fields}}}" if results > 1 else fields or "void"
        constraints = [f"={_CONSTRAINTS[each]}"] * results
        constraints += [_CONSTRAINTS[value.type] for value in inputs]
        constraints += [str(i) for i in range(len(tied))] + ["~{memory}"] * (not results)
        code = f'asm {"" if pure else "sideeffect "}"{text}", "{",".join(constraints)}"'
        args = ", ".join(map(str, (*inputs, *tied)))
        flags = "memory(none) nounwind" if pure else "convergent nounwind"
        result = self.make(kind, f"call {kind} {code}({args}) {flags}")
        if results < 2:
            return [result]
        return [self.make(each, f"extractvalue {result}, {i}") for i in range(results)]

    def words(self, vector: Value, count: int) -> list[Value]:
        return self.elements(self.bitcast(vector, f"<{count} x i32>"))

    def address(self, address: Expr, kind: str) -> tuple[Value, int]:
        """An address as an integer and a constant number of bytes."""
        buffer, (index,) = address.value, address.args
        parts, constant = terms(index)
        pointer = self.pointer(buffer, from_terms(parts, 0, index.dtype))
        number = self.make(kind, f"ptrtoint {pointer} to {kind}")
        return number, constant * dtypes.size(buffer.dtype)
