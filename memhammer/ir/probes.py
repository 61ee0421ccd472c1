"""Probes: the prints and assertions inside a kernel.

A probe becomes plain stores to buffers of its own, one for each value that it reports. So every
stage treats it as it does any other work, and it runs once for each iteration of the loops round
it, whichever lanes hold its values. After lowering the stores become calls, so the buffers
never exist.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from memhammer.errors import CompileWarning
from memhammer.ir import dtypes, intrinsics, ops
from memhammer.ir.expr import Buffer, Expr, const
from memhammer.ir.stmt import (
    Alloc,
    Body,
    Effect,
    For,
    Function,
    Site,
    Stmt,
    Store,
    While,
    rewrite,
    statements,
    with_bodies,
)

PROBES = "memhammer.probes"  # the attribute of a lowered function that describes them
PRINT = "mh_print"  # the external call that `device_print` writes
_MOST_ELEMENTS = 1 << 28  # of a probe's buffer


@dataclass(frozen=True, eq=False)
class Report(Stmt):
    """A print, or an assertion that has failed, as the reader finds it."""

    text: str  # a print's format, or an assertion's message
    values: tuple[Expr, ...] = ()
    fails: bool = False


class Probe(NamedTuple):
    """Its fields are the iteration of each loop round it, and then its values."""

    text: str
    fails: bool
    where: str
    loops: tuple[str, ...]  # their names, outermost first
    positions: tuple[int, ...]  # of each loop and of the probe, in the program's text
    fields: int


@dataclass(frozen=True, eq=False)
class ProbeBuffer(Buffer):
    probe: Probe = field(kw_only=True)
    number: int = field(kw_only=True)  # of the probe's field that it takes


class _Loop(NamedTuple):
    stmt: For | While
    position: int
    iteration: Expr


def printed(text: str, values: tuple[Expr, ...], site: Site) -> Report:
    try:
        text.format(*(0.0 if dtypes.is_float(value.dtype) else 0 for value in values))
        places = sum(name is not None for _, name, _, _ in string.Formatter().parse(text))
    except (ValueError, LookupError, AttributeError, TypeError):
        places = -1
    if places < len(values):
        cause = f"the format {text!r} does not suit its {len(values)} values"
        raise site.error(cause, "give each value a {}, as for Python's str.format")
    return Report(text, values, site=site)


def reports_as_stores(body: Body) -> Body:
    positions = itertools.count()

    def visit(block: Body, loops: tuple[_Loop, ...]) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Report):
                yield from _stores(stmt, next(positions), loops)
            elif not any(isinstance(inner, Report) for inner in statements([stmt])):
                yield stmt
            elif isinstance(stmt, For):
                inside = (*loops, _Loop(stmt, next(positions), stmt.var))
                yield dataclasses.replace(stmt, body=tuple(visit(stmt.body, inside)))
            elif isinstance(stmt, While):
                counter, at = Buffer("iteration", "int32", (const(1),), "local"), (const(0),)
                inside = (*loops, _Loop(stmt, next(positions), ops.load(counter, at)))
                step = Store(counter, at, inside[-1].iteration + 1, site=stmt.site)
                yield Alloc(counter, site=stmt.site)
                yield Store(counter, at, const(-1), site=stmt.site)
                yield dataclasses.replace(stmt, body=(step, *visit(stmt.body, inside)))
            else:
                yield with_bodies(stmt, lambda branch: visit(branch, loops))

    has_any = any(isinstance(stmt, Report) for stmt in statements(body))
    return tuple(visit(body, ())) if has_any else body


def _stores(report: Report, position: int, loops: tuple[_Loop, ...]) -> Iterator[Stmt]:
    site = dataclasses.replace(report.site, auto_copy=False, local_stage=False, vector_bytes=1)
    values = [*(loop.iteration for loop in loops), *report.values] or [const(0)]
    probe = Probe(
        report.text,
        report.fails,
        where=f"{site.file}:{site.line}" if site.line else f"block '{site.block}'",
        loops=tuple(s.var.value if isinstance(s, For) else "while" for s, _, _ in loops),
        positions=(*(loop.position for loop in loops), position),
        fields=len(values),
    )
    indices, shape, strides = _own_elements([s for s, _, _ in loops if isinstance(s, For)])
    for number, value in enumerate(values):
        if dtypes.is_float(value.dtype) and value.dtype != "float64":
            value = ops.cast(value, "float32")
        name = "assert" if report.fails else "print"
        buffer = ProbeBuffer(
            name, value.dtype, shape, "global", strides, probe=probe, number=number
        )
        yield Store(buffer, indices, value, site=site)


def _own_elements(loops: list[For]) -> tuple[tuple[Expr, ...], ...]:
    """Indices, shape and strides that keep a workgroup's iterations apart, so that they may run
    side by side. A loop that is too long for that is left out, and so runs in order."""
    dims, count = [(const(0), const(1), const(1))], 1
    for loop in sorted(loops, key=lambda loop: (not loop.thread, loop.var.hi)):
        size = loop.var.hi + 1
        if loop.thread.startswith("blockIdx"):
            dims.insert(0, (loop.var, const(max(loop.extent.hi, 1), loop.var.dtype), const(0)))
        elif count * size <= _MOST_ELEMENTS:
            dims.insert(0, (loop.var, const(size), const(count)))
            count *= size
    return tuple(zip(*dims, strict=True))


def stores_as_calls(body: Body) -> tuple[Body, dict[str, str]]:
    """For a per-thread body. Also gives the attributes that its function then needs."""
    found: dict[Probe, int] = {}

    def change(stmt: Stmt) -> Iterator[Stmt]:
        if not (isinstance(stmt, Store) and isinstance(stmt.buffer, ProbeBuffer)):
            yield stmt
            return
        probe = stmt.buffer.probe
        name = intrinsics.ASSERTION_FAILED if probe.fails else intrinsics.PRINT
        which = found.setdefault(probe, len(found)), stmt.buffer.number
        yield Effect(ops.call(name, "void", *which, stmt.indices[0], stmt.value))

    body = rewrite(body, change)
    return body, {PROBES: json.dumps(list(found))} if found else {}


def probes_of(lowered: Function) -> list[Probe]:
    return [Probe(*fields) for fields in json.loads(str(lowered.attrs.get(PROBES, "[]")))]


def print_warnings(lowered: Function) -> Iterator[CompileWarning]:
    for probe in probes_of(lowered):
        if not probe.fails:
            cause = f"the device_print at {probe.where} prints only in the simulator"
            yield CompileWarning(cause, "remove it for a GPU, where it can still cost time")
