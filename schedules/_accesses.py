"""Questions about how a TensorIR block uses a buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

_TYPICAL_SIZE = 1024


@dataclass(frozen=True)
class Use:
    """One load or store."""

    indices: list[Any]
    axes: list[Any]  # the block's iteration variables
    conditional: bool
    in_loop: bool  # its indices move with a loop inside the block

    @property
    def tables(self) -> list[Any]:
        return [load.source for load in find(self.indices, "TensorLoad")]

    @property
    def is_dense(self) -> bool:
        """Whether neighbouring iterations use neighbouring elements, as in `A[i + r, 7 - k]`."""
        steps = [tvm.sym.detect_linear_equation(index, self.axes) for index in self.indices]
        if self.tables or not all(steps):
            return False
        moves = [[most(tirx.abs(step)) for step in list(row)[:-1]] for row in steps]
        return all(sum(column) <= 1 for column in zip(*moves, strict=True))

    @property
    def is_plain(self) -> bool:
        """Whether each index is one variable."""
        names = [index for index in self.indices if isinstance(index, tvm.ir.Var)]
        return len(set(names)) == len(self.indices)

    @property
    def is_per_iteration(self) -> bool:
        return not (self.conditional or self.in_loop)


def find(root: Any, kind: str) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, lambda n: found.append(n) if type(n).__name__ == kind else None)
    return found


def variables(*roots: Any) -> set[Any]:
    return {variable for root in roots for variable in find(root, "Var")}


def _branches(body: Any) -> Iterator[Any]:
    """What is evaluated only under some condition."""
    for branch in find(body, "IfThenElse"):
        yield from (side for side in (branch.then_case, branch.else_case) if side is not None)
    for call in find(body, "Call"):
        if getattr(call.op, "name", "").endswith("if_then_else"):
            yield from list(call.args)[1:]
    for choice in find(body, "Select"):
        yield from (choice.true_value, choice.false_value)
    for inner in find(body, "SBlockRealize"):
        if not isinstance(inner.predicate, tirx.IntImm):
            yield inner.block


def assumptions(sch: Schedule) -> list[Any]:
    calls = find(sch.mod[sch.func_working_on].body, "Call")
    return [call.args[0] for call in calls if getattr(call.op, "name", "") == "tirx.assume"]


def is_load(value: Any, buffer: Any) -> bool:
    return isinstance(value, tvm.ir.TensorLoad) and value.source.same_as(buffer)


def stores(root: Any, buffer: Any) -> list[Any]:
    return [store for store in find(root, "BufferStore") if store.buffer.same_as(buffer)]


def loops_in(block: Any) -> list[Any]:
    return find(block.body, "For")


def is_started_in(loop: Any, buffer: Any) -> bool:
    """Whether the loop's body first sets the buffer, and has no edge tiles."""
    writers = [r for r in find(loop.body, "SBlockRealize") if stores(r.block, buffer)]
    if len(writers) < 2 or uses(writers[0].block, buffer, writes=False):
        return False
    plain = all(use.is_plain for r in writers for use in uses(r.block, buffer, writes=True))
    return plain and all(isinstance(r.predicate, tirx.IntImm) for r in writers)


def uses(block: Any, buffer: Any, writes: bool) -> list[Use]:
    def accesses(root: Any) -> list[Any]:
        if writes:
            return stores(root, buffer)
        return [load for load in find(root, "TensorLoad") if load.source.same_as(buffer)]

    body = [part for part in (block.init, block.body) if part is not None]
    guarded = [access for side in _branches(body) for access in accesses(side)]
    inner = {loop.loop_var for loop in find(body, "For")}
    inner |= {axis.var for child in find(body, "SBlock") for axis in child.iter_vars}
    return [
        Use(
            list(access.indices),
            [axis.var for axis in block.iter_vars],
            any(access.same_as(other) for other in guarded),
            not inner.isdisjoint(variables(*access.indices)),
        )
        for access in accesses(body)
    ]


def axes_of(block: Any, buffer: Any, writes: bool) -> list[int]:
    """The block's axes that the buffer's indices use, in the order of the buffer's dimensions."""
    use = uses(block, buffer, writes)[0]
    ordered = [
        position
        for index in use.indices
        for position, axis in enumerate(use.axes)
        if axis in variables(index)
    ]
    return list(dict.fromkeys(ordered))


def loops_round(sch: Schedule, block: SBlockRV) -> list[Any]:
    """Outermost first. Unlike `get_loops`, this leaves nothing in the trace."""
    loops, parent = [], sch.get_sref(block).parent
    while parent is not None and isinstance(parent.stmt, tirx.For):
        loops.append(parent.stmt)
        parent = parent.parent
    return loops[::-1]


def root_of(sch: Schedule) -> SBlockRV:
    return sch.get_sblock(sch.mod[sch.func_working_on].body.block.name_hint)


def realize_of(sch: Schedule, block: SBlockRV) -> Any:
    """What binds the block's axes to its loops."""
    node, parent = sch.get(block), sch.get_sref(block).parent.stmt
    return next(r for r in find(parent, "SBlockRealize") if r.block.same_as(node))


def typical(*extents: Any) -> int:
    """Their product, with a guess for each run-time size. It may steer only speed."""

    def guess(size: Any) -> Any:
        return tirx.const(_TYPICAL_SIZE, str(size.ty))

    return math.prod(most(tvm_ffi.structural_map(e, (tirx.Var, guess))) for e in extents)


def most(extent: Any) -> int:
    """An upper bound."""
    analyzer = tvm.sym.Analyzer()
    return int(analyzer.const_int_bound(analyzer.simplify(extent)).max_value)


def elements_written(sch: Schedule, block: SBlockRV, loops: list[Any]) -> int | None:
    """The most elements that the block writes in these loops, or None under an odd guard."""
    node, everything, realize = sch.get(block), loops_round(sch, block), realize_of(sch, block)
    ranges = {
        loop.loop_var: tvm.ir.Range.from_min_extent(loop.min, loop.extent) for loop in everything
    }
    pairs = list(zip(node.iter_vars, realize.iter_values, strict=True))
    owners = [variables(value) & ranges.keys() for _, value in pairs]
    for comparison in conjuncts(realize.predicate):
        used = variables(comparison) & ranges.keys()
        one_axis = not used or any(used <= owner for owner in owners)
        if not one_axis or type(comparison).__name__ not in ("LT", "LE", "GT", "GE", "IntImm"):
            return None
        if find(comparison, "TensorLoad"):
            return None
    spatial = variables(*(v for axis, v in pairs if axis.iter_type != tirx.IterVar.CommReduce))
    own = [loop for loop in loops if loop.loop_var in spatial] + loops_in(node)
    return math.prod(most(loop.extent) for loop in own)


def conjuncts(condition: Any) -> list[Any]:
    if type(condition).__name__ == "And":
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]


def factors(sch: Schedule, block: SBlockRV) -> tuple[int, int]:
    """The positions of a product's two factors among the buffers that it reads."""
    node = sch.get(block)
    tables = {
        load.source
        for region in node.reads
        for part in region.region
        for load in find(part.min, "TensorLoad")
    }
    skipped = tables | {region.source for region in node.writes}
    found = [i for i, region in enumerate(node.reads) if region.source not in skipped]
    if len(found) != 2:
        raise ValueError(f"block '{node.name_hint}' must multiply 2 buffers, not {len(found)}")
    return found[0], found[1]


def picking(axes: list[int], block: Any) -> Any:
    """An index map from the block's iteration to some of its axes."""
    names = [tirx.Var(axis.var.name, axis.var.ty) for axis in block.iter_vars]
    return tirx.IndexMap(names, [names[axis] for axis in axes], None)
