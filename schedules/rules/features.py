"""Keep TVM's learned cost models from crashing on the blocks that `read_at` makes.

To extract features TVM 0.27 runs its own `LowerAutoCopy`, which follows a null pointer in an
`auto_copy` block without loops of its own. So the extractor gets each candidate without the marks.
"""

from __future__ import annotations

import functools
from typing import Any

from tvm.s_tir import Schedule
from tvm.s_tir.meta_schedule import MeasureCandidate
from tvm.s_tir.meta_schedule.feature_extractor import PerStoreFeature

from memhammer.schedules._inlining import is_bare_copy
from memhammer.schedules.rules.blocks import all_blocks


def hide_copies_from_features() -> None:
    extract = PerStoreFeature.extract_from

    @functools.wraps(extract)
    def extract_from(self: Any, context: Any, candidates: list[Any]) -> Any:
        return extract(self, context, list(map(_unmarked, candidates)))

    PerStoreFeature.extract_from = extract_from


def _unmarked(candidate: Any) -> Any:
    sch = Schedule(candidate.sch.mod)
    for block in all_blocks(sch):
        if is_bare_copy(sch.get(block)):
            sch.unannotate(block, "auto_copy")
    return MeasureCandidate(sch, candidate.args_info)
