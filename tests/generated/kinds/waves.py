"""Waves or threads of one loop that use the same elements, always or only for some values."""

import numpy as np

from tests.generated import loops
from tests.generated.kernel import THREADS, WAVES, constant, kernel, plus, times
from tests.generated.writer import Index, fused


def _combined(w, old, new):
    """Mostly in a way that shows the order."""
    return w.pick(f"{old} + {new}", f"{old} + {new}", f"{new} - {old}", f"T.max({old}, {new})")


def neighbours(w):
    """Each uses its own row, and another that a workgroup, an outer loop or a scalar picks."""
    dtype = w.pick("int32", "int32", "float32", "int64")
    with kernel(w, WAVES * 2 + THREADS) as k:
        count, length, shared = k.unit.extent, k.length(), w.chance(0.3)
        rows = k.tile(dtype, "shared", count, length) if shared else k.array(dtype)
        if shared:
            with k.units() as unit:
                k.fill(rows, unit)
        with k.maybe_loop(0.7), k.units() as unit:
            by = k.outer()
            other = w.pick(
                Index(f"(({unit} + {by}) % {count})", count),
                Index(f"(({unit} + {by}) % {count})", count),
                Index(f"T.max({unit} - {by}, 0)", count),
                Index(f"({unit} // ({by} + 1))", count),
                Index(f"T.if_then_else({k.guard(unit)}, 0, {unit})", count),
            )
            target, source = w.pick((unit, other), (unit, other), (other, unit))
            with k.loop(length, whole=False) as i, k.when(0.2, unit, i):
                k.assign(rows(target, i), _combined(w, rows(target, i), rows(source, i)))
        if shared:
            with k.units() as unit, k.loop(length) as i:
                k.assign(k.array(dtype)(unit, i), rows(unit, i))


def chosen_few(w):
    """A guard decides how many update the same place."""
    dtype = w.pick("int32", "float32")
    with kernel(w, WAVES + THREADS) as k:
        total, terms = k.array(dtype), k.array(dtype)
        with k.maybe_loop(0.3), k.units() as unit:
            guard = w.pick(k.guard(unit), f"{unit} <= {k.outer()}", f"{unit} < {k.outer()} * 2")
            with w.under(f"if {guard}"), k.loop(k.length()) as i:
                k.assign(
                    total(i), w.pick(terms(unit, i), *[_combined(w, total(i), terms(unit, i))] * 3)
                )


def steered(w):
    """A table, a run-time stride or run-time bounds decide whether they meet."""
    with kernel(w, WAVES * 2 + THREADS[:2]) as k:
        count, length = k.unit.extent, k.length()
        step = w.pick(0, 1, length - 1, length, length, length + 3)
        starts = np.arange(count) * step if w.chance(0.5) else w.data.integers(0, 3 * length, count)
        table = w.tensor(starts.astype("int32"), "table")[0]
        line, terms = k.array("int32"), k.array("int32")
        with k.units() as unit:
            strided = Index(f"({unit} * {w.parameter(step)})", (count - 1) * step + 1)
            start = w.pick(strided, Index(f"{table}[{unit}]", int(starts.max()) + 1))
            with k.copy(0.3), k.loop(length, whole=False) as i:
                at = plus(start, i)
                k.assign(line(at), w.pick(terms(unit, i), _combined(w, line(at), terms(unit, i))))


def long_runs(w):
    """Each walks a long run of elements, whose end may reach into the next one's."""
    with kernel(w, WAVES + THREADS[:1]) as k:
        length, reach = w.pick(40, 70, 100, 130, 300), w.pick(0, 1, 1, 2, 5)
        run, terms = k.array("int32"), k.array("int32")
        with k.units() as unit, k.loop(length) as i:
            at = plus(times(unit, length + w.pick(0, 0, 0, 1)), i)
            target, source = w.rng.sample([at, plus(at, constant(reach))], 2)
            k.assign(run(target), _combined(w, run(source), terms(at)))


def repeated_work(w):
    """Every wave does the same to the same elements, after it has reset all, some or none."""
    dtype = w.pick("int32", "float32")
    with kernel(w, WAVES * 2 + THREADS[:2]) as k:
        length, shared = k.length(), w.chance(0.3)
        state = k.tile(dtype, "shared", length) if shared else k.array(dtype)
        if shared:
            k.fill(state)
        with k.units():
            for _ in range(w.pick(0, 1, 1, 1, 2)):
                style = w.pick(None, None, loops.shorter)
                with k.copy(0.3), k.loop(length, False, style) as i, k.when(0.5, i):
                    k.assign(state(i), w.pick(f"T.{dtype}(0)", k.array(dtype)(i)))
            with k.copy(0.3), k.loop(length) as i:
                k.assign(state(i), _combined(w, state(i), k.array(dtype)(i)))
        if shared:
            k.show(state)


def handed_on(w):
    """A tile outside the threadIdx loop keeps what the waves before have left in it."""
    dtype, scope = w.pick("int32", "float32"), w.pick("shared", "shared", "shared", "local")
    with kernel(w, WAVES * 2 + THREADS) as k:
        length = k.length()
        state, terms, seen = k.tile(dtype, scope, length), k.array(dtype), k.array(dtype)
        if is_set := w.chance(0.3):
            k.fill(state)
        with k.units() as unit:
            with k.loop(length) as i:
                first = k.guard(unit, i) if is_set else f"{unit} == 0"
                later = w.pick(k.guard(unit, i), f"{terms(unit, i)} > T.{dtype}(0)")
                with w.under(f"if {first}" + f" or {later}" * w.chance(0.6)):
                    k.assign(state(i), terms(unit, i))
            if w.chance(0.5):
                with k.loop(length) as i, k.when(0.3, unit, i):
                    k.assign(state(i), _combined(w, state(i), terms(unit, i)))
            with k.when(0.3, unit), k.loop(length) as i:
                k.assign(seen(unit, i), state(i))


def sum_over_units(w):
    """One threadIdx loop is a reduction's axis, and the other picks the total."""
    dtype, scope = w.pick("int32", "float32"), w.pick("shared", "local", "global")
    columns, rows = w.pick(4, 10, 32), w.pick(2, 3, 8)
    with kernel(w, ({"x": columns, "y": rows}, {"y": rows, "x": columns})) as k:
        totals = k.array(dtype) if scope == "global" else k.tile(dtype, scope, columns)
        row, column = Index("row", rows), Index("column", columns)
        with k.units(), w.under('with T.sblock("sum")'):
            w.line('row, column = T.axis.remap("RS", [ty, tx])')
            with w.under("with T.init()"):
                k.assign(totals(column), f"T.{dtype}({w.pick(0, 3)})")
            k.assign(totals(column), f"{totals(column)} + {k.array(dtype)(fused(row, column))}")
        with w.under(f'for tx in T.thread_binding({columns}, thread="threadIdx.x")'):
            k.assign(k.array(dtype)(Index("tx", columns)), totals(Index("tx", columns)))
