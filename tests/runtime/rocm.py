"""A ROCm machine for the tests: the stand-in HIP library, and tensors that claim to be on it."""

import ctypes
import functools
import io
import struct
from ctypes import POINTER, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

import torch

CHIPS = ("gfx942:sramecc+:xnack-", "gfx1151")
_DLPACK_ROCM = 10
HOOK = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_size_t, c_int, POINTER(c_uint), c_void_p, c_void_p, c_size_t
)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    @property
    def device(self):
        return torch.device("cuda", self.number)

    def get_device(self):
        return self.number


def on_gpu(tensor, number=0):
    moved = tensor.as_subclass(OnGpu)
    moved.number = number
    return moved


def as_if_on_rocm(array, number=0):
    """A TVM tensor that claims to be on the GPU."""
    import tvm_ffi

    capsule, pointer = array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = c_void_p, [ctypes.py_object, ctypes.c_char_p]
    (c_int * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = _DLPACK_ROCM, number
    return tvm_ffi.from_dlpack(capsule)


@functools.cache
def metadata(binary):
    """What the code object says of its kernel, or of the one with the most arguments."""
    import msgpack
    from elftools.elf.elffile import ELFFile

    note = ELFFile(io.BytesIO(binary)).get_section_by_name(".note").data()
    name_size, size = struct.unpack_from("<II", note)
    kernels = msgpack.unpackb(note[12 + -(-name_size // 4) * 4 :][:size])["amdhsa.kernels"]
    return max(kernels, key=lambda kernel: len(kernel[".args"]))


class Rocm:
    def __init__(self, library):
        self.library, self.launches, self.status = library, [], 0
        self.streams = [0x7F00_0000_1000, 0x7F00_0000_2000]
        self.hook = HOOK(self._record)
        c_void_p.in_dll(library, "on_launch").value = ctypes.cast(self.hook, c_void_p).value

    def variable(self, name):
        return c_int.in_dll(self.library, name)

    def _record(self, image, image_size, device, dimensions, stream, arguments, size):
        """Arguments are cut out of the buffer where the code object says that they lie."""
        binary, packed = ctypes.string_at(image, image_size), ctypes.string_at(arguments, size)
        places = metadata(binary)[".args"]
        self.launches.append(
            SimpleNamespace(
                binary=binary,
                device=device,
                grid=tuple(dimensions[:3]),
                block=tuple(dimensions[3:6]),
                shared=dimensions[6],
                stream=stream,
                size=size,
                args=[
                    packed[place[".offset"] :][: place[".size"]]
                    for place in places
                    if not place[".value_kind"].startswith("hidden")
                ],
            )
        )
        return self.status
