"""Instructions in which the lanes of a wave work together."""

from __future__ import annotations

import functools

import numpy as np

from memhammer.arch import CollectiveLoad, Fragment, MatrixInstruction
from memhammer.sim.threads import Threads
from memhammer.sim.values import Array, Mask


@functools.cache
def coordinates(fragment: Fragment, roles: str) -> tuple[Array, ...]:
    """For each role, its coordinate at every [lane, slot]."""
    lanes, slots = np.indices((1 << len(fragment.lanes), fragment.count))
    return tuple(fragment.coordinate(role, lanes, slots) for role in roles)  # type: ignore[arg-type, misc]


def gather(threads: Threads, value: Array, fragment: Fragment, roles: str, mask: Mask) -> Array:
    """Each wave's matrix, in float32."""
    rows, columns = coordinates(fragment, roles)
    held = threads.by_wave(value.astype(np.float32))
    matrix = np.empty((len(held), rows.max() + 1, columns.max() + 1), np.float32)
    matrix[:, rows, columns] = held
    if rows.size > matrix[0].size:
        differs = (matrix[:, rows, columns].view(np.uint32) != held.view(np.uint32)).any(
            -1
        ).ravel() & mask
        if differs.any():
            raise threads.fault(
                int(differs.argmax()), "lanes that must hold copies of a matrix operand differ"
            )
    return matrix


def matrix_product(a: Array, b: Array) -> Array:
    """Rounded once. In float32, BLAS would round an element by where in the matrix it lies."""
    return np.matmul(a, b, dtype=np.float64).astype(np.float32)  # type: ignore[no-any-return]


def multiply(
    threads: Threads, instruction: MatrixInstruction, a: Array, b: Array, c: Array, mask: Mask
) -> Array:
    """One instruction's sums of int8 products are exact in float32."""
    product = matrix_product(
        gather(threads, a, instruction.a, "mk", mask), gather(threads, b, instruction.b, "kn", mask)
    )
    rows, columns = coordinates(instruction.d, "mn")
    return product[:, rows, columns].reshape(len(threads), -1).astype(c.dtype) + c  # type: ignore[no-any-return]


def deal(threads: Threads, load: CollectiveLoad, runs: Array) -> Array:
    """From the run that each lane named, to what each lane receives."""
    numbers = dict(zip("ls", np.indices((threads.wave_size, load.count)), strict=True))
    source, element = (
        sum((numbers[kind] >> bit & 1) << position for position, (kind, bit) in enumerate(bits))
        for bits in (load.source, load.element)
    )
    return threads.by_wave(runs)[:, source, element].reshape(len(threads), -1)


def shuffle(threads: Threads, value: Array, lanes: Array) -> Array:
    first = np.arange(len(threads)) - threads.lane
    return threads.spread(value)[first + lanes % threads.wave_size]  # type: ignore[no-any-return]
