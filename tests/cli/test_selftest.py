import re
from pathlib import Path

import pytest
import torch

from memhammer import kernels
from memhammer.benchmarks.measure import Setup
from memhammer.benchmarks.results import OURS
from memhammer.benchmarks.selftest_cases import SMALL
from memhammer.cli import main
from memhammer.deploy.recording import recording


def test_the_report_names_the_installation_and_each_check(capsys):
    assert main(["selftest", "--simulate", "gfx1151", "transpose", "window", "dense"]) == 0
    report = capsys.readouterr().out
    assert torch.__version__ in report and "gfx1151 is simulated" in report
    assert report.count("\nok ") == 3 and report.endswith("3 passed, 0 failed\n")


def test_every_check_passes_on_a_chip_without_matrix_units(capsys):
    assert main(["selftest", "--simulate", "gfx1030"]) == 0
    assert capsys.readouterr().out.endswith(f"{len(SMALL)} passed, 0 failed\n")


@pytest.mark.parametrize("arch", ["gfx908", "gfx1030", "sm_90a"])
def test_the_checks_reach_every_shipped_kernel(arch):
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.rglob("*.py"))
    shipped, images = set(re.findall(r'mh\.define\(\s*"([^"]+)"', source)), {}
    for workload in SMALL:
        trial = Setup(simulate=arch).trial(workload, 1)
        with recording(arch, images):
            trial.contenders[OURS](0)
    assert {image.identity.key.name for image in images.values()} == shipped


def test_a_wrong_result_and_an_error_fail_only_their_own_lines(capsys, monkeypatch):
    monkeypatch.setattr(kernels, "permute", lambda x, order: x.permute(order) + 1)
    monkeypatch.setattr(kernels, "conv2d", lambda *args, **options: 1 / 0)
    assert main(["selftest", "--simulate", "gfx942", "transpose", "3x3", "float32"]) == 1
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
