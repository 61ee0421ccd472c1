"""How a recipe comes by its tile sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.s_tir import Schedule

from memhammer import _per_chip
from memhammer.schedules import _accesses


def given(**sizes: int | None) -> dict[str, Any]:
    """The tile sizes that the caller has set."""
    chosen = {name: size for name, size in sizes.items() if size is not None}
    for name, size in chosen.items():
        if isinstance(size, int) and size < 1:
            raise ValueError(f"'{name}' is {size}, but must be 1 or more")
    return chosen


def apply_recipe(
    sch: Schedule, steps: Callable[[Schedule, str | None], None], arch: str | None, is_open: bool
) -> Schedule:
    """Take the steps for `arch`. If the tiles are open, the compiler takes them for its target."""
    naive = sch.copy()
    steps(sch.copy(), arch)  # so that a refusal changes nothing
    steps(sch, arch)
    if is_open:

        def schedule_for(chip: str) -> Any:
            again = naive.copy()
            steps(again, chip)
            return again.mod[again.func_working_on]

        sch.annotate(_accesses.root_of(sch), _per_chip.MARK, 1)
        _per_chip.remember(sch.mod[sch.func_working_on], schedule_for)
    return sch
