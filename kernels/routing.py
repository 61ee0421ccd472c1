"""Choose the kernels that serve an attention call."""

from __future__ import annotations

from memhammer.kernels.call import Call
from memhammer.kernels.prefill import prefill


def attend(call: Call, decode: bool | None = None) -> None:
    prefill(call)
