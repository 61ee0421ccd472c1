"""`permute`: a copy with the dimensions in another order."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import memhammer as mh
from memhammer.layout import Layout
from memhammer.problems import PermuteProblem
from memhammer.schedules.tiles import permute_runs
from memhammer.schedules.tiles.permute import Dim, PermuteTiles, Recipe, cut
from memhammer.schedules.tiles.permute_runs import Runs, RunTiles
from memhammer.views import View, as_view, buffers

_LARGEST_WORD = 8  # bytes


@mh.define("memhammer.permute", version=1, stable=True)
def _program(arch: str, recipe: Recipe, tiles: PermuteTiles) -> Any:
    from memhammer.kernels._permute import programs

    if not recipe.rows.rank:
        return programs.copy(recipe, tiles)
    if recipe.loads > 1 and not recipe.drift:
        return programs.transpose(recipe, tiles)
    return programs.transpose_unaligned(recipe, tiles)


@mh.define("memhammer.permute_runs", version=1, stable=True)
def _runs_program(arch: str, runs: Runs, tiles: RunTiles) -> Any:
    from memhammer.kernels._permute.runs import copy_runs

    return copy_runs(runs, tiles)


def _backward(gradient: Any, x: Any, order: Sequence[int], *, out: None) -> list[Any]:
    return [permute(gradient, sorted(range(x.ndim), key=lambda dim: order[dim] % x.ndim))]


@mh.operator(writes=["out"], backward=_backward)
def permute(x: Any, order: Sequence[int], *, out: Any = None) -> Any:
    """A new contiguous tensor whose dimension i is dimension `order[i]` of `x`, bit for bit.

    `x` is a tensor, an array or a view. With `out`, which may be strided or a view too, that is
    written and returned.
    """
    source = as_view(x, "x").permute(order)
    if out is None:
        target = source.new_empty(Layout.ordered(source.shape))
        _copy(source, target)
        return target.tensor()
    target = as_view(out, "out")
    if target.dtype != source.dtype:
        raise TypeError(f"'out' must be {source.dtype}, as 'x' is, not {target.dtype}")
    if target.shape != source.shape:
        raise ValueError(f"'out' must have shape {source.shape}, not {target.shape}")
    target.check_writable()
    _copy(source, target)
    return out


def _copy(source: View, target: View) -> None:
    memory, alignments = source.memory, (source.alignment, target.alignment)
    arch = mh.current_arch(memory, "x")
    if not source.layout.span:
        return
    size = memory.itemsize
    word = math.gcd(size, _LARGEST_WORD, *alignments)
    launch = _launch(
        arch,
        source.dtype,
        size,
        word,
        source.layout,
        target.layout,
        alignments,
        _program.generation,
    )
    if launch is None:
        between = source.new_empty(Layout.ordered(source.shape))
        _copy(source, between)
        _copy(between, target)
        return
    program, scalars = launch
    words = f"int{8 * word}"
    program(buffers.retyped(memory, words), buffers.retyped(target.memory, words), *scalars)


@functools.lru_cache(maxsize=4096)
def _launch(
    arch: str,
    dtype: str,
    size: int,
    word: int,
    source: Layout,
    target: Layout,
    alignments: tuple[int, int],
    _generation: Hashable,
) -> tuple[Any, list[int]] | None:
    """The program and its scalars. None if the sides cut a dimension in ways that don't nest."""
    paired = _paired(source, target)
    if paired is None:
        return None
    words = size // word  # in an element that is misaligned, or larger than any word
    dims = [Dim(n, read * words, write * words) for n, read, write in paired] + [Dim(words, 1, 1)]
    firsts = [source.origin * words, target.origin * words]
    read, write = (math.gcd(a // word, first) for a, first in zip(alignments, firsts, strict=True))
    recipe, tiles, axes = cut(arch, dims, word, (read, write))
    key = None
    if target.canonical() == Layout.ordered(target.shape).canonical():  # as a key assumes
        key = PermuteProblem(dtype, source.reshape([math.prod(source.shape)])).key
    is_aligned = min(alignments) == permute_runs.VECTOR_BYTES
    is_bundled = _program.bundled(
        arch, _program.version, lambda _: (recipe,), key=key, default=tiles
    )
    if is_aligned and permute_runs.suits(dims, word, recipe) and not is_bundled:
        return _launch_runs(arch, dims, word, key and f"runs {key}")
    program, _ = _program.choose(arch, lambda _: (recipe,), key=key, default=tiles)
    return program, firsts + [number for dim in axes for number in dim]


def _launch_runs(arch: str, dims: list[Dim], word: int, key: str | None) -> tuple[Any, list[int]]:
    def cut_for(tiles: RunTiles) -> tuple[Runs, list[Dim]]:
        return permute_runs.cut_into_runs(dims, word, tiles)

    default = permute_runs.run_tiles(arch)
    program, tiles = _runs_program.choose(
        arch, lambda tiles: cut_for(tiles)[:1], key=key, default=default
    )
    return program, [number for dim in cut_for(tiles)[1] for number in dim]


def _paired(source: Layout, target: Layout) -> list[Dim] | None:
    """Components that both layouts have, with each one's strides."""
    dims = []
    for reads, writes in zip(source.canonical().dims, target.canonical().dims, strict=True):
        while reads and writes:
            (read_size, read), (write_size, write) = reads.pop(), writes.pop()
            size = min(read_size, write_size)
            if max(read_size, write_size) % size:
                return None
            dims.append(Dim(size, read, write))
            reads += [(read_size // size, read * size)] * (read_size > size)
            writes += [(write_size // size, write * size)] * (write_size > size)
    return dims
