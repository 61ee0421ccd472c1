"""`device_print`, for use inside a kernel."""

from __future__ import annotations

from typing import Any

from tvm import tirx

from memhammer.ir.probes import PRINT


def device_print(text: str, *values: Any) -> Any:
    """A statement of TVMScript that prints `text.format(*values)`, in the simulator only."""
    if not isinstance(text, str):
        raise TypeError('device_print takes a format first, as in device_print("x = {}", x)')
    return tirx.call_extern("int32", PRINT, text, *values)
