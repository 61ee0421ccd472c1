"""Per-thread TensorIR to a binary, for ROCm and CUDA."""

from __future__ import annotations

from memhammer.arch import Arch
from memhammer.backend import amd_build, linker, ptxas, tvm_llvm
from memhammer.backend.llvm import kernel_name
from memhammer.backend.nvptx import NvidiaGenerator
from memhammer.ir.stmt import Function

__all__ = ["build", "kernel_name", "llvm_text"]


def llvm_text(function: Function, arch: Arch, tensor_maps: bool = False) -> str:
    """With `tensor_maps`, the launcher passes those that the signature lists."""
    if arch.platform == "rocm":
        return amd_build.llvm_text(function, arch)
    generator = NvidiaGenerator(function, arch)
    generator.has_tensor_maps = tensor_maps
    return generator.module()


def build(function: Function, arch: Arch) -> tuple[bytes, str]:
    """The code object or cubin, and its assembly. For CUDA that is PTX, with ptxas's report."""
    if arch.platform == "rocm":
        compiled = amd_build.compile_kernel(function, arch)
        return linker.link(compiled.code), compiled.assembly
    source = llvm_text(function, arch, tensor_maps=True)
    text = tvm_llvm.assembly_of(tvm_llvm.build([source], arch, bytes), arch)
    binary, report = ptxas.assemble(text, arch.name)
    return binary, text + "".join(
        f"// {line}\n" for line in report.splitlines() if "time" not in line
    )
