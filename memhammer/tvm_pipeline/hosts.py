"""The host functions that TVM's own runtime runs: check, allocate the temporaries, launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from memhammer.compiler import Build
from memhammer.errors import CompileError
from memhammer.ir.write import sequence
from memhammer.runtime.formulas import Values
from memhammer.runtime.tensors import item_size
from memhammer.tvm_pipeline.checks import checked_params, expression, fill_placeholder
from memhammer.tvm_pipeline.targets import target, without_device_warnings

_KERNEL_LAUNCH = 2  # a calling convention
_DYNAMIC_LDS = "tirx.use_dyn_shared_memory"


def symbol_of(build: Build) -> str:
    """A kernel must not have its host function's name."""
    return build.name if build.name != build.kernel.name else f"{build.name}_kernel"


def _extents(build: Build) -> dict[str, Any]:
    """What TVM's launcher takes after the arguments, as formulas."""
    sizes = {
        **dict(zip(("blockIdx." + axis for axis in "xyz"), build.signature.grid, strict=True)),
        **dict(zip(("threadIdx." + axis for axis in "xyz"), build.block, strict=True)),
    }
    extents = {axis: sizes[axis] for axis in build.frame.indices}
    return extents | ({_DYNAMIC_LDS: build.dynamic_lds} if build.dynamic_lds else {})


def declaration(build: Build) -> tirx.PrimFunc:
    """Tells TVM's runtime how to launch the kernel."""
    given = (*build.signature.params, *build.signature.symbols)
    pointer = tirx.decl_buffer((1,), "uint8").data.ty
    params = [tvm.ir.Var(p.name, p.dtype if p.shape is None else pointer) for p in given]
    attrs = {
        "global_symbol": symbol_of(build),
        "target": target(build.arch),
        "calling_conv": _KERNEL_LAUNCH,
        "tirx.kernel_launch_params": list(_extents(build)),
    }
    return tirx.PrimFunc(params, tirx.Evaluate(0), tvm.ir.TupleType([])).with_attr(attrs)


def host_function(builds: Sequence[Build]) -> tirx.PrimFunc:
    """For the builds of one function's kernels."""
    first = builds[0]
    if first.is_lowered:
        fix = "pass the original function, or use memhammer.compile"
        raise CompileError(f"'{first.source_name}' is already lowered", fix)
    launches, host = first.reading.launches, first.host
    signatures = tuple(build.signature for build in builds)
    signature = first.signature if launches.is_single else host.signature(signatures)
    params, pointers, values, body = checked_params(signature)
    for position, temporary in enumerate(host.temporaries_in(first.signature), host.parameters):
        sizes = (["max", size, 1] for size in temporary.shape or ())
        size = ["mul", item_size(temporary.dtype), *sizes]
        memory = tirx.decl_buffer((expression(size, values),), "uint8", temporary.name)
        body.append(tirx.AllocBuffer(memory))
        pointers[position] = memory.data

    def launch(build: Build, known: Values) -> Any:
        given = enumerate((*build.signature.params, *build.signature.symbols))
        args = [
            tirx.Cast(param.dtype, known[param.name]) if param.shape is None else pointers[position]
            for position, param in given
        ]
        extents = _extents(build)
        sizes = [expression(extent, known) for extent in extents.values()]
        call = tirx.op.call_ffi_kernel(symbol_of(build), *args, *sizes, launch_params=list(extents))
        has_work = tirx.all(tirx.const(True, "bool"), *(size > 0 for size in sizes))
        return tirx.IfThenElse(has_work, tirx.Evaluate(call), None)

    def statement(step: Any, known: Values) -> Any:
        match step:
            case ["for", name, extent, steps]:
                index, zero = tvm.ir.Var(name, "int64"), tirx.const(0, "int64")
                inner = sequence(statement(each, {**known, name: index}) for each in steps)
                return tirx.For(index, zero, expression(extent, known), tirx.ForKind.SERIAL, inner)
            case ["if", condition, *sides]:
                branches = (sequence(statement(each, known) for each in side) for side in sides)
                return tirx.IfThenElse(tirx.Cast("bool", expression(condition, known)), *branches)
        return launch(builds[step], known)

    body += (statement(step, values) for step in host.steps)
    where = first.source.attrs["target"]
    if where.host is None:  # TVM gives a private function none
        with without_device_warnings():
            where = where.with_host("llvm")
    func = tirx.PrimFunc(params, sequence(body), tvm.ir.TupleType([]))
    return func.with_attr({"global_symbol": launches.function.name, "target": where})


def packed(hosts: Mapping[str, tirx.PrimFunc], attrs: Any) -> tvm.IRModule:
    """With TVM's calling convention, which checks each argument's type and device."""
    result = tirx.transform.MakePackedAPI()(tvm.IRModule(dict(hosts), attrs=attrs))
    # The host reads no element, but its code generator crashes on buffers of these types.
    result = tirx.transform.BF16StorageLegalize()(tirx.transform.FP8StorageLegalize()(result))
    for name, host in list(result.functions.items()):
        result[name] = tvm_ffi.structural_map(host, (tvm.ir.Call, fill_placeholder))
    return result
