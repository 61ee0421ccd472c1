"""Programs whose tiles wait for the chip.

A recipe that is told no chip schedules with tiles that fit every chip, and leaves word here of how
to schedule the same program for any one. The compiler asks once it knows its target. A program that
has been changed since, or that comes from another process, is compiled as it stands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx

MARK = "tiles_per_chip"  # on the root block of such a program

_recipes: dict[tuple[int, str], Callable[[str], Any]] = {}


def _key(func: Any) -> tuple[int, str]:
    """TVM's passes add attributes on the way to the compiler, so these don't count."""
    bare = tirx.PrimFunc(func.params, func.body)
    return tvm_ffi.structural_hash(bare, map_free_vars=True), bare.script()


def remember(func: Any, schedule_for: Callable[[str], Any]) -> None:
    _recipes[_key(func)] = schedule_for


def for_chip(func: Any, arch: str) -> Any:
    is_marked = hasattr(func.body, "block") and MARK in func.body.block.annotations
    if is_marked and (schedule_for := _recipes.get(_key(func))):
        scheduled = schedule_for(arch)
        return tirx.PrimFunc(scheduled.params, scheduled.body, func.ret_type, func.attrs)
    return func
