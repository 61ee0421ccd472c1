"""Serve PyTorch's `scaled_dot_product_attention`, whoever calls it.

The replacement is a kernel in PyTorch's dispatcher. So it also gets the calls of code that imported
the function earlier, of other threads, of a checkpoint's recomputation and of `torch.compile`.
"""

from __future__ import annotations

import logging
import threading
from collections import Counter
from typing import Any

import torch

import memhammer as mh
from memhammer.kernels._attention.checked_call import HALF_TYPES, LARGEST_HEAD
from memhammer.kernels._attention.entry_points.dense import attention
from memhammer.kernels._attention.entry_points.training import why_no_gradients
from memhammer.kernels._attention.scores.tracing import dtype_name

_OWN = torch.ops.aten.scaled_dot_product_attention.default
# The second pair is all that inference mode sees.
_DISPATCH_KEYS = ("AutogradCUDA", "AutogradCPU", "CUDA", "CPU")
_CACHE_TAG = "+memhammer"
_log = logging.getLogger("memhammer.sdpa")
_lock = threading.Lock()
_open: list[Replacement] = []
_installed: list[torch.library.Library] = []


class Replacement:
    """Counts the calls that we `served`, and by reason those that were `passed_on` to PyTorch."""

    def __init__(self) -> None:
        self.served = 0
        self.passed_on: Counter[str] = Counter()

    def close(self) -> None:
        """Once every replacement is closed, PyTorch serves all calls again."""
        with _lock:
            if self in _open:
                _open.remove(self)
                if not _open:
                    _uninstall()

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        lines = (f"{count} passed on to PyTorch: {why}" for why, count in self.passed_on.items())
        return "\n".join([f"{self.served} served by memhammer", *lines])


def replace_sdpa() -> Replacement:
    """From now on, `scaled_dot_product_attention` goes to `attention`, in the whole process.

    Use the result in a `with` statement, or leave it on. A call that we cannot serve goes to
    PyTorch's own, and the result says why.
    """
    with _lock:
        if not _open:
            _install()
        _open.append(Replacement())
        return _open[-1]


def _install() -> None:
    library = torch.library.Library("aten", "IMPL")
    for key in _DISPATCH_KEYS:
        library.impl(_OWN, _route, key)
    _installed.append(library)
    _OWN._dispatch_cache.clear()  # tracing remembers which kernel each key led to
    # Compiled graphs are stored under the calls that they make, and those look the same.
    if hasattr(torch.compiler.config, "cache_key_tag"):  # PyTorch 2.6 stores none by default
        torch.compiler.config.cache_key_tag += _CACHE_TAG


def _uninstall() -> None:
    _installed.pop()._destroy()
    _OWN._dispatch_cache.clear()
    if hasattr(config := torch.compiler.config, "cache_key_tag"):
        config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "")


def _route(*args: Any, **options: Any) -> Any:
    result = None
    if not (why := _obstacle(*args, **options)):
        try:
            result = _serve(*args, **options)
        except (ValueError, TypeError, mh.CompileError) as refusal:  # nothing has been written
            why = str(refusal)
    with _lock:
        for replacement in _open:
            replacement.served += not why
            replacement.passed_on.update([why] if why else [])
    if not why:
        return result
    _log.info("a call with the query %s goes to PyTorch: %s", list(args[0].shape), why)
    return _OWN._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **options)


def _obstacle(
    q: Any, k: Any, v: Any, mask: Any = None, _: float = 0.0, causal: bool = False, **options: Any
) -> str:
    """Under `torch.compile` our own checks come too late, so these cover what PyTorch accepts."""
    tensors = [x for x in (q, k, v, mask) if x is not None]
    fused = torch.backends.cuda
    if not (
        fused.flash_sdp_enabled() or fused.mem_efficient_sdp_enabled() or fused.cudnn_sdp_enabled()
    ):
        return "sdpa_kernel allows only the math back end"
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    if has_tangents or torch._C._are_functorch_transforms_active():
        return "torch.func or forward-mode differentiation is in use"
    if any(_is_foreign(x) for x in tensors):
        return "a tensor is of a subclass"
    if dtype_name(q.dtype) not in HALF_TYPES or not q.dtype == k.dtype == v.dtype:
        return f"the tensors are {' and '.join(sorted({dtype_name(x.dtype) for x in (q, k, v)}))}"
    if not 2 <= q.dim() == k.dim() == v.dim() <= 4 or (mask is not None and mask.dim() > q.dim()):
        return "the tensors do not all have 2, 3 or 4 dimensions"
    if any(x.numel() == 0 for x in tensors):
        return "a tensor is empty"
    if size := next((n for n in (q.shape[-1], v.shape[-1]) if n % 8 or n > LARGEST_HEAD), 0):
        return f"the head size {size} is not a multiple of 8 up to {LARGEST_HEAD}"
    if (
        k.shape[:-1] != v.shape[:-1]
        or q.shape[:-3] != k.shape[:-3]
        or q.shape[-3:-2] < k.shape[-3:-2]
    ):
        return "the batch or the heads are broadcast"
    if mask is not None and causal:
        return "both attn_mask and is_causal are given"
    if torch.is_grad_enabled() and mask is not None and mask.requires_grad:
        return "attn_mask needs a gradient"
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        if why := why_no_gradients(q, k, v):
            return f"gradients are needed, and {why}"
    if any(x.storage_offset() % 8 for x in (q, k, v)):
        return "a tensor does not start at a multiple of 16 bytes"
    try:
        mh.current_arch(q, "query")
    except (ValueError, mh.CompileError) as refusal:
        return str(refusal)
    return ""


def _is_foreign(x: torch.Tensor) -> bool:
    """Whether it has operators of its own, as a DTensor has. Those of `torch.compile` do not."""
    is_plain = type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return not (is_plain or type(x).__module__.startswith("torch._subclasses"))


def _serve(q: Any, k: Any, v: Any, *args: Any, **options: Any) -> Any:
    added = (None,) * (4 - q.dim())
    options.setdefault("enable_gqa", False)
    out: Any = attention(q[added], k[added], v[added], *args, **options)
    return out[(0,) * len(added)]
