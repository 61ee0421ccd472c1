"""Buffers that check, at each access, what docs/language.md says a program promises."""

import contextlib
import math

from tests.generated.oracle.arithmetic import Undefined

_SEVERAL = object()
_MOST_WHILE_STEPS = 20_000


class Position:
    """Where the serial reading stands."""

    def __init__(self):
        self.group = self.unit = None
        self.owners = {}  # in this run of a threadIdx loop: scattered cell -> unit
        self.scattered = set()  # in this run of an auto_copy block
        self.while_steps = 0

    def count_step(self):
        self.while_steps += 1
        if self.while_steps > _MOST_WHILE_STEPS:
            raise Undefined("endless: a while loop")


def _same(a, b):
    return a == b or (a != a and b != b)


class Tile:
    def __init__(self, name, shape, position):
        self.name, self.shape, self.position = name, shape, position
        self.cells = [None] * math.prod(shape)
        self.op = ""

    @contextlib.contextmanager
    def updating(self, op):
        self.op = op
        yield
        self.op = ""

    def cell(self, *indices):
        flat = 0
        for index, size in zip(indices, self.shape, strict=True):
            if not 0 <= index < size:
                raise Undefined(f"out of bounds: {self.name}{list(indices)}")
            flat = flat * size + index
        return flat

    def read(self, cell):
        if (value := self.cells[cell]) is None:
            raise Undefined(f"unwritten: element {cell} of {self.name}")
        return value

    def write(self, cell, value):
        self.cells[cell] = value

    def scattered(self, cell):
        if (self, cell) in self.position.scattered:
            raise Undefined(f"repeated scatter: element {cell} of {self.name}")
        self.position.scattered.add((self, cell))
        return cell


class Argument(Tile):
    def __init__(self, name, array, position):
        super().__init__(name, array.shape, position)
        self.cells = (array if array.dtype.kind in "iub" else array.astype(float)).ravel().tolist()
        self.readers, self.writers, self.rewritten = {}, {}, set()
        self.updaters = {}  # cell -> {(operation, group)}

    def _is_update(self, cell):
        """Workgroups may share an element that they all only update by one operation."""
        group, earlier = self.position.group, self.updaters.get(cell, ())
        plain = (table.get(cell, group) for table in (self.readers, self.writers))
        if any(op != self.op and other != group for op, other in earlier) or (
            self.op and any(other != group for other in plain)
        ):
            raise Undefined(f"workgroups pass data: in {self.name}")
        if self.op:
            self.updaters.setdefault(cell, set()).add((self.op, group))
        return bool(self.op)

    def scattered(self, cell):
        """In memory, a scatter also keeps the waves of its loop apart."""
        unit = self.position.unit
        if self.position.owners.setdefault((self, cell), unit) != unit:
            raise Undefined(f"a scatter lets waves meet: in {self.name}")
        return super().scattered(cell)

    def read(self, cell):
        group = self.position.group
        if self._is_update(cell):
            return self.cells[cell]
        if self.writers.get(cell, group) != group:
            raise Undefined(f"workgroups pass data: in {self.name}")
        self.readers[cell] = group if self.readers.get(cell, group) == group else _SEVERAL
        return self.cells[cell]

    def write(self, cell, value):
        group = self.position.group
        if self._is_update(cell):
            return super().write(cell, value)
        if cell in self.writers and not _same(value, self.cells[cell]):
            self.rewritten.add(cell)
        alone = self.writers.get(cell, group) == group
        if self.readers.get(cell, group) != group or (not alone and cell in self.rewritten):
            raise Undefined(f"workgroups pass data: in {self.name}")
        self.cells[cell], self.writers[cell] = value, group if alone else _SEVERAL
