"""Where tinygrad's emulator differs from AMD's ISA manuals, and what runs there instead."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tests.emulator.conversions import fp8_step
from tests.emulator.lanes import dpp_step, step_by_name
from tests.emulator.matrix import flushed, matrix_step
from tests.emulator.wave import Step, Wave, bits

# Of the float32 instructions, only these flush subnormals whatever the kernel's mode.
_FLUSHING = tuple(f"v_{s}{f}_f32" for s in ("", "s_") for f in ("exp", "log", "rcp", "rsq", "sqrt"))
_LDS_WRITES = tuple(
    f"ds_{verb}" for verb in ("write", "store", "add", "min", "max", "and", "or", "xor", "cmp")
)
_LDS_ACCESSES = ("ds_read", "ds_load", *_LDS_WRITES)


@functools.cache
def tinygrad_emulator() -> ModuleType:
    root = os.environ.get("TINYGRAD_SRC")
    if not root or not Path(root, "test/mockgpu/amd/emu.py").is_file():
        raise RuntimeError("set TINYGRAD_SRC to a tinygrad checkout with test/mockgpu/amd/emu.py")
    sys.path.insert(0, root)  # first, so that its `test` package hides the standard library's
    emu = importlib.import_module("test.mockgpu.amd.emu")
    _mend_pseudocode(importlib.import_module("test.mockgpu.amd.pcode"))
    # Its steps of a division lose tiny numerators, so the last step divides afresh.
    listed, division = emu.get_pcode, "D0.f32 = 32'F(64'F(S2.f32) / 64'F(S1.f32))"
    emu.get_pcode = lambda op: division if op.name.startswith("V_DIV_FIXUP_F32") else listed(op)
    # It takes any instruction before an f8f6f4 MFMA for that one's scales, which we never load.
    decode = emu.decode_inst
    emu.decode_inst = lambda raw, arch: decode(
        bytes(raw[:8]) + bytes(8) if arch == "cdna" else raw, arch
    )
    # It would flush subnormals in every instruction.
    emu.flushing, emu._MXCSRContext = emu._MXCSRContext, contextlib.nullcontext
    return emu


def _mend_pseudocode(pcode: ModuleType) -> None:
    """The emulator compiles the manuals' pseudocode, and misreads a few of its words."""
    dtypes, field_of, to_bf16 = pcode.dtypes, pcode.Parser._handle_dot, pcode._f32_to_bf16

    def field(parser: Any, base: Any, name: str) -> Any:
        if name not in ("i24", "u24"):
            return field_of(parser, base, name)
        low = field_of(parser, base, "u32") & 0xFFFFFF
        return low if name == "u24" else (low.cast(dtypes.int) ^ 0x800000) - 0x800000

    def bf16_keeping_nan(value: Any) -> Any:
        word, rounded = value.bitcast(dtypes.uint32), to_bf16(value)
        return ((word & 0x7FFFFFFF) > 0x7F800000).where(rounded.const_like(0x7FFF), rounded)

    def fused(*args: Any) -> Any:
        """Whether the host's compiler fuses `a * b + c` depends on the host."""
        narrow = all(arg.dtype == dtypes.float32 for arg in args)
        a, b, c = (arg.cast(dtypes.float64) if narrow else arg for arg in args)
        return (a * b + c).cast(dtypes.float32) if narrow else a * b + c

    pcode.Parser._handle_dot = field
    pcode._FUNCS.update(f32_to_bf16=bf16_keeping_nan, fma=fused)


def corrected(pc: int, target: str, mnemonic: str, step: Step) -> Step:
    """The emulator's own `step` for the instruction at `pc`, within what it needs to be right."""
    word = int.from_bytes(ctypes.string_at(pc, 8), "little")

    def flushing(wave: Wave) -> None:
        with tinygrad_emulator().flushing():
            step(wave)

    def with_safe_idle_lanes(wave: Wave) -> None:
        """It follows the LDS addresses of inactive lanes too, which may hold anything."""
        active, addresses = wave.active(), wave.vgpr[bits(word, 32, 8)]
        idle = addresses[~active]
        if not active.any():
            wave.pc[0] += 8
            return
        addresses[~active] = addresses[active][0]
        step(wave)
        addresses[~active] = idle

    def dot2_of_flushed(wave: Wave) -> None:
        short = mnemonic.startswith("v_dot2c") and not bits(word, 31, 1)
        sources = (bits(word, 0, 9), 256 + bits(word, 9, 8))
        sources = sources if short else (bits(word, 32, 9), bits(word, 41, 9))
        places = [wave.vgpr[s - 256] if s >= 256 else wave.sgpr[s : s + 1] for s in sources]
        saved = [place.copy() for place in places]
        for place in places:
            place.view(np.float16)[:] = flushed(place.view(np.float16))
        step(wave)
        result = 256 + (bits(word, 17, 8) if short else bits(word, 0, 8))
        for source, place, old in zip(sources, places, saved, strict=True):
            np.copyto(place, old, where=~wave.active() if source == result else True)

    def with_sdwa_modifiers(wave: Wave) -> None:
        """It ignores `abs` and `neg` on a selected half. This takes them on the first source."""
        place, sign = wave.vgpr[bits(word, 32, 8)], 0x8000 << 16 * (bits(word, 48, 3) == 5)
        old = place.copy()
        place[:] = place & ~np.uint32(sign * bits(word, 53, 1)) ^ sign * bits(word, 52, 1)
        step(wave)
        is_result = bits(word, 17, 8) == bits(word, 32, 8)
        np.copyto(place, old, where=~wave.active() if is_result else True)

    if mnemonic.startswith("v_cvt_f32_f16") and bits(word, 0, 9) == 249 and not bits(word, 31, 1):
        return with_sdwa_modifiers
    if mnemonic.startswith(_FLUSHING):
        return flushing
    if mnemonic.startswith(_LDS_ACCESSES):
        return with_safe_idle_lanes
    return dot2_of_flushed if target == "gfx90a" and mnemonic.startswith("v_dot2") else step


def mnemonic_of(inst: Any) -> str:
    return (inst.opx if hasattr(inst, "opx") else inst.op).name.lower()  # VOPD counts once


def _from_accumulators(
    word: int, target: str, emulated: Callable[[int], tuple[str, Step]]
) -> tuple[str, Step]:
    """An LDS access with the ACC bit has its data in AGPRs, but the emulator reads VGPRs. So lend
    it eight of those, which are clear of the address."""
    lent = 8 if bits(word, 32, 8) < 8 else 0
    plain = word & ~(0xFFFF << 40) | lent << 40 | lent + 4 << 48
    code = np.frombuffer(plain.to_bytes(16, "little"), np.uint8)
    mnemonic, execute = emulated(code.ctypes.data)
    execute = corrected(code.ctypes.data, target, mnemonic, execute)
    data = [(bits(word, field, 8) + i) % 256 for field in (40, 48) for i in range(4)]

    def step(wave: Wave) -> None:
        saved = wave.vgpr[lent : lent + 8].copy()
        wave.vgpr[lent : lent + 8], wave.pc[0] = wave.agpr[data], code.ctypes.data
        execute(wave)
        wave.vgpr[lent : lent + 8] = saved

    return mnemonic, step


def replacement(
    pc: int, target: str, family: str, emulated: Callable[[int], tuple[str, Step]]
) -> tuple[str, Step, int] | None:
    """Our own (mnemonic, step, length in bytes) for the instruction at `pc`, if it needs one."""
    raw = ctypes.string_at(pc, 16)
    word, cdna = int.from_bytes(raw, "little"), family == "cdna"
    packed = bits(word, 23, 9) == (0x1A7 if cdna else 0x198)
    opcode = bits(word, 16, 7)
    is_matrix = opcode >= (0x34 if cdna else 0x40) or (cdna and opcode in (0x2D, 0x2E))
    if packed and is_matrix and opcode not in (0x58, 0x59):  # those are AGPR moves
        return *matrix_step(word, target, 64 if cdna else 32), 8
    short, long = not bits(word, 31, 1), not cdna and (packed or bits(word, 26, 6) == 0x35)
    src0 = bits(word, 0 if short else 32, 9) if short or long else None
    if src0 == 250:
        return *dpp_step(word, 8 if short else 12, emulated), 8 if short else 12
    if src0 in (233, 234):
        raise NotImplementedError("DPP8")
    if family == "rdna3" and bits(word, 16, 16) == 0xE0AC:
        return "buffer_gl0_inv", lambda wave: None, 8
    inst = tinygrad_emulator().decode_inst(raw, family)
    if cdna and bits(word, 25, 1) and mnemonic_of(inst).startswith(_LDS_WRITES):
        return *_from_accumulators(word, target, emulated), 8
    step = step_by_name(word, mnemonic_of(inst)) or fp8_step(word, mnemonic_of(inst), target)
    return (mnemonic_of(inst), step, inst.size()) if step else None
