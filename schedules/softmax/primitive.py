"""`online_softmax`: fuse a maximum, a sum of exponentials and a product into one pass."""

from __future__ import annotations

from typing import NamedTuple

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from memhammer.schedules import _accesses, _arguments
from memhammer.schedules.softmax import building
from memhammer.schedules.softmax.definitions import NotAttentionError, read_formulas
from memhammer.schedules.softmax.online_form import OnlineForm
from memhammer.schedules.softmax.recognition import recognise
from memhammer.schedules.softmax.tiling import read_tiling


class Operand(NamedTuple):
    """Stage it by `read_at(sch, loop, reader, position, scope)`, and then inline `gather`."""

    reader: SBlockRV
    position: int  # among the reader's reads
    gather: SBlockRV  # makes its tiles, with zeros past their edges


class OnlineSoftmax(NamedTuple):
    queries: Operand
    keys: Operand
    values: Operand
    finish: SBlockRV  # writes the parameter that takes the product


def online_softmax(sch: Schedule, loop: LoopRV, block: SBlockRV) -> OnlineSoftmax:
    """Compute the scores and the softmax that feed the product `block`, step by step of `loop`.

    `loop` walks over tiles of keys, and holds one loop each over queries, channels and keys. Each
    step updates a running maximum and running sums, so no row of scores is ever whole. Steps that
    a mask provably hides are left out.
    """
    _arguments.check_handles(sch, loop, block)
    node, loops = sch.get(block), _accesses.loops_round(sch, block)
    try:
        depth = next((i for i, outer in enumerate(loops) if outer.same_as(sch.get(loop))), None)
        if depth is None or len(_accesses.find(loops[0], "SBlock")) > 1:
            raise ValueError("the loop must enclose the block, and nothing else")
        formulas = read_formulas(sch.mod[sch.func_working_on], tiled=node)
        axes = {axis.var for axis in node.iter_vars}
        product = next((r for r in formulas.reductions.values() if r.over in axes), None)
        if product is None:
            raise NotAttentionError("the block is no reduction")
        attention = recognise(formulas, product)
        tiling = read_tiling(loops, depth, _accesses.realize_of(sch, block), attention)
    except ValueError as error:
        where = f"block '{node.name_hint}' at loop '{sch.get(loop).loop_var.name}'"
        raise ValueError(f"online_softmax cannot fuse {where}: {error}") from None

    form = OnlineForm(attention, tiling)
    body = building.sequence([*formulas.header, form.body()])
    building.replace_root(sch, body, form.buffers)
    # No trace holds the rewrite, so a replay stops here, where it misses this block.
    start = sch.get_sblock("start_softmax")
    *gathers, _, scores, update, finish = sch.get_child_blocks(_accesses.root_of(sch))[:7]
    # TVM has not analysed the new blocks, and would stage nothing. This step makes it do so.
    sch.blockize(sch.get_loops(start)[-1])

    def operand(reader: SBlockRV, gather: SBlockRV) -> Operand:
        buffers = [region.source for region in sch.get(reader).reads]
        return Operand(reader, buffers.index(sch.get(gather).writes[0].source), gather)

    queries, keys, values = map(operand, (scores, scores, update), gathers)
    return OnlineSoftmax(queries, keys, values, finish)
