"""Read the intrinsics of TVM's GPU programs: those across threads, and `wmma`'s as plain loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from memhammer.errors import CompileWarning
from memhammer.ir import cross_thread, ops
from memhammer.ir.cross_thread import OTHER_THREADS, AllReduce, Reduced
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.expr import node as new_node
from memhammer.ir.read import REDUCTION_AXIS, dtype_of, op_name
from memhammer.ir.read_vectors import VectorReader
from memhammer.ir.stmt import STAGES, For, Let, Stmt, Store

_FILL, _MULTIPLY = "tvm_fill_fragment", "tvm_mma_sync"
_LOAD, _STORE = "tvm_load_matrix_sync", "tvm_store_matrix_sync"
WMMA = (_FILL, _LOAD, _MULTIPLY, _STORE)
_TVM_STAGES = "software_pipeline_stage"


def variables_in(node: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (ir.Var, found.append), order="pre")
    return found


class SourceReader(VectorReader):
    """Reads what users write, and notes what says whose meaning the program has."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[CompileWarning] = []
        self.crosses_threads = False
        self.has_scheduled_tiles = False  # written in blocks with axes, and perhaps declared whole
        self.has_loose_stores = False  # outside the blocks that have axes
        self.is_tensorized = False
        self.offset_views: set[Buffer] = set()  # arguments that may start anywhere in a tensor
        self._blocks: list[Any] = []
        self._reducers: list[Any] = []
        self._transposed: dict[Buffer, bool] = {}  # of each operand that an intrinsic loaded

    def _buffer(self, node: Any, offset: int = 0) -> Buffer:
        buffer = super()._buffer(node, offset)
        if isinstance(node.ty.elem_offset, ir.Var):
            self.offset_views.add(buffer)
        return buffer

    def _block(self, realize: Any) -> Iterator[Stmt]:
        self._blocks.append(realize.block)
        yield from super()._block(realize)
        self._blocks.pop()

    def _loop(self, node: Any, thread: str) -> Iterator[Stmt]:
        notes = node.annotations
        if any(int(stage) for stage in notes.get(_TVM_STAGES, ())) and STAGES not in notes:
            cause = f"{_TVM_STAGES} has no effect, so this loop's steps do not overlap"
            fix = f"copy with auto_copy blocks, and annotate the loop with {STAGES}"
            self.warnings.append(self.site.warning(cause, fix))
        return super()._loop(node, thread)

    def _statement(self, node: Any) -> Iterator[Stmt]:
        kind = type(node).__name__
        name = op_name(node.value) if kind == "Evaluate" else ""
        if kind == "BufferStore":
            has_axes = bool(self._blocks and self._blocks[-1].iter_vars)
            self.has_loose_stores |= not has_axes
            self.has_scheduled_tiles |= has_axes and node.buffer.ty.storage_scope != "global"
        if kind == "AttrStmt" and node.attr_key == "reduce_scope":
            self._reducers.append(node.node)
            yield from self.body(node.body)
            self._reducers.pop()
        elif name == cross_thread.ALLREDUCE:
            yield from self._allreduce(list(node.value.args))
        elif kind == "DeclBuffer":
            self._alias(node.buffer, node.data)
        elif name in WMMA:
            yield self._wmma(name, list(node.value.args))
        else:
            yield from super()._statement(node)

    def _alias(self, alias: Any, data: Any) -> None:
        """`T.decl_buffer(..., data=A.data)` gives A's elements another shape."""
        whole: Any = data.args[0] if op_name(data) == "buffer_data" else None
        if whole not in self.views or whole.ty.dtype != alias.ty.dtype or whole.ty.strides:
            cause = f"'{alias.name}' is not declared on a contiguous buffer of its own type"
            raise self.site.error(cause, "index the buffer itself, and use T.reinterpret")

        def wide(nodes: Any) -> list[Expr]:
            return [ops.cast(self.expr(node), "int64") for node in nodes]

        shape, strides, sizes = wide(alias.ty.shape), wide(alias.ty.strides), wide(whole.ty.shape)
        start, skipped = wide([alias.ty.elem_offset, whole.ty.elem_offset])
        one, view = const(1, "int64"), self.views[whole]
        strides = strides or [math.prod(shape[d + 1 :], start=one) for d in range(len(shape))]

        def element(indices: Sequence[Expr]) -> tuple[Buffer, tuple[Expr, ...]]:
            steps = (
                ops.cast(i, "int64") * stride for i, stride in zip(indices, strides, strict=False)
            )
            rest, digits = sum(steps, start - skipped), list(indices[len(shape) :])
            for size in reversed(sizes[1:]):
                rest, digits = rest // size, [rest % size, *digits]
            return view([rest, *digits] if sizes else digits)

        self.views[alias] = element

    def _call(self, name: str, args: list[Any], dtype: str) -> Expr:
        if name not in cross_thread.SHUFFLES:
            return super()._call(name, args, dtype)
        self.crosses_threads = True
        value, other, width = map(self.expr, args[1:4])  # the lanes that get here take part
        return ops.call(name, value.dtype, value, ops.cast(other, "int32"), width, OTHER_THREADS)

    def _allreduce(self, args: list[Any]) -> Iterator[Stmt]:
        """The arguments: a count, that many values, a condition, as many results, the axes."""
        self.crosses_threads, count, site = True, int(args[0]), self.site
        if not self._reducers:
            fix = 'put it under T.attr(T.comm_reducer(...), "reduce_scope", 0)'
            raise site.error(f"{cross_thread.ALLREDUCE} has no reducer", fix)
        reducer = self._reducers[-1]
        self.values |= {x: var(str(x.name), dtype_of(x)) for x in (*reducer.lhs, *reducer.rhs)}
        parts = (reducer.lhs, reducer.rhs, reducer.result, reducer.identity_element)
        axes = tuple(self._axes(args[2 * count + 2 :]))
        reduction = AllReduce(axes, *(tuple(map(self.expr, part)) for part in parts))
        takes_part = ops.cast(self.expr(args[count + 1]), "bool")
        pairs = zip(args[1 : count + 1], reduction.identities, strict=True)
        own = [ops.select(takes_part, self.expr(value), identity) for value, identity in pairs]
        names = [var("reduced", value.dtype) for value in own]
        for position, name in enumerate(names):
            value = new_node(
                "call", name.dtype, (*own, OTHER_THREADS), Reduced(reduction, position)
            )
            yield Let(name, value, site=site)
        for name, result in zip(names, args[count + 2 : 2 * count + 2], strict=True):
            yield Store(*self._element(result.source, result.indices)[:2], name, site=site)

    def _axes(self, nodes: Sequence[Any]) -> Iterator[str]:
        for index in (ops.as_index(self.expr(node)) for node in nodes):
            counter = next(iter(index.vars), None)
            if counter in self.threads and index is ops.as_index(counter):
                yield self.threads[counter]
            elif not index.is_const:  # which is all that is left of an axis with one thread
                cause = f"{cross_thread.ALLREDUCE} runs over {index}, which is no thread's index"
                raise self.site.error(cause, "reduce over threadIdx loops only")

    def _wmma(self, name: str, args: list[Any]) -> Stmt:
        """`tensorize` gives each operand a window of one fragment, which says where it lies."""
        windows = [match.buffer for block in self._blocks for match in block.match_buffers]
        positions = {_FILL: (0,), _MULTIPLY: (0, 2, 4, 6)}.get(name, (0, 5))
        named = (
            [x for x in variables_in(args[i]) if tirx.buffer.is_buffer_var(x)] for i in positions
        )
        operands = [found[0] for found in named if found and any(map(found[0].same_as, windows))]
        if len(operands) < len(positions) or any(len(x.ty.shape) != 2 for x in operands):
            cause = f"the intrinsic '{name}' is taken only as Schedule.tensorize writes it"
            raise self.site.error(cause, "write plain loops over wmma.* tiles")
        axes = [var("ij"[d], "int32", 0, int(n) - 1) for d, n in enumerate(operands[0].ty.shape)]
        fragment = ops.load(*self.views[operands[0]](axes))
        if name == _FILL:
            target, value = fragment, ops.cast(self.expr(args[5]), fragment.dtype)
        elif name == _MULTIPLY:
            target, value = fragment, self._product(operands, axes)
        else:
            by_columns = args[7].value == "col_major"
            self._transposed[fragment.value] = by_columns
            # An operand's window has the shape that it has in memory.
            turned = by_columns and fragment.value.scope == "wmma.accumulator"
            memory = ops.load(*self.views[operands[1]](axes[::-1] if turned else axes))
            target, value = (fragment, memory) if name == _LOAD else (memory, fragment)
        nest: Stmt = Store(target.value, target.args, value, site=self.site)
        self.is_tensorized = True
        for axis in reversed(axes):
            nest = For(axis, const(axis.extent), body=(nest,), site=self.site)
        return nest

    def _product(self, operands: list[Any], axes: list[Expr]) -> Expr:
        """Adds the axis of the sum to `axes`."""
        (result, a, b, addend), (i, j) = operands, axes
        old = ops.load(*self.views[addend](axes))
        if old is not ops.load(*self.views[result](axes)):
            cause = f"the intrinsic '{_MULTIPLY}' adds to another fragment than it writes"
            raise self.site.error(cause, "copy the fragment first")
        a_turned, b_turned = self._is_transposed(a, depth=1), self._is_transposed(b, depth=0)
        k = var("k", "int32", 0, int(a.ty.shape[not a_turned]) - 1)
        axes.append(k)
        left = ops.load(*self.views[a]([k, i] if a_turned else [i, k]))
        right = ops.load(*self.views[b]([j, k] if b_turned else [k, j]))
        product = ops.binary("mul", ops.cast(left, old.dtype), ops.cast(right, old.dtype))
        return ops.binary("add", old, product)

    def _is_transposed(self, window: Any, depth: int) -> bool:
        """`depth` is the dimension that is summed over in an operand that is not transposed.

        The intrinsic itself does not say. Its load does, or else the axes of its block."""
        tile, _ = self.views[window]([const(0), const(0)])
        if tile in self._transposed:
            return self._transposed[tile]
        block = self._blocks[-1]
        summed = {axis.var for axis in block.iter_vars if axis.iter_type == REDUCTION_AXIS}
        for match in (match for match in block.match_buffers if match.buffer.same_as(window)):
            moves = [not summed.isdisjoint(variables_in(x.min)) for x in match.source.region][-2:]
            if moves[0] != moves[1]:
                return not moves[depth]
        cause = f"nothing says whether this operand of '{_MULTIPLY}' is transposed"
        raise self.site.error(cause, "tensorize its load too", tile)
