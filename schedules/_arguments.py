"""Checks of what a primitive is given."""

from __future__ import annotations

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"'{name}' must be of type {kind.__name__}, not {type(value).__name__}")


def check_handles(sch: Schedule, loop: LoopRV, block: SBlockRV) -> None:
    check_type("sch", sch, Schedule)
    for name, handle, kind in (("loop", loop, LoopRV), ("block", block, SBlockRV)):
        check_type(name, handle, kind)
        try:
            sch.get(handle)
        except (RuntimeError, ValueError, IndexError) as error:
            cause = f"'{name}' is not in this schedule, or an earlier step has replaced it"
            raise ValueError(cause) from error
