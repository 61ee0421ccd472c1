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
from memhammer.backend import linker, tvm_llvm
from memhammer.compiler import Build, arch_of, compiling, functions_of
from memhammer.errors import CompileError, issue
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.lowered import symbols_of
from memhammer.ir.stmt import Function
from memhammer.ir.write import Writer, call, sequence

_LLVM = "memhammer.llvm"
_NO_DEVICE = ("Unable to detect ROCm", "Cannot get maximum number")
_ADDRESS = "memhammer.address"
_KERNEL_LAUNCH = 2
_LAUNCH_SCALARS = ("int32", "int64", "uint32", "float32", "float64")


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


def _require(condition: Any, message: str) -> Any:
    return tirx.AssertStmt(condition, tvm.ir.StringImm("ValueError"), [tvm.ir.StringImm(message)])


def _host_params(source: Function, writer: Writer) -> tuple[list[Any], list[Any]]:
    """The parameters, and statements that bind and check the symbols in their sizes and strides.

    TVM's own binding fails on sizes and strides of different types, so it sees only int64 names.
    """
    claims: list[tuple[Expr, Expr, str]] = []

    def named(sizes: tuple[Expr, ...], what: str) -> tuple[Expr, ...]:
        names = [const(s.value, "int64") if s.is_const else var("size", "int64") for s in sizes]
        claims.extend((s, n, what) for s, n in zip(sizes, names, strict=True) if not s.is_const)
        return tuple(names)

    params = []
    for param in source.params:
        if isinstance(param, Buffer):
            shape = named(param.shape, f"a size of '{param.name}'")
            strides = named(param.strides, f"a stride of '{param.name}'")
            # TVM would take a declared alignment for granted, and drop our check of it.
            plain = dataclasses.replace(param, shape=shape, strides=strides, align=1)
            params.append(writer.buffer(plain))
        elif param.dtype in _LAUNCH_SCALARS:
            params.append(writer.expr(param))
        else:
            cause = f"TVM's launcher cannot pass '{param.value}', a {param.dtype} scalar"
            raise CompileError(cause, "make it 32 bits wide, or use memhammer.compile")
    first = {size: writer.expr(name) for size, name, _ in reversed(claims)}
    stmts = [tirx.Bind(writer.expr(s), tirx.Cast(s.dtype, first[s])) for s in symbols_of(source)]
    for size, name, what in claims:
        equal = tirx.EQ(tirx.Cast("int64", writer.expr(size)), writer.expr(name))
        stmts.append(_require(equal, f"{what} must equal the {size.dtype} {size}"))
    return params, stmts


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
    params, checks = _host_params(source, writer)
    args = [
        p.data if isinstance(old, Buffer) else p
        for p, old in zip(params, source.params, strict=True)
    ]
    checks += [_require(writer.expr(c), f"the kernel assumes {c}") for c in source.assumptions]
    for param, pointer in zip(build.signature.params, args, strict=True):
        if param.align > 1:
            rest = call("call_extern", "uint64", tvm.ir.StringImm(_ADDRESS), pointer) % param.align
            aligned = tirx.EQ(rest, tirx.const(0, "uint64"))
            checks.append(
                _require(aligned, f"'{param.name}' must be aligned to {param.align} bytes")
            )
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


def _address_as_number(node: Any) -> Any:
    """The legalizing passes fail on a reinterpreted pointer, so a call holds its place till now."""
    marked = len(node.args) == 2 and getattr(node.args[0], "value", None) == _ADDRESS
    return call("reinterpret", "uint64", node.args[1]) if marked else node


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
        result[name] = tvm_ffi.structural_map(host, (tvm.ir.Call, _address_as_number))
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
        linker.find_linker()  # fail here, and not inside a callback
        link = linker.link
    texts = [str(func.attrs[_LLVM]) for func in functions.values()]
    return tvm_llvm.build(texts, arch_of(where), link, functions)


def pipeline() -> tuple[Callable[..., Any], ...]:
    """The three stages that TVM asks a pipeline for."""
    for platform in ("rocm", "cuda"):
        builder = functools.partial(_build_device, platform)
        tvm_ffi.register_global_func(f"target.build.{platform}", builder, override=True)
    return _run, compilation_pipeline.finalize_host_passes, lambda: lambda module: module
