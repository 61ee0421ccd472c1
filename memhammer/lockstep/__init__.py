"""Lower TVM's own GPU programs, in which the author has given every thread its work.

They need no plan. What is left to do is what TVM's last passes would: exchanges between threads,
barriers, places in LDS, unrolling and vectors.
"""

from __future__ import annotations

import dataclasses

from memhammer.arch import Arch
from memhammer.frontend.grid import find_threads
from memhammer.ir.lowered import MAY_UNROLL
from memhammer.ir.stmt import Alloc, Function, rewrite
from memhammer.lockstep.barriers import place_barriers
from memhammer.lockstep.divergence import mark_divergence, share_copies
from memhammer.lockstep.exchanges import expand_exchanges
from memhammer.lockstep.storage import Storage
from memhammer.lockstep.thread_code import ThreadCode
from memhammer.lockstep.vectors import join_accesses
from memhammer.lower import as_kernel
from memhammer.plan.barriers import with_tests_inside

__all__ = ["lower_threads"]


def lower_threads(function: Function, arch: Arch) -> Function:
    kernel = find_threads(function)
    body = mark_divergence(rewrite(kernel.body, with_tests_inside), kernel)
    body = expand_exchanges(share_copies(body, kernel), kernel, arch)
    storage = Storage(function, body, arch)
    code = ThreadCode(storage).of(place_barriers(body, kernel, storage))
    code = join_accesses(code, storage)
    lowered = as_kernel(kernel, arch, kernel.units, (*map(Alloc, storage.on_chip), *code), storage)
    return dataclasses.replace(lowered, attrs={**lowered.attrs, MAY_UNROLL: True})
