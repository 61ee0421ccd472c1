"""Instructions that move data between lanes, or between LDS and parts of registers."""

from collections.abc import Callable

import numpy as np

from tests.emulator.wave import Step, Wave, bits


def _dpp_sources(control: int, lanes: np.ndarray) -> np.ndarray:
    """The lane that each lane reads, or -1 for none."""
    row, index, n = lanes & ~15, lanes & 15, control & 15
    if control < 0x100:  # quad_perm
        return lanes & ~3 | control >> 2 * (lanes & 3) & 3
    sources = {
        0x100 + n: np.where(index + n < 16, lanes + n, -1),  # row_shl
        0x110 + n: np.where(index >= n, lanes - n, -1),  # row_shr
        0x120 + n: row | (index - n) & 15,  # row_ror
        0x140: lanes ^ 15,  # row_mirror
        0x141: lanes ^ 7,  # row_half_mirror
        0x142: np.where(lanes >= 16, row - 1, -1),  # row_bcast:15
        0x143: np.where(lanes >= 32, 31, -1),  # row_bcast:31
        0x150 + n: row | n,  # row_share
        0x160 + n: lanes ^ n,  # row_xmask
    }
    if control not in sources:
        raise NotImplementedError(f"DPP control {control:#x}")
    return sources[control]


def dpp_step(
    word: int, length: int, emulated: Callable[[int], tuple[str, Step]]
) -> tuple[str, Step]:
    """Permute the source into a borrowed register, then emulate the instruction without DPP."""
    dpp, src0 = word >> 8 * (length - 4), 8 * (length - 8)
    if bits(dpp, 18, 1) or bits(dpp, 20, 4) or (length == 8 and bits(word, 25, 7) == 0x3E):
        raise NotImplementedError("DPP with fetch-inactive, with modifiers or on a comparison")
    fields = (9, 17) if length == 8 else (0, 41, 50)
    spare = min(set(range(4)) - {bits(word, low, 7) for low in fields})
    plain = word & ~(0x1FF << src0) & (1 << 8 * (length - 4)) - 1 | 256 + spare << src0
    code = np.frombuffer(plain.to_bytes(16, "little"), np.uint8)
    mnemonic, execute = emulated(code.ctypes.data)

    def step(wave: Wave) -> None:
        lanes, active = wave.lanes, wave.active()
        source = _dpp_sources(bits(dpp, 8, 9), lanes)
        valid = (source >= 0) & active[source]
        enabled = bits(dpp, 28, 4) >> lanes // 16 & bits(dpp, 24, 4) >> lanes // 4 % 4 & 1
        enabled = active & (enabled == 1) & (valid | bool(bits(dpp, 19, 1)))
        saved = wave.vgpr[spare].copy(), wave.exec[0], wave.pc[0]
        wave.vgpr[spare] = np.where(valid, wave.vgpr[dpp & 0xFF][source], 0)
        wave.exec[0], wave.pc[0] = sum(1 << int(i) for i in lanes[enabled]), code.ctypes.data
        execute(wave)
        wave.vgpr[spare], wave.exec[0], wave.pc[0] = saved

    return mnemonic + "_dpp", step


def step_by_name(word: int, mnemonic: str) -> Step | None:
    def permlane(wave: Wave) -> None:
        low, high = (bits(word, i, 9) for i in (41, 50))
        low, high = (bits(word, 64, 32) if s == 255 else int(wave.sgpr[s]) for s in (low, high))
        select = np.array([bits(high << 32 | low, 4 * (i % 16), 4) for i in range(32)])
        source = (wave.lanes ^ (16 if "x16" in mnemonic else 0)) & 16 | select
        if not (wave.active()[source] == wave.active()).all():
            raise NotImplementedError(f"{mnemonic} from inactive lanes")
        wave.write(word & 0xFF, wave.vgpr[bits(word, 32, 8)][source])

    def swizzle(wave: Wave) -> None:
        lanes = wave.lanes
        if bits(word, 14, 2) == 3:
            raise NotImplementedError("ds_swizzle_b32 in rotate or FFT mode")
        if bits(word, 15, 1):
            source = _dpp_sources(word & 0xFF, lanes)
        else:
            source = (lanes & (32 | bits(word, 0, 5)) | bits(word, 5, 5)) ^ bits(word, 10, 5)
        values = np.where(wave.active(), wave.vgpr[bits(word, 32, 8)], 0)
        wave.write(bits(word, 56, 8), values[source])

    def load_half(wave: Wave) -> None:
        active, address = wave.active(), wave.vgpr[bits(word, 32, 8)] + (word & 0xFFFF)
        halves = wave.vgpr[bits(word, 56, 8)].view(np.uint16).reshape(-1, 2)
        halves[active, int(mnemonic.endswith("_hi"))] = wave.lds[address[active] // 2]

    def swap(wave: Wave) -> None:
        width = 16 if "16" in mnemonic else 32
        if not wave.active().all():
            raise NotImplementedError(f"{mnemonic} with inactive lanes")
        upper = wave.vgpr[bits(word, 17, 8)].reshape(-1, 2, width)[:, 1]
        lower = wave.vgpr[word & 0xFF].reshape(-1, 2, width)[:, 0]
        upper[:], lower[:] = lower.copy(), upper.copy()

    def load_transposed(wave: Wave) -> None:
        first = (wave.vgpr[bits(word, 32, 8)] + (word & 0xFFFF)) // 2
        tiles = wave.lds[first[:, None] + np.arange(4)].reshape(4, 4, 16)  # one per 16 lanes
        result = tiles.transpose(0, 2, 1).reshape(64, 4).copy().view(np.uint32)
        (wave.agpr if bits(word, 25, 1) else wave.vgpr)[bits(word, 56, 8) :][:2] = result.T

    return {
        "v_permlane16_swap_b32_e32": swap,
        "v_permlane32_swap_b32_e32": swap,
        "ds_read_b64_tr_b16": load_transposed,
        "v_permlane16_b32": permlane,
        "v_permlanex16_b32": permlane,
        "ds_swizzle_b32": swizzle,
        "ds_load_u16_d16": load_half,
        "ds_load_u16_d16_hi": load_half,
        **dict.fromkeys(("s_setprio", "global_inv", "global_wb"), lambda wave: None),
    }.get(mnemonic)
