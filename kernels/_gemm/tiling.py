"""A product's result as numbered tiles, which the product and the sum of its parts agree on."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from memhammer.kernels._gemm.elements import Elements, flat_argument
from memhammer.schedules.tiles.gemm_sharing import Sharing

Origin = tuple[Any, Any, Any]  # a tile's batch, first m and first n


class Tiling:
    """Gives the function being built the workspace for parts, and the parameters of a `Sharing`."""

    def __init__(self, elements: Elements) -> None:
        self.elements, self.sizes = elements, dict(zip("gmnk", elements.sizes, strict=True))
        self.partials = flat_argument("partials", elements.product.sum_type)
        given = {name: T.arg(name, T.int32()) for name in Sharing._fields}
        for name, value in given.items():
            T.evaluate(T.assume(value >= (0 if name in ("whole", "splits") else 1)))
        self.sharing = Sharing(**given)

    def place(self, tile: Any, tile_m: Any, tile_n: Any) -> Origin:
        """Tiles go down a band before they go across, so that neighbours share cached operands."""
        down, across = T.ceildiv(self.sizes["m"], tile_m), T.ceildiv(self.sizes["n"], tile_n)
        band, within = self.sharing.band, tile % (down * across)
        top, in_band = within // (band * across) * band, within % (band * across)
        height = T.max(T.min(band, down - top), 1)
        return (
            tile // (down * across),
            (top + in_band % height) * tile_m,
            in_band // height * tile_n,
        )

    def store(self, guards: list[Any], g: Any, m: Any, n: Any, value: Any) -> None:
        # An index that moves nothing is 0 here. Adding it shows that no two points meet.
        still = (index for dim, index in ((1, m), (2, n)) if not self.elements.moves("out", dim))
        where = sum(still, self.elements.offset("out", g, m, n))
        store_if(guards, self.elements.memory["out"], where, value)


def store_if(guards: list[Any], memory: Any, index: Any, value: Any) -> None:
    with T.If(tirx.all(T.bool(True), *guards)), T.Then():
        T.buffer_store(memory, value, [index])
