"""The product behind GEMM and convolution: naive blocks, then a schedule."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.script import tirx as T
from tvm.sym import Analyzer

from memhammer.kernels._gemm.implicit_gemm import Formula, Given, Operand, Product
from memhammer.layout import Layout
from memhammer.schedules import read_at, write_at
from memhammer.schedules.tiles.gemm import GemmTiles

_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: T.if_then_else(x < 0, T.float32(0), x),  # unlike max, this keeps a NaN
    "gelu": lambda x: x * 0.5 * (1 + T.erf(x * 0.5**0.5)),
    "silu": lambda x: x / (1 + T.exp(-x)),
}


def scheduled_product(product: Product, tiles: GemmTiles) -> Any:
    numbers = _Numbers(product)
    sch = Schedule(_naive(product, numbers))
    multiply = sch.get_sblock("multiply")
    g, i, j, k = sch.get_loops(multiply)
    bands = [None, product.band] if product.band else [1, None]
    band, i_tile, i_wave, row = sch.split(i, [*bands, tiles.waves, tiles.rows])
    j_tile, j_wave, column = sch.split(j, [None, tiles.column_waves, tiles.columns])
    k_step, k_inner = sch.split(k, [None, tiles.depth])
    sch.reorder(g, band, j_tile, i_tile, j_wave, i_wave, k_step, row, column, k_inner)
    sch.bind(j_wave, "threadIdx.z")
    sch.bind(i_wave, "threadIdx.y")
    for index, gather in enumerate(("gather_a", "gather_b")):
        read_at(sch, k_step, multiply, index, "shared")
        sch.compute_inline(sch.get_sblock(gather))
    if numbers.move_along_k():
        sch.annotate(k_step, "num_stages", tiles.stages)
    scope = "local" if product.a.dtype == "float32" else "wmma.accumulator"
    copy = write_at(sch, i_wave, multiply, 0, scope)
    finish = sch.get_sblock("finish")
    # Beside all the sums, registers have no room for a bias that is loaded under a guard.
    n = product.sizes[2]
    early = not product.bias or (n.unit if isinstance(n, Given) else n) % tiles.shape[1] == 0
    if early:
        sch.reverse_compute_inline(finish)
    # A lane holds few neighbours, so the result passes through shared memory for wide stores.
    write_at(sch, i_tile, copy, 0, "shared")
    if not early:
        sch.reverse_compute_inline(finish)
    sch.reverse_compute_inline(sch.get_sblock("scatter"))
    sch.bind(sch.fuse(g, band, j_tile, i_tile, preserve_unit_iters=True), "blockIdx.x")
    func = sch.mod["main"]
    positive = T.assume(tirx.all(*(count > 0 for count in numbers.counts)))
    return func.with_body(tirx.SeqStmt([tirx.Evaluate(positive), func.body]))


def _naive(product: Product, numbers: "_Numbers") -> Any:
    A, B, C, Bias = product.a, product.b, product.c, product.bias or product.c
    chosen = product.epilogue
    epilogue = _function(chosen) if isinstance(chosen, Formula) else _ACTIVATIONS[chosen]
    probe = T.cast(epilogue(tirx.Var("total", "float32")), "float32")
    is_constant = not tirx.analysis.undefined_vars(probe)
    G, M, N, K = map(numbers.value, product.sizes)

    def finished(total: Any, bias_memory: Any, *indices: Any) -> Any:
        if product.bias:
            total += T.float32(numbers.element(bias_memory, Bias, indices))
        value = T.cast(epilogue(total), C.dtype)
        # The schedule needs the result to follow from the sum, even under a constant epilogue.
        return T.Select(total < 0, value, value) if is_constant else value

    @T.prim_func(s_tir=True, check_well_formed=False)  # the scalars become parameters below
    def main(a_handle: T.handle, b_handle: T.handle, out_handle: T.handle, bias_handle: T.handle):
        T.func_attr({"global_symbol": product.name})
        a_span, b_span, out_span, bias_span = T.int64(), T.int64(), T.int64(), T.int64()
        a = T.match_buffer(a_handle, (a_span,), A.dtype, align=A.align)
        b = T.match_buffer(b_handle, (b_span,), B.dtype, align=B.align)
        out = T.match_buffer(out_handle, (out_span,), C.dtype, align=C.align)
        bias = T.match_buffer(bias_handle, (bias_span,), Bias.dtype, align=Bias.align)
        left = T.sblock_alloc_buffer((G, M, K), A.dtype)
        right = T.sblock_alloc_buffer((G, K, N), B.dtype)
        total = T.sblock_alloc_buffer((G, M, N), "float32")
        result = T.sblock_alloc_buffer((G, M, N), C.dtype)
        for g, i, k in T.grid(G, M, K):
            with T.sblock("gather_a"):
                vg, vi, vk = T.axis.remap("SSS", [g, i, k])
                left[vg, vi, vk] = numbers.element(a, A, (vg, vi, vk))
        for g, k, j in T.grid(G, K, N):
            with T.sblock("gather_b"):
                vg, vk, vj = T.axis.remap("SSS", [g, k, j])
                right[vg, vk, vj] = numbers.element(b, B, (vg, vk, vj))
        for g, i, j, k in T.grid(G, M, N, K):
            with T.sblock("multiply"):
                vg, vi, vj, vk = T.axis.remap("SSSR", [g, i, j, k])
                with T.init():
                    total[vg, vi, vj] = T.float32(0)
                total[vg, vi, vj] += T.float32(left[vg, vi, vk]) * T.float32(right[vg, vk, vj])
        for g, i, j in T.grid(G, M, N):
            with T.sblock("finish"):
                vg, vi, vj = T.axis.remap("SSS", [g, i, j])
                result[vg, vi, vj] = finished(total[vg, vi, vj], bias, vg, vi, vj)
        for g, i, j in T.grid(G, M, N):
            with T.sblock("scatter"):
                vg, vi, vj = T.axis.remap("SSS", [g, i, j])
                out[numbers.offset(C, (vg, vi, vj))] = result[vg, vi, vj]

    tensors = list(main.params)[: 4 if product.bias else 3]
    return tirx.PrimFunc(tensors + numbers.scalars, main.body, attrs=main.attrs)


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


class _Numbers:
    """The launch's scalars, and the offsets that are made of them."""

    def __init__(self, product: Product) -> None:
        self.product = product
        sizes = zip(("batches", "m", "n", "k"), product.sizes, strict=True)
        self.counts = [tirx.Var(name, "int32") for name, size in sizes if isinstance(size, Given)]
        strides = range(product.scalars - len(self.counts))
        self.scalars = self.counts + [tirx.Var(f"stride{i}", product.offset_type) for i in strides]

    def value(self, number: int | Given) -> Any:
        return self.scalars[number.position] * number.unit if isinstance(number, Given) else number

    def offset(self, operand: Operand, indices: Sequence[Any]) -> Any:
        offset = T.cast(self.value(operand.origin), self.product.offset_type)
        for index, stride in zip(_own(operand, indices), operand.strides, strict=True):
            wide = T.cast(index, self.product.offset_type)
            if isinstance(stride, Layout):
                offset += stride.offset([wide])
            else:
                offset += wide * self.value(stride)
        return offset

    def move_along_k(self) -> bool:
        """If not, as when K is 1, there is nothing to load ahead."""
        k, zero = tirx.Var("k", "int32"), T.int32(0)
        sides = (self.product.a, (zero, zero, k)), (self.product.b, (zero, k, zero))
        steps = (self.offset(x, at) - self.offset(x, [zero] * 3) for x, at in sides)
        return not all(Analyzer().can_prove(step == 0) for step in steps)

    def element(self, memory: Any, operand: Operand, indices: Sequence[Any]) -> Any:
        value = memory[self.offset(operand, indices)]
        bounds = [
            T.And(index >= 0, index < coordinate.size)
            for index, coordinate in zip(_own(operand, indices), operand.coordinates, strict=False)
            if coordinate.size is not None
        ]
        zero = T.cast(0, operand.dtype)
        return T.if_then_else(tirx.all(*bounds), value, zero) if bounds else value


def _own(operand: Operand, indices: Sequence[Any]) -> list[Any]:
    """The tensor's indices of a matrix's element."""
    return [c.layout.offset(indices) + c.shift for c in operand.coordinates] or list(indices)
