"""One launch of a kernel, with a count of the instructions that it executed."""

import collections
import ctypes
import itertools
import math
import struct
import sys
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from tests.emulator.code_object import Argument, Dim3, kernel_arguments, load, user_sgprs
from tests.emulator.corrections import corrected, mnemonic_of, replacement, tinygrad_emulator
from tests.emulator.wave import Step, Wave

# Target prefix -> the emulator's decoder and the only wave size it has for it.
_FAMILIES = {
    "gfx90": ("cdna", 64),  # what gfx906 and gfx908 share with CDNA 2 is encoded alike
    "gfx94": ("cdna", 64),
    "gfx95": ("cdna", 64),
    "gfx11": ("rdna3", 32),
    "gfx120": ("rdna4", 32),
}
# First matching mnemonic prefix wins.
_CLASSES = (
    ("barrier", ("s_barrier",)),
    ("wait", ("s_wait",)),
    ("hint", ("s_nop", "s_delay_alu", "s_clause", "s_setprio", "s_set_inst_prefetch")),
    ("smem", ("s_load", "s_buffer_load")),
    ("salu", ("s_",)),
    ("matrix", ("v_mfma", "v_smfmac", "v_wmma", "v_swmmac")),
    ("valu", ("v_",)),
    ("lds", ("ds_",)),
    ("scratch", ("scratch_",)),
    ("vmem", ("global_", "buffer_", "flat_")),
)
_LDS_GRANULE = 512  # bytes per unit of COMPUTE_PGM_RSRC2[23:15], as the emulator reads it


def _dim3(extent: int | Sequence[int]) -> Dim3:
    dims = [extent] if isinstance(extent, int) else list(extent)
    if not 1 <= len(dims) <= 3 or min(dims) < 1:
        raise ValueError(f"expected one to three positive extents, got {extent}")
    x, y, z = (*dims, 1, 1)[:3]
    return x, y, z


def _classify(mnemonic: str) -> str:
    return next((name for name, prefixes in _CLASSES if mnemonic.startswith(prefixes)), "other")


def run_hsaco(
    code: bytes,
    kernel: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Argument],
    dynamic_lds: int = 0,
    trace: Callable[[int, int, int], None] | None = None,
) -> dict[str, Any]:
    """Launch `grid` workgroups of `block` threads. Arrays in `args` are modified in place.

    Returns `arch`, `seconds`, the kernel's `metadata`, and the executed wave-instructions:
    their total (`instructions`), by class (`counts`) and by mnemonic (`opcodes`).
    `trace(workgroup, wave, address)` is called before each instruction; workgroups count from 0.
    """
    loaded, grid, block = load(code, kernel), _dim3(grid), _dim3(block)
    meta = loaded.metadata
    family, wave = next((v for k, v in _FAMILIES.items() if loaded.target.startswith(k)), ("", 0))
    if wave != meta[".wavefront_size"]:
        raise NotImplementedError(f"{loaded.target} with wave{meta['.wavefront_size']}")
    if math.prod(block) > meta[".max_flat_workgroup_size"]:
        raise ValueError(f"block {block} exceeds the kernel's {meta['.max_flat_workgroup_size']}")
    if list(block) != meta.get(".reqd_workgroup_size", list(block)):
        raise ValueError(f"block {block} is not the required {meta['.reqd_workgroup_size']}")
    lds = meta[".group_segment_fixed_size"] + dynamic_lds
    scratch = meta[".private_segment_fixed_size"]
    if dynamic_lds < 0 or lds > (160 if loaded.target == "gfx950" else 64) * 1024:
        raise ValueError(f"{lds} bytes of LDS do not fit {loaded.target}")
    if scratch and loaded.properties & 1:
        raise NotImplementedError("scratch memory through a buffer descriptor")

    kernargs = kernel_arguments(loaded, args, grid, block, dynamic_lds)
    threads = (g * b for g, b in zip(grid, block, strict=True))
    header = struct.pack(
        "<2xH3H2x3I2I8xQ16x", 3, *block, *threads, scratch, lds, kernargs.ctypes.data
    )
    packet = np.frombuffer(header, np.uint8)  # hsa_kernel_dispatch_packet_t
    rsrc2 = loaded.rsrc2 & ~(0x1FF << 15) | math.ceil(lds / _LDS_GRANULE) << 15

    emu = tinygrad_emulator()
    decode, init_wave, constant = emu._decode_at, emu._init_wave, emu._c
    opcodes: collections.Counter[str] = collections.Counter()
    waves: dict[tuple[int, ...], Wave] = {}
    places: dict[int, tuple[int, int]] = {}  # by the address of a wave's scalar registers
    started = itertools.count()
    stacks: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(scratch * wave, "u1"))

    def emulated(pc: int) -> tuple[str, Step]:
        (program, runtime), inst = decode(pc, family)
        execute, used = runtime.fxn, program.arg.globals
        return mnemonic_of(inst), lambda state: execute(*[state.buffers[i] for i in used])

    def hooked_decode(pc: int, arch: str) -> tuple[tuple[Any, Any], Any]:
        ours = replacement(pc, loaded.target, family, emulated)
        mnemonic, step, length = ours or (*emulated(pc), 0)
        if not ours:
            step = corrected(pc, loaded.target, mnemonic, step)

        def run(*buffers: ctypes.c_uint64) -> None:
            key = buffers[0].value, buffers[1].value, buffers[5].value
            if key not in waves:  # the emulator would give all waves the same scratch memory
                stack = ctypes.c_uint64(stacks[key[0]].ctypes.data)
                waves[key] = Wave((*buffers[:4], stack, buffers[5]), wave, lds)
            opcodes[mnemonic] += 1
            if trace:
                trace(*places[key[0]], pc - loaded.image.ctypes.data)
            step(waves[key])
            if length:
                waves[key].pc[0] = pc + length

        program = SimpleNamespace(arg=SimpleNamespace(globals=range(6)))
        return (program, SimpleNamespace(fxn=run)), None if length else decode(pc, arch)[1]

    def hooked_init_wave(entry: int, first_thread: int, *rest: Any) -> Any:
        state = init_wave(entry, first_thread, *rest)
        if family == "rdna4":  # TTMP8[29:25] is the wave's index in its workgroup
            state._write_sgpr(116, first_thread // wave << 25)
        if loaded.target in ("gfx906", "gfx908"):  # a register for each axis of the thread's index
            for lane in range(min(wave, math.prod(block) - first_thread)):
                for axis, index in enumerate(np.unravel_index(first_thread + lane, block, "F")):
                    state._write_vgpr(axis, lane, int(index))
        state._write_sgpr(248, 0x3E22F983)  # the constant 1 / 2 pi, which HW_ID has overwritten
        places[state.sgpr_buf._buf.va_addr] = divmod(
            next(started), math.ceil(math.prod(block) / wave)
        )
        return state

    def hooked_constant(value: int, *rest: Any) -> Any:
        """The emulator takes v128 and up for upper halves in 16-bit operands. Only RDNA does."""
        halves = sys._getframe(1).f_code.co_name in (
            "_load_vsrc0",
            "_compile_vop12",
            "_compile_vopc",
        )
        moved = family == "cdna" and halves and value in (128, 384)
        return constant(value + 128 if moved else value, *rest)

    start = time.perf_counter()
    hooks = mock.patch.multiple(
        emu, _decode_at=hooked_decode, _init_wave=hooked_init_wave, _c=hooked_constant
    )
    with hooks, np.errstate(all="ignore"):
        emu.run_asm(
            loaded.image.ctypes.data + loaded.entry,
            loaded.image.size - loaded.entry,
            *grid,
            *block,
            kernargs.ctypes.data,
            rsrc2=rsrc2,
            scratch_size=scratch,
            arch=family,
            user_data=user_sgprs(loaded, packet, kernargs),
        )
    counts: collections.Counter[str] = collections.Counter()
    for mnemonic, count in opcodes.items():
        counts[_classify(mnemonic)] += count
    return {
        "arch": loaded.target,
        "seconds": time.perf_counter() - start,
        "metadata": meta,
        "instructions": counts.total(),
        "counts": dict(counts),
        "opcodes": dict(opcodes),
    }
