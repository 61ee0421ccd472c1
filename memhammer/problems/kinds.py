"""The problems. Each is hashable, checks itself, and has one canonical `key`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from memhammer.layout import Layout
from memhammer.views import View

TYPE_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
Pair = tuple[int, int]


@dataclass(frozen=True)
class _Problem:
    KIND: ClassVar[str]
    # For each operand: its field, its name in keys, and a letter for each dimension.
    OPERANDS: ClassVar[tuple[tuple[str, str, str], ...]]

    dtype: str

    def __post_init__(self) -> None:
        for field, name, letters in self.OPERANDS:
            layout = getattr(self, field)
            if len(layout.shape) != len(letters):
                raise ValueError(f"'{name}' needs {len(letters)} dimensions, not {layout.shape}")
            object.__setattr__(self, field, layout.canonical())

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return tuple(getattr(self, field) for field, _, _ in self.OPERANDS)

    @property
    def key(self) -> str:
        words = [self.KIND, "-t", TYPE_NAMES.get(self.dtype, self.dtype)]
        for (_, name, letters), layout in zip(self.OPERANDS, self.layouts, strict=True):
            for letter, sizes, strides in zip(letters, layout.sizes, layout.strides, strict=True):
                words += [f"-{name}_{letter}_size", _spell(sizes)]
                words += [f"-{name}_{letter}_stride", _spell(strides)]
        return " ".join(words + self._options())

    def _options(self) -> list[str]:
        return []

    def __str__(self) -> str:
        return self.key


@dataclass(frozen=True)
class GemmProblem(_Problem):
    """C[g, m, n] = sum over k of A[g, m, k] * B[g, k, n]."""

    KIND = "gemm"
    OPERANDS = (("a", "a", "gmk"), ("b", "b", "gkn"), ("c", "c", "gmn"))

    a: Layout
    b: Layout
    c: Layout
    out_dtype: str

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_types(self.dtype, self.out_dtype)
        (g, m, k), n = self.a.shape, self.b.shape[2]
        _check_shape("b", self.b.shape, (g, k, n))
        _check_output("c", self.c, (g, m, n))

    @staticmethod
    def result_shape(a: View, b: View) -> tuple[int, ...]:
        """Dimensions before the last two are batches, and broadcast."""
        for name, view in (("a", a), ("b", b)):
            if view.ndim < 2:
                raise ValueError(f"'{name}' needs at least 2 dimensions, not shape {view.shape}")
        if a.shape[-1] != b.shape[-2]:
            raise ValueError(f"'a' {a.shape} is M x K and 'b' {b.shape} is K x N, but K differs")
        try:
            return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        except ValueError:
            raise ValueError(f"the batches of 'a' {a.shape} and 'b' {b.shape} differ") from None

    @staticmethod
    def of(a: View, b: View, out: View | None = None) -> GemmProblem:
        """All batch dimensions become the components of one. The default output is row-major."""
        shape = GemmProblem.result_shape(a, b)
        _check_same_type("b", b, "a", a)
        if out is not None:
            _check_shape("out", out.shape, shape)
            out.check_writable()
        groups = [range(len(shape) - 2), [-2], [-1]]
        left, right, result = (
            layout.broadcast(shape[:-2] + layout.shape[-2:]).collapse(groups)
            for layout in (a.layout, b.layout, out.layout if out else Layout.ordered(shape))
        )
        return GemmProblem(a.dtype, left, right, result, (out or a).dtype)

    def _options(self) -> list[str]:
        return ["-out_datatype", TYPE_NAMES[self.out_dtype]]


@dataclass(frozen=True)
class ConvProblem(_Problem):
    """A forward convolution. The input's C and the filter's K count the channels of all groups."""

    KIND = "conv"
    OPERANDS = (("input", "in", "nchw"), ("filter", "fil", "kcyx"), ("output", "out", "nkhw"))

    input: Layout
    filter: Layout
    output: Layout
    out_dtype: str
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_types(self.dtype, self.out_dtype)
        window = (self.stride, self.padding, self.dilation, self.groups)
        shape = self.result_shape(self.input.shape, self.filter.shape, *window)
        _check_output("out", self.output, shape)

    @staticmethod
    def result_shape(
        x: Sequence[int],
        weight: Sequence[int],
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> tuple[int, ...]:
        for name, shape in (("x", x), ("weight", weight)):
            if len(shape) != 4:
                raise ValueError(f"'{name}' needs 4 dimensions, not shape {tuple(shape)}")
        limits = (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1))
        for name, values, least in (*limits, ("groups", [groups], 1)):
            if min(values) < least:
                raise ValueError(f"'{name}' must be at least {least}, not {min(values)}")
        if x[1] != weight[1] * groups or weight[0] % groups:
            raise ValueError(
                f"'groups' is {groups}, which does not fit {x[1]} input channels and "
                f"a 'weight' of {weight[0]} filters with {weight[1]} channels each"
            )
        room = [x[2 + i] + 2 * padding[i] - dilation[i] * (weight[2 + i] - 1) for i in (0, 1)]
        if min(*room, *weight[2:]) < 1:
            raise ValueError(
                f"'weight' has a window of {tuple(weight[2:])}, which with dilation {dilation} "
                f"does not fit an input of {tuple(x[2:])} with padding {padding}"
            )
        return (x[0], weight[0], (room[0] - 1) // stride[0] + 1, (room[1] - 1) // stride[1] + 1)

    @staticmethod
    def usual_output(x: Layout, shape: Sequence[int]) -> Layout:
        """NHWC if the input's channels are innermost, and else NCHW."""
        channels_last = x.shape[1] > 1 and x.strides[1][-1] == 1
        return Layout.ordered(shape, (0, 2, 3, 1) if channels_last else None)

    @staticmethod
    def of(
        x: View,
        weight: View,
        out: View | None = None,
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> ConvProblem:
        window = (pair(stride, "stride"), pair(padding, "padding"), pair(dilation, "dilation"))
        if not isinstance(groups, int | np.integer):
            raise TypeError(f"'groups' must be an integer, not {groups!r}")
        shape = ConvProblem.result_shape(x.shape, weight.shape, *window, groups)
        _check_same_type("weight", weight, "x", x)
        if out is not None:
            out.check_writable()
        result = out.layout if out else ConvProblem.usual_output(x.layout, shape)
        return ConvProblem(
            x.dtype, x.layout, weight.layout, result, (out or x).dtype, *window, int(groups)
        )

    def _options(self) -> list[str]:
        words = ["-out_datatype", TYPE_NAMES[self.out_dtype]]
        for name in ("stride", "padding", "dilation"):
            words += [f"-{name}", _spell(getattr(self, name))]
        return [*words, "-groups", str(self.groups)]


@dataclass(frozen=True)
class PermuteProblem(_Problem):
    """out[i] = in[i]. The components of the one dimension hold the whole permutation."""

    KIND = "permute"
    OPERANDS = (("input", "in", "i"),)

    input: Layout

    @staticmethod
    def of(x: View, order: Sequence[int]) -> PermuteProblem:
        return PermuteProblem(x.dtype, x.permute(order).reshape(-1).layout)


Problem = GemmProblem | ConvProblem | PermuteProblem


def _spell(values: Sequence[int]) -> str:
    return str(values[0]) if len(values) == 1 else f"[{','.join(map(str, values))}]"


def pair(value: Any, name: str) -> Pair:
    values = list(value) if isinstance(value, list | tuple) else [value]
    try:
        height, width = map(operator.index, values * 2 if len(values) == 1 else values)
    except (TypeError, ValueError):
        raise TypeError(f"'{name}' must be an integer or a pair of them, not {value!r}") from None
    return height, width


def _check_types(*dtypes: str) -> None:
    for dtype in dtypes:
        if dtype not in TYPE_NAMES:
            raise TypeError(f"{dtype} is not supported; use float16, bfloat16 or float32")


def _check_same_type(name: str, view: View, other_name: str, other: View) -> None:
    if view.dtype != other.dtype:
        raise TypeError(f"'{name}' is {view.dtype}, but '{other_name}' is {other.dtype}")


def _check_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"'{name}' must have shape {tuple(wanted)}, not {tuple(shape)}")


def _check_output(name: str, layout: Layout, shape: Sequence[int]) -> None:
    _check_shape(name, layout.shape, shape)
    if layout.overlaps_itself():
        raise ValueError(f"'{name}' overlaps itself: two of its elements have the same address")
