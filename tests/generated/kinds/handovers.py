"""Pipelined products whose waves take roles: producers on Hopper, alternating halves on CDNA."""

from tests.generated.kernel import kernel
from tests.generated.writer import Index, fused

_SIDE = 16
_MOST_STEPS = 6  # in all, as the serial reading of a product is slow


def _wide(value):
    return f'T.Cast("float32", {value})'


def ring_of_products(w):
    """One product or a chain of two, for any number of steps, perhaps again and again."""
    waves, chained = w.pick(4, 8, 8, 8), w.chance(0.6)
    rows, columns = Index("i", _SIDE), Index("j", _SIDE)
    grid = f"for i, j in T.grid({_SIDE}, {_SIDE})"
    with kernel(w, [{"y": waves}]) as k:
        groups = fused(*k.groups).extent
        if w.chance(0.2):
            with w.under(f"if {k.groups[0]} == {w.scalar(1)}"):
                w.line("continue")
        with k.units() as wave, k.maybe_loop(0.4 * (groups == 1)) as again, k.block():
            steps = max(w.pick(3, 4, _MOST_STEPS) // (groups * again.extent), 1)
            left = k.tile("float16", "shared", waves * _SIDE, _SIDE)
            first, second = (k.tile("float16", "shared", _SIDE, _SIDE) for _ in range(2))
            total, part = (k.tile("float32", "wmma.accumulator", _SIDE, _SIDE) for _ in range(2))
            weights = k.tile("float16", "wmma.matrix_a", _SIDE, _SIDE)

            def load(tile, *where):
                row = Index("i", tile.shape[0])
                if len(where) > 1 and w.chance(0.3):  # rows of 8 come through a table
                    page = f"({k.array('int32', 2)(*where, Index('i // 8', row.extent // 8))} % 3)"
                    source = k.array("float16", 2)(Index(page, 3), Index("i % 8", 8), columns)
                else:
                    source = k.array("float16", 2)(*where, row, columns)
                if w.chance(0.3):
                    inside = f"{where[-1]} * {_SIDE} + i < {w.parameter(w.rng.randrange(70))}"
                    source = f"T.if_then_else({inside}, {source}, T.float16(0))"
                with k.copy(1), w.under(f"for i, j in T.grid({row.extent}, {_SIDE})"):
                    k.assign(tile(row, columns), source)

            def multiply(target, a, b):
                with w.under(f"for i, j, d in T.grid({_SIDE}, {_SIDE}, {_SIDE})"):
                    factor = f"{b.name}[{w.pick('j, d', 'd, j')}]"
                    w.line(f"{target.name}[i, j] += {_wide(a)} * {_wide(factor)}")

            def clear(tile):
                with w.under(grid):
                    k.assign(tile(rows, columns), "T.float32(0)")

            if stays := chained or w.chance(0.3):
                load(left, again)
            clear(total)
            extent = w.scalar(steps)
            extent += w.pick("", "", f" - {k.groups[-1]}", f" - {again} * 2")
            notes = f'annotations={{"num_stages": {w.pick(2, 3, 4, 5, 6)}}}'
            with w.under(f"for n in T.serial({extent}, {notes})"):
                for tile in (*[left] * (not stays), first, *[second] * chained):
                    load(tile, again, Index("n", steps))
                own = f"{left.name}[{wave} * {_SIDE} + i, d]"
                if chained:
                    clear(part)
                    multiply(part, own, first)
                    with w.under(grid):
                        value = f"T.max({part(rows, columns)}, {_wide('n')})"
                        k.assign(weights(rows, columns), f'T.Cast("float16", {value})')
                        if w.chance(0.5):
                            k.assign(
                                total(rows, columns), f"{total(rows, columns)} * T.float32(-1)"
                            )
                    multiply(total, f"{weights.name}[i, d]", w.pick(second, second, second, first))
                else:
                    multiply(total, own, first)
            with w.under(grid):
                k.assign(k.array("float32")(again, wave, rows, columns), total(rows, columns))
