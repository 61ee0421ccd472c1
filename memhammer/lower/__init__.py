"""Write a plan out as per-thread TensorIR."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Protocol

from memhammer.arch import Arch
from memhammer.errors import CompileError
from memhammer.frontend import Kernel
from memhammer.ir import dtypes, intrinsics, ops, probes
from memhammer.ir.expr import Buffer, Expr, const, var
from memhammer.ir.lowered import ARCH, COHORTS, SIGNATURE, symbols_of
from memhammer.ir.stmt import Alloc, Body, Effect, For, Function, Let, statements
from memhammer.lower.context import Context
from memhammer.lower.fusion import fuse_multiply_adds
from memhammer.lower.hoisting import hoist_divisions
from memhammer.lower.naming import name_common_values, without_unused
from memhammer.lower.roles import cohorts, launched_waves
from memhammer.lower.rounding import round_exponentials_up
from memhammer.lower.steps import write_body
from memhammer.plan import Plan
from memhammer.plan.steps import Receive

__all__ = ["as_kernel", "formula", "lower_plan"]

_RESERVED = ("main",)  # ptxas and linkers treat it as a program's entry


class Arguments(Protocol):
    """What a kernel's statements have made of its global buffers."""

    flat: dict[Buffer, Buffer]
    alignment: dict[Buffer, int]  # in bytes, that the widest access needs
    written: set[Buffer]


def lower_plan(plan: Plan) -> Function:
    context = Context(plan)
    write_body(context, plan.body)
    tiles = [*(context.flat[tile] for tile in plan.shared), *context.holders.values()]
    indices, lets = _thread_indices(plan, context.wave)
    body = (*map(Alloc, tiles), *lets, *context.emitter.body)
    maps = [[formula(stride), *box] for stride, *box in context.tensor_maps]
    resident = any(isinstance(stmt, Receive) for stmt in statements(plan.body))
    launch = {"tensor_maps": maps, "resident": resident}
    function = as_kernel(plan.kernel, plan.arch, indices, body, context, launch)
    apart = {COHORTS: " ".join(map(str, sizes))} if (sizes := cohorts(plan)) else {}
    return dataclasses.replace(function, attrs={**function.attrs, **apart})


def as_kernel(
    kernel: Kernel,
    arch: Arch,
    indices: Mapping[str, Expr],
    body: Body,
    arguments: Arguments,
    launch: Mapping[str, Any] | None = None,
) -> Function:
    """Put one thread's statements in their grid.

    Arguments become flat buffers, followed by the sizes and strides that they carried. `launch`
    adds to the signature.
    """
    source, early = kernel.function, _launches_early(kernel.function, arch)
    waits = [Effect(ops.call(intrinsics.AWAIT_STREAM, "void"))] * early
    body, probe_attrs = probes.stores_as_calls((*waits, *body))
    body = round_exponentials_up(body, arch)
    body = fuse_multiply_adds(name_common_values(tuple(hoist_divisions(without_unused(body)))))
    for thread, index in reversed(list(indices.items())):
        body = (For(index, const(index.extent), thread, body=body),)
    for thread, (index, extent) in reversed(list(kernel.grid.items())):
        body = (For(index, extent, thread, body=body),)
    params = [arguments.flat[p] if isinstance(p, Buffer) else p for p in source.params]
    signature = _signature(kernel, arguments, early) | dict(launch or {})
    attrs = {ARCH: arch.name, SIGNATURE: json.dumps(signature), **probe_attrs}
    name = source.name + "_kernel" * (source.name in _RESERVED)
    return Function(name, (*params, *symbols_of(source)), body, source.assumptions, attrs)


def _launches_early(source: Function, arch: Arch) -> bool:
    wanted = source.attrs.get("early_launch", False)
    if (wanted := getattr(wanted, "value", wanted)) not in (False, True):
        raise CompileError(f"early_launch is {wanted!r}", "use True or False")
    return arch.early_launch and bool(wanted)


def _thread_indices(plan: Plan, wave: Expr) -> tuple[dict[str, Expr], list[Let]]:
    """A wave's index is the same in all its lanes, and the hardware gains from knowing that."""
    indices, lets = dict(plan.threads.indices), []
    if plan.roles:
        indices = {"threadIdx.x": plan.threads.lane, "threadIdx.y": wave}
    for thread, index in list(indices.items())[1:] if not plan.threads.per_thread else ():
        indices[thread] = var(f"thread_{thread[-1]}", "int32", 0, index.hi)
        uniform = ops.call(intrinsics.UNIFORM, "int32", indices[thread])
        lets.append(Let(index, ops.binary("bitand", uniform, (1 << index.hi.bit_length()) - 1)))
    return indices, lets + (launched_waves(plan, wave) if plan.roles else [])


def formula(expr: Expr) -> Any:
    """An expression that is known at launch, as `memhammer.runtime.formulas` reads it."""
    if expr.op in ("const", "var"):
        return expr.value
    if expr.op == "sum":
        products = (
            ["mul", c, formula(atom)] for atom, c in zip(expr.args, expr.value[0], strict=True)
        )
        return ["add", expr.value[1], *products]
    if expr.op != "cast":
        return [expr.op, *map(formula, expr.args)]
    (value,), (least, greatest) = expr.args, dtypes.limits(expr.dtype)
    # A grid too large for an int32 is refused at launch, so only other types need to wrap.
    if expr.dtype in dtypes.INDEX_TYPES or (least <= value.lo and value.hi <= greatest):
        return formula(value)
    return ["add", least, ["floormod", ["add", -least, formula(value)], greatest - least + 1]]


def _signature(kernel: Kernel, arguments: Arguments, early: bool) -> dict[str, Any]:
    """What the runtime checks and computes before a launch; see `memhammer.runtime.signature`."""
    source = kernel.function

    def describe(param: Buffer | Expr) -> dict[str, Any]:
        if isinstance(param, Expr):
            return {"name": param.value, "dtype": param.dtype}
        return {
            "name": param.name,
            "dtype": param.dtype,
            "shape": [formula(size) for size in param.shape],
            "strides": [formula(stride) for stride in param.strides],
            "align": arguments.alignment.get(param, 1),
            "written": param in arguments.written,
        }

    grid = kernel.grid
    return {
        "params": [describe(param) for param in source.params],
        "symbols": [describe(symbol) for symbol in symbols_of(source)],
        "assumptions": [formula(condition) for condition in source.assumptions],
        "grid": [
            formula(grid[f"blockIdx.{x}"][1]) if f"blockIdx.{x}" in grid else 1 for x in "xyz"
        ],
        "early": early,
    }
