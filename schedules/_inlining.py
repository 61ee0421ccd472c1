"""Keep `Schedule.reverse_compute_inline` from crashing on the blocks that `write_at` makes.

TVM 0.27 expects an `auto_copy` producer to hold its own loops, and follows a null pointer when it
does not. Fusing an epilogue into a copy is too common to end in a segmentation fault, so the mark
is lifted for that one step. The steps are traced, and nothing else changes.
"""

from __future__ import annotations

import functools
from typing import Any

from tvm import tirx
from tvm.s_tir import Schedule


def allow_epilogues_in_copies() -> None:
    inline = Schedule.reverse_compute_inline

    @functools.wraps(inline)
    def reverse_compute_inline(self: Schedule, block: Any) -> None:
        if not _follows_a_copy(self, block):
            inline(self, block)
            return
        for sch in (self.copy(), self):  # a refusal must not leave the mark off
            copies = [rv for rv in sch.get_producers(block) if is_bare_copy(sch.get(rv))]
            for copy in copies:
                sch.unannotate(copy, "auto_copy")
            inline(sch, block)
            for copy in copies:
                sch.annotate(copy, "auto_copy", 1)

    Schedule.reverse_compute_inline = reverse_compute_inline


def is_bare_copy(block: Any) -> bool:
    return "auto_copy" in block.annotations and not isinstance(block.body, tirx.For)


def _follows_a_copy(sch: Schedule, block: Any) -> bool:
    trial = sch.copy()
    return any(is_bare_copy(trial.get(rv)) for rv in trial.get_producers(block))
