"""Reports as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING

from memhammer.arch import lookup
from memhammer.report import pictures, text

if TYPE_CHECKING:
    from memhammer.report import Report

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 76rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; border-top: 1px solid #ccd; padding-top: 1rem; margin-top: 2rem }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem }
th { text-align: left; vertical-align: top; font-weight: normal; color: #566; width: 9rem }
figure { margin: .6rem 0; overflow-x: auto }
figcaption { color: #566; font-size: .87rem; margin-bottom: .2rem }
svg text { font: 9px system-ui, sans-serif; text-anchor: middle; dominant-baseline: central;
           pointer-events: none }
svg rect { stroke: #fff }
svg rect.later { fill-opacity: .3 }
svg rect.clash { stroke: #c00; stroke-width: 2 }
svg rect:hover { stroke: #000; stroke-width: 2 }
"""


def _table(rows: text.Rows) -> str:
    cells = (f"<tr><th>{escape(label)}</th><td>{escape(value)}</td></tr>" for label, value in rows)
    return f"<table>{''.join(cells)}</table>"


def _parts(report: Report) -> Iterator[str]:
    chip = lookup(report.arch)
    yield f"<h1>{escape(report.kernel)} for {report.arch}</h1>{_table(text.kernel_rows(report))}"
    for copy in report.copies:
        yield f"<h2>{escape(text.copy_title(copy))}</h2>{_table(text.copy_rows(copy))}"
        for access in copy.accesses:
            yield f"<h3>{escape(text.access_title(access))}</h3>{_table(text.access_rows(access))}"
            for caption, svg in pictures.draw(access._planned, access._footprint, chip):
                yield f"<figure><figcaption>{escape(caption)}</figcaption>{svg}</figure>"


def render(reports: Sequence[Report]) -> str:
    title = escape(", ".join(dict.fromkeys(report.kernel for report in reports)))
    head = f'<meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    head += '<meta name="viewport" content="width=device-width">'
    body = "\n".join(part for report in reports for part in _parts(report))
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'
