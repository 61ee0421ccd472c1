"""`read_at` and `write_at`: stage a block's operand or result at a loop.

Both are made of primitives that TVM traces, so a schedule that uses them replays from its trace.
Each is first tried on a copy of the schedule, so a misuse changes nothing.
"""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm.s_tir import Schedule
from tvm.s_tir.schedule import LoopRV, SBlockRV

from memhammer.schedules import _accesses, _arguments, _inlining

_ANYWHERE = ("shared", "shared.dyn", "local")
_FRAGMENTS = ("wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")
_LONGEST_SIDE = 1 << 24  # a bound on an extent above this is no bound

_inlining.allow_epilogues_in_copies()


def read_at(
    sch: Schedule, loop: LoopRV, block: SBlockRV, read_buffer_index: int, storage_scope: str
) -> SBlockRV:
    """Copy what `block` reads of one buffer in an iteration of `loop` to a tile, and read that.

    Returns the new `auto_copy` block.
    """
    return _Request(sch, loop, block, read_buffer_index, storage_scope, writes=False).apply()


def write_at(
    sch: Schedule, loop: LoopRV, block: SBlockRV, write_buffer_index: int, storage_scope: str
) -> SBlockRV:
    """Let `block` write to a tile, and copy that out at the end of each iteration of `loop`.

    Returns the new `auto_copy` block.
    """
    return _Request(sch, loop, block, write_buffer_index, storage_scope, writes=True).apply()


class _Method(enum.Enum):
    LIKE_THE_BUFFER = "the tile has the buffer's indices"
    BY_ITERATION = "the tile has the block's axes, and the copy applies the index map"
    WITH_ITS_INIT = "the block and the one that starts its sum share the tile"


@dataclass
class _Request:
    sch: Schedule
    loop: LoopRV
    block: SBlockRV
    index: int
    scope: str
    writes: bool

    def apply(self) -> SBlockRV:
        self._check_arguments()
        trial = self.sch.copy()
        method = self._choose_method()
        with self._refusing_what_tvm_refuses():
            copy = self._stage(trial, method)
        self._check_tile(trial, copy)
        return self._stage(self.sch, method)

    @property
    def _verb(self) -> str:
        return "write_at" if self.writes else "read_at"

    @property
    def _regions(self) -> Any:
        block = self.sch.get(self.block)
        return block.writes if self.writes else block.reads

    def _refusal(self, cause: str) -> ValueError:
        buffer, loop = self._regions[self.index].source, self.sch.get(self.loop).loop_var
        return ValueError(
            f"{self._verb} cannot stage buffer '{buffer.name}' of block "
            f"'{self.sch.get(self.block).name_hint}' at loop '{loop.name}': {cause}"
        )

    @contextlib.contextmanager
    def _refusing_what_tvm_refuses(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            reason = str(error).rpartition("Error message:")[2].strip().splitlines()[0]
            raise self._refusal(reason.removeprefix("ScheduleError: ")) from error

    def _check_arguments(self) -> None:
        index_name = self._verb.replace("_at", "_buffer_index")
        _arguments.check_handles(self.sch, self.loop, self.block)
        _arguments.check_type(index_name, self.index, int)
        _arguments.check_type("storage_scope", self.scope, str)
        if not 0 <= self.index < len(self._regions):
            names = ", ".join(f"{i} is '{r.source.name}'" for i, r in enumerate(self._regions))
            raise ValueError(
                f"'{index_name}' is {self.index}, which is no buffer of block "
                f"'{self.sch.get(self.block).name_hint}': {names or 'it has none'}"
            )
        if self.scope not in _ANYWHERE + _FRAGMENTS:
            scopes = ", ".join(_ANYWHERE + _FRAGMENTS)
            raise self._refusal(f"the scope '{self.scope}' is not one of {scopes}")
        if self._depth(self.sch, self.block) is None:
            raise self._refusal("the loop does not enclose the block")

    def _depth(self, sch: Schedule, block: SBlockRV) -> int | None:
        """The loop's position among those round the block."""
        wanted = sch.get(self.loop)
        loops = _accesses.loops_round(sch, block)
        return next((depth for depth, loop in enumerate(loops) if loop.same_as(wanted)), None)

    def _choose_method(self) -> _Method:
        block, buffer = self.sch.get(self.block), self._regions[self.index].source
        uses = _accesses.uses(block, buffer, self.writes)
        if not uses:
            raise self._refusal("the block no longer uses it, since a staged gather does")
        others = block.reads if self.writes else block.writes
        updates = any(region.source.same_as(buffer) for region in others)
        if updates and not self.writes:
            raise self._refusal("the block also writes it; stage it with write_at")
        if updates and block.init is None:
            if _accesses.is_started_in(self.sch.get(self.loop), buffer):
                return _Method.WITH_ITS_INIT
            raise self._refusal(
                "the block adds to it and has no T.init; give it one, "
                "and call write_at before decompose_reduction"
            )
        if self.writes and any(use.conditional for use in uses):
            raise self._refusal("the block writes only some elements; write every element")
        if all(use.is_plain if self.writes else use.is_dense for use in uses):
            return _Method.LIKE_THE_BUFFER
        if len({str(use.indices) for use in uses}) == 1 and uses[0].is_per_iteration:
            self._check_tables(uses[0])
            return _Method.BY_ITERATION
        if self.writes or any(use.tables for use in uses):
            raise self._refusal(
                "such indices are staged only where each iteration always uses one element; "
                "move the access to a block of its own, and stage that block's result"
            )
        return _Method.LIKE_THE_BUFFER

    def _check_tables(self, use: _accesses.Use) -> None:
        """TVM does not know that the copy reads the tables, so they must be ready beforehand."""
        for table in use.tables:
            if table.scope() != "global" or _accesses.stores(self.sch.get(self.loop), table):
                raise self._refusal(
                    f"its table '{table.name}' must be in global memory, and ready before the loop"
                )

    def _stage(self, sch: Schedule, method: _Method) -> SBlockRV:
        if method is _Method.WITH_ITS_INIT:  # TVM's own guards no edge, and these tiles have none
            return sch.write_at(self.loop, self.block, self.index, self.scope)
        if method is _Method.BY_ITERATION:
            cache = sch.reindex_cache_write if self.writes else sch.reindex_cache_read
            block = sch.get(self.block)
            axes = _accesses.axes_of(block, self._regions[self.index].source, self.writes)
            copy = cache(self.block, self.index, self.scope, _accesses.picking(axes, block))
        elif self.writes:
            copy = sch.cache_write(self.block, self.index, self.scope)
        else:
            copy = sch.cache_read(self.block, self.index, self.scope, [self.block])
        move = sch.reverse_compute_at if self.writes else sch.compute_at
        move(copy, self._destination(sch, copy), preserve_unit_loops=True, index=-1)
        sch.annotate(copy, "auto_copy", 1)
        return copy

    def _destination(self, sch: Schedule, copy: SBlockRV) -> LoopRV:
        """TVM only moves a block inwards. A copy that is in the loop already gets a unit loop."""
        depth = self._depth(sch, copy)
        if depth is None:
            return self.loop
        own = _accesses.loops_round(sch, self.block)[depth + 1 :]
        if own and own[0].same_as(_accesses.loops_round(sch, copy)[depth + 1]):
            user = "read" if self.writes else "written"
            raise ValueError(f"it is {user} further in, at loop '{own[0].loop_var.name}'")
        if not own:
            return sch.add_unit_loop(self.block)
        inner = sch.get_loops(self.block)[depth + 1]
        is_unit = _accesses.most(own[0].extent) == 1 and own[0].thread_binding is None
        return inner if is_unit else sch.add_unit_loop(inner)

    def _check_tile(self, trial: Schedule, copy: SBlockRV) -> None:
        depth = self._depth(trial, copy) or 0
        sides = _accesses.loops_round(trial, copy)[depth + 1 :] + _accesses.loops_in(
            trial.get(copy)
        )
        for side in sides:
            if _accesses.most(side.extent) > _LONGEST_SIDE:
                raise self._refusal(
                    f"a side of the tile would be {side.extent}, which is not constant; "
                    "split the loops that index the buffer, and stage it further in"
                )
        if self.writes:
            below = _accesses.loops_round(trial, self.block)[depth + 1 :]
            written = _accesses.elements_written(trial, self.block, below)
            if written is None:
                raise self._refusal("its T.where leaves out elements that the copy would write")
            if written < math.prod(_accesses.most(side.extent) for side in sides):
                raise self._refusal(
                    "one iteration writes elements with gaps between them; "
                    "reorder the loops, so that the inner ones walk neighbours"
                )
