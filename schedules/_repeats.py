"""Make an entry point's repeated calls cheap on the host."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from memhammer.runtime.replay import Replayer
from memhammer.schedules import tuned

Entry = TypeVar("Entry", bound=Callable[..., Any])
# os.environ.get takes a microsecond to find that a variable is not set.
_variable = vars(os.environ)["_data"].get


def replayed(entry: Entry) -> Entry:
    """For an entry point that only checks arguments, makes empty tensors and calls programs."""
    replayer = Replayer(entry)

    @functools.wraps(entry)
    def call(*args: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_eager():
            return entry(*args, **options)
        # All that the choice of kernels and the result depend on, besides the arguments.
        setting = tuned.generation(), _variable(b"MEMHAMMER_DECODE"), torch.is_grad_enabled()
        return replayer(setting, args, options)

    return cast(Entry, call)


def _is_eager() -> bool:
    return (
        torch.cuda.is_initialized()
        and not torch._C._len_torch_dispatch_stack()
        and not torch.cuda.is_current_stream_capturing()
    )
