"""Choose the kernels for a product, and launch them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import memhammer as mh
from memhammer.kernels._gemm.description import (
    ALIGNED,
    LARGEST_INDEX,
    SUMS_IN_A_VECTOR,
    Matrix,
    Product,
    Task,
    describe,
    describe_with,
)
from memhammer.layout import Layout
from memhammer.schedules.tiles import gemm_sharing
from memhammer.schedules.tiles.gemm import GemmTiles
from memhammer.views import buffers

Run = Callable[..., None]  # takes the memory of a task's matrices, each as a 1-D tensor


@mh.define("memhammer.gemm", version=2, stable=True)
def product_program(arch: str, product: Product, tiles: GemmTiles) -> Any:
    from memhammer.kernels._gemm.program import tiled_product

    return tiled_product(arch, product, tiles)


@mh.define("memhammer.gemm_sum", version=2, stable=True)
def _sum_program(arch: str, product: Product) -> Any:
    from memhammer.kernels._gemm.sum_program import sum_of_parts

    return sum_of_parts(product)


def prepare_product(task: Task, arch: str, compute_units: int) -> Run:
    a, b = task.matrices["a"], task.matrices["b"]
    if 0 in task.sizes[:3]:
        return lambda *memory: None
    if max(task.sizes) >= LARGEST_INDEX:
        limit = f"each must be below {LARGEST_INDEX}"
        raise ValueError(f"the product's G, M, N and K are {task.sizes}; {limit}")
    if not task.sizes[3]:  # a sum of no terms is computed as zero times zero
        nowhere = Layout.strided((1, 1, 1), (0, 0, 0))
        zeros = {"a": Matrix(a.dtype, ALIGNED, nowhere), "b": Matrix(b.dtype, ALIGNED, nowhere)}
        one_term = dataclasses.replace(
            task, sizes=(*task.sizes[:3], 1), matrices={**task.matrices, **zeros}
        )
        launch = prepare_product(one_term, arch, compute_units)
        return lambda a, b, *rest: launch(_zero(a), _zero(b), *rest)
    if old := bundled_version_1(task, arch):
        return old
    shape = gemm_sharing.Shape(*task.sizes, a.item_bytes, a.is_wide and b.is_wide)
    default = gemm_sharing.choose_tiles(arch, shape, compute_units)
    program, tiles = product_program.choose(
        arch, lambda tiles: describe(task, tiles)[:1], key=task.key, default=default
    )
    product, scalars = describe(task, tiles)
    summed, sum_scalars = describe(task, None)
    # A bundle may have been built for a chip of another size, on which nothing was split.
    lacks_sum = _is_bundled(product_program, arch, product, tiles) and not _is_bundled(
        _sum_program, arch, summed
    )
    sharing = gemm_sharing.choose_sharing(arch, tiles, shape, compute_units, not lacks_sum)
    tile_m, tile_n, _ = tiles.shape
    partials = max(sharing.split_tiles * sharing.splits * tile_m * tile_n, 1)
    factor = [] if task.factor is None else [task.factor]
    add_up = _sum_program(arch, summed) if sharing.splits else None

    def run(*memory: Any) -> None:
        workspace = buffers.empty(memory[0], partials, product.sum_type)
        program(*memory, *scalars, *factor, workspace, *sharing)
        if add_up:
            shape = tile_m, tile_n // SUMS_IN_A_VECTOR
            add_up(*memory, *sum_scalars, *factor, workspace, *sharing, *shape)

    return run


def _is_bundled(
    definition: Any, arch: str, product: Product, tiles: GemmTiles | None = None
) -> bool:
    return bool(definition.bundled(arch, definition.version, lambda _: (product,), default=tiles))


def bundled_version_1(task: Task, arch: str) -> Run | None:
    """Release 0.1's kernel, if a loaded bundle has it. It knew more of M, and never split K."""
    _, m, n, _ = task.sizes
    canonical = {
        name: dataclasses.replace(x, layout=x.layout.canonical())
        for name, x in task.matrices.items()
    }
    task = dataclasses.replace(task, matrices=canonical)

    def described(tiles: GemmTiles) -> tuple[Product, list[int]]:
        rows, columns, depth = tiles.shape
        band = tiles.band if -(-m // rows) % tiles.band == 0 else None if m <= n else 1
        return describe_with(task, (1, rows * (band or 1), columns, depth), band)

    found = product_program.bundled(
        arch,
        1,
        lambda tiles: described(tiles)[:1],
        key=task.key,
        default=GemmTiles(4, 16, 64, 32, 2),
    )
    if found is None:
        return None
    program, scalars = found[0], described(found[1])[1]
    return lambda *memory: program(*memory, *scalars)


def _zero(like: Any) -> Any:
    memory = mh.as_view(like).new_empty(Layout.ordered([1])).memory
    memory[:] = 0
    return memory
