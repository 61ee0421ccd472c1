"""That a campaign notices what goes wrong, and carries on."""

import contextlib
import os
import random
import signal

import numpy as np

from tests.generated import campaign, trial
from tests.generated.programs import generate
from tests.generated.shrink import shrink
from tests.generated.writer import Writer


def program_of(*lines):
    w = Writer(random.Random(0))
    for name in "AB":
        w.declare(name, np.zeros(4, "int32"), [4])
    with w.under('for bx in T.thread_binding(1, thread="blockIdx.x")'):
        for line in lines:
            w.line(line)
    return w.program("by hand")


def test_wrong_and_stray_writes_show():
    program = program_of("A[1] = 7")
    assert program.difference(program.guarded()) == "A[1] is 0, not 7 (1 differ)"
    right = program.guarded(program.expected)
    assert program.difference(right) == ""
    right["B"].memory[-1] = 0
    assert "stray write" in program.difference(right)


def test_a_worker_outlives_a_crash_and_a_hang(monkeypatch):
    def misbehave(program, arch, launcher):
        if arch == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        while arch == "hang":
            pass
        return trial.Outcome("right")

    monkeypatch.setattr(trial, "judge", misbehave)
    with contextlib.closing(trial.Worker(seconds=0.3)) as worker:
        verdicts = [worker.judge(None, arch).verdict for arch in ("crash", "hang", "gfx942")]
    assert verdicts == ["internal error", "timeout", "right"]


def test_shrinking_keeps_only_what_matters():
    program = program_of("B[0] = 1", "for i in range(4):", "    B[i] = i", "    A[2] = A[2] + 9")
    small = shrink(program, lambda p: "A" in p.expected and p.expected["A"][2] > 0)
    assert small.body.splitlines()[1:] == ["    A[2] = 9"]
    assert list(small.arguments) == ["A"]


def test_the_command_prints_programs_and_a_tally(capsys):
    assert campaign.main(["--seeds", "2", "--arch", "gfx942", "--show"]) == 0
    printed = capsys.readouterr().out
    assert generate(2).text in printed
    assert printed.splitlines()[-1].split() == ["all", "1", "0", "0", "0", "0", "0", "0"]
