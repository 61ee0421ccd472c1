"""Give a grid to the functions that `te` and Relax make, which come without one."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from memhammer import schedules
from memhammer.arch import Arch
from memhammer.compiler import Build
from memhammer.errors import CompileError, CompileWarning, issue

GENERATED = "tirx.noalias"  # `te` and Relax give every function this attribute


def bound_axes(func: tirx.PrimFunc) -> set[str]:
    """The kinds of statement that bind a thread axis in it: "For", and "AttrStmt" as in TOPI."""
    kinds: set[str] = set()

    def visit(stmt: Any) -> None:
        is_loop = isinstance(stmt, tirx.For)
        if stmt.thread_binding is not None if is_loop else stmt.attr_key == "thread_extent":
            kinds.add(type(stmt).__name__)

    tvm_ffi.structural_walk(func.body, ((tirx.For, tirx.AttrStmt), visit))
    return kinds


def scheduled_builds(func: tirx.PrimFunc, name: str, chip: Arch) -> list[Build]:
    """A build for each of the function's kernels. dlight schedules what our rules do not."""
    bound = bound_axes(func)
    if "For" in bound or func.attrs.get("tirx.is_scheduled") or not func.attrs.get(GENERATED):
        return Build(func, name, chip).launched()
    if not bound and (ours := _by_our_rules(func, chip)) is not None:
        try:
            builds = Build(ours, name, chip).launched()
            for build in builds:
                _ = build.lowered
            return builds
        except CompileError as error:
            cause = f"'{name}' gets dlight's schedule, as ours does not compile: {error.cause}"
            issue([CompileWarning(cause, "schedule it yourself", block=error.block)])
    return Build(_by_dlight(func), name, chip).launched()


def _by_our_rules(func: tirx.PrimFunc, chip: Arch) -> tirx.PrimFunc | None:
    try:
        return schedules.schedule_default(s_tir.Schedule(func), chip.name).mod["main"]
    except ValueError:  # it is not made of plain blocks
        return None


def _by_dlight(func: tirx.PrimFunc) -> tirx.PrimFunc:
    if not isinstance(func.body, s_tir.SBlockRealize):  # its rules start from the root block
        return func
    gpu = dlight.gpu
    rules = gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()
    with func.attrs["target"]:
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": func}))["main"]
