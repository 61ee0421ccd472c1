"""Make an entry point's repeated calls cheap on the host."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from memhammer.runtime.replay import Replayer
from memhammer.tuning import tuned

Entry = TypeVar("Entry", bound=Callable[..., Any])
# os.environ.get takes a microsecond to find that a variable is not set.
_variable = vars(os.environ)["_data"].get


def replayed(entry: Entry, rough: str = "") -> Entry:
    """For an entry point that only checks arguments, makes empty tensors and calls programs.

    `rough` names a hint that may be rounded up to a power of two, so that it changes seldom.
    """
    replay = Replayer(entry).__call__
    at = [*inspect.signature(entry).parameters].index(rough) if rough else sys.maxsize

    @functools.wraps(entry)
    def call(*args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_eager():
            return entry(*args, **options)
        if len(args) > at:
            args = (*args[:at], _rounded(args[at]), *args[at + 1 :])
        elif rough in options:
            options[rough] = _rounded(options[rough])
        # All that the choice of kernels and the result depend on, besides the arguments.
        setting = tuned.generation(), _variable(b"MEMHAMMER_DECODE"), torch.is_grad_enabled()
        return replay(setting, args, options)

    return cast(Entry, call)


def _rounded(hint: Any) -> Any:
    return 1 << (hint - 1).bit_length() if type(hint) is int and hint > 0 else hint


def _is_eager() -> bool:
    return (
        torch.cuda.is_initialized()
        and not torch._C._len_torch_dispatch_stack()
        and not torch.cuda.is_current_stream_capturing()
    )
