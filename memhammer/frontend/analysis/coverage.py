"""Is an element written before it is read, and by which iteration?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from memhammer.frontend.analysis.accesses import Access, Region
from memhammer.frontend.analysis.integer_sets import IntegerSet
from memhammer.frontend.analysis.overlap import meeting
from memhammer.frontend.kernel import Nest
from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const, terms, var
from memhammer.ir.rewrite import substitute


def flows(
    region: Region, buffer: Buffer, counters: Sequence[Expr], trust_scatters: bool = False
) -> bool:
    """Whether an iteration of the loops over `counters` may read an element that it has not yet
    written itself, and that another iteration writes. If not, each could have its own buffer."""
    accesses = region.accesses[buffer]
    for read in (access for access in accesses if not access.writes):
        depth = max(_depth(read, counters), read.lifetime)
        if next(_exposed(region, read, accesses, counters, depth, trust_scatters), None):
            return True
    return False


def unset_read(region: Region, buffer: Buffer, counters: Sequence[Expr]) -> Access | None:
    """A read that surely comes before any write of its element in the tile's life, although
    another iteration writes that element."""
    accesses = region.accesses[buffer]
    for read in (access for access in accesses if not access.writes):
        if any(x.exact for x in _exposed(region, read, accesses, counters, read.lifetime, False)):
            return read
    return None


def sets_before_reading(region: Region, buffer: Buffer) -> bool:
    """Whether each iteration of the region's only loop reads just what it has itself written."""
    accesses = region.accesses[buffer]
    reads = (access for access in accesses if not access.writes)
    return all(_unwritten(region, read, accesses, 1).is_empty for read in reads)


def fills(nest: Nest) -> bool:
    """Whether the nest writes every element of its tile."""
    element = tuple(var("element", "int32", 0, size - 1) for size in nest.buffer.extents)
    read = Nest(Buffer("copy", nest.buffer.dtype, (), "local"), (), ops.load(nest.buffer, element))
    region = Region((nest, read), [nest.buffer])
    *earlier, last = region.accesses[nest.buffer]
    return _unwritten(region, last, earlier, 0).is_empty


def _depth(access: Access, counters: Sequence[Expr]) -> int:
    """How many scopes lead into the innermost of these loops; more than it has if it is in none."""
    inside = [
        i + 1 for i, s in enumerate(access.scopes) if not set(s.counters).isdisjoint(counters)
    ]
    return max(inside, default=len(access.scopes) + 1)


def _exposed(
    region: Region,
    read: Access,
    accesses: Sequence[Access],
    counters: Sequence[Expr],
    depth: int,
    trust_scatters: bool,
) -> Iterator[IntegerSet]:
    """Where the read meets another iteration's write, and follows none inside `depth` scopes."""
    unwritten = None
    for write in (access for access in accesses if access.writes):
        if _depth(write, counters) > len(write.scopes):
            continue
        trusted = trust_scatters and read.scatters and write.scatters
        if conditions := meeting(region, read, write, counters, trusted):
            unwritten = unwritten or _unwritten(region, read, accesses, depth)
            if unwritten.is_empty:
                return
            if not (points := unwritten.where(conditions)).is_empty:
                yield points


def _unwritten(region: Region, read: Access, accesses: Sequence[Access], depth: int) -> IntegerSet:
    """Where the read follows no write of its element inside its first `depth` scopes."""
    covers = [c for w in accesses if w.writes for c in _covers(region, w, read, depth)]
    known = set(ops.conjuncts(ops.all_of(read.conditions)))
    if any(known.issuperset(ops.conjuncts(cover)) for cover in covers):
        return IntegerSet().where([ops.FALSE])
    points, free = IntegerSet().where(read.conditions), frozenset(region.twins.values())
    for cover in covers:
        if not points.is_empty:
            points = points.unless([cover], free)
    return points


def _covers(region: Region, write: Access, read: Access, depth: int) -> Iterator[Expr]:
    """Conditions, on twin variables, under which the write sets the element before the read."""
    pairs = zip(write.scopes, read.scopes, strict=False)
    common = next((i for i, (a, b) in enumerate(pairs) if a is not b), None)
    common = min(len(write.scopes), len(read.scopes)) if common is None else common
    if common < depth:
        return
    if write.position < read.position:
        yield from _cover(region, write, read, common, (), None)
    for level in reversed(range(depth, common)):
        counters = write.scopes[level].counters
        for position, counter in enumerate(counters):
            yield from _cover(region, write, read, level, counters[:position], counter)


def _cover(
    region: Region,
    write: Access,
    read: Access,
    level: int,
    same: Sequence[Expr],
    earlier: Expr | None,
) -> Iterator[Expr]:
    """The two share their first `level` scopes and the counters `same`. If one is given, the write
    has a lower value of the counter `earlier`."""
    own = write.scopes[level:]
    if not all(scope.complete for scope in own):
        return
    free = [c for scope in own for c in scope.counters if c not in same] + list(write.axes)
    twins = {counter: region.twins[counter] for counter in free}
    reached = [scope.condition for scope in own]
    conditions = [substitute(c, twins) for c in (*reached, write.guard)]
    conditions += [ops.lt(twins[earlier], earlier)] if earlier else []
    gaps = [
        ops.cast(substitute(a, twins), "int64") - ops.cast(b, "int64")
        for a, b in zip(write.indices, read.indices, strict=True)
    ]
    # Solving for a counter makes the write's unknowns, such as table entries, those of the read.
    unsolved = list(twins.values())
    for position in range(len(gaps)):
        if solution := _solved(gaps[position], unsolved):
            counter, value = solution
            unsolved.remove(counter)
            limits = (const(counter.lo, "int64"), const(counter.hi, "int64"))
            values = {counter: ops.as_index(value, counter.dtype)}
            gaps = [substitute(gap, values) for gap in gaps]
            conditions = [substitute(condition, values) for condition in conditions]
            conditions += [ops.le(limits[0], value), ops.le(value, limits[1])]
    yield ops.all_of([*(ops.eq(gap, 0) for gap in gaps), *conditions])


def _solved(gap: Expr, counters: Sequence[Expr]) -> tuple[Expr, Expr] | None:
    """The only counter in the index, and the value of it that makes the index zero."""
    inside = [counter for counter in counters if counter in gap.vars]
    if len(inside) != 1:
        return None
    wide = ops.cast(inside[0], "int64")
    step = terms(gap)[0].get(wide, 0)
    value = (wide * step - gap) * step
    return (inside[0], value) if abs(step) == 1 and inside[0] not in value.vars else None
