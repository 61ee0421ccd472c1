"""What the kinds of program are written with: a grid, its waves, buffers, indices and guards."""

import contextlib
from dataclasses import dataclass

from tests.generated import loops
from tests.generated.accesses import within
from tests.generated.writer import Index, fused

WAVES = ({"y": 2}, {"y": 3}, {"y": 4}, {"y": 4}, {"z": 2, "y": 2})
THREADS = ({"x": 5}, {"x": 32}, {"x": 64}, {"x": 70}, {"x": 10, "y": 4}, {"y": 2, "x": 32})
ONE_WAVE = ({"y": 1}, {})  # the second has no threadIdx loop at all
ANY = WAVES + THREADS[:4] + ONE_WAVE * 3


def plus(*indices):
    extent = sum(index.extent - 1 for index in indices) + 1
    return Index(f"({' + '.join(map(str, indices))})", extent)


def times(index, factor):
    return Index(f"({index} * {factor})", (index.extent - 1) * factor + 1)


def constant(value):
    return Index(str(value), value + 1)


class Array:
    """An argument that is as large as its accesses need. Each workgroup has its own part."""

    def __init__(self, name, dtype, groups, largest):
        self.name, self.dtype, self.groups, self.largest = name, dtype, groups, largest
        self.shape = None

    def __call__(self, *indices):
        indices = (*self.groups, *indices)
        extents = [index.extent for index in indices]
        self.shape = list(map(max, extents, self.shape or extents))
        return f"{self.name}[{', '.join(map(str, indices))}]"


@dataclass(frozen=True)
class Tile:
    """Indices that could leave it wrap round."""

    name: str
    dtype: str
    shape: tuple

    def __call__(self, *indices):
        inside = (within(index, size) for index, size in zip(indices, self.shape, strict=True))
        return f"{self.name}[{', '.join(map(str, inside))}]"


class Kernel:
    def __init__(self, w, axes):
        self.w, self.axes, self.per_thread = w, axes, "x" in axes
        self.unit = fused(*(Index(f"t{axis}", n) for axis, n in axes.items()))
        self.groups, self.arrays = [], []
        self.open = []  # the indices of the loops round the next line, the grid's included
        # Most programs have only plain loops, so that a fault in the others hides no other fault.
        self.odd_loops = w.chance(0.25)

    def length(self):
        """Of one wave's or thread's work."""
        return self.w.pick(1, 2, 3, 4, 8) if self.per_thread else self.w.pick(4, 7, 16, 16, 33, 64)

    def array(self, dtype, largest=9):
        self.arrays.append(Array(self.w.name("data"), dtype, self.groups, largest))
        return self.arrays[-1]

    def tile(self, dtype, scope, *shape):
        """Allocated by the innermost block."""
        name = self.w.name("tile")
        self.w.line(f'{name} = T.sblock_alloc_buffer({shape}, "{dtype}", scope="{scope}")')
        return Tile(name, dtype, shape)

    def block(self):
        return self.w.under("with T.sblock()")

    @contextlib.contextmanager
    def copy(self, probability=0.5):
        is_copy = self.w.chance(probability)
        with self.w.under(*[f'with T.sblock("{self.w.name("copy")}")'] * is_copy):
            if is_copy:
                self.w.line('T.sblock_attr({"auto_copy": 1})')
            yield

    @contextlib.contextmanager
    def units(self):
        """The threadIdx loops. Yields the wave's or thread's place in their order."""
        bound = (
            f'for t{axis} in T.thread_binding({n}, thread="threadIdx.{axis}")'
            for axis, n in self.axes.items()
        )
        with self.w.under(*bound):
            yield self.unit

    @contextlib.contextmanager
    def loop(self, extent, whole=True, style=None):
        """Yields an index below `extent`, which takes every such value if the loop is `whole`."""
        styles = (*loops.WHOLE, *loops.PARTIAL * (not whole))
        if not style:
            style = self.w.pick(*styles) if self.odd_loops and self.w.chance(0.5) else loops.plain
        with style(self, extent) as text:
            self.open.append(Index(text, extent))
            yield self.open[-1]
            self.open.pop()

    @contextlib.contextmanager
    def maybe_loop(self, probability=0.5):
        """Yields 0 where it writes no loop."""
        if self.w.chance(probability):
            with self.loop(self.w.pick(2, 3, 4), whole=False) as index:
                yield index
        else:
            yield constant(0)

    def when(self, probability, *indices):
        conditions = [f"if {self.guard(*indices)}"] if self.w.chance(probability) else []
        return self.w.under(*conditions)

    def outer(self, *besides):
        """A small number that a workgroup's index, an open loop or a scalar decides."""
        w = self.w
        known = [index for index in self.open if index not in besides and index.extent > 1]
        if known and w.chance(0.75):
            index = w.pick(*known)
            return w.pick(index, index, index, Index(f"T.min({index}, 1)", 2))
        value = w.pick(0, 1, 1, 2, 5)
        if w.chance(0.3):  # small values of the scalar all give 0
            return Index(f"({w.parameter(value * 5000 + 17)} // 5000)", value + 1)
        return Index(w.parameter(value), value + 1)

    def guard(self, *indices):
        """A condition on some of these indices, and on what `outer` gives."""
        w, outer = self.w, self.outer(*indices)
        index = w.pick(*[x for x in indices if x.extent > 1] or [self.outer()])
        cut = w.rng.randrange(index.extent)
        match w.pick("order", "order", "scaled", "bound", "one", "residue", "data", "both"):
            case "order":
                return f"{index} {w.pick('<', '<=', '<=', '>=', '==', '!=')} {outer}"
            case "scaled":
                return f"{index} {w.pick('<', '>=')} {outer} * {max(cut // 2, 1)}"
            case "bound":
                return f"{index} {w.pick('<', '>=')} {w.scalar(cut)}"
            case "one":
                return f"{w.pick(index, outer)} {w.pick('==', '!=')} {w.pick(0, 0, 1, cut)}"
            case "residue":
                return f"({index} + {outer}) % {w.pick(2, 3)} != 0"
            case "data":
                return f"{self.array('int32')(*indices or [index])} > 0"
        return f"({self.guard(*indices)} {w.pick('and', 'or')} {self.guard(*indices)})"

    def assign(self, target, value):
        self.w.line(f"{target} = {value}")

    def fill(self, tile, *part):
        """Set the last dimension of a tile from a new argument."""
        with self.copy(), self.loop(tile.shape[-1]) as i:
            self.assign(tile(*part, i), self.array(tile.dtype)(*part, i))

    def show(self, tile, *where):
        """Copy a tile of one dimension to a new argument."""
        with self.copy(), self.loop(tile.shape[0]) as i:
            self.assign(self.array(tile.dtype)(*where, i), tile(i))


@contextlib.contextmanager
def kernel(w, choices=ANY):
    """The grid and a block inside it, for waves or threads that are one of these choices."""
    k = Kernel(w, w.pick(*choices))
    with contextlib.ExitStack() as stack:
        for axis in w.pick("x", "x", "x", "yx"):
            index = Index(f"b{axis}", w.pick(1, 2, 3) if k.groups else w.pick(1, 1, 2, 3))
            extent = w.parameter(index.extent) if w.chance(0.1) else index.extent
            bound = f'T.thread_binding({extent}, thread="blockIdx.{axis}")'
            stack.enter_context(w.under(f"for {index} in {bound}"))
            k.groups.append(index)
        k.open += k.groups
        with k.block():
            yield k
    for array in (array for array in k.arrays if array.shape):
        w.declare(array.name, w.values(array.shape, array.dtype, array.largest), array.shape)
