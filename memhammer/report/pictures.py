"""SVG pictures of one access: the lane that moves each element, and the bank that it meets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from html import escape

import numpy as np

from memhammer.arch import Arch
from memhammer.arch.banks import BANK_BYTES
from memhammer.plan.steps import Access
from memhammer.report.footprint import Footprint

_CELL = 16  # pixels
_MARGIN = 52
_ROWS, _COLUMNS = 32, 64  # of a tile that are drawn


def draw(access: Access, touched: Footprint, arch: Arch) -> Iterator[tuple[str, str]]:
    """(caption, SVG) for each picture."""
    if touched.coordinates and touched.active.any():
        yield _elements(access, touched, arch)
        if access.buffer.scope == "shared":
            yield _banks(access, touched, arch)


def _label(row: float, column: float, words: object) -> str:
    x, y = _MARGIN + (column + 0.5) * _CELL, (row + 1.5) * _CELL
    return f'<text x="{x:g}" y="{y:g}">{escape(str(words))}</text>'


def _box(place: tuple[int, int, int, int], lane: int, kind: str, tip: str) -> str:
    row, column, height, width = place
    return (
        f'<rect x="{_MARGIN + column * _CELL}" y="{(row + 1) * _CELL}" width="{width * _CELL}"'
        f' height="{height * _CELL}" fill="hsl({lane * 45 % 360 + lane // 8 * 5} 70% 72%)"'
        f' class="{kind}"><title>{escape(tip)}</title></rect>'
    ) + _label(row + (height - 1) / 2, column + (width - 1) / 2, lane)


def _svg(parts: list[str], rows: int, columns: int) -> str:
    size = f'width="{_MARGIN + columns * _CELL + 2}" height="{(rows + 1) * _CELL + 2}"'
    return f'<svg {size} role="img">{"".join(parts)}</svg>'


def _first_instruction(touched: Footprint, wave: int) -> tuple[int, int]:
    """The first instruction and wave that do anything."""
    step, thread = np.argwhere(touched.active)[0].tolist()
    return step, thread // wave


def _elements(access: Access, touched: Footprint, arch: Arch) -> tuple[str, str]:
    """The last axis runs across. Down goes the vectors' axis, or else the one before the last."""
    *others, across = touched.coordinates
    down = access.axis if access.axis in others else others[-1] if others else None
    hidden = [axis for axis in others if axis is not down]
    rows, columns = min(down.extent, _ROWS) if down else 1, min(across.extent, _COLUMNS)
    column = touched.coordinates[across] - across.lo
    row = touched.coordinates[down] - down.lo if down else column * 0
    shown = touched.active & (row < rows) & (column < columns)
    for axis in hidden:
        shown &= touched.coordinates[axis] == axis.lo
    height, width = (access.width if axis is access.axis else 1 for axis in (down, across))
    banks = arch.banks.phases(access.size, access.writes).banks
    first = _first_instruction(touched, arch.wave)
    boxes: dict[tuple[int, int], str] = {}
    for step, thread in np.argwhere(shown).tolist():
        corner = int(row[step, thread]), int(column[step, thread])
        if corner not in boxes:
            wave, lane = divmod(thread, arch.wave)
            where = ", ".join(
                f"{a.value}={v[step, thread]}" for a, v in touched.coordinates.items()
            )
            tip = f"{where}: lane {lane} of wave {wave}, instruction {step}"
            if access.buffer.scope == "shared":
                tip += f", from bank {touched.addresses[step, thread] // BANK_BYTES % banks}"
            kind = "first" if (step, wave) == first else "later"
            boxes[corner] = _box((*corner, height, width), lane, kind, tip)
    labels = [_label(-1, c, c + across.lo) for c in range(0, columns, 8)]
    labels += [_label(r, -1, r + down.lo) for r in range(0, rows, 4)] if down else []
    caption = f"The lane that moves each vector, with {across.value} across"
    caption += f" and {down.value} down" if down else ""
    caption += "".join(f", at {axis.value} = {axis.lo}" for axis in hidden)
    if rows * columns < math.prod(axis.extent for axis in (down, across) if axis):
        caption += f" (the first {rows} by {columns})"
    caption += ". Strong colours are one instruction of one wave."
    return caption, _svg([*labels, *boxes.values()], rows, columns)


def _banks(access: Access, touched: Footprint, arch: Arch) -> tuple[str, str]:
    """The instruction with the most conflicts, cycle by cycle."""
    phases = arch.banks.phases(access.size, access.writes)
    addresses = touched.addresses.reshape(-1, arch.wave)
    active = touched.active.reshape(-1, arch.wave)
    worst = max(
        np.flatnonzero(active.any(axis=1)),
        key=lambda i: phases.extra_cycles(addresses[i], access.size, active[i]),
    )
    parts = [_label(-1, bank, bank) for bank in range(0, phases.banks, 4)]
    cycles = 0
    for group in phases.groups:
        queues: dict[int, list[int]] = {}  # the words that each bank must serve, one a cycle
        for lane in (lane for lane in group if active[worst, lane]):
            word = int(addresses[worst, lane]) // BANK_BYTES
            bank = word % phases.banks
            if word not in (queue := queues.setdefault(bank, [])):
                place = (cycles + len(queue), bank, 1, max(access.size // BANK_BYTES, 1))
                tip = f"lane {lane}: byte {addresses[worst, lane]}, bank {bank}"
                parts.append(_box(place, lane, "clash" if queue else "first", tip))
                queue.append(word)
        cycles += max(map(len, queues.values()), default=0)
    parts += [_label(cycle, -2, f"cycle {cycle}") for cycle in range(cycles)]
    caption = (
        "The banks (across) that the lanes meet in the slowest instruction. Lanes that want the"
        " same word share a box, and a red frame is a conflict."
    )
    return caption, _svg(parts, cycles, phases.banks)
