"""The rules' design spaces, in MetaSchedule's terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule.space_generator import PySpaceGenerator

from memhammer.arch import lookup
from memhammer.schedules.rules.features import hide_copies_from_features

_ARCH_KEYS = {"rocm": "mcpu", "cuda": "arch"}

hide_copies_from_features()


@derived_object
class SearchSpace(PySpaceGenerator):  # type: ignore[misc]
    def __init__(self, generate: Callable[[Any, str, int], list[Schedule]]) -> None:
        # TVM's own rules and checks are for threads that a schedule binds, and would refuse ours.
        self.sch_rules: list[Any] = []
        self.postprocs: list[Any] = []
        self.mutator_probs: dict[Any, float] = {}
        self._generate = generate
        self._arch, self._seed = "", 1

    def _initialize_with_tune_context(self, context: Any) -> None:
        self._arch, self._seed = arch_of(context.target), int(context.rand_state)

    def generate_design_space(self, mod: Any) -> list[Schedule]:
        if not self._arch:
            raise ValueError("the space generator has no target; give it to a TuneContext with one")
        return self._generate(mod, self._arch, self._seed)

    def clone(self) -> SearchSpace:
        other = SearchSpace(self._generate)
        other._arch, other._seed = self._arch, self._seed
        return other


def arch_of(target: Any) -> str:
    if target is None or target.kind.name not in _ARCH_KEYS:
        raise ValueError(f"'target' is {target}, and no GPU; use memhammer.target(\"gfx942\")")
    return lookup(str(target.attrs.get(_ARCH_KEYS[target.kind.name], ""))).name
