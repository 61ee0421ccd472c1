import re

from memhammer import kernels
from memhammer.cli import main


def test_demo_prints_the_figures_and_checks_the_run(capsys):
    assert main(["demo", "--arch", "gfx942", "gfx1201"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"gfx942 +\d+ +\d+ .* v_mfma.*\ngfx1201 +\d+ +\d+ .* v_wmma", out)
    assert "All match PyTorch" in out


def test_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    attend = kernels.unified_attention
    monkeypatch.setattr(
        kernels, "unified_attention", lambda **batch: attend(**batch | {"softmax_scale": 0.1})
    )
    assert main(["demo", "--arch", "gfx942"]) == 1
    assert "FAILED" in capsys.readouterr().out
