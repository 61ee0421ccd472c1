"""When the attention kernels go through their PyTorch operators."""

from __future__ import annotations

from typing import Any

import torch


def is_traced(tensor: Any) -> bool:
    """Whether a call must go through its operator. Eager calls save the dispatcher's time."""
    return (
        torch.compiler.is_compiling()
        or (type(tensor) is not torch.Tensor and isinstance(tensor, torch.Tensor))
        or torch._C._len_torch_dispatch_stack() > 0
    )
