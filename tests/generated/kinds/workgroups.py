"""Workgroups that write one buffer: the same values, or each where its guard lets it."""

from tests.generated.kernel import kernel, plus, times
from tests.generated.writer import fused


def shared_output(w):
    with kernel(w) as k, k.units() as unit:
        group, length = fused(*k.groups), k.length()
        source, output = k.array("int32"), k.array("int32")
        source.groups = output.groups = ()
        with k.copy(), k.loop(length) as i:
            if w.chance(0.5):  # their ranges overlap
                at = plus(times(group, w.pick(0, 1, length // 2, length)), i)
                k.assign(output(unit, at), source(unit, at))
            else:
                owner = w.pick(w.scalar(group.extent - 1), f"{i} % {group.extent}")
                with w.under(f"if {group} == {owner}"):
                    k.assign(output(unit, i), f"{output(unit, i)} + {source(group, unit, i)}")
