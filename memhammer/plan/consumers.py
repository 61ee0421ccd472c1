"""Keep the tensor cores busy in the consumers' loops, and share the registers between the roles."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from memhammer.arch import Arch
from memhammer.arch.occupancy import capacity
from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.stmt import Alloc, Body, For, If, Stmt, rewrite, statements
from memhammer.plan import skew, wgmma
from memhammer.plan.roles import CannotProduce, Producers
from memhammer.plan.steps import Mbarrier, Product, Roles, Sync
from memhammer.plan.threads import Threads

_REGISTER_FILE, _STEP = 1 << 16, 8
_MOST_REGISTERS = 240
FOR_PRODUCERS = (56, 40, 32, 24)  # the most comfortable first
_BESIDE_TILES = 28  # a consumer's addresses and row statistics
_BETWEEN_PRODUCTS = 24  # more for masks and the like, before another workgroup may have them
_FOR_RESULTS = 32  # more for storing a result, before gathering producers may have them
_WIDEST_WGMMA = wgmma.MOST_COLUMNS // 2 + _BESIDE_TILES


def _registers(tiles: Iterable[Buffer], threads: Threads) -> int:
    """That a consumer needs while all of these tiles are live."""
    size = sum(tile.count * dtypes.size(tile.dtype) for tile in set(tiles))
    return size // (4 * threads.lane.extent) + _BESIDE_TILES


def _for_overlap(products: list[Product], threads: Threads) -> int:
    return _registers((e.value for product in products for e in product.nest.tiles()), threads)


def share_registers(products: list[Product], waves: Producers, arch: Arch, lds_bytes: int) -> Roles:
    """As many resident workgroups as LDS and the consumers' tiles allow."""
    consumers, producers = waves.consumers, waves.threads
    unit, count = capacity(arch), consumers.count + wgmma.WAVES * arch.wave
    resident = min(unit.lds_bytes // (lds_bytes + unit.lds_reserved), _REGISTER_FILE // count // 64)
    options = []
    for workgroups in range(max(resident, 1), 0, -1):
        start = min(_REGISTER_FILE // (workgroups * count) // _STEP * _STEP, _MOST_REGISTERS)
        for few in FOR_PRODUCERS:
            left = (start * count - few * (count - consumers.count)) // consumers.count
            shares = start, few, min(left // _STEP * _STEP, _MOST_REGISTERS)
            options.append(Roles(producers, waves.member, waves.passes, workgroups, *shares))
    # ptxas wants one instruction's operands to fit the registers of the launch.
    widest = max(_registers([product.nest.buffer], consumers) for product in products)
    options = [o for o in options if o.launch_registers >= min(widest, _WIDEST_WGMMA) + 4]
    if not options:
        raise CannotProduce
    most = max(options, key=lambda roles: roles.consumer_registers)
    sums = _registers((product.nest.buffer for product in products), consumers)
    if most.consumer_registers < min(sums, _REGISTER_FILE // consumers.count, _MOST_REGISTERS):
        raise CannotProduce
    wanted, spare = _for_overlap(products, consumers), _BETWEEN_PRODUCTS * (len(products) > 1)
    fitting = (o for o in options if o.consumer_registers >= wanted + spare * (o.resident > 1))
    return next(fitting, most)


def with_spare_for_producers(roles: Roles, products: list[Product], threads: Threads) -> Roles:
    """For lanes that gather: each row's address and guards then stay in registers."""
    needed = -(-(_for_overlap(products, threads) + _FOR_RESULTS) // _STEP) * _STEP
    # Only a kernel that moves registers is held to the launch's, which leave room for others.
    kept = max(needed, roles.launch_registers + _STEP * (roles.resident > 1))
    if kept >= roles.consumer_registers:
        return roles
    warpgroups = threads.count // (wgmma.WAVES * threads.lane.extent)
    left = roles.launch_registers - (kept - roles.launch_registers) * warpgroups
    return dataclasses.replace(roles, producer_registers=left, consumer_registers=kept)


def overlapped(body: Body, products: list[Product], threads: Threads, roles: Roles) -> Body:
    """Warpgroups take turns at issuing products, so that one's other work always falls under
    another's products. Where the registers suffice, it also falls under its own."""
    fits = _for_overlap(products, threads) <= roles.consumer_registers
    several = threads.count > wgmma.WAVES * threads.lane.extent

    def in_turn(steps: list[Stmt]) -> list[Stmt]:
        return (
            [Sync(intrinsics.TURN_WAIT), *steps, Sync(intrinsics.TURN_PASS)] if several else steps
        )

    def change(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, For) or not any(map(wgmma.is_release, stmt.body)):
            return [stmt]
        parts = skew.split(stmt.body)
        if not parts or not parts.tail:
            return _with_late_releases(stmt)
        if fits and skew.can_overtake(parts):
            return skew.skewed(stmt, parts, in_turn)
        tiles = [inner for inner in stmt.body if isinstance(inner, Alloc)]
        meets = any(isinstance(inner, Sync) for inner in statements(parts.head))
        head = parts.head if meets else in_turn(parts.head)  # a barrier in a turn would never open
        return [dataclasses.replace(stmt, body=(*tiles, *head, *parts.middle, *parts.tail))]

    return rewrite(body, change)


def _with_late_releases(loop: For) -> list[Stmt]:
    """Products that only add up shared tiles need no wait between iterations. Each iteration then
    frees the slots of the one before, which is over by the time that its own has been issued."""
    work = [stmt for stmt in statements(loop.body) if not isinstance(stmt, Mbarrier | Alloc)]
    if not all(isinstance(stmt, Product) and stmt.a_in_shared for stmt in work):
        return [loop]
    if len({stmt.nest.buffer for stmt in work if isinstance(stmt, Product)}) > 1:
        return [loop]
    releases = [stmt for stmt in loop.body if wgmma.is_release(stmt)]

    def release_before(end: Expr) -> Stmt:
        steps = tuple(skew.moved(stmt, loop.var, end - 1) for stmt in releases)
        return If(ops.lt(const(0, loop.var.dtype), end), body=steps, site=loop.site)

    body = (*(stmt for stmt in loop.body if stmt not in releases), release_before(loop.var))
    return [dataclasses.replace(loop, body=body), release_before(loop.extent)]
