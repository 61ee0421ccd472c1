"""Statements with no plan: any loop, guard and index, on a few buffers of every scope."""

from tests.generated.kernel import constant, kernel, plus, times
from tests.generated.writer import Index


def mixture(w):
    with kernel(w) as k:
        _Mixture(k).write()


class _Mixture:
    def __init__(self, k):
        self.k, self.w, self.dtype = k, k.w, k.w.pick("int32", "int32", "float32", "uint8")
        self.length = min(k.length(), 16)
        self.buffers = [k.array(self.dtype) for _ in range(k.w.pick(1, 2))]
        self.unit = None  # outside the threadIdx loops

    def write(self):
        k, w = self.k, self.w
        tiles = self.tiles(["shared"], self.length * k.unit.extent)
        with k.maybe_loop(0.3):
            for _ in range(w.pick(1, 1, 2)):
                if w.chance(0.2):
                    self.statement(1)
                with k.units() as self.unit, k.block():
                    own = self.tiles(["shared", "local", "local"], self.length)
                    for _ in range(w.pick(1, 2)):
                        self.statement(w.pick(0, 0, 1, 2))
                    for tile in own:
                        k.show(tile, self.unit)
                        self.buffers.remove(tile)
                self.unit = None
        for tile in tiles:
            k.show(tile)

    def tiles(self, scopes, size):
        k, w = self.k, self.w
        tiles = [k.tile(self.dtype, w.pick(*scopes), size) for _ in range(w.pick(0, 1, 1))]
        for tile in tiles:
            k.fill(tile)
        self.buffers += tiles
        return tiles

    def element(self, i):
        k, w = self.k, self.w
        index = w.pick(
            *[i] * 5,
            constant(0),
            Index(f"({i.extent - 1} - {i})", i.extent),
            Index(f"({i} // 2)", i.extent // 2 + 1),
            plus(i, constant(1)),
            plus(i, k.outer(i)),
        )
        if self.unit and w.chance(0.75):
            index = plus(times(self.unit, self.length), index)
        return w.pick(*self.buffers)(index)

    def statement(self, depth):
        k, w = self.k, self.w
        unit = [self.unit] if self.unit else []
        if depth:
            with k.maybe_loop(0.7), k.when(0.4, *unit):
                for _ in range(w.pick(1, 2)):
                    self.statement(depth - 1)
            return
        with k.copy(0.3), k.loop(self.length, whole=False) as i, k.when(0.3, i, *unit):
            target, source, new = self.element(i), self.element(i), k.array(self.dtype)(*unit, i)
            values = (new, source, f"{target} + {new}", f"{new} - {source}")
            k.assign(target, w.pick(*values, f"T.max({target}, {source})"))
