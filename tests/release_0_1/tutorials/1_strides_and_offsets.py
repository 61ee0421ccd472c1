"""Strides and offsets, up to an N-dimensional transpose.

Memory is one row of elements. A stride says how far one step along a dimension moves in it:

    memory        0  1  2  3  4  5          offset = sum(index * stride)

    sizes (2, 3), strides (3, 1)            sizes (3, 2), strides (1, 3)
                  0  1  2                                 0  3
                  3  4  5                                 1  4
                                                          2  5

So a transpose only reorders sizes and strides. It takes a kernel only to make the result dense.
"""

import itertools

import torch

import memhammer as mh
from memhammer import kernels


def show(title: str, view: mh.View) -> None:
    sizes, strides = view.sizes_and_strides()
    print(f"\n{title}: sizes {sizes}, strides {strides}")
    for row in view.tensor().reshape(view.shape).tolist():
        print("".join(f"{value:4}" for value in row))


# Each element holds its own offset, so printing a view shows where it reads.
memory = torch.arange(24, dtype=torch.int32)
matrix = mh.interpret_memory(memory, sizes=[4, 6], strides=[6, 1])
show("row-major", matrix)
show("transposed", matrix.permute(1, 0))
show("a tile of it keeps the strides", matrix[1:3, 2:6])
show("stride 0 repeats a row", matrix[1].broadcast(3, 6))

# A dimension may have several components. Here, 8 channels of 3 pixels lie in two groups of four,
# as in the NCHWC layout: channel c is at (c // 4) * 12 + (c % 4).
show("channels in groups", mh.interpret_memory(memory, [[2, 4], 3], [[12, 1], 4]))

# The same rule gives a transpose of any rank: walk the output in order, with the input's strides.
x, order = torch.arange(2 * 3 * 4 * 5.0).reshape(2, 3, 4, 5), (2, 0, 3, 1)
sizes, strides = [x.size(d) for d in order], [x.stride(d) for d in order]
offsets = [
    sum(i * stride for i, stride in zip(index, strides, strict=True))
    for index in itertools.product(*map(range, sizes))
]
by_hand = x.flatten()[offsets].reshape(sizes)

# That loop writes neighbours but reads far apart, which wastes most of a GPU's bandwidth.
# `kernels.permute` turns tiles in shared memory, so that both sides touch neighbours.
with mh.simulate("gfx942"):
    by_kernel = kernels.permute(x, order)
assert torch.equal(by_hand, x.permute(order))
assert torch.equal(by_kernel, by_hand)
print(f"\nOrder {order} reads the offsets {offsets[:7]}, ... The kernel agrees.")
