"""Compile and run one program, and say how that went."""

import importlib
import multiprocessing
import resource
import signal
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import memhammer as mh
from memhammer.arch import AMD_FAMILIES, OLDER_FAMILIES

ARCHITECTURES = (*AMD_FAMILIES, "sm_80", "sm_90a", *OLDER_FAMILIES)
FAILURES = ("wrong", "internal error", "timeout")
VERDICTS = ("right", "warned", "refused", "no TVMScript", *FAILURES)  # "warned" is right too
_MOST_MEMORY = 6 << 30


class Outcome(NamedTuple):
    verdict: str
    cause: str = ""  # which stays the same while a program shrinks
    detail: str = ""


def judge(program, arch, launcher=None):
    try:
        func = program.func()
    except Exception as error:
        return Outcome("no TVMScript", "TVM's parser fails", str(error))
    guarded = program.guarded()
    try:
        with warnings.catch_warnings(record=True) as caught, mh.simulate(arch, launcher):
            warnings.simplefilter("always")
            mh.jit(lambda _: func)(arch)(*program.args(guarded))  # no binary, but for a launcher
    except mh.CompileError as error:
        return Outcome("refused", "CompileError", str(error).splitlines()[0])
    except mh.SimulationError as error:
        return Outcome("wrong", "SimulationError", str(error))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        return Outcome("internal error", type(error).__name__, f"{place}: {error}")
    if difference := program.difference(guarded):
        return Outcome("wrong", "result", difference)
    # By name, so that a release without the class can be tried too.
    warned = [str(x.message) for x in caught if x.category.__name__ == "CompileWarning"]
    return Outcome("warned", "CompileWarning", warned[0]) if warned else Outcome("right")


class Worker:
    """Judges programs in a child process, which is replaced when it crashes or hangs."""

    def __init__(self, seconds=None, launcher=None):
        self.seconds = seconds or (120 if launcher else 30)  # of CPU time, for each program
        self.launcher, self.process = launcher, None
        for module in ("memhammer.compiler", "memhammer.sim"):  # once, and not in each new child
            importlib.import_module(module)

    def judge(self, program, arch):
        if not self.process:
            self.pipe, theirs = multiprocessing.Pipe()
            fork = multiprocessing.get_context("fork")
            self.process = fork.Process(target=self._serve, args=[theirs], daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send((program, arch))
        answered = self.pipe.poll(10 * self.seconds)  # a deadlock uses no CPU time
        try:
            if answered:
                return self.pipe.recv()
        except EOFError:
            self.process.join()
        status = self.process.exitcode
        self.close()
        if not answered or status == -signal.SIGPROF:
            return Outcome("timeout", "time", f"more than {self.seconds} s")
        return Outcome("internal error", "crash", f"exit status {status}")

    def close(self):
        if self.process:
            self.process.kill()
            self.process.join()
            self.process = None

    def _serve(self, pipe):
        self.pipe.close()
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
        while True:
            program, arch = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, self.seconds)  # ends the process, even inside C
            pipe.send(judge(program, arch, self.launcher))
