import re
import runpy
from pathlib import Path

import pytest
import torch

import memhammer as mh

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "tutorials/README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_example_runs(tmp_path):
    script = tmp_path / "example.py"
    script.write_text(re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)[1])
    made = runpy.run_path(str(script))
    q, k, v = (made[name].double() for name in "qkv")
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(made["out"].double(), want, atol=4e-3, rtol=0)


def test_the_naive_attention_runs():
    blocks = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)
    exec(next(block for block in blocks if "schedule_attention" in block), made := {"mh": mh})
    (q, k, v), out = torch.randn(3, 4, 70, 64).half(), torch.empty(4, 70, 64)
    with mh.simulate("gfx942"):
        made["flash"](q, k, v, out)
    want = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True
    )
    torch.testing.assert_close(out, want, atol=2e-3, rtol=0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
