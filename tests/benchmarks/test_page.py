from pathlib import Path

from memhammer.benchmarks import tables
from memhammer.benchmarks.results import Run

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_shows_the_stored_run():
    figures = tables.markdown(Run.read(DOCS / "performance.json"))
    assert figures in (DOCS / "performance.md").read_text(encoding="utf-8")
