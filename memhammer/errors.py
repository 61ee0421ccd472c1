"""The exceptions and the warning of our own. Bad arguments raise ValueError or TypeError."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable


class _Diagnostic(Exception):
    """What the compiler says about a program: where, why, and what to do about it."""

    def __init__(
        self,
        cause: str,
        fix: str = "",
        *,
        block: str | None = None,
        buffer: str | None = None,
        source: str = "",
    ) -> None:
        self.cause, self.fix, self.block, self.buffer = cause, fix, block, buffer
        self.source = source
        named = (("block", block), ("buffer", buffer))
        place = ", ".join(f"{kind} '{name}'" for kind, name in named if name)
        text = f"{place}: {cause}" if place else cause
        if fix:
            text += f". {fix[0].upper()}{fix[1:]}"
        super().__init__(f"{text}\n{source}" if source else text)


class CompileError(_Diagnostic):
    """A program that cannot be compiled."""


class CompileWarning(_Diagnostic, UserWarning):
    """A program that compiles, but to something many times slower or other than it seems to say."""


class SimulationError(Exception):
    """A fault that the simulator caught in a running kernel."""


def issue(found: Iterable[Warning]) -> None:
    """Warn at the line of the user's code that called us."""
    for warning in found:
        frame, level = inspect.currentframe(), 1
        while frame and str(frame.f_globals.get("__name__")).partition(".")[0] == "memhammer":
            frame, level = frame.f_back, level + 1
        warnings.warn(warning, stacklevel=level)
