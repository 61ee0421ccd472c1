"""`tvm.build(mod, memhammer.target(...), pipeline="memhammer")`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.support import rocm
from tvm.tirx import compilation_pipeline

from memhammer import backend
from memhammer._toolchain import find_linker
from memhammer._tvm_host import address_as_number, host_params
from memhammer.backend import linker, tvm_llvm
from memhammer.compiler import Build, arch_of, compiling, functions_of
from memhammer.errors import CompileError, issue
from memhammer.ir.expr import Buffer, const
from memhammer.ir.lowered import symbols_of
from memhammer.ir.write import Writer, sequence

_LLVM = "memhammer.llvm"
_NO_DEVICE = ("Unable to detect ROCm", "Cannot get maximum number")
_KERNEL_LAUNCH = 2


@contextlib.contextmanager
def _without_device_warnings() -> Iterator[None]:
    """TVM warns of a missing ROCm on file descriptor 2, and has no switch for it."""
    with compiling(), tempfile.TemporaryFile() as captured:  # one thread at a time may swap it
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            lines = captured.read().decode(errors="replace").splitlines(keepends=True)
            sys.stderr.writelines(
                line for line in lines if not any(text in line for text in _NO_DEVICE)
            )


def target(arch: str) -> tvm.target.Target:
    """The TVM target for an architecture, with its true wave size and limits."""
    chip = arch_of(arch)
    options = {
        "kind": chip.platform,
        "mcpu" if chip.platform == "rocm" else "arch": chip.name,
        "thread_warp_size": chip.wave,
        "max_num_threads": chip.max_threads,
        "max_threads_per_block": chip.max_threads,
        "max_shared_memory_per_block": chip.lds_bytes,
    }
    with _without_device_warnings():
        return tvm.target.Target(options)


def _host_and_device(name: str, func: tirx.PrimFunc) -> Iterator[tuple[str, tirx.PrimFunc]]:
    """A host function that checks and launches, and the declaration of its kernel."""
    where = func.attrs["target"]
    build = Build(func, name, arch_of(where))
    if build.is_lowered:
        raise CompileError(
            f"'{name}' is already lowered", "pass the original function, or use memhammer.compile"
        )
    issue(build.warnings)
    kernel, writer = build.plan.kernel, Writer()
    source = kernel.function
    params, checks = host_params(source, build.signature, writer)
    args = [
        p.data if isinstance(old, Buffer) else p
        for p, old in zip(params, source.params, strict=True)
    ]
    args += [writer.expr(symbol) for symbol in symbols_of(source)]
    extents = {tag: extent for tag, (_, extent) in kernel.grid.items()}
    extents |= {tag: const(index.extent) for tag, index in build.plan.threads.indices.items()}
    if build.dynamic_lds:
        extents["tirx.use_dyn_shared_memory"] = const(build.dynamic_lds, "int64")
    symbol = build.name if build.name != source.name else f"{build.name}_kernel"
    sizes = [writer.expr(extent) for extent in extents.values()]
    launch = tirx.op.call_ffi_kernel(symbol, *args, *sizes, launch_params=list(extents))
    start = tirx.IfThenElse(tirx.all(*(size > 0 for size in sizes)), tirx.Evaluate(launch), None)
    host = tirx.PrimFunc(params, sequence([*checks, start]), tvm.ir.TupleType([]))
    if where.host is None:  # TVM gives a private function none
        with _without_device_warnings():
            where = where.with_host("llvm")
    yield name, host.with_attr({"global_symbol": source.name, "target": where})
    declared = [tvm.ir.Var(f"arg{i}", arg.ty) for i, arg in enumerate(args)]
    attrs = {
        "global_symbol": symbol,
        "target": target(build.arch),
        "calling_conv": _KERNEL_LAUNCH,
        "tirx.kernel_launch_params": list(extents),
        _LLVM: backend.llvm_text(dataclasses.replace(build.function, name=symbol), build.chip),
    }
    yield symbol, tirx.PrimFunc(declared, tirx.Evaluate(0), tvm.ir.TupleType([])).with_attr(attrs)


def _run(module: tvm.IRModule) -> tvm.IRModule:
    functions = functions_of(module)
    if len({func.attrs.get("global_symbol") for func in functions.values()}) < len(functions):
        functions = {name: f.with_attr("global_symbol", name) for name, f in functions.items()}
    with compiling():
        parts = [part for name, f in functions.items() for part in _host_and_device(name, f)]
    hosts = tirx.transform.AnnotateEntryFunc()(tvm.IRModule(dict(parts[::2]), attrs=module.attrs))
    result = tirx.transform.MakePackedAPI()(hosts)
    # The host reads no element, but its code generator crashes on buffers of these types.
    result = tirx.transform.BF16StorageLegalize()(tirx.transform.FP8StorageLegalize()(result))
    for name, host in list(result.functions.items()):
        result[name] = tvm_ffi.structural_map(host, (tvm.ir.Call, address_as_number))
    result.update(tvm.IRModule(dict(parts[1::2])))
    return result


def _build_device(
    platform: str, module: tvm.IRModule, where: tvm.target.Target
) -> tvm.runtime.Module:
    """Stands in for TVM's builder, and hands it every module that is not ours."""
    functions = dict(module.functions.items())
    if not all(_LLVM in func.attrs for func in functions.values()):
        return tvm_llvm.STOCK_BUILDERS[platform](module, where)
    link = tvm_ffi.get_global_func("tvm_callback_rocm_link")
    if platform == "rocm" and link.same_as(rocm.callback_rocm_link):  # else the user has their own
        find_linker()  # fail here, and not inside a callback
        link = linker.link
    texts = [str(func.attrs[_LLVM]) for func in functions.values()]
    return tvm_llvm.build(texts, arch_of(where), link, functions)


def pipeline() -> tuple[Callable[..., Any], ...]:
    """The three stages that TVM asks a pipeline for."""
    for platform in ("rocm", "cuda"):
        builder = functools.partial(_build_device, platform)
        tvm_ffi.register_global_func(f"target.build.{platform}", builder, override=True)
    return _run, compilation_pipeline.finalize_host_passes, lambda: lambda module: module
