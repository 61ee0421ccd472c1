"""The problems. Each is hashable, checks itself, and has one canonical `key`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from memhammer.layout import Layout
from memhammer.views import View

FLOAT_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
_FP8_NAMES = {"float8_e4m3fn": "fp8", "float8_e5m2": "bf8", "float8_e4m3fnuz": "fp8fnuz"}
TYPE_NAMES = {**FLOAT_NAMES, **_FP8_NAMES, "int8": "i8", "int32": "i32"}
ATTENTION_SWITCHES = ("causal", "return_lse", "with-attn-scale", "with-attn-bias")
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
        words = [self.KIND, "-t", self._type_name()]
        for (_, name, letters), layout in zip(self.OPERANDS, self.layouts, strict=True):
            for letter, sizes, strides in zip(letters, layout.sizes, layout.strides, strict=True):
                words += [f"-{name}_{letter}_size", _spell(sizes)]
                words += [f"-{name}_{letter}_stride", _spell(strides)]
        return " ".join(words + self._options())

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Of each operand."""
        return (self.dtype,) * len(self.OPERANDS)

    def _type_name(self) -> str:
        return "_".join(TYPE_NAMES[dtype] for dtype in dict.fromkeys(self.dtypes[:2]))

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
    second_dtype: str = ""  # of b, if that has another fp8 format than a

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_types(self.dtypes, ("a", "b"))
        (g, m, k), n = self.a.shape, self.b.shape[2]
        _check_shape("b", self.b.shape, (g, k, n))
        _check_output("c", self.c, (g, m, n))

    @property
    def dtypes(self) -> tuple[str, ...]:
        return self.dtype, self.second_dtype or self.dtype, self.out_dtype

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
    def of(a: View, b: View, out: View | None = None, out_dtype: str = "") -> GemmProblem:
        """All batch dimensions become the components of one. The default output is row-major."""
        shape = GemmProblem.result_shape(a, b)
        if out is not None:
            _check_shape("out", out.shape, shape)
            out.check_writable()
        groups = [range(len(shape) - 2), [-2], [-1]]
        left, right, result = (
            layout.broadcast(shape[:-2] + layout.shape[-2:]).collapse(groups)
            for layout in (a.layout, b.layout, out.layout if out else Layout.ordered(shape))
        )
        out_dtype = out.dtype if out else out_dtype or usual_result(a.dtype)
        return GemmProblem(a.dtype, left, right, result, out_dtype, b.dtype * (b.dtype != a.dtype))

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
    second_dtype: str = ""  # of the filter, if that has another fp8 format than the input

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_types(self.dtypes, ("x", "weight"))
        window = (self.stride, self.padding, self.dilation, self.groups)
        shape = self.result_shape(self.input.shape, self.filter.shape, *window)
        _check_output("out", self.output, shape)

    @property
    def dtypes(self) -> tuple[str, ...]:
        return self.dtype, self.second_dtype or self.dtype, self.out_dtype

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
        out_dtype: str = "",
    ) -> ConvProblem:
        window = (pair(stride, "stride"), pair(padding, "padding"), pair(dilation, "dilation"))
        if not isinstance(groups, int | np.integer):
            raise TypeError(f"'groups' must be an integer, not {groups!r}")
        shape = ConvProblem.result_shape(x.shape, weight.shape, *window, groups)
        if out is not None:
            out.check_writable()
        result = out.layout if out else ConvProblem.usual_output(x.layout, shape)
        out_dtype = out.dtype if out else out_dtype or usual_result(x.dtype)
        second = weight.dtype * (weight.dtype != x.dtype)
        return ConvProblem(
            x.dtype, x.layout, weight.layout, result, out_dtype, *window, int(groups), second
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

    def _type_name(self) -> str:
        return FLOAT_NAMES.get(self.dtype, self.dtype)


@dataclass(frozen=True)
class AttentionProblem(_Problem):
    """o = softmax(q @ k.T) @ v for each head. The heads of all sequences form one dimension."""

    KIND = "attention"
    OPERANDS = (("q", "q", "hsd"), ("k", "k", "hsd"), ("v", "v", "hsd"), ("output", "o", "hsd"))

    q: Layout
    k: Layout
    v: Layout
    output: Layout
    causal: bool = False  # query i sees the keys up to key i
    return_lse: bool = False
    with_scale: bool = False  # a tensor multiplies each score
    with_bias: bool = False  # and one is then added to each

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in (*FLOAT_NAMES, "int8"):
            raise TypeError(f"attention in {self.dtype} is not supported; use float16 or bfloat16")
        (heads, queries, size), (kv_heads, keys, value_size) = self.q.shape, self.v.shape
        if not kv_heads or heads % kv_heads:
            raise ValueError(f"the {kv_heads} heads of 'k' must divide the {heads} heads of 'q'")
        _check_shape("k", self.k.shape, (kv_heads, keys, size))
        _check_output("o", self.output, (heads, queries, value_size))

    def _options(self) -> list[str]:
        values = self.causal, self.return_lse, self.with_scale, self.with_bias
        pairs = zip(ATTENTION_SWITCHES, values, strict=True)
        return [word for flag, value in pairs for word in (f"-{flag}", str(value).lower())]


Problem = GemmProblem | ConvProblem | PermuteProblem | AttentionProblem


def _spell(values: Sequence[int]) -> str:
    return str(values[0]) if len(values) == 1 else f"[{','.join(map(str, values))}]"


def pair(value: Any, name: str) -> Pair:
    values = list(value) if isinstance(value, list | tuple) else [value]
    try:
        height, width = map(operator.index, values * 2 if len(values) == 1 else values)
    except (TypeError, ValueError):
        raise TypeError(f"'{name}' must be an integer or a pair of them, not {value!r}") from None
    return height, width


def usual_result(dtype: str) -> str:
    """The type of a product of such factors, unless the caller names another."""
    return "int32" if dtype == "int8" else "bfloat16" if dtype in _FP8_NAMES else dtype


def _check_types(dtypes: Sequence[str], names: tuple[str, str]) -> None:
    dtype, second, out_dtype = dtypes
    if second != dtype and not {dtype, second} <= set(_FP8_NAMES):
        raise TypeError(f"'{names[1]}' is {second}, but '{names[0]}' is {dtype}")
    floats = "float16, bfloat16, float32, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2"
    if dtype not in TYPE_NAMES or dtype == "int32":
        raise TypeError(f"{dtype} is not supported; use {floats} or int8")
    if out_dtype not in TYPE_NAMES or ("int" in out_dtype and dtype != "int8"):
        integers = ", int32, int8" * (dtype == "int8")
        raise TypeError(
            f"{out_dtype} is not supported as a result of {dtype}; use {floats}{integers}"
        )


def _check_shape(name: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(shape) != tuple(wanted):
        raise ValueError(f"'{name}' must have shape {tuple(wanted)}, not {tuple(shape)}")


def _check_output(name: str, layout: Layout, shape: Sequence[int]) -> None:
    _check_shape(name, layout.shape, shape)
    if layout.overlaps_itself():
        raise ValueError(f"'{name}' overlaps itself: two of its elements have the same address")
