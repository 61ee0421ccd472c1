"""Steps that may not apply."""

from __future__ import annotations

from collections.abc import Callable

from tvm.s_tir import Schedule


def attempt(sch: Schedule, step: Callable[..., object], *args: object) -> bool:
    """Take the step, unless it is refused or returns False on a copy of the schedule."""
    try:
        if step(sch.copy(), *args) is False:
            return False
    except (RuntimeError, TypeError, ValueError):  # TVM refuses with each of these
        return False
    step(sch, *args)
    return True
