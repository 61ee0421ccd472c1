"""Straight-line code as a graph of instructions, with only the dependences that matter.

Register tiles are followed value by value, so they order nothing. Index arithmetic and work on
elements narrower than a register stay inside the instruction that uses them.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from memhammer.arch import Arch
from memhammer.arch.timing import Timing
from memhammer.backend.amd_loops.addresses import Addresses
from memhammer.backend.amd_loops.calls import OFFSET_COPY, OFFSET_LOAD, OPAQUE, UNLIKELY
from memhammer.backend.amd_loops.steady import plain, written_by
from memhammer.backend.amd_loops.uniformity import Uniformity
from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const, var_like
from memhammer.ir.rewrite import substitute, walk
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Effect,
    For,
    If,
    Let,
    Stmt,
    Store,
    buffers_read,
    copied,
    statements,
)

_TRANSCENDENTAL = ("exp2", "log2", "sqrt", "rsqrt", "sin", "cos", intrinsics.RECIPROCAL)
_EXCHANGES = (intrinsics.SHUFFLE, intrinsics.SHUFFLE_XOR)
_PHASE_ENDS = (intrinsics.TURN_PASS, intrinsics.PRIORITY)
_MOST_DEPTH = 32  # of what stays inside one instruction


class Kind(Enum):
    FREE = auto()  # takes no instruction in the loop
    VECTOR = auto()
    EXCHANGE = auto()  # between lanes
    MATRIX = auto()
    READ = auto()  # of LDS
    WRITE = auto()
    LOAD = auto()  # from global memory, to registers or LDS
    LOOKUP = auto()  # a load of one value for all lanes
    ARRIVING = auto()  # registers that the previous iteration's load is filling
    FENCE = auto()  # keeps its order with all accesses to memory that changes


@dataclass(eq=False)
class Node:
    kind: Kind
    stmts: list[Stmt]
    cycles: int  # to issue it; for a product, those of the matrix pipe
    needs: list[Node]
    iteration: int
    size: int = 0  # bytes that each lane moves
    place: Expr | None = None  # of an LDS access, in bytes
    users: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class Surroundings:
    """What is known of the kernel round a loop."""

    arch: Arch
    timing: Timing
    uniformity: Uniformity
    formulas: Mapping[Expr, Expr]
    written: set[Buffer]
    lane: Expr


class Graph:
    """Nodes are in an order that keeps their dependences. `ending` saves the register tiles."""

    def __init__(self, loop: For, around: Surroundings) -> None:
        self.index, self.around, self.issue = loop.var, around, around.timing.issue
        self.nodes: list[Node] = []
        self.iterations = 0
        self.tiles = [stmt for stmt in loop.body if isinstance(stmt, Alloc)]
        self.addresses = Addresses(around.formulas, around.uniformity.varies, self.moves)
        self.products = {product.name: product for product in around.arch.matrix}
        self._changing = written_by(loop) | {tile.buffer for tile in self.tiles}
        self.before: list[Stmt] = []  # what all iterations share
        self._prefetched = prefetched_tiles(loop.body)
        self._moving = {loop.var}
        self._makers: dict[Expr, Node] = {}
        self._names: dict[Expr, Expr] = {}  # of the pure operations so far
        self._depths: dict[Expr, int] = defaultdict(int)
        self._counted: set[Expr] = set()
        self._registers: dict[Buffer, dict[int, Expr]] = defaultdict(dict)
        self._unsaved: dict[tuple[Buffer, Expr, str], Store] = {}
        self._touches: dict[Buffer, list[Node]] = defaultdict(list)  # of register tiles
        self._branches: dict[Buffer, list[Node]] = defaultdict(list)  # the last that took the tile
        self._accesses: list[Node] = []  # since the last fence, and that fence
        calls = (stmt.value.value for stmt in loop.body if isinstance(stmt, Effect))
        self._alternates = intrinsics.TURN_PASS in calls
        self._phase: list[Node] = []  # the end of the last one, if halves alternate

    @property
    def ending(self) -> list[Store]:
        return list(self._unsaved.values())

    def moves(self, expr: Expr) -> bool:
        return not self._moving.isdisjoint(expr.vars)

    def add_iteration(self, body: Body, values: dict[Expr, Expr]) -> None:
        """`values` gives the loop's index, and gains the body's names."""
        self.iterations += 1
        for stmt in body:
            match stmt:
                case Let(name, value):
                    values[name] = self._value(value, values)
                case Store(buffer, (index,), value) if _has_plain_place(buffer, index):
                    self._set_registers(buffer, index, self._value(value, values))
                case Store(buffer, (index,), value) if buffer.scope == "shared":
                    index, value = self._value(index, values), self._value(value, values)
                    self._access(Kind.WRITE, Store(buffer, (index,), value), buffer, index)
                case Effect(call) if self._alternates and call.value in _PHASE_ENDS:
                    self._end_phase(stmt)
                case Effect(call) if call.value == intrinsics.PRIORITY:
                    pass  # it marks off products, which no longer stand apart
                case Effect(call) if call.value == intrinsics.COPY_IN_ORDER:
                    self._copy(*(self._value(arg, values) for arg in call.args))
                case Effect(call) if call.value == intrinsics.COPY_COMMIT:
                    self._in_order_of_copies(stmt, 0)
                case Alloc():
                    pass
                case _:
                    self._whole(copied((stmt,), dict(values))[0])

    def add(self, kind: Kind, stmts: list[Stmt], cycles: int, after: Iterable[Node] = ()) -> Node:
        exprs = [expr for stmt in statements(stmts) for expr in stmt.exprs()]
        names = sorted({name for expr in exprs for name in expr.vars}, key=lambda name: name.serial)
        makers = map(self._makers.get, names)
        needs = list(dict.fromkeys([*filter(None, makers), *after, *self._phase]))
        node = Node(kind, stmts, cycles, needs, self.iterations - 1)
        for need in needs:
            need.users.append(node)
        self.nodes.append(node)
        return node

    def _end_phase(self, stmt: Stmt) -> None:
        """Nothing crosses it, as the other half then takes over the matrix pipe or gives it up."""
        start = self.nodes.index(self._phase[0]) if self._phase else 0
        end = self.add(Kind.FENCE, [stmt], 0, self.nodes[start:])
        self._accesses, self._phase = [end], [end]

    def _value(self, expr: Expr, values: dict[Expr, Expr]) -> Expr:
        if expr in values or not expr.args:
            return values.get(expr, expr)
        if expr.op in ("select", "and", "or") and any(arg.buffers for arg in expr.args[1:]):
            return self._lazy(expr, values)
        new = ops.rebuild(expr, [self._value(arg, values) for arg in expr.args])
        if new.op == "load":
            return self._load(new, ops.TRUE)
        if new.op == "call" and new.buffers:
            if all(load.name != new.value for load in self.around.arch.collective_loads):
                return self._whole_value(new)
            (address,) = new.args
            return self._read(new, address.value, address.args[0])
        result = self._operation(new)
        if not expr.buffers:
            values[expr] = result
        return result

    def _operation(self, new: Expr) -> Expr:
        if new.op == "pack" and dtypes.size(new.args[0].dtype) == 2 and len(new.args) > 2:
            if any(arg.op != "extract" for arg in new.args):  # smaller steps fill the gaps better
                pairs = [ops.pack(new.args[i : i + 2]) for i in range(0, len(new.args), 2)]
                words = [ops.reinterpret(self._operation(pair), "int32") for pair in pairs]
                return ops.reinterpret(ops.pack(words), new.dtype)
        self._depths[new] = 1 + max((self._depths[arg] for arg in new.args), default=0)
        if new not in self._names and new.op != "address":
            if _is_instruction(new) or self._depths[new] > _MOST_DEPTH:
                self._names[new] = self._let(*self._kind_and_cycles(new), new)
        return self._names.get(new, new)

    def _kind_and_cycles(self, new: Expr) -> tuple[Kind, int]:
        if new.op == "call" and (product := self.products.get(new.value)):
            work = math.prod(map(product.size, "mnk")) * dtypes.size(product.dtype) // 2
            return Kind.MATRIX, work // self.around.timing.multiply_adds
        if not self.moves(new):
            return Kind.FREE, 0
        if new.op == "call" and new.value in _TRANSCENDENTAL:
            return Kind.VECTOR, self.around.timing.transcendental
        exchanges = new.op == "call" and new.value in _EXCHANGES
        exchanges &= (
            new.value == intrinsics.SHUFFLE or "permlane_swap" not in self.around.arch.features
        )
        return Kind.EXCHANGE if exchanges else Kind.VECTOR, self._cycles_inside(new)

    def _cycles_inside(self, *exprs: Expr) -> int:
        """For the operations that no earlier instruction has paid for."""
        parts = [e for e in walk(*exprs) if e.args and e not in self._counted and self.moves(e)]
        self._counted.update(parts)
        return round(self.issue * sum(_instructions(part, self.around.arch) for part in parts))

    def _let(self, kind: Kind, cycles: int, value: Expr, after: Iterable[Node] = ()) -> Expr:
        name = var_like("value", value)
        self._note(name, value, moves=kind is not Kind.FREE)
        if self.moves(name):
            self._makers[name] = self.add(kind, [Let(name, value)], cycles, after)
        else:
            self.before.append(Let(name, value))
        return name

    def _note(self, name: Expr, value: Expr, moves: bool) -> None:
        if self.around.uniformity.varies(value):
            self.around.uniformity.varying.add(name)
        if moves or self.moves(value) or not value.buffers.isdisjoint(self._changing):
            self._moving.add(name)

    def _lazy(self, expr: Expr, values: dict[Expr, Expr]) -> Expr:
        """What reads memory only under a condition."""
        if expr.op == "select" and (load := expr.args[1]).op == "load":
            otherwise = substitute(expr.args[2], self.around.formulas)
            simple = self._is_constant(load.value) and not load.args[0].buffers
            if simple and otherwise is ops.zeros(expr.dtype):
                guard, index = (self._value(x, values) for x in (expr.args[0], load.args[0]))
                return self._load(ops.rebuild(load, [index]), guard)
        return self._whole_value(substitute(expr, {x: values[x] for x in expr.vars if x in values}))

    def _whole_value(self, value: Expr) -> Expr:
        name = var_like("value", value)
        self._makers[name] = self._whole(Let(name, value))
        self._note(name, value, moves=True)
        return name

    def _is_constant(self, buffer: Buffer) -> bool:
        return buffer.scope == "global" and buffer not in self.around.written

    def _load(self, load: Expr, guard: Expr) -> Expr:
        buffer, (index,) = load.value, load.args
        if _has_plain_place(buffer, index):
            return self._get_registers(load)
        if buffer.scope == "shared":
            return self._read(load, buffer, index)
        value = ops.select(guard, load, ops.zeros(load.dtype))
        if not self._is_constant(buffer):
            return self._whole_value(value)
        if not self.around.uniformity.varies(value):
            return self._let(Kind.LOOKUP, self.issue, value)
        by_buffer = "buffer_loads" in self.around.arch.features
        can_guard = guard is ops.TRUE or by_buffer
        in_words = dtypes.size(load.dtype) % 4 == 0 and not load.dtype.startswith("bool")
        if can_guard and in_words and (parts := self.addresses.split(buffer, index)):
            base, step, own = parts
            own = own if by_buffer else self._kept_narrow(own)
            value = ops.call(OFFSET_LOAD, load.dtype, base, step, own, guard)
        name = self._let(Kind.LOAD, self.issue, value)
        self._makers[name].size = dtypes.size(load.dtype)
        return name

    def _kept_narrow(self, offset: Expr) -> Expr:
        """LLVM would widen it ahead of the loop, and then add all 64 bits in each lane."""
        hidden = ops.call(OPAQUE, "int32", offset)
        if hidden not in self._names:
            self._names[hidden] = self._let(Kind.VECTOR, self.issue, hidden)
        return self._names[hidden]

    def _read(self, value: Expr, buffer: Buffer, index: Expr) -> Expr:
        name = var_like("value", value)
        self._makers[name] = self._access(Kind.READ, Let(name, value), buffer, index)
        self._note(name, value, moves=True)
        return name

    def _access(self, kind: Kind, stmt: Let | Store, buffer: Buffer, index: Expr) -> Node:
        size = dtypes.size(stmt.value.dtype)
        place = substitute(index, self.around.formulas) * dtypes.size(buffer.dtype) + buffer.offset
        cycles = self.issue + self._cycles_inside(index)
        node = self.add(kind, [stmt], cycles, self.conflicts(kind, place, size))
        node.size, node.place = size, place
        self._accesses.append(node)
        return node

    def conflicts(self, kind: Kind, place: Expr, size: int) -> list[Node]:
        """What an LDS access must follow. Between fences, only a lane's own accesses can meet."""

        def must_follow(other: Node) -> bool:
            if other.place is None:  # a copy's data arrives at a later fence
                return other.kind is Kind.FENCE or kind is Kind.WRITE
            if Kind.WRITE not in (kind, other.kind):
                return False
            gaps = [at - place_at for at, place_at in self._by_slot(other.place, place)]
            return not all(gap.lo >= size or gap.hi <= -other.size for gap in gaps)

        return list(filter(must_follow, self._accesses))

    def _by_slot(self, *places: Expr) -> list[list[Expr]]:
        """The places for each remainder of the loop's index that picks a ring's slot."""
        slots = period(places, self.index)
        rest = var_like("round", self.index) * slots
        turns = ({self.index: rest + turn} for turn in range(slots))
        return [[substitute(place, turn) for place in places] for turn in turns]

    def _copy(self, target: Expr, base: Expr, step: Expr, guard: Expr) -> None:
        # The instruction is only told the first lane's place.
        target = substitute(substitute(target, self.around.formulas), {self.around.lane: const(0)})
        call = ops.call(intrinsics.COPY_IN_ORDER, "void", target, base, step, guard)
        step = substitute(step, self.around.formulas)
        # The planner has proven that the step fits its 32 bits.
        step = step.args[0] if step.op == "cast" and step.args[0].dtype == "int64" else step
        index = ops.cast(base.args[0], "int64") + ops.cast(step, "int64")
        if not self._is_constant(base.value):
            self._whole(Effect(call))
            return
        if parts := self.addresses.split(base.value, index):
            call = ops.call(OFFSET_COPY, "void", target, *parts, guard)
        self._in_order_of_copies(Effect(call), 16)

    def _in_order_of_copies(self, stmt: Stmt, size: int) -> None:
        copies = [node for node in self._accesses if node.kind is Kind.LOAD]
        after = [node for node in self._accesses if node.kind in (Kind.FENCE, Kind.WRITE)]
        self._accesses.append(self.add(Kind.LOAD, [stmt], self.issue, after + copies[-1:]))
        self._accesses[-1].size = size

    def _get_registers(self, load: Expr) -> Expr:
        buffer, first, count = load.value, load.args[0].value, dtypes.split(load.dtype)[1]
        known, places = self._registers[buffer], range(first, first + count)
        if not all(place in known for place in places):
            kind = Kind.ARRIVING if buffer in self._prefetched else Kind.FREE
            name = self._let(kind, 0, load, self._branches[buffer])
            self._touches[buffer] += [self._makers[name]] if name in self._makers else []
            for position, place in enumerate(places):
                known.setdefault(place, ops.extract(name, position))
        return self._operation(ops.pack([known[place] for place in places]))

    def _set_registers(self, buffer: Buffer, index: Expr, value: Expr) -> None:
        known, count = self._registers[buffer], dtypes.split(value.dtype)[1]
        fetch = self._makers.get(value)
        for position in range(count):
            old = known.get(index.value + position)
            if old and fetch and fetch.kind in (Kind.LOAD, Kind.LOOKUP):
                self._reuse(fetch, old)
            known[index.value + position] = ops.extract(value, position)
        self._unsaved.pop((buffer, index, value.dtype), None)
        self._unsaved[buffer, index, value.dtype] = Store(buffer, (index,), value)

    def _reuse(self, fetch: Node, old: Expr) -> None:
        """A load waits for the last use of what it replaces, or both would need registers."""
        earlier = set(self.nodes[: self.nodes.index(fetch)])
        users = [u for name in old.vars if name in self._makers for u in self._makers[name].users]
        for user in users:
            if user.kind is Kind.FREE or not user.cycles:
                users += user.users
            elif user in earlier and user not in fetch.needs:
                fetch.needs.append(user)
                user.users.append(fetch)

    def _whole(self, stmt: Stmt) -> Node:
        """A statement that is not taken apart. It finds the register tiles in their buffers."""
        inner = list(statements([stmt]))
        buffers = buffers_read(*inner) | written_by(stmt)
        tiles = sorted((b for b in buffers if b.in_registers), key=lambda buffer: buffer.name)
        saves = [self._unsaved.pop(key) for key in list(self._unsaved) if key[0] in buffers]
        after = [node for tile in tiles for node in self._touches[tile]]
        changing = any(not (b.in_registers or self._is_constant(b)) for b in buffers)
        fences = changing or any(isinstance(s, Effect) for s in inner)
        if isinstance(stmt, If) and not fences and stmt.condition in self._any_lane():
            stmt = dataclasses.replace(stmt, condition=ops.call(UNLIKELY, "bool", stmt.condition))
        if fences:  # a lookup in flight turns each wait for LDS into a full one, as a barrier's is
            after += [*self._accesses, *(n for n in self.nodes if n.kind is Kind.LOOKUP)]
        node = self.add(Kind.FENCE if fences else Kind.VECTOR, [*saves, stmt], self.issue, after)
        for tile in tiles:
            self._touches[tile], self._branches[tile] = [node], [node]
            self._registers.pop(tile, None)
        if fences:
            self._accesses = [node]
        return node

    def _any_lane(self) -> list[Expr]:
        """The names for whether any lane needs something, such as a rescaling."""
        return [name for value, name in self._names.items() if value.value == intrinsics.ANY]


def period(exprs: Iterable[Expr], index: Expr) -> int:
    """After so many iterations, the slots of all rings repeat."""
    parts = walk(*(expr for expr in exprs if index in expr.vars))
    remainders = (e for e in parts if e.op == "floormod" and e.vars == {index})
    slots = math.lcm(*(e.args[1].value for e in remainders if e.args[1].is_const))
    return slots if 0 < slots <= 12 else 1


def _has_plain_place(buffer: Buffer, index: Expr) -> bool:
    return buffer.in_registers and index.is_const


def prefetched_tiles(stmts: Iterable[Stmt]) -> set[Buffer]:
    """The register tiles that are given whole vectors, straight from global memory."""
    body = list(stmts)
    lets = (stmt for stmt in body if isinstance(stmt, Let))
    loaded = {let.var for let in lets if any(b.scope == "global" for b in let.value.buffers)}
    stores = (stmt for stmt in body if isinstance(stmt, Store) and stmt.buffer.in_registers)
    vectors = (store for store in stores if dtypes.split(store.value.dtype)[1] > 1)
    return {store.buffer for store in vectors if plain(store.value) in loaded}


def _is_instruction(expr: Expr) -> bool:
    if expr.op == "pack":
        return dtypes.size(expr.args[0].dtype) < 4 and not _keeps_words(expr)
    if expr.op == "call":  # a rounding is a part of its pair's conversion
        return bool(expr.value != intrinsics.ROUND_TIES_UP)
    wide = expr.dtype in ("float32", "float64") and expr.op not in ("extract", "reinterpret")
    return wide and bool(expr.args) and expr.op != "cast"


def _keeps_words(pack: Expr) -> bool:
    """Whether each of its registers is one of another vector, or a constant."""
    count = 4 // dtypes.size(pack.args[0].dtype)
    words = (pack.args[i : i + count] for i in range(0, len(pack.args), count))
    return all(
        all(e.is_const for e in word)
        or all(
            e.op == "extract" and e.args == word[0].args and e.value % count == position
            for position, e in enumerate(word)
        )
        for word in words
    )


def _instructions(expr: Expr, arch: Arch) -> float:
    """Roughly, for the operation itself."""
    if expr.op == "pack":
        return dtypes.size(expr.dtype) / 4 * _is_instruction(expr)
    if expr.op in ("extract", "reinterpret", "address"):
        return 0
    if expr.op == "cast" and expr.dtype in dtypes.HALF_TYPES:
        if "bf16_convert" in arch.features:
            return 0
        return 1 if expr.dtype == "float16" else 0.5 if expr.args[0].op == "call" else 4
    return 0.5 if expr.op in ("min", "max") else 1  # one instruction takes three operands
