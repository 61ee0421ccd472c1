"""How the rules choose. Each list of options starts with the default."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm.s_tir import Schedule

_T = TypeVar("_T")


@dataclass
class Choices:
    """Takes the defaults, unless it is making one of the design spaces of a search."""

    space: int | None = None
    spaces: int = 1  # how many it takes to try each option of `structure`, as far as seen

    def structure(self, options: Sequence[_T]) -> _T:
        """A choice that changes which steps are taken, and so needs a trace of its own."""
        self.spaces = max(self.spaces, len(options))
        return options[(self.space or 0) % len(options)]

    def number(self, sch: Schedule, options: Sequence[int]) -> Any:
        """A choice that a trace samples anew each time that it is replayed."""
        distinct = list(dict.fromkeys(options))
        if self.space is None or len(distinct) == 1:
            return distinct[0]
        weights = [2] + [1] * (len(distinct) - 1)
        return sch.sample_categorical(distinct, [weight / sum(weights) for weight in weights])
