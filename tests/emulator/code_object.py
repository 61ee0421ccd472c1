"""A kernel of a linked code object, and the state that a dispatch starts it in."""

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection, SymbolTableSection

Argument = np.ndarray | np.generic | int | float | None
Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Kernel:
    target: str
    image: np.ndarray  # the loadable segments, at their virtual addresses
    entry: int
    rsrc2: int
    properties: int
    metadata: dict[str, Any]


def load(code: bytes, name: str) -> Kernel:
    elf = ELFFile(io.BytesIO(code))
    if elf["e_machine"] != "EM_AMDGPU" or elf["e_type"] != "ET_DYN":
        raise ValueError("not a linked AMDGPU code object")
    if any(s["sh_type"] in ("SHT_REL", "SHT_RELA") and s["sh_size"] for s in elf.iter_sections()):
        raise NotImplementedError("dynamic relocations")
    notes = (n for s in elf.iter_sections() if isinstance(s, NoteSection) for n in s.iter_notes())
    note = msgpack.unpackb(next(n["n_descdata"] for n in notes if n["n_name"] == "AMDGPU"))
    kernels = {k[".name"]: k for k in note["amdhsa.kernels"]}
    if name not in kernels:
        raise KeyError(f"no kernel {name!r}; the code object has {sorted(kernels)}")

    segments = list(elf.iter_segments("PT_LOAD"))
    image = np.zeros(max(s["p_vaddr"] + s["p_memsz"] for s in segments) + 64, np.uint8)
    for s in segments:
        image[s["p_vaddr"] : s["p_vaddr"] + s["p_filesz"]] = np.frombuffer(s.data(), np.uint8)

    tables = (s for s in elf.iter_sections() if isinstance(s, SymbolTableSection))
    symbols = {s.name: s["st_value"] for table in tables for s in table.iter_symbols()}
    descriptor = symbols[kernels[name][".symbol"]]
    entry_offset, rsrc2, properties = struct.unpack_from("<16xq28xIH", image.data, descriptor)
    target = note["amdhsa.target"].split(":")[0].rsplit("-", 1)[1]
    return Kernel(target, image, descriptor + entry_offset, rsrc2, properties, kernels[name])


def _pack(slot: dict[str, Any], value: Argument) -> bytes:
    size, where = slot[".size"], f"argument at offset {slot['.offset']}"
    if slot[".value_kind"] == "global_buffer":
        if value is None:
            return bytes(size)
        if not isinstance(value, np.ndarray) or not value.flags.c_contiguous:
            raise TypeError(f"{where} needs a C-contiguous array or None")
        return value.ctypes.data.to_bytes(size, "little")
    if slot[".value_kind"] != "by_value":
        raise NotImplementedError(f"{where} is a {slot['.value_kind']}")
    # The note gives sizes but no types, so the value's own type picks the encoding.
    if isinstance(value, np.generic) and value.nbytes == size:
        return value.tobytes()
    if isinstance(value, int):
        return value.to_bytes(size, "little", signed=value < 0)
    if type(value) is float:
        return np.array(value, f"<f{size}").tobytes()
    raise TypeError(f"{where} needs a scalar of {size} bytes")


def kernel_arguments(
    kernel: Kernel, args: Sequence[Argument], grid: Dim3, block: Dim3, dynamic_lds: int
) -> np.ndarray:
    slots = kernel.metadata.get(".args", [])
    explicit = [s for s in slots if not s[".value_kind"].startswith("hidden_")]
    if len(explicit) != len(args):
        raise TypeError(f"the kernel takes {len(explicit)} arguments, got {len(args)}")
    hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": dynamic_lds}
    for axis, count, size in zip("xyz", grid, block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
    values = iter(args)
    segment = np.zeros(kernel.metadata[".kernarg_segment_size"] + 64, np.uint8)  # loads overrun
    for slot in slots:
        if slot in explicit:
            data = _pack(slot, next(values))
        else:
            data = hidden.get(slot[".value_kind"], 0).to_bytes(slot[".size"], "little")
        segment[slot[".offset"] : slot[".offset"] + len(data)] = list(data)
    return segment


def user_sgprs(kernel: Kernel, packet: np.ndarray, kernargs: np.ndarray) -> list[int]:
    """Lay out the registers that the descriptor enables, in the order of its property bits.

    Preloaded kernargs need nothing: we enter through the prologue that loads them.
    """
    fields = (
        (4, 0),  # private segment buffer
        (2, packet.ctypes.data),
        (2, 0),  # queue
        (2, kernargs.ctypes.data),
        (2, 0),  # dispatch id
        (2, 0),  # flat scratch init
        (1, kernel.metadata[".private_segment_fixed_size"]),
    )
    return [
        value >> 32 * word & 0xFFFFFFFF
        for bit, (words, value) in enumerate(fields)
        if kernel.properties >> bit & 1
        for word in range(words)
    ]
