"""An atomic update as a store of its contribution."""

from __future__ import annotations

import dataclasses

from memhammer.arch import Arch
from memhammer.frontend import Nest
from memhammer.frontend.reductions import as_atomic
from memhammer.ir import dtypes, ops


def as_contribution(nest: Nest, arch: Arch) -> tuple[Nest, str]:
    """The nest with only its contribution as the value, and the operation; "" if it is plain.

    Its accesses are no wider than the instruction, so that neighbouring lanes share a line.
    """
    if not nest.site.atomic or nest.buffer.in_registers:
        return nest, ""
    if nest.value is nest.target:  # its contribution has turned out to be nothing
        return dataclasses.replace(nest, guard=ops.FALSE), ""
    found = as_atomic(nest)
    assert found
    (op, contribution), guard = found
    dtype = nest.buffer.dtype
    packs = op == "add" and contribution.dtype == dtype and nest.buffer.scope == "global"
    size = dict(arch.packed_atomics).get(dtype, 0) * packs or dtypes.size(dtype)
    site = dataclasses.replace(nest.site, vector_bytes=min(nest.site.vector_bytes, size))
    return dataclasses.replace(nest, value=contribution, guard=guard, site=site), op
