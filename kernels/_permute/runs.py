"""A copy that moves runs, wherever they start, as aligned vectors on both sides."""

import math
from typing import Any, NamedTuple

from tvm import tirx
from tvm.script import tirx as T

from memhammer.schedules.tiles.permute_runs import SECTOR_BYTES, VECTOR_BYTES, Runs, RunTiles


class _Run(NamedTuple):
    exists: Any  # false past the tensor's edge
    start: Any  # in global memory
    place: Any  # of that element in shared memory


class _Tensors:
    """Gives the function being built three parameters for each dimension."""

    def __init__(self, runs: Runs) -> None:
        self.runs, number = runs, getattr(T, runs.index)
        self.sizes: list[Any] = []
        self.strides: dict[str, list[Any]] = {"source": [], "target": []}
        for dim in range(len(runs.sides)):
            self.sizes.append(T.arg(f"size{dim}", number()))
            T.evaluate(T.assume(self.sizes[-1] > 0))
            for side, strides in self.strides.items():
                strides.append(T.arg(f"{side}{dim}", number()))
                T.evaluate(T.assume(strides[-1] >= 0))
        shared = [runs.overlap * (dim == runs.target_run[-1]) for dim in range(len(runs.sides))]
        self.steps = [side.extent - n for side, n in zip(runs.sides, shared, strict=True)]
        self.counts = [
            1 if side.is_whole else T.max(T.ceildiv(size - n, step), 1)
            for size, side, n, step in zip(self.sizes, runs.sides, shared, self.steps, strict=True)
        ]

    def corner(self, block: Any) -> list[Any]:
        corner: list[Any] = [0] * len(self.counts)
        for dim in self.runs.order:
            corner[dim] = T.cast(block % self.counts[dim], self.runs.index) * self.steps[dim]
            block = block // self.counts[dim]
        return corner

    def offset(self, side: str, indices: list[Any]) -> Any:
        return sum(
            index * stride for index, stride in zip(indices, self.strides[side], strict=True)
        )


class _Side:
    """One tile's runs in the source or in the target."""

    def __init__(self, tensors: _Tensors, corner: list[Any], name: str) -> None:
        runs = tensors.runs
        self.tensors, self.name, self.sides = tensors, name, runs.sides
        self.along = runs.source_run if name == "source" else runs.target_run
        self.across = [
            dim for dim, side in enumerate(runs.sides) if dim not in self.along and side.extent > 1
        ]
        self.count = math.prod(runs.sides[dim].extent for dim in self.across)
        self.longest = math.prod(runs.sides[dim].extent for dim in self.along)
        self.left = [
            side.extent if side.is_whole else T.cast(T.min(size - first, side.extent), "int32")
            for size, first, side in zip(tensors.sizes, corner, runs.sides, strict=True)
        ]
        self.length = math.prod(self.left[dim] for dim in self.along)
        self.first = T.max(tensors.offset(name, corner), 0)
        last = self.along[-1]
        self.is_first = corner[last] == 0 if runs.overlap else T.bool(True)
        reaches = corner[last] + runs.sides[last].extent >= tensors.sizes[last]
        self.is_last = reaches if runs.overlap else T.bool(True)
        self.step = self.longest // runs.sides[last].extent * tensors.steps[last]
        self.end = self.first + tensors.offset(name, [left - 1 for left in self.left]) + 1

    def run(self, number: Any) -> _Run:
        indices = [0] * len(self.sides)
        for dim in reversed(self.across):
            indices[dim], number = number % self.sides[dim].extent, number // self.sides[dim].extent
        exists = tirx.all(T.bool(True), *(indices[dim] < self.left[dim] for dim in self.across))
        place = sum(index * side.pitch for index, side in zip(indices, self.sides, strict=True))
        return _Run(exists, self.first + self.tensors.offset(self.name, indices), place)

    def within(self, position: Any) -> Any:
        """How far into shared memory a run's element is. Each dimension adds only its jump."""
        distance, below, reached = 0, 1, 0
        for side in (self.sides[dim] for dim in self.along if self.sides[dim].extent > 1):
            distance += position // below * (side.pitch - reached)
            below, reached = below * side.extent, side.pitch * side.extent
        return distance


def _vector(number: Any, size: int, element: Any) -> Any:
    """`max` changes nothing, but keeps the sum in 32 bits until it becomes an address."""
    return T.max(number, 0) * size + element


def _int32(value: Any) -> Any:
    return T.cast(value, "int32")


def copy_runs(runs: Runs, tiles: RunTiles) -> Any:
    VECTOR, word = VECTOR_BYTES // runs.word, f"int{8 * runs.word}"
    UNIT = SECTOR_BYTES // runs.word if runs.overlap else VECTOR  # a tile's stores start on one

    @T.inline
    def load(tile, x, reads, whole_vectors):
        shift = T.meta_var(_int32(reads.first % VECTOR))
        with T.sblock("load"):
            T.sblock_attr({"auto_copy": 1})
            for r, v, i in T.grid(reads.count, (reads.longest + 2 * VECTOR - 2) // VECTOR, VECTOR):
                run = T.meta_var(reads.run(r))
                vector = T.meta_var(run.start // VECTOR + v)
                end = T.meta_var(T.min(T.ceildiv(run.start + reads.length, VECTOR), whole_vectors))
                if run.exists and vector < end:
                    tile[((shift + run.place) // VECTOR + v) * VECTOR + i] = x[
                        _vector(vector, VECTOR, i)
                    ]

    @T.inline
    def load_last(tile, x, reads, last_vector):
        """The source ends inside this vector, so it is read element by element."""
        with T.sblock("load_last"):
            T.sblock_attr({"auto_copy": 1, "vector_bytes": runs.word})
            for r, i in T.grid(reads.count, VECTOR):
                run = T.meta_var(reads.run(r))
                position = T.meta_var(last_vector * VECTOR + i - run.start)
                if run.exists and position >= 0 and position < reads.length:
                    tile[_int32(reads.first % VECTOR + run.place + position)] = x[
                        last_vector * VECTOR + i
                    ]

    @T.inline
    def store(out, tile, writes, shift):
        with T.sblock("store"):
            T.sblock_attr({"auto_copy": 1})
            for r, v, i in T.grid(writes.count, max(writes.longest // VECTOR, 1), VECTOR):
                run = T.meta_var(writes.run(r))
                first = T.meta_var(_int32(-run.start % UNIT) + v * VECTOR)
                handed_over = T.meta_var(writes.step + _int32(-(run.start + writes.step) % UNIT))
                end = T.meta_var(T.Select(writes.is_last, writes.length, handed_over))
                if run.exists and first + VECTOR <= end:
                    out[_vector((run.start + first) // VECTOR, VECTOR, i)] = tile[
                        shift + run.place + writes.within(first + i)
                    ]

    @T.inline
    def store_ends(out, tile, writes, shift):
        with T.sblock("store_ends"):
            T.sblock_attr({"auto_copy": 1, "vector_bytes": runs.word})
            for r, i in T.grid(writes.count, UNIT + VECTOR):
                run = T.meta_var(writes.run(r))
                head = T.meta_var(T.min(_int32(-run.start % UNIT), writes.length))
                tail = T.meta_var(writes.length - (writes.length - head) % VECTOR)
                position = T.meta_var(T.max(T.Select(i < UNIT, i, tail + i - UNIT), 0))
                in_head = T.meta_var(writes.is_first and i < head)
                in_tail = T.meta_var(writes.is_last and i >= UNIT and position < writes.length)
                if run.exists and (in_head or in_tail):
                    out[_vector(run.start + position, 1, 0)] = tile[
                        shift + run.place + writes.within(position)
                    ]

    @T.prim_func(s_tir=True)
    def permute(source: T.handle, target: T.handle):
        T.func_attr({"early_launch": True})
        source_span, target_span = T.int64(), T.int64()
        x = T.match_buffer(source, (source_span,), word)
        out = T.match_buffer(target, (target_span,), word)
        tensors = T.meta_var(_Tensors(runs))
        whole_vectors = T.meta_var(T.cast(source_span // VECTOR, runs.index))
        for block in T.thread_binding(_int32(math.prod(tensors.counts)), thread="blockIdx.x"):
            reads = T.meta_var(_Side(tensors, tensors.corner(block), "source"))
            writes = T.meta_var(_Side(tensors, tensors.corner(block), "target"))
            for _wave in T.thread_binding(tiles.waves, thread="threadIdx.y"):
                with T.sblock("permute"):
                    tile = T.sblock_alloc_buffer((runs.room,), word, scope="shared")
                    load(tile, x, reads, whole_vectors)
                    if reads.end > whole_vectors * VECTOR:
                        load_last(tile, x, reads, whole_vectors)
                    store(out, tile, writes, _int32(reads.first % VECTOR))
                    if writes.is_first or writes.is_last:
                        store_ends(out, tile, writes, _int32(reads.first % VECTOR))

    return permute
