"""Run our LLVM IR through the LLVM inside TVM's wheel.

TVM offers no plain "compile this text". Its GPU builders do link in a device library, so the
kernel is handed over as that library, to a build that has no functions of its own.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from memhammer._files import scratch_folder
from memhammer.arch import Arch
from memhammer.backend.amd_waits import check_waits

STOCK_BUILDERS = {
    name: tvm_ffi.get_global_func(f"target.build.{name}") for name in ("rocm", "cuda", "nvptx")
}
_LOCK = threading.RLock()  # the callbacks are global
# TVM adds these to every module. Ours take their place, and the linker drops them.
_UNUSED_HELPERS = """
define hidden i16 @__truncsfhf2(float %x) { unreachable }
define hidden float @__extendhfsf2(i16 %x) { unreachable }
"""


@contextlib.contextmanager
def _callback(name: str, function: Callable[..., Any]) -> Iterator[None]:
    old = tvm_ffi.get_global_func(name, allow_missing=True)
    tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        if old is None:
            tvm_ffi.remove_global_func(name)
        else:
            tvm_ffi.register_global_func(name, old, override=True)


def build(
    texts: list[str],
    arch: Arch,
    link: Callable[[bytes], bytes],
    launchable: Mapping[Any, Any] | None = None,
) -> tvm.runtime.Module:
    """A ROCm or CUDA module. `launchable` declares kernels to TVM's runtime."""
    module = tvm.IRModule({})
    with scratch_folder() as folder, _LOCK:
        paths = [str(Path(folder, f"kernel{i}.ll")) for i in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            Path(path).write_text(text + _UNUSED_HELPERS * (path == paths[0]), encoding="utf-8")

        def libraries(*_: Any) -> list[str]:
            # By now TVM has generated code for the module's functions, but not yet listed them.
            for name, declaration in (launchable or {}).items():
                module[name] = declaration
            return paths

        if arch.platform == "cuda":
            # A target of kind "nvptx" cannot ask for the PTX version that has mma.sync on fp8.
            target = tvm.target.Target(
                {
                    "kind": "llvm",
                    "mtriple": "nvptx64-nvidia-cuda",
                    "mcpu": arch.name,
                    "mattr": ["+ptx84"],
                    "vector-width": 128,
                }
            )
            with _callback("tvm_callback_libdevice_path", lambda _: libraries()[0]):
                return STOCK_BUILDERS["nvptx"](module, target)
        # A target of kind "rocm" would insist on an outdated triple.
        options = {"mtriple": "amdgcn-amd-amdhsa", "mcpu": arch.name, "vector-width": 128}
        with (
            _callback("tvm_callback_rocm_bitcode_path", libraries),
            _callback("tvm_callback_rocm_link", lambda code: link(bytes(code))),
        ):
            built = STOCK_BUILDERS["rocm"](module, tvm.target.Target({"kind": "llvm", **options}))
    check_waits(assembly_of(built, arch), arch)
    return built


def assembly_of(module: tvm.runtime.Module, arch: Arch) -> str:
    if arch.platform == "cuda":
        return re.sub(
            r"(?ms)^\t// \.\w+\t__(truncsfhf2|extendhfsf2).*?^\}\n", "", module.inspect_source("")
        )
    return str(module.inspect_source("asm"))
