"""rocMLIR's older forms, whose transpose flags and layout strings become sizes and strides."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from memhammer.layout import Layout
from memhammer.problems.flags import Flags, factor_types, type_named
from memhammer.problems.kinds import (
    ATTENTION_SWITCHES,
    AttentionProblem,
    ConvProblem,
    GemmProblem,
    Problem,
)

ATTENTION_TYPES = ("float16", "bfloat16")
# rocmlir-gen's names for the flags of the configuration files
_LONG_NAMES = {
    "fil_layout": "f",
    "in_layout": "I",
    "out_layout": "O",
    "batchsize": "n",
    "in_channels": "c",
    "in_h": "H",
    "in_w": "W",
    "out_channels": "k",
    "fil_h": "y",
    "fil_w": "x",
    "padding_h": "p",
    "padding_w": "q",
    "conv_stride_h": "u",
    "conv_stride_w": "v",
    "dilation_h": "l",
    "dilation_w": "j",
    "groupsize": "g",
}


def gemm(flags: Flags) -> list[Problem]:
    g, m, n, k = flags.integer("g", 1), *map(flags.integer, "mnk")
    types, out_type = flags.types(), flags.out_type()
    transposed = [flags.truths(f"trans{name}", [False, True]) for name in "AB"]
    transposed.append(flags.truths("transC", [False]))
    flags.finish()
    problems: list[Problem] = []
    for (dtype, second), choices in itertools.product(
        map(factor_types, types), itertools.product(*transposed)
    ):
        a, b, c = (
            Layout.ordered(shape, (0, 2, 1) if chosen else None)
            for shape, chosen in zip([(g, m, k), (g, k, n), (g, m, n)], choices, strict=True)
        )
        problems.append(GemmProblem(dtype, a, b, c, out_type or _result(dtype), second))
    return list(dict.fromkeys(problems))


def conv(flags: Flags) -> list[Problem]:
    flags.rename(_LONG_NAMES.items())
    if (direction := flags.integer("F", 1)) != 1:
        raise ValueError(f"backward convolution (-F {direction}) is not supported; -F 1 is forward")
    types, out_type = _conv_types(flags), flags.out_type()
    if (mode := flags.text("m")) and mode.lower().startswith("trans"):
        raise ValueError(f"transposed convolution (-m {mode}) is not supported")
    n, c, h, w, k, y, x = map(flags.integer, "ncHWkyx")
    stride = flags.integer("u", 1, least=1), flags.integer("v", 1, least=1)
    padding = flags.integer("p", 0), flags.integer("q", 0)
    dilation = flags.integer("l", 1, least=1), flags.integer("j", 1, least=1)
    g = flags.integer("g", 1, least=1)
    spelled = {name: flags.text(name) for name in "IfO"}
    flags.finish()
    if c % g or k % g:
        raise ValueError(f"-g {g} must divide both -c {c} and -k {k}")
    window = stride, padding, dilation, g
    *_, rows, columns = ConvProblem.result_shape((n, c, h, w), (k, c // g, y, x), *window)
    sizes = {
        "I": {"n": n, "g": g, "c": c // g, "h": h, "w": w},
        "f": {"g": g, "n": k // g, "c": c // g, "h": y, "w": x},
        "O": {"n": n, "g": g, "c": k // g, "h": rows, "w": columns},
    }
    problems: list[Problem] = []
    for (dtype, second), usual in itertools.product(map(factor_types, types), ("NCHW", "NHWC")):
        image, filters, out = (_layout(name, spelled[name] or usual, sizes[name]) for name in "IfO")
        problems.append(
            ConvProblem(dtype, image, filters, out, out_type or _result(dtype), *window, second)
        )
    return list(dict.fromkeys(problems))


def attention(flags: Flags) -> list[Problem]:
    """Unlike the others, K is stored with its keys innermost unless it is transposed."""
    g = flags.integer("g", 1)
    heads, kv_heads = (g * flags.integer(f"num_heads_{name}", 1, least=1) for name in ("q", "kv"))
    names = ("seq_len_q", "seq_len_k", "head_dim_qk", "head_dim_v")
    queries, keys, size, value_size = map(flags.integer, names)
    types, switches = flags.types(ATTENTION_TYPES), attention_switches(flags)
    transposed = [flags.truths(f"trans{name}", [False, True]) for name in "QKVO"]
    if (parts := flags.integer("split_kv", 1, least=1)) > 1:
        raise ValueError(f"attention in {parts} unmerged parts (-split_kv) is not supported")
    if flags.truths("transBias", [False]) == [True]:
        raise ValueError("attention with a transposed bias (-transBias) is not supported")
    flags.finish()
    shapes = [
        (heads, queries, size),
        (kv_heads, keys, size),
        (kv_heads, keys, value_size),
        (heads, queries, value_size),
    ]
    problems: list[Problem] = []
    for dtype, choices in itertools.product(types, itertools.product(*transposed)):
        q, k, v, out = (
            Layout.ordered(shape, (0, 2, 1) if chosen != (name == "K") else None)
            for name, shape, chosen in zip("QKVO", shapes, choices, strict=True)
        )
        problems.append(AttentionProblem(dtype, q, k, v, out, *switches))
    return list(dict.fromkeys(problems))


def attention_switches(flags: Flags) -> list[bool]:
    return [flags.truths(name, [False])[0] for name in ATTENTION_SWITCHES]


def _result(dtype: str) -> str:
    """rocMLIR keeps the sums of 8-bit factors as they are."""
    return "int32" if dtype == "int8" else "float32" if "8" in dtype else dtype


def _conv_types(flags: Flags) -> list[str]:
    """A first word such as convfp16 gives the type, and -t is then the driver's timing switch."""
    timing = flags.text("t") if flags.first else None
    if not flags.first:
        return flags.types()
    suffix = flags.first.removeprefix("conv").removeprefix("2d")
    named = type_named(timing) if timing and not timing.isdigit() else None
    if suffix and named not in (None, type_named(suffix)):
        raise ValueError(f"{flags.first} and -t {timing} name different types")
    return [named or type_named(suffix or "f32")]


def _layout(flag: str, spelled: str, sizes: Mapping[str, int]) -> Layout:
    """The letters run from the outermost dimension in. K is a filter's N, and an output's C."""
    grouped = "n" if flag == "f" else "c"
    letters = spelled.lower().translate(str.maketrans("01yxk", f"hwhw{grouped}"))
    if "g" not in letters:
        letters = letters.replace(grouped, f"g{grouped}")
    if sorted(letters) != sorted(sizes):
        raise ValueError(
            f"-{flag} {spelled} is no layout: it needs N, C, H (or 0) and W (or 1) once each, and "
            "may have G. For NCHWC, give sizes and strides"
        )
    stored = Layout.ordered([sizes[letter] for letter in letters])
    dims = (f"g{letter}" if letter == grouped else letter for letter in "nchw")
    return stored.collapse(map(letters.index, dim) for dim in dims)
