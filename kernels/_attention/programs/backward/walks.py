"""The steps in which a workgroup goes over keys or rows, without those that a mask hides."""

from dataclasses import dataclass

from tvm.script import tirx as T

from memhammer.kernels._attention.checked_call import Config
from memhammer.kernels._attention.programs.backward.operands import GradientOperands
from memhammer.kernels._attention.programs.operands import Expr
from memhammer.schedules.tiles.backward import LISTED_BLOCK, LISTED_CHUNK, GradientTiles


@dataclass(frozen=True)
class Walk:
    """From `begin` to `end`, `step` at a time."""

    begin: Expr
    end: Expr
    step: int

    @property
    def steps(self) -> Expr:
        return T.ceildiv(self.end, self.step) - self.begin // self.step

    def first(self, n: Expr) -> Expr:
        return (self.begin // self.step + n) * self.step

    def needs_mask(self, n: Expr) -> Expr:
        return True


@dataclass(frozen=True)
class ListedWalk:
    """Over the chunks in a list of `list_chunks.py`. A chunk is `parts` steps."""

    args: GradientOperands
    index: tuple[Expr, Expr]
    step: int
    parts: int

    @property
    def steps(self) -> Expr:
        return self.args.lists[(*self.index, 0)] * self.parts

    def first(self, n: Expr) -> Expr:
        return (T.max(self._entry(n), 0) // 2 * self.parts + n % self.parts) * self.step

    def needs_mask(self, n: Expr) -> Expr:
        return self._entry(n) % 2 == 1

    def _entry(self, n: Expr) -> Expr:
        return self.args.lists[(*self.index, 1 + n // self.parts)]


def check_tiles(config: Config, tiles: GradientTiles) -> None:
    if config.summarized and (LISTED_BLOCK % tiles.block or LISTED_CHUNK % tiles.step):
        raise ValueError(
            f"under a mask, a block must divide {LISTED_BLOCK}, and a step {LISTED_CHUNK}"
        )


def walk(s: Expr, along: str, first: Expr, begin: Expr, end: Expr, step: int) -> Walk | ListedWalk:
    """Over the "keys" or "rows" of a `Sequence`, for the tile of the others from `first` on."""
    args = s.args
    if not args.config.summarized:
        return Walk(begin, end, step)
    head_sets, tiles, _ = args.lists.ty.shape  # heads or sequences with one mask share lists
    own_tiles = T.ceildiv(s.rows if along == "keys" else s.length, LISTED_BLOCK)
    index = T.min(s.kv_head, head_sets - 1), (s.seq * own_tiles + first // LISTED_BLOCK) % tiles
    chunk = LISTED_CHUNK * (args.config.group if along == "rows" else 1)
    return ListedWalk(args, index, step, chunk // step)
