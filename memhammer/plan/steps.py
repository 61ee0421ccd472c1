"""What the planner decides, as data that can be printed and tested without building anything."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from memhammer.arch import Arch, CollectiveLoad, MatrixInstruction
from memhammer.errors import CompileWarning
from memhammer.frontend import Kernel, Nest
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.stmt import Body, Control, Stmt
from memhammer.layout import LaneLayout, Layout, Swizzle
from memhammer.plan.threads import Batch, ThreadMap, Threads

AxisBit = tuple[Expr, int]


@dataclass(frozen=True, eq=False)
class Collective:
    """A read made with a collective load."""

    instruction: CollectiveLoad
    slots: tuple[AxisBit, ...]  # the coordinate bit that each bit of the slot number sets
    source: Batch  # the run that each lane names


@dataclass(frozen=True, eq=False)
class Access:
    """A read or write of memory: `width` elements along `axis` at a time, where `guard` holds."""

    element: Expr
    writes: bool
    guard: Expr
    map: ThreadMap
    axis: Expr | None = None
    width: int = 1
    backwards: bool = False  # addresses fall as the axis rises
    limit: str = ""  # what kept it from being wider
    collective: Collective | None = None

    @property
    def buffer(self) -> Buffer:
        return self.element.value  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """Bytes for each lane."""
        return self.width * dtypes.size(self.buffer.dtype)

    @property
    def steps(self) -> dict[Expr, int]:
        return {self.axis: self.width} if self.axis else {}


@dataclass(frozen=True, eq=False)
class Variant:
    """A nest as it reads where `condition` holds."""

    condition: Expr
    nest: Nest
    reads: Mapping[Expr, Access]
    write: Access | None

    @property
    def accesses(self) -> list[Access]:
        return [*self.reads.values(), *([self.write] if self.write else [])]

    def fills_itself(self, choice: Expr) -> bool:
        """Whether a select adds nothing to its load, which gives zeros where its guard fails."""
        condition, value, otherwise = choice.args
        access = self.reads.get(value.args[0] if value.op == "cast" else value)
        implied = access and set(ops.conjuncts(condition)) <= set(ops.conjuncts(access.guard))
        return bool(implied) and otherwise is const(0, choice.dtype)


@dataclass(frozen=True, eq=False)
class Work(Stmt):
    """A nest dealt out to threads. The first variant that applies runs; the last always does."""

    map: ThreadMap
    variants: tuple[Variant, ...]
    held: frozenset[Expr] = frozenset()  # reads that an earlier step left in registers
    skipped_if_one: Expr | None = None  # the factor of a rescaling that is seldom needed
    atomic: str = ""  # the operation by which memory takes the nest's value in

    @property
    def nest(self) -> Nest:
        return self.variants[-1].nest


@dataclass(frozen=True, eq=False)
class Tiling:
    """How a product's axes meet an instruction's roles "m", "n" and "k"."""

    instruction: MatrixInstruction
    swapped: bool  # the second factor is the instruction's `a`
    axes: Mapping[str, Expr]
    bits: Mapping[str, tuple[int, ...]]  # the axis's bit for each of the role's bits


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(Work):
    tiling: Tiling
    is_wgmma: bool = False  # four waves together, with `b` left in shared memory
    a_in_shared: bool = False


@dataclass(frozen=True, eq=False)
class Box:
    """What TMA copies at once: `rows` as `down` counts them, by `columns` as `along` does."""

    place: tuple[Expr, ...]  # an element of the tile, by those two variables
    source: Expr  # the offset that it comes from
    down: Expr
    along: Expr
    rows: int
    columns: int
    stride: Expr  # bytes from one row to the next
    present: Expr | None = None  # if given, the tile's rows from this one on are zeros
    condition: Expr = ops.TRUE  # what must then hold besides


@dataclass(frozen=True, eq=False)
class Ahead(Stmt):
    """A part of some copies, done early for the iteration where `index` will be `position`."""

    # "lookup": table entries; "fetch": data, to registers; "issue": data, to shared memory.
    # A lookup in two halves is a "peek", which keeps the entries aside, and then a "take".
    kind: str
    works: tuple[Work, ...]
    index: Expr
    position: Expr
    lookups: frozenset[Expr] = frozenset()  # table reads that a "lookup" step holds
    ordered: bool = False  # the pipeline's own barrier protects it
    full: Mbarrier | None = None  # the arrival that follows a producer's "issue"
    boxes: Mapping[Work, Box] = field(default_factory=dict)  # for tiles that are wholly inside


@dataclass(frozen=True, eq=False)
class Sync(Stmt):
    """A barrier, commit or wait, by its intrinsic's name."""

    name: str
    pending: int | None = None  # groups that a wait leaves unfinished; a priority's level
    buffers: tuple[Buffer, ...] = ()  # what a wait completes


@dataclass(frozen=True, eq=False)
class Mbarrier(Stmt):
    """An operation on a ring's mbarriers, by its intrinsic's name. The first half mean "full"."""

    name: str
    mbarriers: Buffer
    slot: Expr | None = None
    parity: Expr | None = None  # of the phase that a wait is for
    tiles: tuple[Buffer, ...] = ()  # what the mbarriers protect from now on
    arrivals: tuple[int, ...] = ()  # that complete a phase of a "full" and of a "free" one
    guarded: tuple[Buffer, ...] = ()  # what this wait or arrival hands over
    only_if: Expr = ops.TRUE  # for a release

    def exprs(self) -> tuple[Expr, ...]:
        return tuple(expr for expr in (self.slot, self.parity, self.only_if) if expr)


@dataclass(frozen=True, eq=False)
class Role(Control):
    """What only the producers do, or only the consumers."""

    produces: bool


@dataclass(frozen=True, eq=False)
class RunningCount(Stmt):
    """`var` is the sum of `step` over the earlier runs of this statement, modulo its extent."""

    var: Expr
    step: Expr

    def exprs(self) -> tuple[Expr, ...]:
        return (self.step,)


@dataclass(frozen=True, eq=False)
class Message:
    """What a resident workgroup's waves are told in each round: whether there is a task, and the
    scalars that describe it."""

    round: Expr
    found: Expr
    scalars: tuple[Expr, ...]  # names, and elements of register tiles that have only one
    tile: Buffer
    mbarriers: Buffer


@dataclass(frozen=True, eq=False)
class Draw(Stmt):
    """`var` is the number of a task that no other workgroup has had, or else `tasks`."""

    var: Expr
    earlier: Expr  # draws by this workgroup
    tasks: Expr


@dataclass(frozen=True, eq=False)
class Post(Stmt):
    message: Message
    found: bool


@dataclass(frozen=True, eq=False)
class Receive(Stmt):
    """Sets the message's scalars. A wave of its own runs `search`, which posts them."""

    message: Message
    search: Body


@dataclass(frozen=True, eq=False)
class Reread(Stmt):
    """Consumers read the message's names again and free it, so no loop has to hold them."""

    message: Message


@dataclass(frozen=True, eq=False)
class Position(Stmt):
    """The steps after this one belong to the iteration in which `index` is `position`."""

    index: Expr
    position: Expr


@dataclass(frozen=True)
class Roles:
    """Waves that a kernel has beside the program's own, and each thread's registers."""

    producers: Threads
    member: Expr  # a wave's place in their warpgroup, of which some may not copy
    passes: Expr  # counts the parts in which the producers' lanes make a copy
    resident: int  # workgroups on a multiprocessor
    launch_registers: int
    producer_registers: int
    consumer_registers: int


@dataclass(frozen=True)
class RegisterTile:
    layout: LaneLayout
    partial: int = 0  # lane bits over which it holds parts that are not yet combined
    op: str = "add"  # that combines them


@dataclass(frozen=True)
class SharedTile:
    layout: Layout
    swizzle: Swizzle
    count: int  # elements in one slot, padding included
    align: int
    slots: int = 1  # a pipeline fills some while it reads another
    index: Expr | None = None  # the loop variable that picks the slot
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Plan:
    kernel: Kernel
    arch: Arch
    threads: Threads
    body: Body
    registers: Mapping[Buffer, RegisterTile]
    shared: Mapping[Buffer, SharedTile]
    lds_bytes: int
    notes: tuple[str, ...]  # conversions and other costs that the author may want to know of
    warnings: tuple[CompileWarning, ...]
    roles: Roles | None = None
    exchange: Buffer | None = None  # the shared tile through which a wide wave's lanes pass words

    def threads_of(self, dealt: ThreadMap) -> Threads:
        """The producers, if the map deals its points to them, or else the program's own threads."""
        used = {
            name
            for batch in dealt.batches
            for e in (batch.guard, *batch.start.values())
            for name in e.vars
        }
        if self.roles and not used.isdisjoint(self.roles.producers.units):
            return self.roles.producers
        return self.threads
