"""The rule for reductions, softmax, norms and elementwise work: cut it into workgroups.

Waves, lanes and vectors are left to the compiler.
"""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from memhammer.schedules import _accesses
from memhammer.schedules._attempts import attempt
from memhammer.schedules.rules import blocks
from memhammer.schedules.rules.choices import Choices
from memhammer.schedules.staging import write_at

_ELEMENTS = 4096  # that a workgroup should touch, so that all its lanes have vectors to load
_RUN = 64  # neighbours in memory that a workgroup should touch, to use whole cache lines
_MOST_RESULTS = 1024  # of a reduction in one workgroup, which stay in registers
_ENOUGH_WORKGROUPS = 256
_LONGEST_SHARE = 1 << 18  # elements, past which a second launch costs less than idle compute units


def schedule_workgroups(sch: Schedule, block: SBlockRV, choices: Choices) -> None:
    """Give the block a grid, and compute in each workgroup the reductions that only it needs."""
    is_plain = blocks.axis_of_each_loop(sch, block) is not None
    if blocks.shares_loops(sch, block) or not is_plain:
        return _bind_as_written(sch, block)

    def with_reductions(sch: Schedule) -> bool:
        reductions = _reductions_behind(sch, block)
        if not reductions or not _pull_in(sch, reductions, _cut(sch, block, reductions, choices)):
            return False
        for reduction in (block, *reductions):
            attempt(sch, _walk_down_columns, reduction)
        return True

    if not attempt(sch, with_reductions):
        _cut(sch, block, [], choices)
        attempt(sch, _walk_down_columns, block)


def _walk_down_columns(sch: Schedule, block: SBlockRV) -> bool:
    """A long sum of columns starts its results first, and then adds whole rows to them."""
    realize = _accesses.realize_of(sch, block)
    bound = zip(realize.block.iter_vars, realize.iter_values, strict=True)
    reduced = _accesses.variables(*(value for axis, value in bound if blocks.is_reduced(axis)))
    _, *loops = zip(_accesses.loops_round(sch, block), sch.get_loops(block), strict=True)
    length = _accesses.typical(*(loop.extent for loop, _ in loops if loop.loop_var in reduced))
    if length < _RUN or not _reduces_across_rows(realize.block):
        return False
    order = [handle for loop, handle in sorted(loops, key=lambda x: x[0].loop_var not in reduced)]
    sch.reorder(*order)
    sch.decompose_reduction(block, order[0])
    return True


def share_long_reduction(sch: Schedule, block: SBlockRV, choices: Choices) -> bool:
    """Where few results have much to add up, a grid of its own first adds up parts."""
    node, axes = sch.get(block), blocks.axis_of_each_loop(sch, block) or []
    reduced = [a for a in axes if blocks.is_reduced(a) and _accesses.most(a.dom.extent) > 1]
    results = _accesses.typical(*(a.dom.extent for a in axes if not blocks.is_reduced(a)))
    workgroups = max(results // (_RUN if _reduces_across_rows(node) else 1), 1)
    share = _accesses.typical(*(axis.dom.extent for axis in axes)) // workgroups
    if not reduced or 4 * workgroups > _ENOUGH_WORKGROUPS or share < _LONGEST_SHARE:
        return False
    length = -(-_accesses.typical(reduced[0].dom.extent) * workgroups // _ENOUGH_WORKGROUPS)
    loops, position = sch.get_loops(block), [a.var for a in axes].index(reduced[0].var)
    parts, _ = sch.split(loops[position], [None, length])
    sch.reorder(parts, *loops[:position])
    _cut(sch, partial := sch.rfactor(parts, factor_axis=0), [], choices)
    attempt(sch, _walk_down_columns, partial)
    return True


def _reductions_behind(sch: Schedule, block: SBlockRV) -> list[SBlockRV]:
    """The blocks without a grid that feed nothing but this one and each other, the last first."""
    outputs = {sch.get(b) for b in sch.get_output_blocks(_accesses.root_of(sch))}
    group = {sch.get(block): block}
    for other in reversed(blocks.all_blocks(sch)):
        is_free = not (blocks.is_placed(sch, other) or blocks.shares_loops(sch, other))
        if is_free and sch.get(other) not in outputs:
            consumers = {sch.get(consumer) for consumer in sch.get_consumers(other)}
            if consumers and consumers <= group.keys():
                group[sch.get(other)] = other
    return list(group.values())[1:]


def _cut(sch: Schedule, block: SBlockRV, reductions: list[SBlockRV], choices: Choices) -> LoopRV:
    """Give each workgroup a box of rows: the axes that no reduction crosses. Returns the grid."""
    node, axes = sch.get(block), blocks.axis_of_each_loop(sch, block) or []
    loops = dict(zip((axis.var for axis in axes), sch.get_loops(block), strict=True))
    producers = [sch.get(reduction) for reduction in reductions]
    results = {region.source for producer in producers for region in producer.writes}
    reads = [load for load in _accesses.find(node.body, "TensorLoad") if load.source in results]
    rows = {
        axis.var: axis.dom.extent
        for axis in axes
        if not blocks.is_reduced(axis)
        and all(axis.var in _accesses.variables(*load.indices) for load in reads)
    }
    lengths = [[axis.dom.extent for axis in axes if axis.var not in rows]]
    lengths += [[a.dom.extent for a in p.iter_vars if blocks.is_reduced(a)] for p in producers]
    row_length = max(_accesses.typical(*extents) for extents in lengths)
    count = _ELEMENTS // max(row_length, 1)
    if any(map(_reduces_across_rows, (node, *producers))):
        count = max(count, _RUN)
    if row_length > 1:
        count = min(count, _MOST_RESULTS)

    grid: list[LoopRV] = []
    box: list[LoopRV] = []
    for position, (row, size) in enumerate(_box(node, rows, count).items()):
        if box and size >= _accesses.most(rows[row]):
            box.append(loops[row])
        elif size > 1 or position == len(rows) - 1:
            options = [n for n in (size, size // 2, size * 2, size // 4, size * 4) if n]
            options = [n for n in options if n <= _accesses.most(rows[row])] or [1]
            outer, inner = sch.split(loops[row], [None, choices.number(sch, options)])
            grid.append(outer)
            box.append(inner)
        else:
            grid.append(loops[row])
    if not grid:
        grid.append(sch.add_unit_loop(next(iter(loops.values()), block)))
    sch.reorder(*grid, *box, *(loop for axis, loop in loops.items() if axis not in rows))
    if not blocks.is_elementwise(sch, block):
        for index in range(len(node.writes)):
            attempt(sch, write_at, grid[-1], block, index, "local")
    return _as_grid(sch, grid)


def _as_grid(sch: Schedule, loops: list[LoopRV]) -> LoopRV:
    workgroups = sch.fuse(*loops)
    sch.bind(workgroups, "blockIdx.x")
    return workgroups


def _box(block: Any, rows: dict[Any, Any], count: int) -> dict[Any, int]:
    """How much of each row axis makes about `count` rows, with long runs on both sides."""
    sizes = dict.fromkeys(rows, 1)
    if count >= _RUN * _RUN:
        innermost = [_innermost_axis(load) for load in _accesses.find(block.body, "TensorLoad")]
        if (across := next((axis for axis in innermost if axis in rows), None)) is not None:
            sizes[across] = min(_RUN, _accesses.most(rows[across]))
            count //= sizes[across]
    for row in reversed(rows):
        wanted = min(sizes[row] * max(count, 1), _accesses.most(rows[row]))
        if wanted < _accesses.most(rows[row]):
            wanted = 1 << (wanted.bit_length() - 1)
        count = count * sizes[row] // max(wanted, 1) if wanted == _accesses.most(rows[row]) else 1
        sizes[row] = wanted
    return sizes


def _innermost_axis(load: Any) -> Any:
    return load.indices[-1] if load.indices and isinstance(load.indices[-1], tirx.Var) else None


def _reduces_across_rows(block: Any) -> bool:
    """Whether neighbours in memory go to different results, as in a sum of columns."""
    reduced = {axis.var for axis in block.iter_vars if blocks.is_reduced(axis)}
    loads = _accesses.find(block.body, "TensorLoad")
    summed = [x for x in loads if not reduced.isdisjoint(_accesses.variables(*x.indices))]
    return any(not _accesses.variables(load.indices[-1]) <= reduced for load in summed)


def _pull_in(sch: Schedule, reductions: list[SBlockRV], grid: LoopRV) -> bool:
    """Whether each is then computed about once, into a tile that registers can hold."""
    for reduction in reductions:
        needed = _accesses.typical(*(axis.dom.extent for axis in sch.get(reduction).iter_vars))
        sch.compute_at(reduction, grid, preserve_unit_loops=True)
        for index in range(len(sch.get(reduction).writes)):
            sch.set_scope(reduction, index, "local")
        workgroups, *loops = _accesses.loops_round(sch, reduction)
        axes = sch.get(reduction).iter_vars
        results = 1
        for loop, axis in zip(loops, axes, strict=True):
            results *= 1 if blocks.is_reduced(axis) else _accesses.most(loop.extent)
        done = _accesses.typical(workgroups.extent, *(loop.extent for loop in loops))
        if results > 4 * _MOST_RESULTS or done > 4 * needed:
            return False
    return True


def _bind_as_written(sch: Schedule, block: SBlockRV) -> None:
    """The outer loops that several blocks share, or that an author has split, are the grid."""
    loops = sch.get_loops(block)
    for depth in range(len(loops), 0, -1):
        if attempt(sch, _as_grid, loops[:depth]):
            break
    else:
        _as_grid(sch, [sch.add_unit_loop(loops[0])])
    members = sch.get_child_blocks(sch.get_loops(block)[0])
    inside = {sch.get(member) for member in members}
    private = [
        member
        for member in members
        if all(sch.get(consumer) in inside for consumer in sch.get_consumers(member))
    ]
    for member in private:
        attempt(sch, Schedule.set_scope, member, 0, "local")
