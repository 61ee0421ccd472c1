"""See whether a function does more with PyTorch than to make empty tensors and views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

_MAKERS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These may copy, and count as views only where they did not.
_VIEWS = {
    *("__getitem__", "as_strided", "as_subclass", "contiguous", "detach", "expand", "flatten"),
    *("permute", "reshape", "squeeze", "to", "transpose", "unflatten", "unsqueeze", "view"),
}
_QUESTIONS = {
    *("__get__", "__len__", "data_ptr", "device", "dim", "element_size", "get_device", "is_conj"),
    *("is_contiguous", "is_floating_point", "is_neg", "numel", "size", "storage_offset", "stride"),
    "untyped_storage",
}


class Watcher(torch.overrides.TorchFunctionMode):
    """Whatever it does not know counts as work, which a replay would leave out."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_work = False
        self.made: list[torch.Tensor] = []  # held, so that no two of them get one address

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in _MAKERS:
            self.made.append(result)
        elif name in _VIEWS:
            self.saw_work |= not (args and storage_of(result) == storage_of(args[0]))
        elif name not in _QUESTIONS:
            self.saw_work = True
        return result


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
