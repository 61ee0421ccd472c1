"""Call a function in a child process that has the private compiler's packages.

The child is this interpreter, with that folder ahead of this process's import path. So it has
the same memhammer, PyTorch and user's modules, and a TVM that could not be loaded here.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from memhammer._lock import compiler_lock
from memhammer._toolchain import SET_UP, compiler_timeout
from memhammer.errors import CompileError, SimulationError

_T = TypeVar("_T")
_IDLE_SECONDS = 60  # then it gives its memory back, as a server compiles mostly while it starts
_LINES_OF_A_CRASH = 12
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
_UNDERSTOOD = (CompileError, SimulationError, ValueError, TypeError, OSError)


class _Child:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.socket, theirs = socket.socketpair()
        self.stream = self.socket.makefile("rwb")
        self.log, self.logged = tempfile.TemporaryFile(), 0  # noqa: SIM115
        # Importing TileLang points TVM's variables at its own libraries.
        environment = {name: x for name, x in os.environ.items() if not name.startswith("TVM_")}
        environment["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # or TVM may first compile an add-on
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *self._path()],
                stdin=subprocess.DEVNULL,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                env=environment | {"MEMHAMMER_COMPILER": str(folder)},
                start_new_session=True,  # so that its linker can be stopped with it
            )

    def _path(self) -> list[str]:
        return [str(self.folder), *map(os.path.abspath, sys.path)]

    def ask(self, request: bytes, seconds: float) -> tuple[Any, Exception | None]:
        self.socket.settimeout(seconds)
        pickle.dump((self._path(), seconds, request), self.stream)
        self.stream.flush()
        return cast(tuple[Any, Exception | None], pickle.load(self.stream))

    def new_output(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        data = os.pread(self.log.fileno(), size - self.logged, self.logged)
        self.logged = size
        return data.decode(errors="replace")

    def stop(self, patience: float = 0) -> str:
        """Returns its last words."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        output = self.new_output()
        for file in (self.stream, self.socket, self.log):
            with contextlib.suppress(OSError):
                file.close()
        return "\n".join(output.splitlines()[-_LINES_OF_A_CRASH:])


_children: dict[tuple[int, Path], _Child] = {}  # by our process id, since a fork needs its own


def call(folder: Path, subject: str, function: Callable[..., _T], *args: Any) -> _T:
    """`function(*args)` in the child. `subject` names the work in errors."""
    try:
        request = pickle.dumps((function, args))
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise _unreachable(subject, error) from None
    seconds, place = compiler_timeout(), (os.getpid(), folder)
    with compiler_lock():
        is_old = place in _children
        child = _children.pop(place) if is_old else _Child(folder)
        if is_old and child.process.poll() is not None:  # it left, or was killed, while idle
            child.stop()
            return call(folder, subject, function, *args)
        try:
            result, fault = child.ask(request, seconds)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            hangs = isinstance(error, TimeoutError)
            last_words = child.stop(0 if hangs else 5)
            if is_old and child.process.returncode == 0:  # it left just as we asked
                return call(folder, subject, function, *args)
            status = -signal.SIGALRM if hangs else child.process.returncode
            raise _lost(subject, status, seconds, last_words) from None
        except BaseException:  # such as Ctrl-C: its answer must not reach the next caller
            child.stop()
            raise
        _children[place] = child
        sys.stderr.write(child.new_output())
    if isinstance(fault, pickle.UnpicklingError):
        raise _unreachable(subject, fault)
    if fault:
        raise fault
    return cast(_T, result)


@atexit.register
def stop_children() -> None:
    for place in [place for place in _children if place[0] == os.getpid()]:
        _children.pop(place).stop()


def _unreachable(subject: str, error: Exception) -> CompileError:
    return CompileError(
        f"{subject} cannot be handed to the compiler's process ({error})",
        "define the kernel and its configuration's classes at the top level of a module that can "
        "be imported, which the main script cannot",
    )


def _lost(subject: str, status: int, seconds: float, last_words: str) -> CompileError:
    fix = f"try again, which starts a new one; if it fails each time, run `{SET_UP}` again"
    if status == -signal.SIGALRM:
        fate = f"gave no answer in {seconds:g} s and was stopped"
        fix = "try again, which starts a new one, or raise MEMHAMMER_COMPILER_TIMEOUT"
    elif status < 0:
        fate = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    else:
        fate = f"exited with status {status}"
    return CompileError(f"on {subject}, the compiler's process {fate}", fix, source=last_words)


def serve() -> None:
    """The child's whole life. It ends when its parent does, or has not asked for a while."""
    with socket.socket(fileno=int(sys.argv[1])) as parent, parent.makefile("rwb") as stream:
        while True:
            parent.settimeout(_IDLE_SECONDS)
            try:
                sys.path[:], seconds, request = pickle.load(stream)
            except (EOFError, OSError):
                return
            parent.settimeout(None)
            signal.setitimer(signal.ITIMER_REAL, seconds)  # ends a hang that outlives the parent
            answer = _answer(request)
            sys.stdout.flush()
            pickle.dump(answer, stream)
            stream.flush()
            signal.setitimer(signal.ITIMER_REAL, 0)


def _answer(request: bytes) -> tuple[Any, Exception | None]:
    try:
        function, args = pickle.loads(request)
    except Exception as error:
        return None, pickle.UnpicklingError(repr(error))
    try:
        return function(*args), None
    except Exception as error:
        if type(error) in _UNDERSTOOD:  # the parent could not import TVM's own classes
            return None, error
        fix = f"run `{SET_UP}` again" if isinstance(error, ImportError) else ""
        cause = f"the compiler's process raised {error!r}"
        return None, CompileError(cause, fix, source=traceback.format_exc())
