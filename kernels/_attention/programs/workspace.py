"""The parameters that say how far attention's work may be cut, and where the parts' results go."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._attention.programs.cutting import declare_budget
from memhammer.kernels._attention.programs.lengths import Expr
from memhammer.kernels._attention.programs.operands import Operands
from memhammer.schedules.tiles.segments import RECORD, TAIL


@dataclass(frozen=True)
class Record:
    """What the merge must know of one segment."""

    parts: Expr  # of its tile; if less than 2 there is nothing to merge
    part: Expr
    first_partial: Expr  # the row in the workspace where the tile's first part starts
    part_rows: Expr  # from one part to the next
    origin: Expr  # the sequence's first token, or in dense tensors its number
    first_row: Expr  # among the sequence's
    rows: Expr

    def field(self, index: Expr) -> Expr:
        chosen, *others = vars(self).values()
        for position, value in enumerate(others, 1):
            chosen = T.Select(index == position, value, chosen)
        return chosen


def declare_workspace(kv_heads: Expr, size: int) -> tuple[Any, Any]:
    """Declare the program's next two parameters.

    `partials[kv head, row]` holds a row of a segment's output and then its `Operands.sum_exp`, and
    `records[segment]` the fields of a `Record`.
    """
    rows, count = tirx.Var("partial_rows", "int32"), tirx.Var("record_count", "int32")
    partials = T.arg("partials", T.Buffer((kv_heads, rows, size + TAIL), "float32"))
    return partials, T.arg("records", T.Buffer((count, RECORD), "int32"))


class Work:
    """Declares the parameters that follow those of `args`. `block` and `chunk` are a `Grain`'s."""

    def __init__(self, args: Operands, block: int, chunk: int) -> None:
        self.args, self.block, self.chunk, self.budget = args, block, chunk, declare_budget()
        self.partials, self.records = declare_workspace(args.kv_heads, args.config.value_size)
        if args.config.summarized:
            shape = [tirx.Var(f"lists_size{axis}", "int32") for axis in range(3)]
            self.lists = T.arg("lists", T.Buffer(shape, "int32"))
