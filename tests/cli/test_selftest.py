import pytest
import torch

from memhammer import kernels
from memhammer.cli import main


def test_the_report_names_the_installation_and_each_check(capsys):
    assert main(["selftest", "--simulate", "gfx1151", "transpose", "fp8-cache", "dense"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report and "gfx1151 is simulated" in report
    assert report.count("\nok ") == 3 and report.endswith("3 passed, 0 failed\n")


def test_a_wrong_result_and_an_error_fail_only_their_own_lines(capsys, monkeypatch):
    monkeypatch.setattr(kernels, "permute", lambda x, order: x.permute(order) + 1)
    monkeypatch.setattr(kernels, "conv2d", lambda *args, **options: 1 / 0)
    assert main(["selftest", "--simulate", "gfx942", "transpose", "conv", "float32"]) == 1
    report = capsys.readouterr().out
    assert "wrong result" in report and "ZeroDivisionError" in report
    assert report.endswith("1 passed, 2 failed\n")


def test_without_a_gpu_it_points_at_the_simulator(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["selftest"]) == 1
    printed = capsys.readouterr()
    assert "PyTorch" in printed.out and "--simulate" in printed.err


@pytest.mark.gpu
def test_every_check_passes_on_this_gpu(capsys):
    assert main(["selftest"]) == 0
    assert capsys.readouterr().out.count("GB/s") == 4
