"""TVM's operations across threads, as the reader hands them to `memhammer.lockstep`."""

from __future__ import annotations

from typing import NamedTuple

from memhammer.ir import ops
from memhammer.ir.expr import Buffer, Expr, const

ALLREDUCE = "tvm_thread_allreduce"
# Each is read as a call of (value, lane or distance, width, OTHER_THREADS).
SHUFFLES = tuple(f"tvm_warp_shuffle{kind}" for kind in ("", "_up", "_down", "_xor"))
INVARIANT = "tvm_thread_invariant"  # (value) the program's word that all threads agree on it

# Passes move arithmetic freely, but leave a read where it is. So these calls carry one.
OTHER_THREADS = ops.load(Buffer("other_threads", "int32", (const(1),), "local"), [const(0)])


class AllReduce(NamedTuple):
    """Combines tuples of values over the threads that differ only along `axes`."""

    axes: tuple[str, ...]  # "threadIdx.x", ...
    left: tuple[Expr, ...]  # the variables of the two tuples in `combined`
    right: tuple[Expr, ...]
    combined: tuple[Expr, ...]
    identities: tuple[Expr, ...]


class Reduced(NamedTuple):
    """In place of a call's name: one element of the result. Its arguments are the thread's own
    tuple and OTHER_THREADS."""

    reduction: AllReduce
    position: int
