import itertools
import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from memhammer.layout import LaneLayout, Swizzle

BITS = st.permutations([None, None, *itertools.product(range(2), range(4))])
FLIPS = st.lists(st.integers(1, 9), unique=True).flatmap(
    lambda positions: st.tuples(
        *(st.tuples(st.just(p), st.integers(1, 2**p - 1)) for p in positions)
    )
)


@settings(max_examples=50)
@given(BITS, st.tuples(st.integers(1, 20), st.integers(1, 20)))
def test_lanes_and_registers_cover_a_tile_once_but_for_copies(bits, shape):
    layout = LaneLayout(tuple(bits[:5]))
    registers = list(layout.registers(shape))
    held = [
        (row + layout.start(lane, 0), column + layout.start(lane, 1))
        for lane in range(32)
        for row, column in registers
    ]
    inside = [(row, column) for row, column in held if row < shape[0] and column < shape[1]]
    assert len(set(inside)) == math.prod(shape)
    assert len(inside) == math.prod(shape) << layout.bits.count(None)
    assert len(registers) == layout.count(shape)


@settings(max_examples=50)
@given(FLIPS)
def test_a_swizzle_is_a_linear_permutation(flips):
    swizzle, offsets = Swizzle(flips), np.arange(1024)
    assert sorted(swizzle(offsets)) == list(offsets)
    assert (swizzle(offsets ^ 0x155) == swizzle(offsets) ^ swizzle(0x155)).all()
    assert (swizzle(offsets + swizzle.period) == swizzle(offsets) + swizzle.period).all()
    assert not ((swizzle(offsets) ^ offsets) & ~swizzle.flipped).any()
