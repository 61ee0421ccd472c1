"""A newcomer's loops over rows: reductions, searches, scans and scatters, each in several forms."""

import contextlib

from tests.generated import loops
from tests.generated.kernel import ONE_WAVE, WAVES, constant, kernel, plus, times
from tests.generated.oracle.arithmetic import is_float
from tests.generated.writer import Index, fused

_MOSTLY_UNNAMED = ({},) * 5 + ONE_WAVE[:1] + WAVES[:1]


class Row:
    """One loop's surroundings. A step writes its scalars, yields, and then writes into the loop."""

    def __init__(self, k, unit, length):
        self.k, self.w, self.unit, self.length = k, k.w, unit, length
        self.dtype = k.w.pick("float32", "float32", "int32", "float64", "int8", "int64")
        self.data, self.at, self.shift = k.array(self.dtype), None, k.w.pick(0, 0, 0, 1, 3)

    def term(self):
        w, at = self.w, self.at
        own = self.data(self.unit, plus(at, constant(self.shift)))
        other = lambda *where: self.k.array(self.dtype, 3)(*where)  # noqa: E731
        match w.pick("own", "own", "own", "product", "named", "packed"):
            case "product":
                return f"({own} * {other(at)})"
            case "packed":
                return f"({own} + {other(self.unit, Index(f'({at} // 8)', -(-at.extent // 8)))})"
            case "named":
                w.line(f"{(name := w.name('value'))}: T.let = {own}")
                return name
        return own

    def number(self, value):
        return f"T.{self.dtype}({value!r})"

    def scalar(self, start, dtype=None):
        """In a register, or now and then in memory."""
        dtype = dtype or self.dtype
        if self.w.chance(0.2):
            element = self.k.array(dtype)(self.unit)
        else:
            element = self.k.tile(dtype, "local", 1)(constant(0))
        self.k.assign(element, start)
        return element

    def start(self):
        odd = ["-inf", "inf", "nan"] * is_float(self.dtype)
        return self.w.pick(
            self.number(self.w.pick(0, 1, 5, *odd)), self.k.array(self.dtype)(self.unit)
        )

    def show(self, element, dtype=None, *where):
        self.k.assign(self.k.array(dtype or self.dtype)(self.unit, *where), element)

    def maybe_guard(self):
        return self.k.when(0.2, self.at)

    def update(self, total, term):
        w, sign = self.w, self.w.pick("<", ">", "<=", ">=")
        forms = ["{0} + {1}", "{0} + {1}", "{1} + {0}", "{0} - {1}", "T.max({0}, {1})"]
        forms += ["T.min({1}, {0})", f"T.Select({{1}} {sign} {{0}}, {{1}}, {{0}})"]
        forms += ["{0} | {1}", "{0} ^ {1}", "{0} & {1}"] * (not is_float(self.dtype))
        if w.chance(0.12):
            with w.under(f"if {term} {sign} {total}"):
                return self.k.assign(total, term)
        self.k.assign(total, w.pick(*forms).format(total, term))


def _reduction(row):
    total = row.scalar(row.start())
    yield
    for _ in range(row.w.pick(1, 1, 1, 2)):
        with row.maybe_guard():
            row.update(total, row.term())
    yield
    row.show(total)


def _tile_reduction(row):
    k, count = row.k, row.w.pick(2, 4, 16)
    totals = k.tile(row.dtype, row.w.pick("local", "local", "shared"), count)
    with k.loop(count) as i:
        k.assign(totals(i), k.array(row.dtype)(row.unit, i))
    yield
    with k.loop(count) as i, k.when(0.2, i, row.at):
        where = row.w.pick((i, row.at), (row.at, i))
        row.update(totals(i), k.array(row.dtype)(row.unit, *where))
    yield
    k.show(totals, row.unit)


def _inner_reduction(row):
    total = row.scalar(row.start())
    yield
    with row.k.block():
        part = row.k.tile(row.dtype, "local", 1)(constant(0))
        row.k.assign(part, row.number(0))
        with row.k.loop(row.w.pick(2, 3, 8)) as i:
            at = row.w.pick(plus(row.at, i), fused(row.at, i), fused(i, row.at))
            row.update(part, row.k.array(row.dtype)(row.unit, at))
        row.show(part, None, row.at) if row.w.chance(0.6) else row.update(total, part)
    yield
    row.show(total)


def _search(row):
    w, k = row.w, row.k
    best, place = row.scalar(row.start()), row.scalar(-1, "int32")
    yield
    with row.maybe_guard():
        term, sign = row.term(), w.pick("<", ">", ">", "<=", ">=")
        wins = f"{term} {sign} {best}" + w.pick("", "", "", f" or {row.at} == 0")
        label = w.pick(row.at, row.at, k.array("int32")(row.at))
        match w.pick("if", "if", "select", "extreme", "last", "first", "place"):
            case "if":
                with w.under(f"if {wins}"):
                    for target, value in w.rng.sample([(best, term), (place, label)], 2):
                        k.assign(target, value)
            case "select":
                k.assign(place, f"T.Select({wins}, {label}, {place})")
                k.assign(best, f"T.if_then_else({wins}, {term}, {best})")
            case "extreme":
                k.assign(place, f"T.Select({wins}, {label}, {place})")
                k.assign(best, f"T.{'max' if '>' in sign else 'min'}({best}, {term})")
            case "first":
                with w.under(f"if {term} > {row.number(7)} and {place} < 0"):
                    k.assign(place, row.at)
                    k.assign(best, term)
            case "place":
                holder = row.data(row.unit, Index(f"({place} + 1)", row.length))
                with w.under(f"if {row.data(row.unit, row.at)} {sign} {holder}"):
                    k.assign(place, f"{row.at} - 1")
            case "last":
                with w.under(
                    f"if {w.pick(f'{term} == {row.number(1)}', f'{row.at} == {k.outer()}')}"
                ):
                    k.assign(place, label)
    if w.chance(0.15):
        row.show(best, None, row.at)
    yield
    row.show(best)
    row.show(place, "int32")


def _scan(row):
    total, is_exclusive = row.scalar(row.start()), row.w.chance(0.5)
    yield
    term = row.term()
    target = row.data if row.w.chance(0.25) else row.k.array(row.dtype)
    for stores in (is_exclusive, not is_exclusive):
        with row.maybe_guard():
            if stores:
                row.k.assign(target(row.unit, plus(row.at, constant(row.shift))), total)
            else:
                row.update(total, term)
    yield
    row.show(total)


def _scan_through_memory(row):
    yield
    sums, w, at = row.k.array(row.dtype), row.w, row.at
    op, term = w.pick("{} + {}", "T.max({}, {})"), row.term()
    if w.chance(0.5):
        row.k.assign(sums(row.unit, plus(at, constant(1))), op.format(sums(row.unit, at), term))
    else:
        with w.under(f"if {at} == 0"):
            row.k.assign(sums(row.unit, at), term)
        with w.under("else"):
            before = sums(row.unit, Index(f"{at} - 1", at.extent))
            row.k.assign(sums(row.unit, at), op.format(before, term))
    yield


def _in_place(row):
    yield
    element = row.data(row.unit, plus(row.at, constant(row.shift)))
    with row.maybe_guard():
        row.k.assign(element, f"{element} + {row.k.array(row.dtype, 2)(row.at)}")
    yield


def _scatter(row):
    """Lanes meet in the bins, and so may waves and workgroups."""
    k, w, count = row.k, row.w, row.w.pick(1, 5, 64)
    in_lds = not k.axes and w.chance(0.3)
    bins = k.tile(row.dtype, "shared", count) if in_lds else k.array(row.dtype)
    if in_lds:
        k.fill(bins)
    elif w.chance(0.6):
        bins.groups = ()
    yield
    table = lambda *at: Index(f"({k.array('int32', 99)(*at)} % {count})", count)  # noqa: E731
    where = w.pick((table(row.unit, row.at),), (table(row.unit), row.at), (constant(0),))
    element = bins(where[0]) if in_lds else bins(*where)
    with row.maybe_guard():
        row.update(element, row.term())
    yield
    if in_lds:
        k.show(bins)


_STEPS = (_reduction, _reduction, _tile_reduction, _inner_reduction, _search, _search)
_STEPS += (_scan, _scan, _scan_through_memory, _in_place, _scatter, _scatter)


def rows(w):
    w.non_finite = w.pick(0, 0, 0, 0.002, 0.3)
    with kernel(w, _MOSTLY_UNNAMED) as k, k.units() as unit, contextlib.ExitStack() as stack:
        length = w.pick(16, 37, 64, 130, 256, 300, 1024, 1025, 2304 if k.axes else 600)
        if length < 256 and w.chance(0.3):
            unit = fused(unit, stack.enter_context(k.loop(w.pick(2, 5, 32))))
        elif not k.axes and w.chance(0.04):
            length = 17000
        stack.enter_context(k.block())
        row = Row(k, unit, length)
        for _ in range(w.pick(1, 1, 2)):
            steps = [
                w.pick(*_STEPS)(row) for _ in range(w.pick(1, 1, 2, 3) if length < 9999 else 1)
            ]
            for step in steps:
                next(step)
            with k.loop(length, False, w.pick(None, None, loops.run_time)) as row.at:
                for step in steps:
                    next(step)
            for step in steps:
                next(step, None)


def columns(w):
    """The loop along memory is the outer one, and the inner one carries a value."""
    with kernel(w, _MOSTLY_UNNAMED) as k, k.units() as unit:
        width, height = w.pick(8, 64, 100, 520), w.pick(3, 20, 70)
        with k.loop(width, False, w.pick(None, loops.run_time)) as column, k.block():
            row = Row(k, unit, height)
            state = k.tile(row.dtype, "local", 1)(constant(0))
            k.assign(state, row.number(1))
            with k.loop(height, False, w.pick(None, loops.run_time)) as i:
                at = w.pick((i, column), (plus(times(i, width), column),))
                if w.chance(0.3):
                    k.assign(state, f"{row.data(unit, *at)} - {state}")
                else:
                    row.update(state, row.data(unit, *at))
                if w.chance(0.4):
                    row.show(state, None, i, column)
            row.show(state, None, column)
