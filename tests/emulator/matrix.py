"""MFMA and WMMA. The layouts are written out here, so that they check the compiler's tables."""

import numpy as np

from tests.emulator.wave import Step, Wave, bits

# Target prefix -> opcode -> (M = N, K, operand type).
_MFMA = {0x4C: (32, 8, "f16"), 0x4D: (16, 16, "f16")}
_MFMA_942 = _MFMA | {0x60: (32, 8, "bf16"), 0x61: (16, 16, "bf16")}
_MFMA_WIDE = {
    0x54: (16, 32, "f16"),
    0x55: (32, 16, "f16"),
    0x35: (16, 32, "bf16"),
    0x37: (32, 16, "bf16"),
}
_MATRIX_OPS = {
    "gfx908": _MFMA | {0x6C: (32, 4, "bf16"), 0x6D: (16, 8, "bf16")},
    "gfx90a": _MFMA | {0x66: (32, 8, "bf16"), 0x67: (16, 16, "bf16")},
    "gfx94": _MFMA_942,
    "gfx95": _MFMA_942 | _MFMA_WIDE,
    "gfx1": {0x40: (16, 16, "f16"), 0x41: (16, 16, "bf16")},
}


def flushed(values: np.ndarray) -> np.ndarray:
    """Zeros for subnormals, as gfx90a's MFMA and dot2 read and write them."""
    return np.where(abs(values) < np.finfo(values.dtype).tiny, np.copysign(0, values), values)


def matrix_step(word: int, target: str, size: int) -> tuple[str, Step]:
    """MFMA and WMMA with f32 results, laid out as in AMD's matrix instruction calculator."""
    table = next(v for k, v in _MATRIX_OPS.items() if target.startswith(k))
    modifiers = bits(word, 8, 7 if size == 64 else 3) or bits(word, 61, 3)
    if bits(word, 16, 7) not in table or modifiers:
        raise NotImplementedError(f"matrix instruction {word & (1 << 64) - 1:#x} on {target}")
    m, k, kind = table[bits(word, 16, 7)]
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

    def operand(wave: Wave, source: int, acc: int) -> np.ndarray:
        raw = wave.read(source, k * copies // groups // 2, acc).view(np.uint16)
        if copies == 2 and not np.array_equal(raw[:16], raw[16:]):
            raise RuntimeError("gfx11 WMMA needs the same operands in lanes 0-15 and 16-31")
        # Rows of k, in an order that A and B share, which is all that the product needs.
        raw = raw[:16] if copies == 2 else np.hstack(np.split(raw, groups))
        values = raw.view(np.float16) if kind == "f16" else (raw.astype("u4") << 16).view("f4")
        if target == "gfx90a":
            values = flushed(values)
        return values.astype(np.float64)

    def step(wave: Wave) -> None:
        a, b = operand(wave, bits(word, 32, 9), acc_a), operand(wave, bits(word, 41, 9), acc_b)
        d = (a @ b.T)[row, column] + wave.read(bits(word, 50, 9), count, acc_c).view(np.float32)
        d = flushed(d.astype("f4")) if target == "gfx90a" else d.astype("f4")
        (wave.agpr if acc_c else wave.vgpr)[word & 0xFF :][:count] = d.view("u4").T

    return f"v_{'mfma' if size == 64 else 'wmma'}_f32_{m}x{m}x{k}_{kind}", step
