"""A wave's registers and its workgroup's LDS, for instructions that run in NumPy."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np


def bits(word: int, low: int, width: int) -> int:
    return word >> low & (1 << width) - 1


class Wave:
    """NumPy views of the state that the emulator hands to an instruction."""

    def __init__(self, buffers: Sequence[ctypes.c_uint64], size: int, lds: int) -> None:
        def view(index: int, words: int) -> np.ndarray:
            memory = (ctypes.c_uint32 * words).from_address(buffers[index].value)
            return np.ctypeslib.as_array(memory)

        self.buffers, self.lanes = buffers, np.arange(size)
        self.sgpr = view(0, 260)  # slots 128-255 hold the inline constants
        self.vgpr, self.agpr = (view(i, 256 * size).reshape(256, size) for i in (1, 5))
        self.lds = view(3, (lds + 3) // 4).view(np.uint16)
        self.exec, self.pc = (self.sgpr[i : i + 2].view(np.uint64) for i in (126, 256))

    def active(self) -> np.ndarray:
        return np.unpackbits(self.exec.view(np.uint8), bitorder="little")[self.lanes].astype(bool)

    def read(self, source: int, count: int, acc: int = 0) -> np.ndarray:
        """Return `count` registers, or a broadcast scalar, as a (lane, register) array."""
        if source < 256:
            return np.full((self.lanes.size, count), self.sgpr[source])
        return (self.agpr if acc else self.vgpr)[source - 256 :][:count].T.copy()

    def write(self, register: int, values: np.ndarray) -> None:
        np.copyto(self.vgpr[register], values, where=self.active())


Step = Callable[[Wave], None]
