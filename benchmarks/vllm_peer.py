"""vLLM's Triton attention, from an installed vLLM or from a folder that holds two of its files."""

from __future__ import annotations

import enum
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

_PACKAGE = "vllm.v1.attention.ops"
_MODULES = ("triton_attention_helpers", "triton_unified_attention")  # in order of import
_SEGMENTS = 16  # of split-KV, and the workgroups that it aims at, as vLLM's back end sets them
_WORKGROUPS = 128


def is_installed() -> bool:
    return importlib.util.find_spec("vllm") is not None


def sources_in(folder: Path) -> list[Path]:
    found = [next(folder.rglob(f"{name}.py"), None) for name in _MODULES]
    if None in found:
        raise ValueError(f"{folder} must hold vLLM's {_MODULES[0]}.py and {_MODULES[1]}.py")
    return [path for path in found if path]


def _stand_in_for_the_rest_of_vllm() -> None:
    import torch

    vllm = mock.MagicMock()
    vllm.envs.VLLM_BATCH_INVARIANT = False
    platform = vllm.platforms.current_platform
    platform.fp8_dtype = lambda: torch.float8_e4m3fn
    platform.is_rocm = platform.is_xpu = platform.is_device_capability_family = lambda *_: False
    vllm.triton_utils.triton = importlib.import_module("triton")
    vllm.triton_utils.tl = importlib.import_module("triton.language")
    modes = ["NONE", "FP8_PER_TENSOR", *(f"{t}_PER_TOKEN_HEAD" for t in ("INT8", "FP8", "INT4"))]
    quant_mode = enum.IntEnum("KVQuantMode", modes, start=0)  # type: ignore[misc]
    vllm.v1.kv_cache_interface.KVQuantMode = quant_mode
    sys.modules["vllm"] = vllm
    for name in ("envs", "logger", "platforms", "triton_utils", "v1.kv_cache_interface"):
        sys.modules[f"vllm.{name}"] = functools.reduce(getattr, name.split("."), vllm)


@functools.cache
def unified_attention(folder: Path | None) -> Callable[..., None]:
    if folder:
        _stand_in_for_the_rest_of_vllm()
        for path in sources_in(folder):
            spec = importlib.util.spec_from_file_location(f"{_PACKAGE}.{path.stem}", path)
            assert spec and spec.loader
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[spec.name])
    module = importlib.import_module(f"{_PACKAGE}.{_MODULES[-1]}")
    function: Callable[..., None] = module.unified_attention
    return function


def split_options(q: Any, kv_heads: int, forced: bool) -> dict[str, Any]:
    """The arguments that open vLLM's 3D path: where its back end would take it, or always."""
    import torch

    _, heads, size = q.shape
    rows = (_WORKGROUPS, heads, _SEGMENTS)
    return {
        "seq_threshold_3D": sys.maxsize if forced else _WORKGROUPS // kv_heads,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": torch.empty(*rows, 1 << (size - 1).bit_length(), device=q.device),
        "softmax_segm_max": torch.empty(rows, device=q.device),
        "softmax_segm_expsum": torch.empty(rows, device=q.device),
    }
