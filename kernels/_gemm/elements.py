"""A product's operands, element by element, as TensorIR expressions."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder
from tvm.sym import Analyzer

from memhammer.kernels._gemm.description import Formula, Given, Operand, Product
from memhammer.layout import Layout
from memhammer.layout.strided import nested_offset

_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: T.if_then_else(x < 0, T.cast(0, x.ty), x),  # unlike max, this keeps a NaN
    "gelu": lambda x: x * 0.5 * (1 + T.erf(x * 0.5**0.5)),
    "silu": lambda x: x / (1 + T.exp(-x)),
}


def spell(epilogue: Callable[[Any], Any]) -> str:
    total = tirx.Var("total", "float32")
    try:
        value = T.cast(epilogue(total), "float32")
    except (TypeError, ValueError, AttributeError) as error:
        cause = f"'epilogue' must be a name or a function of one TensorIR expression: {error}"
        raise TypeError(cause) from error
    return str(tirx.PrimFunc([total], tirx.Evaluate(value)).script())


def _function(formula: Formula) -> Callable[[Any], Any]:
    func = tvm.script.from_source(formula.script, {"T": T})
    return lambda total: tvm_ffi.structural_map(
        func.body.value, (tirx.Var, lambda v: total if v.same_as(func.params[0]) else v)
    )


def finish(
    total: Any, scales: Sequence[Any], bias: Any, epilogue: str | Formula | None, dtype: str
) -> Any:
    """A result of this type, from its sum."""
    kind = "int32" if "int" in dtype else "float32"
    total = math.prod(scales, start=T.cast(total, kind))
    total = total if bias is None else total + T.cast(bias, kind)
    total = (_function(epilogue) if isinstance(epilogue, Formula) else _ACTIVATIONS[epilogue])(
        total
    )
    return T.cast(T.max(T.min(total, 127), -128) if dtype == "int8" else total, dtype)


def flat_argument(name: str, dtype: str, align: int = 16) -> Any:
    """Gives the function being built a buffer of any length."""
    span = tirx.Var(f"{name}_span", "int64")
    buffer = T.match_buffer(T.arg(f"{name}_handle", T.handle()), (span,), dtype, align=align)
    return IRBuilder.name(name, buffer)


class Elements:
    """Gives the function being built a parameter for each operand, and the product's scalars."""

    def __init__(self, product: Product) -> None:
        self.product = product
        self.memory = {
            name: flat_argument(name, operand.dtype, operand.align)
            for name, operand in product.operands.items()
        }
        named = zip(("batches", "m", "n", "k"), product.sizes, strict=True)
        counts = [T.arg(name, T.int32()) for name, size in named if isinstance(size, Given)]
        offset = getattr(T, product.offset_type)
        strides = [T.arg(f"stride{i}", offset()) for i in range(product.scalars - len(counts))]
        self._scalars = counts + strides
        self._factor = T.arg("factor", T.float32()) if product.has_factor else None
        for count in counts:
            T.evaluate(T.assume(count > 0))
        self.sizes = [self._value(size) for size in product.sizes]

    def is_multiple(self, axis: str, of: int) -> bool:
        size = self.product.sizes["gmnk".index(axis)]
        return (size.unit if isinstance(size, Given) else size) % of == 0

    def read(self, name: str, *indices: Any, guards: Sequence[Any] = ()) -> Any:
        """Zero where a guard fails, and in a convolution's padding."""
        operand = self.product.operands[name]
        bounds = [
            T.And(index >= 0, index < coordinate.size)
            for index, coordinate in zip(_own(operand, indices), operand.coordinates, strict=False)
            if coordinate.size is not None
        ]
        value = self.memory[name][self.offset(name, *indices)]
        conditions = [*guards, *bounds]
        zero = T.cast(0, operand.dtype)
        return T.if_then_else(tirx.all(*conditions), value, zero) if conditions else value

    def finished(self, total: Any, *indices: Any) -> Any:
        """The result's element, from its sum."""
        product = self.product
        scales = [
            self.read(name, *indices) for name in ("a_scale", "b_scale") if name in self.memory
        ]
        scales += [] if self._factor is None else [self._factor]
        bias = self.read("bias", *indices) if product.bias else None
        return finish(total, scales, bias, product.epilogue, product.c.dtype)

    def offset(self, name: str, *indices: Any) -> Any:
        operand, kind = self.product.operands[name], self.product.offset_type
        offset = T.cast(self._value(operand.origin), kind)
        if gather := _as_one_layout(operand):
            return offset + gather[0].offset([T.cast(index, kind) for index in indices]) + gather[1]
        for index, stride in zip(_own(operand, indices), operand.strides, strict=True):
            wide = T.cast(index, kind)
            offset += (
                stride.offset([wide]) if isinstance(stride, Layout) else wide * self._value(stride)
            )
        return offset

    def move_along_k(self) -> bool:
        """If not, as when K is 1, there is nothing to load ahead."""
        return self.moves("a", 2) or self.moves("b", 1)

    def moves(self, name: str, dim: int) -> bool:
        index, corner = tirx.Var("index", "int32"), [T.int32(0)] * 3
        moved = self.offset(name, *corner[:dim], index, *corner[dim + 1 :])
        return not Analyzer().can_prove(moved - self.offset(name, *corner) == 0)

    def _value(self, number: int | Given) -> Any:
        return self._scalars[number.position] * number.unit if isinstance(number, Given) else number


def _own(operand: Operand, indices: Sequence[Any]) -> list[Any]:
    """The tensor's indices of a matrix's element."""
    return [c.layout.offset(indices) + c.shift for c in operand.coordinates] or list(indices)


def _as_one_layout(operand: Operand) -> tuple[Layout, int] | None:
    """A gather over plain strides, and its shift. Digits that continue one another are merged, so
    the pixels of an image are seen to be adjacent from one row to the next."""
    strides = [stride for stride in operand.strides if isinstance(stride, int)]
    if not operand.coordinates or len(strides) != len(operand.strides):
        return None
    pairs = [(c.layout, stride) for c, stride in zip(operand.coordinates, strides, strict=True)]
    dims = []
    for dim in range(3):
        nested = [(layout.sizes[dim], layout.strides[dim], stride) for layout, stride in pairs]
        places = sorted(
            {math.prod(sizes[i + 1 :]) for sizes, *_ in nested for i in range(len(sizes))}
        )
        steps = [
            sum(nested_offset(at, sizes, inner) * outer for sizes, inner, outer in nested)
            for at in places
        ]
        sizes = [high // low for low, high in itertools.pairwise(places)] + [2]
        dims.append(list(zip(sizes, steps, strict=True))[::-1])
    layout = Layout.of(dims)
    shift = sum(c.shift * stride for c, stride in zip(operand.coordinates, strides, strict=True))
    return layout, shift - layout.origin
