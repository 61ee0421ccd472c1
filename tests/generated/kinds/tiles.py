"""Chains of copies, elementwise work, reductions and products on tiles, in loops and pipelines."""

import contextlib
import math

from tests.generated import accesses
from tests.generated.accesses import any_map, converted, in_memory, mask, one_to_one, within
from tests.generated.writer import DTYPES, Index, fused

FRAGMENTS = ("wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")
_SIZES = (1, 2, 3, 4, 5, 7, 8, 8, 12, 16, 16, 16, 17, 24, 32, 32, 33, 48, 64)
_POINTS = (
    (256,) * 10 + (1024,) * 3 + (2048,)
)  # in the tiles of all units together, which keeps a program quick and within LDS


def tiles(w):
    w.non_finite = w.pick(0, 0, 0, 0, 0.03)
    _Generator(w).write()


class _Generator:
    def __init__(self, w):
        self.w, self.per_thread = w, w.chance(0.08)
        if self.per_thread:
            self.axes = w.pick({"x": 32}, {"x": 64}, {"x": 40}, {"y": 2, "x": 32}, {"y": 3, "x": 8})
        elif w.chance(0.08):
            self.axes = {}  # the workgroup's body has no threadIdx loop
        else:
            self.axes = {"z": 2, "y": 2} if w.chance(0.05) else {"y": w.pick(1, 2, 4, *range(1, 9))}
        self.unit = fused(*(Index(f"t{axis}", n) for axis, n in self.axes.items()))
        self.groups, self.loops, self.points = [], [], w.pick(*_POINTS)
        self.tiles = []  # that are set, and that this unit may change
        self.passed = []  # from earlier loops over the units; any unit may read any part
        self.allocations = []  # for each open block: where its allocations go, and how deep

    def write(self):
        w = self.w
        with contextlib.ExitStack() as stack:
            stack.enter_context(w.under('with T.sblock("grid")'))
            w.line('T.sblock_attr({"warp_execution": True})')
            for axis in w.pick("x", "x", "x", "xy", "z"):
                self.groups.append(index := Index(f"b{axis}", w.pick(1, 2)))
                extent = w.size(index.extent) if w.chance(0.2) else index.extent
                bound = f'T.thread_binding({extent}, thread="blockIdx.{axis}")'
                stack.enter_context(w.under(f"for {index} in {bound}"))
            if w.chance(0.08):
                with w.under(f"if {self.groups[0]} == {w.scalar(1)}"):
                    w.line("continue")
            stack.enter_context(self.block())
            phases = w.pick(*[1] * 30, 2, 2, 2, 3)
            if phases > 1 and w.chance(0.3):
                stack.enter_context(self.loop("for"))
            for phase in range(phases):
                self.phase(
                    w.pick(*[0] * 7, *[1] * 6, 2) if phases == 1 else w.pick(0, 0, 1),
                    phase == phases - 1,
                )

    @contextlib.contextmanager
    def block(self):
        w, known = self.w, list(self.tiles)
        with w.under("with T.sblock()"):
            self.allocations.append((len(w.lines), w.depth))
            yield
            self.allocations.pop()
        self.tiles = known

    @contextlib.contextmanager
    def loop(self, kind):
        w = self.w
        index = Index(w.name("step"), w.pick(2, 3))
        self.loops.append(index)
        extent = w.scalar(index.extent)
        if kind == "while":
            counter = w.name("counter")
            self.loops[-1] = Index(f"({counter}[0] - 1)", index.extent)
            self.allocate(f'{counter} = T.sblock_alloc_buffer((1,), "int32", scope="local")')
            w.line(f"{counter}[0] = 0")
            with w.under(f"while {counter}[0] < {extent}"):
                w.line(f"{counter}[0] += 1")
                yield
        else:
            if kind == "uneven":
                extent = f"{self.unit} % {index.extent} + 1"
            notes = f'T.serial({extent}, annotations={{"num_stages": {w.pick(2, 2, 3, 4)}}})'
            with w.under(f"for {index} in {notes if kind == 'stages' else f'range({extent})'}"):
                yield
        self.loops.pop()

    def phase(self, steps, last):
        w = self.w
        loops = (
            f'for t{axis} in T.thread_binding({n}, thread="threadIdx.{axis}")'
            for axis, n in self.axes.items()
        )
        with w.under(*loops):
            if last and w.chance(0.06):
                with w.under(f"if {self.unit} == {w.scalar(1)}"):
                    w.line("continue")
            with self.block():
                if not self.passed or w.chance(0.3):
                    self.load()
                for _ in range(steps):
                    self.step()
                if last or w.chance(0.3):
                    self.store()
                if not last:
                    self.pass_on()

    def step(self):
        simple = (self.load, self.compute, self.compute, self.update, self.reduce, self.product)
        if not self.tiles:
            self.compute()
        self.w.pick(*simple, *[self.control] * (2 if len(self.allocations) < 4 else 0))()

    def control(self):
        w = self.w
        kind = w.pick("for", "while", "uneven", "stages", "stages", "if")
        who = w.pick(self.unit, self.groups[0])
        opening = w.under(f"if {who} % 2 == {w.pick(0, 1)}") if kind == "if" else self.loop(kind)
        with opening:
            if kind in ("for", "while", "uneven") and w.chance(0.3):
                with w.under(f"if {self.loops[-1]} + {w.pick(0, who)} == {w.scalar(1)}"):
                    w.line(w.pick("break", "continue"))
            with self.block():
                outer = list(self.tiles)
                if kind == "stages":
                    self.load(ahead=True)
                    self.store() if w.chance(0.6) else self.update(w.pick(*outer))
                if kind != "stages" or w.chance(0.3):
                    self.step()
                    self.store() if w.chance(0.5) else self.update(w.pick(*outer))

    def allocate(self, text, level=None):
        level = self.w.rng.randrange(1, len(self.allocations)) if level is None else level
        position, depth = self.allocations[level]
        self.w.lines.insert(position, "    " * depth + text)
        self.allocations[level + 1 :] = [(p + 1, d) for p, d in self.allocations[level + 1 :]]

    def shape(self):
        while True:
            shape = self.w.pick(*_SIZES), self.w.pick(*_SIZES)
            if math.prod(shape) <= max(self.points // max(self.unit.extent, 2), 4):
                return shape

    def tile(self, shape, dtype=None, scope=None, wide=False, level=None):
        w = self.w
        scopes = ["shared", "shared", "shared.dyn", "local", "local"]
        if not self.per_thread and not any(n % 16 for n in shape):
            scopes += FRAGMENTS
        scope = scope or w.pick(*scopes)
        if not dtype:
            usual = self.tiles[-1].dtype if self.tiles and w.chance(0.6) else None
            dtype = usual or w.pick(*DTYPES, "float16", "float16", "float32")
        parts = self.unit.extent if level == 0 or ("shared" in scope and w.chance(0.4)) else None
        tile, allocation = accesses.new_tile(w, dtype, scope, *shape, parts, wide)
        self.allocate(allocation, level)
        return tile

    @contextlib.contextmanager
    def nest(self, shape, copy, whole=True):
        """Loops over a shape, written in one of several ways. Yields its row and column.

        Unless a nest writes each element of a `whole` tile once, fusing it can make it very slow.
        """
        w, (rows, columns) = self.w, shape
        row, column = "i", "j"
        match w.pick("plain", "plain", "plain", "swapped", "fused", "split"):
            case "swapped":
                loops = f"for j, i in T.grid({columns}, {rows})"
            case "fused" if whole or rows * columns <= 64:
                loops = f"for f in range({rows * columns})"
                row, column = f"(f // {columns})", f"(f % {columns})"
            case "split" if columns % 4 == 0:
                loops, column = (
                    f"for jo, i, ji in T.grid({columns // 4}, {rows}, 4)",
                    "(jo * 4 + ji)",
                )
            case _:
                loops = f"for i, j in T.grid({rows}, {columns})"
        with w.under(*[f'with T.sblock("{w.name("copy")}")'] * copy):
            if copy:
                hints = {"vector_bytes": w.pick(1, 2, 4, 8, 16), "local_stage": 1}
                notes = {"auto_copy": 1} | {k: v for k, v in hints.items() if w.chance(0.15)}
                w.line(f"T.sblock_attr({notes})")
            with w.under(loops):
                yield Index(row, rows), Index(column, columns)

    def assign(self, target, value, conditions=(), otherwise=None):
        w, condition = self.w, " and ".join(conditions)
        if not condition:
            w.line(f"{target} = {value}")
        elif otherwise and w.chance(0.7):
            w.line(f"{target} = T.if_then_else({condition}, {value}, {otherwise})")
        elif not otherwise and w.chance(0.3):
            with w.under(f'with T.sblock("{w.name("guarded")}")'):
                w.line(f"T.where({condition})")
                w.line(f"{target} = {value}")
        else:
            with w.under(*(f"if {part}" for part in ([condition] if otherwise else conditions))):
                w.line(f"{target} = {value}")
            if otherwise:
                with w.under("else"):
                    w.line(f"{target} = {otherwise}")

    def masks(self, row, column, probability=0.15):
        return [mask(self.w, row, column)] if self.w.chance(probability) else []

    def load(self, tile=None, ahead=False):
        w = self.w
        tile = tile or self.tile([max(n, 2 * ahead) for n in self.shape()])
        outer = fused(*self.groups, *[self.unit] * w.chance(0.5), *self.loops)
        dtype = tile.dtype if w.chance(0.8) else w.pick(*DTYPES)
        with self.nest((tile.rows, tile.columns), ahead or w.chance(0.8)) as (row, column):
            source, conditions = in_memory(w, dtype, outer, row, column, repeats=not ahead)
            if w.chance(0.2):
                zero = f'T.Cast("{dtype}", 0)'
                source = f"T.if_then_else({source} > {zero}, {source}, {zero})"
            self.assign(
                tile.at(row, column, self.unit),
                converted(source, dtype, tile.dtype),
                self.masks(row, column, 0 if ahead else 0.15) + conditions,
                f'T.Cast("{tile.dtype}", {w.pick(0, 0, 7)})',
            )
        self.tiles.append(tile)
        return tile

    def read(self, row, column, dtype, tile=None, but=None):
        """An element of some tile, through a random map."""
        w, unit = self.w, self.unit
        known = [t for t in self.tiles + self.passed if t is not but]
        if not known:
            return f'T.Cast("{dtype}", ({row} + {column}) % 50)'
        tile = tile or w.pick(*known)
        if tile in self.passed:
            unit = w.pick(f"(({unit} + 1) % {unit.extent})", f"({unit.extent - 1} - {unit})", 0)
        if (row.extent, column.extent) != (tile.rows, tile.columns) and w.chance(0.7):
            row, column = column, row
        if w.chance(0.4):
            row, column = any_map(w, row), any_map(w, column)
        element = tile.at(within(row, tile.rows), within(column, tile.columns), unit)
        return converted(element, tile.dtype, dtype, tile.wide)

    def value(self, row, column, dtype, tile=None, but=None):
        w, value = self.w, self.read(row, column, dtype, tile, but)
        match w.pick(*["plain"] * 6, "sum", "max", "bias"):
            case "sum":
                total = f"({value} + {self.read(row, column, dtype, but=but)})"
                return converted(total, dtype, dtype, wide=True)
            case "max":
                return f"T.max({value}, {self.read(column, row, dtype, but=but)})"
            case "bias":
                bias, _ = w.tensor(w.values([column.extent], dtype), "bias")
                return f"T.min({value}, {bias}[{column}])"
        return value

    def newest(self):
        tile = (self.passed + self.tiles)[-1]
        return tile, (tile.rows, tile.columns)

    def compute(self, tile=None):
        w, (source, shape) = self.w, self.newest()
        tile = tile or self.tile(w.pick(shape, shape, shape[::-1], self.shape()))
        with self.nest((tile.rows, tile.columns), w.chance(0.5)) as (row, column):
            value = self.value(row, column, tile.dtype, source)
            otherwise = self.read(row, column, tile.dtype)
            self.assign(tile.at(row, column, self.unit), value, self.masks(row, column), otherwise)
        self.tiles.append(tile)
        return tile

    def update(self, tile=None):
        """Change all or a part of a tile that is already set."""
        w = self.w
        tile = tile or w.pick(*self.tiles)
        shape = [w.pick(n, n, -(-n // 2), -(-n // 4)) for n in (tile.rows, tile.columns)]
        copy = w.chance(0.5)
        with self.nest(shape, copy, whole=False) as (row, column):
            where = [one_to_one(w, index, tables=False) for index in (row, column)]
            if where[0].extent > tile.rows or where[1].extent > tile.columns:
                where = [row, column]
            if w.chance(0.15):
                where[0] = accesses.lookup(w, w.data.permutation(tile.rows), row)
            target = tile.at(*where, self.unit)
            source = None if self.tiles[-1] is tile else self.tiles[-1]
            value = self.value(row, column, tile.dtype, source, but=tile)
            value = w.pick(
                value, f"{target} + {value}" if tile.wide else f"T.max({target}, {value})"
            )
            self.assign(target, value, self.masks(row, column, 0.3))
        self.tiles.append(tile)

    def fill(self, tile, value):
        with self.nest((tile.rows, tile.columns), False) as (row, column):
            self.assign(tile.at(row, column, self.unit), f'T.Cast("{tile.dtype}", {value})')

    def reduce(self):
        w, (source, shape) = self.w, self.newest()
        kept = w.pick(0, 0, 1, None)
        result_shape = [n if dim == kept else 1 for dim, n in enumerate(shape)]
        tile = self.tile(result_shape, w.pick("float32", "float32", "int32", "float64"), wide=True)
        self.fill(tile, w.pick(0, 1))
        with self.nest(shape, False, whole=False) as where:
            target = tile.at(*(x if dim == kept else 0 for dim, x in enumerate(where)), self.unit)
            term = self.value(*where, tile.dtype, source)
            value = w.pick("{} + {}", "{1} + {0}", "{} - {}", "T.max({}, {})", "T.min({1}, {0})")
            self.assign(target, value.format(target, term), self.masks(*where))
        self.tiles.append(tile)

    def product(self):
        w = self.w
        matrix = not self.per_thread and w.chance(0.9 if self.unit.extent <= 4 else 0.4)
        sizes = (16, 16, 16, 16, 32, 48) if matrix else (1, 2, 3, 4) if self.per_thread else _SIZES
        m = n = k = math.inf
        while m * n * k * self.unit.extent > (
            max(16384, 4096 * self.unit.extent) if matrix else 2048
        ):
            m, n, k = (w.pick(*sizes) for _ in range(3))
        dtype = w.pick("float16", "bfloat16", *["float32", "int8"] * (not matrix))
        scopes = FRAGMENTS if matrix else ("local",) * 3
        a, b = (
            w.pick(self.load, self.load, self.compute)(self.tile(shape, dtype, scope))
            for shape, usual in zip(((m, k), (k, n)), scopes, strict=False)
            for scope in [w.pick(usual, usual, "shared")]
        )
        kind = "int32" if dtype == "int8" else "float32"
        tile, init = self.tile((m, n), kind, scopes[2], wide=True), w.chance(0.3)
        if not init:
            self.fill(tile, w.pick(0, 0, 2))
        order = w.rng.sample([("i", m), ("j", n), ("k", k)], 3)
        names, extents = (", ".join(map(str, column)) for column in zip(*order, strict=True))
        i, j, d = ("vi", "vj", "vk") if init else "ijk"
        unit = "vu" if init else self.unit
        target, factors = tile.at(i, j, unit), (a.at(i, d, unit), b.at(d, j, unit))
        value = target + " + " + " * ".join(converted(x, dtype, kind) for x in factors)
        with w.under(f"for {names} in T.grid({extents})", *['with T.sblock("product")'] * init):
            if init:
                w.line('vi, vj, vk = T.axis.remap("SSR", [i, j, k])')
                w.line(f"vu = T.axis.spatial({self.unit.extent}, {self.unit})")
                with w.under("with T.init()"):
                    w.line(f'{target} = T.Cast("{kind}", 0)')
            axes = w.rng.sample([Index(i, m), Index(j, n), Index(d, k)], 2)
            self.assign(target, value, [] if init else self.masks(*axes))
        self.tiles.append(tile)

    def store(self):
        w, (source, shape) = self.w, self.newest()
        dtype = source.dtype if w.chance(0.8) else w.pick(*DTYPES)
        outer = fused(*self.groups, self.unit, *(x for x in self.loops if w.chance(0.8)))
        copy = w.chance(0.8)
        with self.nest(shape, copy) as (row, column):
            target, conditions = in_memory(w, dtype, outer, row, column, tables=copy)
            value = self.value(row, column, dtype, source)
            value = f"T.max({target}, {value})" if w.chance(0.1) else value
            self.assign(target, value, self.masks(row, column) + conditions)

    def pass_on(self):
        self.passed.append(self.compute(self.tile(self.newest()[1], scope="shared", level=0)))
