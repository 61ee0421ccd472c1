"""Conversions to and from fp8. tinygrad's know neither gfx942's formats nor subnormal results."""

import re

import ml_dtypes
import numpy as np

from tests.emulator.wave import Step, Wave, bits

_SDWA, _LITERAL, _WORD_1 = 249, 255, 5
_WIDE = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def fp8_type(name: str, target: str) -> type:
    """What "fp8" or "bf8" means on this chip."""
    suffix = "fnuz" if target.startswith("gfx94") else "fn" * (name == "fp8")
    return getattr(ml_dtypes, f"float8_{'e4m3' if name == 'fp8' else 'e5m2'}{suffix}")


def fp8_step(word: int, mnemonic: str, target: str) -> Step | None:
    long = bool(bits(word, 31, 1))

    def source(wave: Wave, number: int) -> np.ndarray:
        register = bits(word, 32 + 9 * number, 9)
        if register == _LITERAL:
            return np.full(wave.lanes.size, bits(word, 64, 32), np.uint32)
        return wave.read(register, 1)[:, 0]

    def widen(wave: Wave) -> None:
        if long:
            words, upper = source(wave, 0), bits(word, 11, 1)
        elif bits(word, 0, 9) == _SDWA:
            words = wave.read(bits(word, 32, 8) + 256 * (not bits(word, 55, 1)), 1)[:, 0]
            upper = bits(word, 48, 3) == _WORD_1
        else:
            words, upper = wave.read(bits(word, 0, 9), 1)[:, 0], 0
        pairs = words.copy().view(fp8_type(found[3], target)).reshape(-1, 2, 2)[:, int(upper)]
        scale = source(wave, 1).view(np.float32)[:, None] if found[1] else np.float32(1)
        result = (pairs.astype(np.float32) * scale).astype(_WIDE[found[2]]).view(np.uint32)
        for offset, values in enumerate(result.T):
            wave.write(bits(word, 0 if long else 17, 8) + offset, values)

    def narrow(wave: Wave) -> None:
        """Without the mode that saturates, which a kernel starts without."""
        result = wave.vgpr[word & 0xFF].copy()
        for number in range(2):
            raw = source(wave, number) & 0xFFFFFFFF >> bits(word, 8 + number, 1)  # abs
            values = (raw ^ bits(word, 61 + number, 1) << 31).view(np.float32)  # neg
            codes = values.astype(fp8_type(found[1], target)).view(np.uint8)
            result.view(np.uint8)[2 * bits(word, 14, 1) + number :: 4] = codes
        wave.write(word & 0xFF, result)

    if found := re.match(r"v_cvt(_scalef32)?_pk_(f32|f16|bf16)_(fp8|bf8)", mnemonic):
        return widen
    return narrow if (found := re.match(r"v_cvt_pk_(fp8|bf8)_f32", mnemonic)) else None
