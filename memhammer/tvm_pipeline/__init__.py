"""`tvm.build(mod, memhammer.target(...), pipeline="memhammer")`.

The result is what TVM's own pipeline gives: host functions, which import a module of kernels. Where
TVM cannot run those kernels, each host function first offers its call to our launcher.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.support import rocm
from tvm.tirx import compilation_pipeline

from memhammer import backend
from memhammer._toolchain import find_linker
from memhammer.arch import Arch
from memhammer.backend import linker, tvm_llvm
from memhammer.compiler import Build, arch_of, compiling, functions_of
from memhammer.errors import CompileError, issue
from memhammer.ir.read import op_name
from memhammer.tvm_pipeline import forwarding, launcher
from memhammer.tvm_pipeline.hosts import declaration, host_function, packed, symbol_of
from memhammer.tvm_pipeline.scheduling import bound_axes, scheduled_builds
from memhammer.tvm_pipeline.targets import target

__all__ = ["pipeline", "target"]

_BUILT = "memhammer.module"  # on a kernel's declaration: the module that holds its code


def pipeline() -> tuple[Callable[..., Any], ...]:
    """The three stages that TVM asks a pipeline for."""
    for platform in ("rocm", "cuda"):
        builder = functools.partial(_built_module, platform)
        tvm_ffi.register_global_func(f"target.build.{platform}", builder, override=True)
    return _run, compilation_pipeline.finalize_host_passes, lambda: lambda module: module


def _built_module(platform: str, module: tvm.IRModule, where: tvm.target.Target) -> Any:
    """Stands in for TVM's builder, and hands it every module that is not ours.

    Ours are built beforehand, as an error inside this callback would lose its class."""
    attrs = [func.attrs for func in module.functions.values()]
    if all(_BUILT in each for each in attrs):
        return attrs[0][_BUILT]
    return tvm_llvm.STOCK_BUILDERS[platform](module, where)


def _run(module: tvm.IRModule) -> tvm.IRModule:
    functions = functions_of(module)
    on_host = {name: func for name, func in functions.items() if _is_for_the_host(func)}
    ours = {name: func for name, func in functions.items() if name not in on_host}
    if len({func.attrs.get("global_symbol") for func in ours.values()}) < len(ours):
        ours = {name: func.with_attr("global_symbol", name) for name, func in ours.items()}
    result = tvm.IRModule({}, attrs=module.attrs)
    if on_host:
        stock, _, _ = tirx.get_tir_pipeline("default")
        kept = {name: func for name, func in module.functions.items() if name.name_hint in on_host}
        for name, func in stock(tvm.IRModule(kept, attrs=module.attrs)).functions.items():
            result[name] = func.without_attr("tirx.is_entry_func") if ours else func
    chips: dict[Arch, dict[str, list[Build]]] = {}
    with compiling():
        for name, func in ours.items():
            chip = arch_of(func.attrs["target"])
            chips.setdefault(chip, {})[name] = scheduled_builds(func, name, chip)
        for chip, builds in chips.items():
            issue(
                warning for each in builds.values() for build in each for warning in build.warnings
            )
            result.update(_hosts_and_kernels(builds, chip, module.attrs, alone=len(functions) == 1))
    return result


def _is_for_the_host(func: tirx.PrimFunc) -> bool:
    """Such as those in which Relax works out shapes, or that call a library."""
    calls: list[str] = []
    tvm_ffi.structural_walk(func.body, (tvm.ir.Call, lambda call: calls.append(op_name(call))))
    has_cpu_target = func.attrs["target"].kind.name in ("llvm", "c")
    calls_out = any(name.endswith("packed") for name in calls)
    return (has_cpu_target or calls_out) and not bound_axes(func)


def _hosts_and_kernels(
    builds: dict[str, list[Build]], chip: Arch, attrs: Any, alone: bool
) -> tvm.IRModule:
    hosts = {name: host_function(each) for name, each in builds.items()}
    if alone:
        hosts = {name: host.with_attr("tirx.is_entry_func", True) for name, host in hosts.items()}
    kernels = {symbol_of(build): build for each in builds.values() for build in each}
    if len(kernels) < sum(map(len, builds.values())):
        raise CompileError("two functions' names differ only in punctuation", "rename one of them")
    device, code = _device_module(kernels, chip)
    result = forwarding.offer_calls(packed(hosts, attrs), launcher.describe(builds, code), chip)
    for symbol, build in kernels.items():
        result[symbol] = declaration(build).with_attr(_BUILT, device)
    return result


def _device_module(kernels: dict[str, Build], chip: Arch) -> tuple[Any, bytes | None]:
    """TVM's module of the kernels, and on ROCm the one code object in it."""
    link = tvm_ffi.get_global_func("tvm_callback_rocm_link")
    if chip.platform == "rocm" and link.same_as(rocm.callback_rocm_link):  # else the user's own
        find_linker()  # fail here, and not inside a callback
        link = linker.link
    linked: list[bytes] = []

    def keep(code: bytes) -> bytes:
        linked.append(bytes(link(code)))
        return linked[-1]

    def build(symbols: list[str]) -> Any:
        renamed = (dataclasses.replace(kernels[s].function, name=s) for s in symbols)
        texts = [backend.llvm_text(function, chip) for function in renamed]
        declared = {tvm.ir.GlobalVar(s): declaration(kernels[s]) for s in symbols}
        return tvm_llvm.build(texts, chip, keep, declared)

    if chip.platform == "rocm":
        return build(list(kernels)), linked[0]
    first, *others = (build([symbol]) for symbol in kernels)  # its builder links just one library
    for other in others:
        first.import_module(other)
    return first, None
