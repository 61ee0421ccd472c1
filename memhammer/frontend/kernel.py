"""A program as the front end hands it on."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from memhammer.errors import CompileWarning
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.lowered import symbols_of
from memhammer.ir.rewrite import loads
from memhammer.ir.stmt import Alloc, Body, Control, Function, Let, Store, statements

_LANE_POINTS = 16  # of a chunk: a few vectors in flight, and far from spilling
_LANES, _THREADS, _MOST_THREADS = 64, 256, 1024
_FEW_WORKGROUPS = 256  # fewer leave a large chip idle, unless each has more threads


@dataclass(frozen=True, eq=False, repr=False)
class Held(Buffer):
    """A register tile that the compiler made for a loop's points. It is laid out as memory is."""


@dataclass(frozen=True, eq=False, repr=False)
class Accumulator(Buffer):
    """A register tile that is set once, then only reduced into, and then read once."""


class Team(enum.Enum):
    """Who runs a statement. A unit is a wave, or a thread where the program binds threadIdx.x."""

    EACH = "each unit, for itself"
    FIRST = "the first unit, as all would do the same"
    WORKGROUP = "all threads together, once"


@dataclass(frozen=True, eq=False)
class Nest(Store):
    """A store for every value of `axes` where `guard` holds, in any order.

    With `reduce` set, `value` is combined into the element by that operation. Once normalized, a
    nest that writes a register tile has that tile's coordinates as its first axes.
    """

    axes: tuple[Expr, ...] = ()
    guard: Expr = ops.TRUE
    reduce: str = ""
    team: Team = Team.EACH

    def exprs(self) -> tuple[Expr, ...]:
        old = (self.target,) if self.reduce else ()
        return (self.guard, *self.indices, self.value, *old)

    @functools.cached_property
    def target(self) -> Expr:
        """The element written, as a load."""
        return ops.load(self.buffer, self.indices)

    @functools.cached_property
    def sources(self) -> list[Expr]:
        return loads(self.guard, *self.indices, self.value)

    @property
    def reduced_axes(self) -> tuple[Expr, ...]:
        return tuple(axis for axis in self.axes if axis not in self.target.vars)

    @property
    def points(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def footprint(self) -> int:
        """The most points that one access tells apart. For a product, far fewer than all."""
        accesses = (self.target, *self.sources)
        return max(math.prod(x.extent for x in self.axes if x in a.vars) for a in accesses)

    def tiles(self) -> list[Expr]:
        """Its accesses to register tiles that move with an axis, the target first."""
        return list(self._tiles)

    @functools.cached_property
    def _tiles(self) -> list[Expr]:
        accesses = [self.target, *self.sources]
        return [a for a in accesses if a.value.in_registers and not a.vars.isdisjoint(self.axes)]


@dataclass(frozen=True, eq=False)
class Phase(Control):
    """One loop over the units. In it, no unit touches another's part of an `owned` buffer."""

    owned: frozenset[Buffer] = frozenset()
    order: tuple[Expr, ...] = ()  # all the units' variables, as their loops were nested
    one_unit: bool = False  # only one unit runs it
    versioned: bool = False  # a test of the launch's scalars has chosen it over a serial twin


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Function  # for its name, parameters and assumptions
    grid: Mapping[str, tuple[Expr, Expr]]  # "blockIdx.x": (variable, extent)
    units: Mapping[str, Expr]  # "threadIdx.y": variable
    body: Body
    notes: tuple[str, ...] = ()  # costs that the author may want to know of
    warnings: tuple[CompileWarning, ...] = ()
    threads: int = 0  # of a wide kernel

    @property
    def per_thread(self) -> bool:
        """Whether the program binds the lanes itself."""
        return "threadIdx.x" in self.units

    @functools.cached_property
    def launch_scalars(self) -> frozenset[Expr]:
        """The scalar parameters, and the arguments' sizes and strides."""
        scalars = (p for p in self.function.params if isinstance(p, Expr))
        return frozenset([*scalars, *symbols_of(self.function)])

    @functools.cached_property
    def scalars(self) -> frozenset[Expr]:
        """Every variable that counts no loop."""
        return self.launch_scalars.union(s.var for s in statements(self.body) if isinstance(s, Let))

    @functools.cached_property
    def is_wide(self) -> bool:
        """Whether all its threads work as the lanes of one wave, however many that takes."""
        tiles = (stmt.buffer for stmt in statements(self.body) if isinstance(stmt, Alloc))
        return not self.units and not any(tile.scope.startswith("wmma") for tile in tiles)

    @property
    def chunk_points(self) -> int:
        """Of a long loop, how many points one unit takes at a time."""
        if not self.is_wide:
            return _LANE_POINTS * (1 if self.per_thread else _LANES)
        few = math.prod(extent.hi for _, extent in self.grid.values()) < _FEW_WORKGROUPS
        return _LANE_POINTS * (_MOST_THREADS if few else _THREADS)

    @property
    def row_points(self) -> int:
        """A loop with at most so many points is not cut, so its data can stay in registers."""
        return _LANE_POINTS * _MOST_THREADS if self.is_wide else 2 * self.chunk_points

    def runs_in_one_thread(self, nest: Nest) -> bool:
        """Whether the nest is plainly each thread's own work, and so unrolls whole."""
        own = any(not expr.vars.isdisjoint(self.units.values()) for expr in nest.exprs())
        return self.per_thread and own

    @property
    def unit_number(self) -> Expr:
        """Within the workgroup, as the hardware counts: the first axis runs fastest."""
        number = const(0)
        for unit in reversed(list(self.units.values())):
            number = number * unit.extent + (unit if unit.hi else 0)
        return number

    @property
    def unit_count(self) -> int:
        return math.prod(unit.extent for unit in self.units.values())
