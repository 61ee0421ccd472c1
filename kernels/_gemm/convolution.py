"""Forward convolution as an implicit GEMM.

For each group, a row of A is one output pixel's window, and a column of B is one filter. Neither
matrix exists: the copies to shared memory gather them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import memhammer as mh
from memhammer.kernels._gemm import finishing
from memhammer.kernels._gemm.description import Coordinate, Formula, Matrix, Task
from memhammer.kernels._gemm.direct_convolution import prepare_direct
from memhammer.kernels._gemm.finishing import Epilogue
from memhammer.kernels._gemm.implicit_gemm import Run, bundled_version_1, prepare_product
from memhammer.kernels._gemm.launch_cache import Launch, launch
from memhammer.kernels._permute.entry_point import permute
from memhammer.layout import Layout
from memhammer.problems import ConvProblem

_CHANNELS_LAST = (0, 2, 3, 1)
_WORTH_REPACKING = 1 << 22  # multiply-adds; a smaller convolution takes as long as a launch


class _Digit(NamedTuple):
    """Part of a GEMM index: `size` steps of `step` along the convolution's axis `name`."""

    name: str
    size: int
    step: int = 1


@mh.operator(writes=["out"])
def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    epilogue: Epilogue = None,
    out: Any = None,
) -> Any:
    """As `torch.nn.functional.conv2d`, on tensors or views with any strides.

    `x` is [N, C, H, W], `weight` is [K, C / groups, Y, X] and `bias` is [K], in any layout.
    `epilogue` and `out` are as for `gemm`. A new result has its channels innermost if `x` has.
    """
    finish = finishing.checked_epilogue(epilogue)

    def prepare(arch: str, compute_units: int) -> Launch:
        image, filters = mh.as_view(x, "x"), mh.as_view(weight, "weight")
        result = None if out is None else mh.as_view(out, "out")
        added = None if bias is None else mh.as_view(bias, "bias")
        dtype = finishing.result_type(image.dtype, result, finishing.makes_floats(finish, added))
        problem = ConvProblem.of(
            image,
            filters,
            result,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            out_dtype=dtype,
        )
        if added is not None:
            added = finishing.bias_view(added, problem.output.shape[1:2], image.dtype)
        task = _as_product(problem, (image, filters, result, added), finish)
        run = (
            bundled_version_1(task, arch)
            or prepare_direct(problem, task, arch)
            or _prepare_repacked(problem, task, (result, added), arch, compute_units)
            or prepare_product(task, arch, compute_units)
        )
        return Launch(run, _with_usual_strides(problem.output), dtype)

    options = finish, repr((stride, padding, dilation, groups))
    return launch(prepare, ("x", "weight", "out", "bias"), (x, weight, out, bias), options)


def _prepare_repacked(
    problem: ConvProblem,
    task: Task,
    others: Sequence[mh.View | None],
    arch: str,
    compute_units: int,
) -> Run | None:
    """Gathering single elements, once for each tap and tile, costs more than a copy that puts the
    channels innermost. None if no copy would help. `others` are the result and the bias."""
    image, filters = task.matrices["a"], task.matrices["b"]
    is_small = math.prod(task.sizes) < _WORTH_REPACKING
    if is_small or problem.dtype == "float32" or problem.filter.shape[1] % image.vector:
        return None
    if image.is_wide and filters.is_wide:
        return None
    seen, stride = problem.input, problem.stride
    is_pointwise = problem.filter.shape[2:] == (1, 1) and problem.padding == (0, 0)
    if is_pointwise and not (image.is_wide or seen.is_nested or seen.origin):
        for dim, step in zip((2, 3), stride, strict=True):  # only the pixels that are read
            seen = seen.select(dim, range(0, seen.shape[dim], step))[0]
        stride = (1, 1)
    sources = [None if image.is_wide else seen, None if filters.is_wide else problem.filter]
    x, weight = (
        Layout.ordered(source.shape, _CHANNELS_LAST) if source else kept
        for source, kept in zip(sources, problem.layouts, strict=False)
    )
    packed = dataclasses.replace(problem, input=x, filter=weight, stride=stride)
    packed_task = _as_product(packed, (None, None, *others), task.epilogue)
    product = prepare_product(dataclasses.replace(packed_task, key=task.key), arch, compute_units)

    def run(*memory: Any) -> None:
        inputs = [
            permute(mh.View(flat, source), _CHANNELS_LAST).reshape(-1) if source else flat
            for flat, source in zip(memory, sources, strict=False)
        ]
        product(*inputs, *memory[2:])

    return run


def _as_product(
    problem: ConvProblem, views: Sequence[mh.View | None], epilogue: str | Formula | None
) -> Task:
    """`views` are the input, the filters, any given result and any bias."""
    image, filters, result, bias = views
    g, m, n, k = indices = _gemm_indices(problem)
    pixels = _padded(_coordinates((g, m, k), _input_axes(problem)), problem)
    taps = _coordinates((g, k, n), [_channel(problem), {"c": 1}, {"y": 1}, {"x": 1}])
    outputs = _coordinates((g, m, n), [{"n": 1}, _channel(problem), {"h": 1}, {"w": 1}])
    matrices = {
        "a": Matrix.of(image, problem.dtype, problem.input, *pixels),
        "b": Matrix.of(filters, problem.dtypes[1], problem.filter, *taps),
        "out": Matrix.of(result, problem.out_dtype, problem.output, *outputs),
    }
    if bias is not None:
        matrices["bias"] = Matrix.of(bias, bias.dtype, bias.layout.canonical(), outputs[1])
    batch, rows, columns, depth = (math.prod(d.size for d in index) for index in indices)
    return Task("conv2d", problem.key, (batch, rows, columns, depth), matrices, epilogue)


def _with_usual_strides(output: Layout) -> Layout:
    """A problem gives a dimension of size 1 the stride 0, which would look odd on a new tensor."""
    channels_last = output.strides[1][-1] == 1
    return Layout.ordered(output.shape, _CHANNELS_LAST if channels_last else None)


def _gemm_indices(problem: ConvProblem) -> tuple[list[_Digit], ...]:
    """The digits of g, m, n and k. Those of m and k that are closest in the input come last."""
    count, channels, window_height, window_width = problem.filter.shape
    images, _, height, width = problem.output.shape
    n, c, h, w = (abs(strides[-1]) for strides in problem.input.strides)
    rows = [(n, _Digit("n", images)), (h, _Digit("h", height)), (w, _Digit("w", width))]
    depth = [(h, _Digit("y", window_height)), (w, _Digit("x", window_width))]
    # Channels in blocks, as in NCHWC, are two digits.
    block = math.gcd(channels, problem.input.sizes[1][-1]) or 1
    depth += [(abs(problem.input.strides[1][0]), _Digit("c", channels // block, block))]
    depth += [(c, _Digit("c", block))]
    m, k = ([digit for _, digit in sorted(found, key=lambda x: -x[0])] for found in (rows, depth))
    return [_Digit("g", problem.groups)], m, [_Digit("k", count // problem.groups)], k


def _channel(problem: ConvProblem) -> dict[str, int]:
    """An output channel, from its group and its place in the group."""
    return {"g": problem.filter.shape[0] // problem.groups, "k": 1}


def _input_axes(problem: ConvProblem) -> list[dict[str, int]]:
    return [
        {"n": 1},
        {"g": problem.filter.shape[1], "c": 1},
        {"h": problem.stride[0], "y": problem.dilation[0]},
        {"w": problem.stride[1], "x": problem.dilation[1]},
    ]


def _coordinates(
    indices: Sequence[list[_Digit]], axes: Sequence[Mapping[str, int]]
) -> tuple[Coordinate, ...]:
    """Each of `axes` is an index of a tensor, as a weighted sum of the convolution's axes."""

    def dim(index: list[_Digit], weights: Mapping[str, int]) -> list[tuple[int, int]]:
        parts = [(d.size, d.step * weights.get(d.name, 0)) for d in index if d.size > 1] or [(1, 0)]
        # The outermost size moves no element. Leaving it out lets one kernel serve every batch.
        return [(2, parts[0][1]), *parts[1:]]

    return tuple(Coordinate(Layout.of(dim(index, axis) for index in indices)) for axis in axes)


def _padded(pixels: tuple[Coordinate, ...], problem: ConvProblem) -> tuple[Coordinate, ...]:
    sides = zip(pixels[2:], problem.padding, problem.input.shape[2:], strict=True)
    return pixels[:2] + tuple(
        dataclasses.replace(side, shift=-padding, size=size) if padding else side
        for side, padding, size in sides
    )
