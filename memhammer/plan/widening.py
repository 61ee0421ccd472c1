"""Where a chip cannot multiply 8-bit factors as they are, widen them to 16-bit floats, exactly."""

from __future__ import annotations

import dataclasses
import math

from memhammer.arch import Arch
from memhammer.frontend import Nest
from memhammer.ir import dtypes, fp8, ops
from memhammer.ir.stmt import Body, Stmt, rewrite
from memhammer.plan import products

_BYTES = ("int8", "uint8", *fp8.FORMATS)
_EXACT_SUMS = 1 << 24  # float32 holds every integer up to here


def widen_factors(body: Body, arch: Arch) -> tuple[Body, list[str]]:
    """Also returns a note on each product that was widened."""
    notes: list[str] = []

    def widen(nest: Stmt) -> list[Stmt]:
        if not isinstance(nest, Nest) or not (factors := products.find_factors(nest)):
            return [nest]
        sides = factors.first, factors.second
        kinds = [side.dtype for side in sides]
        wide = _common_type(kinds, arch)
        if not wide or products.fitting(nest, factors, arch) or not products.can_sum(nest):
            return [nest]
        if nest.buffer.dtype == "int32":
            _check_exact(nest, factors)
        depth = f"at a depth of {factors.depth.extent}"
        notes.append(
            f"block '{nest.site.block}': {arch.name} has no instruction for {' x '.join(kinds)} "
            f"{depth}, so the factors are widened to {wide}, which is exact"
        )
        widened = (ops.cast(ops.cast(side, wide), "float32") for side in sides)
        return [dataclasses.replace(nest, value=ops.binary("mul", *widened))]

    return rewrite(body, widen), notes


def _common_type(kinds: list[str], arch: Arch) -> str | None:
    others = [kind for kind in kinds if kind not in _BYTES]
    if others:
        return others[0] if len(others) == 1 and others[0] in dtypes.HALF_TYPES else None
    # The smallest e5m2 numbers are subnormal in float16.
    return "bfloat16" if arch.products_flush and fp8.E5M2 in kinds else "float16"


def _check_exact(nest: Nest, factors: products.Factors) -> None:
    terms = math.prod(axis.extent for axis in nest.reduced_axes)
    largest = math.prod(max(-side.lo, side.hi) for side in (factors.first, factors.second))
    if terms * largest > _EXACT_SUMS:
        raise nest.site.error(
            f"this chip sums these products in float32, which is not exact for {terms} terms",
            f"sum at most {_EXACT_SUMS // largest} terms at a time, in a loop",
            nest.buffer,
        )
