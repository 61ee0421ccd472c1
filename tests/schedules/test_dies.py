"""Orders of workgroups: each piece of work is done once, and a die meets few heads."""

from collections import defaultdict

import pytest
from tvm import tirx

from memhammer.schedules import dies


def number(value):
    return int(getattr(value, "value", value))


@pytest.mark.parametrize("count", [1, 7, 8, 9, 30])
def test_a_die_gets_consecutive_numbers(count):
    found = [number(dies.by_die("gfx942", tirx.const(w), count)) for w in range(count)]
    assert [n for die in range(8) for n in found[die::8]] == list(range(count))
    assert [dies.by_die("gfx1201", w, count) for w in range(count)] == list(range(count))


@pytest.mark.parametrize(("heads", "tiles"), [(1, 9), (3, 16), (5, 19), (8, 8), (12, 16), (20, 3)])
def test_heads_stay_on_their_dies(heads, tiles):
    grid = ((tirx.const(x), tirx.const(y)) for y in range(tiles) for x in range(heads))
    places = (dies.head_and_tile("gfx950", x, y, heads, tiles) for x, y in grid)
    work = [tuple(map(number, place)) for place in places]
    assert sorted(work) == [(head, tile) for head in range(heads) for tile in range(tiles)]
    rounds = [tile // 8 for _, tile in work]
    assert rounds == sorted(rounds)
    met = defaultdict(set)
    for workgroup, (head, tile) in enumerate(work):
        met[workgroup % 8, tile // 8].add(head)
    assert max(map(len, met.values())) <= -(-heads // 8) + (heads % 8 > 0)
