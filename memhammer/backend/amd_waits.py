"""Prove, on finished AMD assembly, that no wave reaches a barrier with its accesses in flight.

A barrier only makes waves meet. Memory instructions finish later, and `s_waitcnt` waits until a
counter of them has fallen to N. Those on one counter finish in order, so that wait covers an access
if at least N others were issued after it. We call that number its age, and follow the least age of
each access in flight along every path of the control-flow graph.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from memhammer.arch import Arch
from memhammer.errors import CompileError

Ages = tuple[int, ...]  # of the accesses that may be in flight, the youngest first

_MOST_COUNTED = 64  # no wait can name a higher count
_RELEVANT = re.compile(
    r"^(?:(?P<label>[\w.$]+):"
    r"|[ \t]+(?P<op>(?:ds|global|buffer|flat|scratch)_\w+|; barrier:"
    r"|s_(?:wait(?!_alu)|barrier|c?branch|endpgm|setpc|swappc|call)\w*)(?P<operands>[^;\n]*)"
    r"|[ \t]+s_add\w+ [^(\n]*\((?P<far>\.LBB\w+)-\.Lpost_getpc)",
    re.MULTILINE,
)
_COUNTERS = {"lgkm": "lds", "ds": "lds", "vm": "load", "load": "load"}
_COUNTERS |= {"vs": "store", "store": "store"}
_LANE_EXCHANGES = ("ds_swizzle", "ds_permute", "ds_bpermute")  # counted, but they touch no LDS


def barrier_note(publishes_global: bool = False, copies_in_flight: int = 0) -> str:
    """A comment for the assembly, which states what the next barrier must wait for.

    Without one, that is every LDS access and direct load to LDS. `copies_in_flight` exempts so many
    of the latest such loads, which fill a later slot of a ring.
    """
    return f"; barrier: global={int(publishes_global)} copies={copies_in_flight}"


class _State(NamedTuple):
    lds: Ages = ()
    copies: Ages = ()
    loads: Ages = ()
    stores: Ages = ()
    publishes_global: bool = False  # these two come from a note, and hold for the next barrier
    copies_allowed: int = 0

    def join(self, other: _State) -> _State:
        """The worse of two paths."""
        lds, copies, loads, stores = (
            (*map(min, a, b), *a[len(b) :], *b[len(a) :])
            for a, b in zip(self[:4], other[:4], strict=True)
        )
        publishes = self.publishes_global or other.publishes_global
        allowed = min(self.copies_allowed, other.copies_allowed)
        return _State(lds, copies, loads, stores, publishes, allowed)


def check_waits(assembly: str, arch: Arch) -> None:
    """Raises a CompileError for the first barrier that an access can be in flight across."""
    for position, access in sorted(_Flow(assembly, arch).races()):
        line = assembly.count("\n", 0, position) + 1
        raise CompileError(
            f"in the {arch.name} assembly, {access} can be in flight at the barrier on line {line}",
            "this is a fault of the compiler or of LLVM, not of the program: please report it",
        )


class _Flow:
    def __init__(self, assembly: str, arch: Arch) -> None:
        self.lines = list(_RELEVANT.finditer(assembly)) if "s_barrier" in assembly else []
        self.labels = {line["label"]: at for at, line in enumerate(self.lines) if line["label"]}
        # gfx9 counts stores with loads. Its workgroups share one cache, which keeps their order.
        self.stores_apart = "store_counter" in arch.features
        stores = "store" if self.stores_apart else "load"
        self.counter_of = {"lds": "lds", "copies": "load", "loads": "load", "stores": stores}

    def races(self) -> Iterator[tuple[int, str]]:
        """Each such barrier's place in the text, and the kind of access."""
        states = {at: _State() for name, at in self.labels.items() if not name.startswith(".L")}
        todo = set(states)
        while todo:
            start = min(todo)
            todo.remove(start)
            state, far, successors = states[start], "", []
            for at in range(start + 1, len(self.lines)):
                line = self.lines[at]
                op, operands = line["op"], (line["operands"] or "").strip()
                if line["label"]:
                    if line["label"].startswith(".L") and "func_end" not in line["label"]:
                        successors.append((at, state))
                    break
                if line["far"]:  # a branch too long for its field adds to the program counter
                    far = line["far"]
                elif op.startswith(("s_branch", "s_cbranch", "s_setpc", "s_swappc", "s_call")):
                    target = far if op.startswith("s_setpc") else operands
                    if target not in self.labels:
                        raise CompileError(f"the check of waits cannot follow '{line[0].strip()}'")
                    successors.append((self.labels[target], state))
                    if not op.startswith("s_cbranch"):
                        break
                elif op == "s_endpgm":
                    break
                elif op in ("s_barrier", "s_barrier_mbarrier"):
                    yield from ((line.start(), access) for access in self._unfinished(state))
                    state = state._replace(publishes_global=False, copies_allowed=0)
                else:
                    state = self._after(state, op, operands)
            for at, reached in successors:
                joined = states[at].join(reached) if at in states else reached
                if joined != states.get(at):
                    states[at] = joined
                    todo.add(at)

    def _unfinished(self, state: _State) -> Iterator[str]:
        if state.lds:
            yield "an LDS access"
        if len(state.copies) > state.copies_allowed:
            yield "a direct load to LDS"
        if state.publishes_global and self.stores_apart and (state.stores or state.loads):
            yield "a global store" if state.stores else "a global load"

    def _after(self, state: _State, op: str, operands: str) -> _State:
        if op == "; barrier:":
            publishes, copies = map(int, re.findall(r"\d+", operands))
            return state._replace(publishes_global=bool(publishes), copies_allowed=copies)
        ages: dict[str, Ages] = dict(zip(self.counter_of, state[:4], strict=True))
        if op.startswith("s_"):
            counts = _counts_awaited(op, operands)
            for kind, counter in self.counter_of.items():
                if counter in counts:
                    ages[kind] = tuple(age for age in ages[kind] if age < counts[counter])
        elif issued := _kind_of(op, operands):
            for kind, counter in self.counter_of.items():
                if counter == self.counter_of[issued] and not op.startswith("flat_"):  # unordered
                    ages[kind] = tuple(min(age + 1, _MOST_COUNTED) for age in ages[kind])
            if issued == "copies":
                ages[issued] = (0, *ages[issued])[:_MOST_COUNTED]
            elif not op.startswith((*_LANE_EXCHANGES, "scratch_")):
                ages[issued] = (0,)  # the youngest is the last to finish
            if op.startswith("flat_"):  # its address may lie in LDS
                ages["lds"] = (0,)
        return _State(ages["lds"], ages["copies"], ages["loads"], ages["stores"], *state[4:])


def _kind_of(op: str, operands: str) -> str | None:
    """None for an instruction that only manages a cache."""
    if op.startswith("ds_"):
        return "lds"
    if "_load" in op:
        return "copies" if "_lds" in op or "lds" in operands.split() else "loads"
    return "stores" if "_store" in op or "_atomic" in op else None


def _counts_awaited(op: str, operands: str) -> dict[str, int]:
    """From `s_waitcnt vmcnt(1) lgkmcnt(0)`, `s_waitcnt_vscnt null, 0x0` or `s_wait_dscnt 0x0`."""
    counts = {name: int(n) for name, n in re.findall(r"(\w+)cnt\((\d+)\)", operands)}
    if names := re.findall(r"_(?!wait)([a-z]+)cnt", op):
        field = int(operands.split()[-1], 0)  # two counters take a byte each
        counts = {name: field >> 8 * i & 0xFF for i, name in enumerate(reversed(names))}
    return {_COUNTERS[name]: n for name, n in counts.items() if name in _COUNTERS}
