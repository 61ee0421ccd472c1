"""Reductions over ragged edges, over no elements, and over infinities and NaNs."""

from tests.generated import loops
from tests.generated.kernel import ONE_WAVE, WAVES, kernel
from tests.generated.oracle.arithmetic import is_float
from tests.generated.writer import Index, fused


def _reduced(w, dtype, total, term):
    forms = ["{} + {}", "{} - {}", "T.max({}, {})", "T.min({1}, {0})"]
    forms += ["T.max({1}, {0})"] if is_float(dtype) else ["{} & {}", "{} | {}", "{} ^ {}"]
    forms += ["{} * {}"] * dtype.startswith("u")
    return w.pick(*forms).format(total, term)


def ragged(w):
    """The totals end where the guard does, so a row with no term has no total either."""
    dtype = w.pick("float32", "float32", "float64", "int32", "int8", "uint32", "int64")
    w.non_finite = w.pick(0, 0.1, 1)
    with kernel(w) as k, k.units() as unit:
        rows, length = w.pick(1, 3, 8), k.length()
        count = w.pick(rows * length, w.rng.randint(1, rows * length))
        with k.loop(rows) as row, k.loop(length, whole=False) as i:
            at = fused(row, i)
            total = k.array(dtype)(unit, Index(row.text, -(-count // length)))
            with w.under(f"if {at} < {w.scalar(count)}"), k.when(0.2, row, i):
                term = k.array(dtype)(unit, Index(at.text, count))
                k.assign(total, _reduced(w, dtype, total, term))


def running(w):
    """Totals in a tile are rescaled, reset or read between the steps that add to them."""
    w.non_finite = w.pick(0, 0.002, 0.002, 0.05)
    with kernel(w, WAVES[:1] + ONE_WAVE * 2) as k, k.units() as unit, k.block():
        rows, length, steps = w.pick(1, 4, 16), w.pick(8, 32, 64), w.pick(2, 3)
        totals = k.tile("float32", w.pick("local", "local", "local", "shared"), rows)
        terms = k.tile("float32", "local", rows, length)
        with k.loop(rows) as row:
            k.assign(totals(row), f"T.float32({w.pick(0, 1, 1)})")
        with k.loop(steps, style=w.pick(None, loops.run_time)) as step:
            with k.loop(rows) as row, k.loop(length) as i:
                k.assign(terms(row, i), k.array("float32")(unit, step, row, i))
            with k.when(0.15), k.loop(rows) as row:
                factors = w.values([steps, rows], "float32", 2)
                if w.non_finite:
                    factors[w.rng.randrange(steps)] = w.pick("inf", "-inf", "nan", 0)
                factor = f"{w.tensor(factors, 'factor')[0]}[{step}, {w.pick(0, row)}]"
                op = w.pick("{} * {}", "{} * {}", "{1} * {0}", "{} + {}", "T.max({}, {})")
                k.assign(totals(row), op.format(totals(row), factor))
            with k.loop(rows) as row, k.loop(length) as i, k.when(0.15, row, i):
                added = f"{totals(row)} + {terms(row, i)}"
                other = _reduced(w, "float32", totals(row), terms(row, i))
                k.assign(totals(row), w.pick(added, other))
            if w.chance(0.15):
                k.show(totals, unit, step)
        k.show(totals, unit)
