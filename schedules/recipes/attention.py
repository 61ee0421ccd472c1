"""From attention written as separate blocks to flash attention."""

from __future__ import annotations

from dataclasses import replace

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from memhammer.schedules import _accesses
from memhammer.schedules._attempts import attempt
from memhammer.schedules.recipes._tiles import apply_recipe, given
from memhammer.schedules.recipes.whole_rows import schedule_whole_rows
from memhammer.schedules.softmax import algebra, building, masks
from memhammer.schedules.softmax.definitions import NotAttentionError, read_formulas
from memhammer.schedules.softmax.primitive import online_softmax
from memhammer.schedules.softmax.recognition import DOT, Attention, find_product, recognise
from memhammer.schedules.staging import read_at, write_at
from memhammer.schedules.tiles.prefill import AttentionTiles, attention_tiles, padded

_LEANEST_CHIP = "gfx1100"  # its tiles fit every other
_FLOAT32 = AttentionTiles(waves=2, rows=16, keys=16, stages=1, shared_queries=True)
_LARGEST_HEAD = 512  # in the tables


def schedule_attention(
    sch: Schedule,
    scores: str | None = None,
    output: str | None = None,
    *,
    arch: str | None = None,
    waves: int | None = None,
    rows: int | None = None,
    keys: int | None = None,
) -> Schedule:
    """Schedule a product of Q and K, a softmax, and a product with V, for any number of keys.

    The two products are found by what they compute; `scores` and `output`, if given, must be their
    blocks' names. Each of `waves` waves takes `rows` queries, and walks over `keys` keys at a time.
    Tile sizes that are left out come from the table of `arch`; with no size and no `arch`, from
    that of the chip that the program is compiled for. Returns `sch`.
    """
    sizes = given(waves=waves, rows=rows, keys=keys)

    def steps(sch: Schedule, chip: str | None) -> None:
        func = sch.mod[sch.func_working_on]
        formulas = read_formulas(func)
        if not formulas.is_regular:  # TVM's primitives could not tile it as it stands
            steps(regular := Schedule(building.regular_function(func, formulas)), chip)
            root = regular.mod["main"].body.block
            return building.replace_root(sch, root.body, root.alloc_buffers)
        attention = recognise(formulas, find_product(formulas))
        for name, found in ((scores, attention.scores), (output, attention.product)):
            if name not in (None, found.block):
                raise NotAttentionError(f"block '{found.block}' is the product, and not '{name}'")
        _schedule(sch, attention, replace(_table_tiles(attention, chip or _LEANEST_CHIP), **sizes))

    def in_whole_rows(sch: Schedule) -> bool:
        return schedule_whole_rows(sch, scores or "scores", output or "output", **sizes)

    try:
        return apply_recipe(sch, steps, arch, is_open=not (arch or sizes))
    except NotAttentionError as error:
        if attempt(sch, in_whole_rows):
            return sch
        raise ValueError(f"schedule_attention cannot schedule this program: {error}") from None


def _schedule(sch: Schedule, attention: Attention, tiles: AttentionTiles) -> None:
    product = next(
        block
        for block in sch.get_child_blocks(_accesses.root_of(sch))
        if any(attention.key.same_as(x.loop_var) for x in _accesses.loops_round(sch, block))
    )
    wave, step = _tile_loops(sch, product, attention, tiles)
    online = online_softmax(sch, step, product)
    for operand, loop, scope in (
        (online.queries, wave, "shared" if tiles.shared_queries else "wmma.matrix_a"),
        (online.keys, step, "shared"),
        (online.values, step, "shared"),
    ):
        read_at(sch, loop, operand.reader, operand.position, scope)
        sch.compute_inline(operand.gather)
    if tiles.shared_output and attention.outputs[0].buffer.dtype.bits < 32:
        # A lane holds few neighbours, so the result passes through shared memory for wide stores.
        sch.compute_inline(write_at(sch, wave, online.finish, 0, "shared"))
    sch.annotate(step, "num_stages", tiles.stages)


def _tile_loops(
    sch: Schedule, product: SBlockRV, attention: Attention, tiles: AttentionTiles
) -> tuple[LoopRV, LoopRV]:
    """Returns the loops over waves and over tiles of keys."""
    names = (loop.loop_var for loop in _accesses.loops_round(sch, product))
    loops = dict(zip(names, sch.get_loops(product), strict=True))
    lengths = {axis: _accesses.typical(attention.product.axes[axis]) for axis in attention.queries}
    query = max(reversed(lengths), key=lengths.__getitem__, default=None)
    queries = sch.add_unit_loop(product) if query is None else loops.pop(query)
    tile, wave, row = sch.split(queries, [None, tiles.waves, tiles.rows])
    columns = padded(-(-_value_size(attention) // tiles.value_parts))
    part, column = sch.split(loops.pop(attention.channels[-1]), [None, columns])
    step, key = sch.split(loops.pop(attention.key), [None, tiles.keys])

    # The tiles of one head share K and V in the cache. Under a causal mask it matters more that
    # the workgroups start in the order of their lengths.
    span = masks.key_span(attention.logit, attention.key, attention.product.length, {})
    is_causal = span.first is None and algebra.depends(span.last, [query])
    grid = [tile, *loops.values(), part] if is_causal else [*loops.values(), tile, part]
    sch.reorder(*grid, wave, step, row, column, key)
    sch.bind(sch.fuse(*grid), "blockIdx.x")
    sch.bind(wave, "threadIdx.y")
    return wave, step


def _value_size(attention: Attention) -> int:
    return min(_accesses.typical(attention.product.axes[attention.channels[-1]]), _LARGEST_HEAD)


def _table_tiles(attention: Attention, arch: str) -> AttentionTiles:
    size = attention.scores.length.value
    if size > _LARGEST_HEAD:
        raise NotAttentionError(f"the head size is {size}, and the most is {_LARGEST_HEAD}")
    if not attention.suits_matrix_units:
        return replace(_FLOAT32, value_parts=-(-_value_size(attention) // 128))
    loads = _accesses.find([attention.logit, attention.weighted.term], "TensorLoad")
    is_heavy = algebra.depends(loads, [attention.key]) or any(
        algebra.function_of(call) != "if_then_else" and algebra.depends(call, [DOT])
        for call in _accesses.find(attention.logit, "Call")
    )
    tiles = attention_tiles(arch, size, _value_size(attention), heavy=is_heavy)
    # Where the table is not sure that its tiles fit the registers, take its leaner ones.
    return (
        attention_tiles(arch, size, _value_size(attention), heavy=True) if tiles.fitted else tiles
    )
