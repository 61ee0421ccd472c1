"""A program for each seed. To add a kind, write a function of a `Writer` and give it a weight."""

import contextlib
import random

from tests.generated.kinds import (
    gradients,
    handovers,
    iterations,
    mixture,
    narrow,
    narrow_sums,
    numbers,
    reductions,
    rows,
    steady,
    tiles,
    tvm_programs,
    waves,
    workgroups,
)
from tests.generated.oracle import Undefined
from tests.generated.writer import Writer

_WEIGHTS = {
    tiles.tiles: 28,
    mixture.mixture: 12,
    waves.neighbours: 5,
    waves.chosen_few: 3,
    waves.steered: 4,
    waves.long_runs: 2,
    waves.repeated_work: 3,
    waves.handed_on: 4,
    waves.sum_over_units: 1,
    workgroups.shared_output: 2,
    iterations.colliding: 5,
    iterations.loop_forms: 4,
    iterations.sliding_window: 4,
    iterations.pipeline: 3,
    gradients.gradients: 1,
    steady.steady: 1,
    narrow_sums.narrow_sums: 0.6,
    reductions.ragged: 4,
    reductions.running: 3,
    handovers.ring_of_products: 0.6,
    rows.rows: 14,
    rows.columns: 2,
    numbers.integers: 11,
    numbers.long_product: 0.6,
    numbers.floats: 3,
    narrow.narrow: 3,
    numbers.functions: 2,
    tvm_programs.threads_together: 3,
    tvm_programs.several_launches: 1,
}
KINDS = {kind.__name__: kind for kind in _WEIGHTS}
_MOST_DRAWS = 100


def kind_of(seed):
    return random.Random(f"kind {seed}").choices(list(KINDS), _WEIGHTS.values())[0]


def generate(seed):
    """A program that keeps its promises. Those that don't are drawn again, of the same kind."""
    kind, rng = kind_of(seed), random.Random(seed)
    for _ in range(_MOST_DRAWS):
        KINDS[kind](w := Writer(rng))
        program = w.program(kind)
        program = program.with_body(program.body)
        with contextlib.suppress(Undefined):
            results = program.expected.items()
            idle = all(a.tobytes() == program.arguments[name].tobytes() for name, a in results)
            if results and (not idle or w.chance(0.4)):  # to change nothing is a result too
                return program
    raise RuntimeError(f"no draw of '{kind}' keeps its promises")
