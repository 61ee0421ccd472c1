"""A report in words. The page uses the same ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

from memhammer.arch import lookup
from memhammer.arch.occupancy import capacity
from memhammer.plan.vectors import WIDEST
from memhammer.report.copies import Access, Copy

if TYPE_CHECKING:
    from memhammer.report import Report

Rows = list[tuple[str, str]]


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def kernel_rows(report: Report) -> Rows:
    chip = lookup(report.arch)
    scalar = f", {report.scalar_registers} scalar" * bool(report.scalar_registers)
    spills = f"{report.spills} registers; {report.scratch_bytes} bytes of scratch for each lane"
    waves = f"{report.occupancy:g} of {capacity(chip).waves} waves per SIMD"
    matrix = "".join(f", {n} of them {name}" for name, n in report.matrix_instructions.items())
    rows = [
        ("workgroup", f"{report.threads} threads, in waves of {chip.wave}"),
        ("LDS", f"{report.lds_bytes} of {chip.lds_bytes} bytes"),
        ("registers", f"{report.registers} for each lane{scalar}"),
        ("spills", spills if report.scratch_bytes else "none"),
        ("occupancy", f"{waves}, limited by {report.occupancy_limit}"),
        ("instructions", f"{report.instructions}{matrix}"),
    ]
    if cycles := report.cycles:
        rates = f"matrix pipes {cycles.matrix_busy:.0%} busy, " * bool(cycles.matrix_busy)
        rates += f"{cycles.loaded_bytes:.1f} bytes loaded a cycle"
        share = cycles.stalls.get(cycles.main_stall, 0)
        rows.append(("steady loop", f"modelled: {cycles.per_trip:.0f} cycles a trip, {rates}"))
        rows.append(("main stall", f"waves wait for {cycles.main_stall}, {share:.0%} of the time"))
    for tile in report.tiles:
        stages = f" in {tile.stages} stages" * (tile.stages > 1)
        place = f"{tile.bytes} bytes{stages} at offset {tile.offset}"
        rows.append((f"tile {tile.name}", f"{tile.dtype}{list(tile.shape)}, {place}"))
    rows += [("warning", str(warning)) for warning in report.warnings]
    return rows + [("note", note) for note in report.notes]


def copy_title(copy: Copy) -> str:
    kind = "product" if copy.product else "pipelined copy" if copy.pipelined else "copy"
    line = f", line {copy.line}" * bool(copy.line)
    return f"{kind} in block '{copy.block}'{line}: {copy.source} -> {copy.target}"


def copy_rows(copy: Copy) -> Rows:
    loops = ", ".join(f"{name} < {extent}" for name, extent in copy.axes)
    rows = [("loops", loops), ("thread map", copy.thread_map), ("instruction", copy.product)]
    rows.append(("repeated", f"{copy.repeats} lanes do the same points" * (copy.repeats > 1)))
    return [row for row in rows if row[1]]


def access_title(access: Access) -> str:
    return f"{'write' if access.writes else 'read'} {access.buffer} ({access.scope} {access.dtype})"


def access_rows(access: Access) -> Rows:
    width = _counted(access.vector_bytes, "byte")
    if access.instruction:
        width += f", as the collective {access.instruction}"
    elif access.vector_bytes >= WIDEST:
        width += ", the widest there is"
    elif access.limit:
        width += f", limited because {access.limit}"
    if access.edge_vector_bytes < access.vector_bytes:
        width += f"; {access.edge_vector_bytes} on edge tiles, where a guard can fail"
    rows = [("vector width", width)]
    if access.coalescing is not None:
        return [
            *rows,
            ("coalescing", f"{access.coalescing:.0%}, in runs of {access.run_bytes} bytes"),
        ]
    conflicts = _counted(access.lds_conflicts, "extra cycle") if access.lds_conflicts else "none"
    return [*rows, ("swizzle", str(access.swizzle)), ("bank conflicts", conflicts)]


def _table(rows: Rows, indent: int) -> list[str]:
    return [f"{' ' * indent}{label:<{19 - indent}} {value}" for label, value in rows]


def describe(report: Report) -> str:
    lines = [f"{report.kernel} for {report.arch}", *_table(kernel_rows(report), 2)]
    for copy in report.copies:
        lines += ["", copy_title(copy), *_table(copy_rows(copy), 2)]
        for access in copy.accesses:
            lines += [f"  {access_title(access)}", *_table(access_rows(access), 4)]
    return "\n".join(lines)
