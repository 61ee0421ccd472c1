"""MFMA and WMMA. The layouts are written out here, so that they check the compiler's tables."""

import ml_dtypes
import numpy as np

from tests.emulator.conversions import fp8_type
from tests.emulator.wave import Step, Wave, bits

# Target prefix -> opcode -> (M = N, K, operand type).
_FP8_PAIRS = ("bf8_bf8", "bf8_fp8", "fp8_bf8", "fp8_fp8")
_MFMA = {0x4C: (32, 8, "f16"), 0x4D: (16, 16, "f16")}
_MFMA_942 = _MFMA | {
    0x60: (32, 8, "bf16"),
    0x61: (16, 16, "bf16"),
    0x56: (32, 16, "i8"),
    0x57: (16, 32, "i8"),
    **{0x70 + i: (16, 32, pair) for i, pair in enumerate(_FP8_PAIRS)},
    **{0x74 + i: (32, 16, pair) for i, pair in enumerate(_FP8_PAIRS)},
}
_WMMA = {0x40: (16, 16, "f16"), 0x41: (16, 16, "bf16"), 0x44: (16, 16, "iu8")}
_WMMA_FP8 = {0x46: "fp8_fp8", 0x47: "fp8_bf8", 0x48: "bf8_fp8", 0x49: "bf8_bf8"}
_MFMA_WIDE = {
    0x54: (16, 32, "f16"),
    0x55: (32, 16, "f16"),
    0x35: (16, 32, "bf16"),
    0x37: (32, 16, "bf16"),
    0x36: (16, 64, "i8"),
    0x38: (32, 32, "i8"),
    0x2D: (16, 128, "f8f6f4"),
    0x2E: (32, 64, "f8f6f4"),
}
_MATRIX_OPS = {
    "gfx908": _MFMA | {0x6C: (32, 4, "bf16"), 0x6D: (16, 8, "bf16")},
    "gfx90a": _MFMA
    | {0x66: (32, 8, "bf16"), 0x67: (16, 16, "bf16"), 0x54: (32, 8, "i8"), 0x55: (16, 16, "i8")},
    "gfx94": _MFMA_942,
    "gfx95": _MFMA_942 | _MFMA_WIDE,
    "gfx11": _WMMA,
    "gfx12": _WMMA | {opcode: (16, 16, pair) for opcode, pair in _WMMA_FP8.items()},
}


def flushed(values: np.ndarray) -> np.ndarray:
    """Zeros for subnormals, as gfx90a's MFMA and dot2 read and write them."""
    return np.where(
        abs(values) < ml_dtypes.finfo(values.dtype).tiny, values * values.dtype.type(0), values
    )


def matrix_step(word: int, target: str, size: int) -> tuple[str, Step]:
    """MFMA and WMMA, laid out as in AMD's matrix instruction calculator."""
    table = next(v for k, v in _MATRIX_OPS.items() if target.startswith(k))
    if bits(word, 16, 7) not in table:
        raise NotImplementedError(f"matrix instruction {word & (1 << 64) - 1:#x} on {target}")
    m, k, kind = table[bits(word, 16, 7)]
    types = _operand_types(word, kind, target, size)
    sums = np.int32 if kind in ("i8", "iu8") else np.float32
    flushes = target == "gfx90a" and sums is np.float32
    copies = 2 if target.startswith("gfx11") else 1
    groups, count = size // m, m * m // size
    acc_a, acc_b, acc_c = (bits(word, i, 1) if size == 64 else 0 for i in (59, 60, 15))
    acc_c |= target == "gfx908"  # whose sums are always in accumulator registers
    group, column = np.divmod(np.arange(size)[:, None], m)
    register = np.arange(count)
    if copies == 2:
        row = 2 * register + group
    elif m == 16:
        row = count * group + register
    else:
        row = register // 4 * 8 + 4 * group + register % 4

    def operand(wave: Wave, source: int, acc: int, dtype: type) -> np.ndarray:
        raw = wave.read(source, k * copies // groups * np.dtype(dtype).itemsize // 4, acc)
        if copies == 2 and not np.array_equal(raw[:16], raw[16:]):
            raise RuntimeError("gfx11 WMMA needs the same operands in lanes 0-15 and 16-31")
        # Rows of k, in an order that A and B share, which is all that the product needs.
        values = (raw[:16] if copies == 2 else np.hstack(np.split(raw, groups))).view(dtype)
        return (flushed(values) if flushes else values).astype(np.float64)

    def step(wave: Wave) -> None:
        a = operand(wave, bits(word, 32, 9), acc_a, types[0])
        b = operand(wave, bits(word, 41, 9), acc_b, types[1])
        d = (a @ b.T)[row, column] + wave.read(bits(word, 50, 9), count, acc_c).view(sums)
        d = flushed(d.astype(sums)) if flushes else d.astype(sums)
        (wave.agpr if acc_c else wave.vgpr)[word & 0xFF :][:count] = d.view("u4").T

    result = "i32" if sums is np.int32 else "f32"
    return f"v_{'mfma' if size == 64 else 'wmma'}_{result}_{m}x{m}x{k}_{kind}", step


def _operand_types(word: int, kind: str, target: str, size: int) -> list[type]:
    """Two instructions keep their operands' types in the fields that are otherwise modifiers."""
    low, high = bits(word, 8, 7 if size == 64 else 3), bits(word, 61, 3)
    if kind == "f8f6f4" and max(low, high) < 2:
        return [fp8_type(("fp8", "bf8")[number], target) for number in (low, high)]
    if kind == "iu8" and not low and not bits(word, 15, 1):
        return [np.int8 if high >> side & 1 else np.uint8 for side in range(2)]
    if low or high or kind == "iu8":
        raise NotImplementedError(f"matrix instruction {word & (1 << 64) - 1:#x} on {target}")
    if kind in _FP8_PAIRS:
        return [fp8_type(name, target) for name in kind.split("_")]
    return [{"f16": np.float16, "bf16": ml_dtypes.bfloat16, "i8": np.int8}[kind]] * 2
