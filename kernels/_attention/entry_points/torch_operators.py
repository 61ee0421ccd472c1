"""The attention kernels as PyTorch operators, which `torch.compile` can trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("memhammer", "FRAGMENT")


def register(name: str, parameters: str, run: Callable[..., None]) -> None:
    """Define `torch.ops.memhammer.<name>`, which returns nothing and writes into arguments."""
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    _LIBRARY.define(f"{name}({parameters}) -> ()", tags=tags)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"memhammer::{name}", lambda *args, **kwargs: None, lib=_LIBRARY)


def is_traced(tensor: Any) -> bool:
    """Whether a call must go through its operator. Eager calls save the dispatcher's time."""
    return (
        torch.compiler.is_compiling()
        or (type(tensor) is not torch.Tensor and isinstance(tensor, torch.Tensor))
        or torch._C._len_torch_dispatch_stack() > 0
    )
