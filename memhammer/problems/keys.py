"""Read a key, in the canonical form or an older one."""

from __future__ import annotations

import re
from collections.abc import Sequence

from memhammer.layout import Layout
from memhammer.problems import rocmlir
from memhammer.problems.flags import Flags, cleaned, factor_types
from memhammer.problems.kinds import (
    AttentionProblem,
    ConvProblem,
    GemmProblem,
    Pair,
    PermuteProblem,
    Problem,
    pair,
    usual_result,
)

_PERMUTED_TYPES = (
    r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex(32|64|128)"
    r"|float8_(e4m3fn|e5m2|e4m3fnuz|e5m2fnuz)"
)
# rocMLIR's and MIOpen's other problems, by the flags and words that only they have
_OTHER_KINDS = {
    r"conv_gemm|^(?=conv|.*-(in_channels|F)\b).*-gemmO\b": "a fused conv-gemm",
    r"gemm_gemm|-gemmO\b": "a fused gemm-gemm",
    r"-scaledGemm\b(?![\s=]+(false|0))|-scale_[ab]_dtype": "a GEMM with scales for blocks along K",
    r"-(in_d|fil_d)\b|-spatial_dim[\s=]+3|^conv.*\s-[!@]\s": "a 3-D convolution",
}


def parse(text: str) -> list[Problem]:
    """The problems that one line stands for: one for a canonical key, and more if it leaves out
    the type, a transposition or a layout. Raises ValueError with the cause."""
    for pattern, what in _OTHER_KINDS.items():
        if re.search(pattern, cleaned(text), re.IGNORECASE):
            raise ValueError(f"this line is {what}, which is not supported")
    flags = Flags(text)
    strided = [name for name in flags.names() if name.endswith(("_size", "_stride"))]
    kind = _kind(flags, strided)
    try:
        if kind == "permute":
            return _permute(flags)
        if kind == "attention":
            return _attention(flags) if strided else rocmlir.attention(flags)
        if kind == "gemm":
            return _gemm(flags) if strided else rocmlir.gemm(flags)
        return _conv(flags) if strided else rocmlir.conv(flags)
    except TypeError as error:  # of an element type, which here is only text
        raise ValueError(str(error)) from None


def _kind(flags: Flags, strided: Sequence[str]) -> str:
    operation = (flags.text("operation") or "").lower()
    if "bwd" in operation:
        raise ValueError(f"backward convolution ({operation}) is not supported")
    word = flags.first or operation
    if word in ("gemm", "permute", "attention"):
        return word
    if word in ("conv", "conv2d") or (flags.first.startswith("conv") and not strided):
        return "conv"
    if word:
        known = "gemm, conv, permute or attention"
        raise ValueError(f"'{word}' is no kind of problem here; a key starts with {known}")
    if not flags.names():
        raise ValueError("the key is empty")
    if any(
        name.lower().startswith(("seq_len", "head_dim", "q_s_", "transq")) for name in flags.names()
    ):
        return "attention"
    if "in_i_size" in flags:
        return "permute"
    return "conv" if any(name in flags for name in ("in_c_size", "H", "in_h", "c")) else "gemm"


def _layout(flags: Flags, name: str, letters: str) -> Layout:
    dims = []
    for letter in letters:
        flag = f"{name}_{letter}"
        sizes = flags.integers(f"{flag}_size", [1] if letter == "g" else None, least=0)
        strides = flags.integers(f"{flag}_stride", [0] if sizes == [1] else None)
        if len(sizes) != len(strides):
            raise ValueError(f"-{flag}_size {sizes} and -{flag}_stride {strides} do not pair up")
        dims.append(zip(sizes, strides, strict=True))
    return Layout.of(dims)


def _output(flags: Flags, name: str, letters: str) -> Layout | None:
    given = any(f"{name}_{letter}_size" in flags for letter in letters)
    return _layout(flags, name, letters) if given else None


def _gemm(flags: Flags) -> list[Problem]:
    left, right, result = GemmProblem.OPERANDS
    a, b, c = _layout(flags, *left[1:]), _layout(flags, *right[1:]), _output(flags, *result[1:])
    types, out_type = flags.types(), flags.out_type()
    flags.finish()
    batch = b.shape[0] if a.shape[0] == 1 else a.shape[0]
    a, b = (x.broadcast((batch, *x.shape[1:])) if x.shape[0] == 1 else x for x in (a, b))
    c = c or Layout.ordered((batch, a.shape[1], b.shape[2]))
    return [
        GemmProblem(dtype, a, b, c, out_type or usual_result(dtype), second)
        for dtype, second in map(factor_types, types)
    ]


def _conv(flags: Flags) -> list[Problem]:
    def both(name: str, default: int) -> Pair:
        return pair(flags.integers(name, [default]), f"-{name}")

    image, weight, result = ConvProblem.OPERANDS
    x, filters = _layout(flags, *image[1:]), _layout(flags, *weight[1:])
    out = _output(flags, *result[1:])
    window = both("stride", 1), both("padding", 0), both("dilation", 1), flags.integer("groups", 1)
    types, out_type = flags.types(), flags.out_type()
    flags.finish()
    out = out or ConvProblem.usual_output(
        x, ConvProblem.result_shape(x.shape, filters.shape, *window)
    )
    return [
        ConvProblem(dtype, x, filters, out, out_type or usual_result(dtype), *window, second)
        for dtype, second in map(factor_types, types)
    ]


def _attention(flags: Flags) -> list[Problem]:
    q, k, v = (_layout(flags, *operand[1:]) for operand in AttentionProblem.OPERANDS[:3])
    out = _output(flags, *AttentionProblem.OPERANDS[3][1:])
    types, switches = flags.types(rocmlir.ATTENTION_TYPES), rocmlir.attention_switches(flags)
    flags.finish()
    out = out or Layout.ordered((*q.shape[:2], v.shape[2]))
    return [AttentionProblem(dtype, q, k, v, out, *switches) for dtype in types]


def _permute(flags: Flags) -> list[Problem]:
    layout, types = _layout(flags, *PermuteProblem.OPERANDS[0][1:]), flags.types()
    flags.finish()
    if not re.fullmatch(_PERMUTED_TYPES, types[0]):
        raise ValueError(f"-t {types[0]} is no element type")
    return [PermuteProblem(dtype, layout) for dtype in types]
