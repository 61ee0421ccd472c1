"""Serve as an attention implementation of Hugging Face Transformers."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from memhammer.kernels._attention.entry_points.dense import attention

# What some models pass that would change the result. The rest of what they pass (the window,
# positions, the bounds of packed sequences) is already in the mask.
_UNSUPPORTED = ("block_indices", "cache", "head_mask", "indices", "output_attentions")
# Transformers takes a name that holds one of these for that implementation, and acts on it.
_RESERVED = ("flash", "flex_attention", "sdpa")
_FORMS: dict[type, str | None] = {}


def register_with_transformers(name: str = "memhammer") -> str:
    """Let models be loaded with `attn_implementation=name`. Returns the name."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            "this needs Transformers: pip install 'transformers>=5'", name="transformers"
        ) from error
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"'name' must be a plain word such as 'memhammer', not {name!r}")
    if (
        name == "eager"
        or AttentionInterface().get(name, attend_for_transformers) is not attend_for_transformers
    ):
        raise ValueError(f"Transformers already has an attention implementation named '{name}'")
    if word := next((word for word in _RESERVED if word in name), None):
        raise ValueError(f"Transformers would take '{name}' for its own '{word}' attention")
    AttentionInterface.register(name, attend_for_transformers)
    # Without a mask function of its own, an implementation is never told about padding.
    AttentionMaskInterface.register(name, _mask)
    return name


def _mask(*args: Any, **options: Any) -> Any:
    """The mask in the form that this model's code was written for."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    config = options.get("config")
    form = _mask_form(type(config))
    if form is None:
        raise ValueError(
            f"the model of {type(config).__name__} has attention code of its own, which memhammer "
            "cannot replace: load it with attn_implementation='eager'"
        )
    if form == "sdpa":
        return sdpa_mask(*args, **options)
    options["allow_is_bidirectional_skip"] = False
    return eager_mask(*args, **options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _mask_form(config_class: type) -> str | None:
    """Transformers lets any model load with any registered name, and checks nothing.

    SDPA's masks are boolean, or left out where `is_causal` says it all. A model that was not
    written for that would add them to its scores, or see the future.
    """
    if config_class not in _FORMS:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

        models = [m for m in _subclasses(PreTrainedModel) if m.config_class is config_class]
        if not models and config_class in MODEL_FOR_CAUSAL_LM_MAPPING:  # it borrows another's code
            models = [MODEL_FOR_CAUSAL_LM_MAPPING[config_class]]
        _FORMS[config_class] = _form_for(models)
    return _FORMS[config_class]


def _form_for(models: list[Any]) -> str | None:
    if not models:  # a part of a larger model; eager's masks suit any
        return "eager"
    if not any(m._supports_attention_backend or m._can_set_attn_implementation() for m in models):
        return None
    fused = (
        m._supports_sdpa or (m._supports_attention_backend and m._supports_flash_attn)
        for m in models
    )
    return "sdpa" if any(fused) else "eager"


def _subclasses(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _subclasses(child)


def attend_for_transformers(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, length, size], and returns [batch, length, heads, size]."""
    for option in _UNSUPPORTED:
        if others.get(option) is not None and others[option] is not False:
            raise ValueError(f"memhammer's attention does not support '{option}'")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds causality too, and a lone query comes after all its keys.
    causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    if mask is not None and mask.is_floating_point() and query.shape[2] > 1:
        # Eager's masks hide a key by the lowest float, and only -inf lets its tile be skipped.
        mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)
    dtype = _working_type(query, value, getattr(module, "training", False))
    out = attention(
        query.to(dtype).expand(max(len(query), len(key)), -1, -1, -1),
        key.to(dtype),
        value.to(dtype),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=causal,
        scale=scaling,
        enable_gqa=True,
        softcap=softcap,
        sinks=sinks if s_aux is None else s_aux,
    )
    assert isinstance(out, torch.Tensor)  # no log-sum-exp was asked for
    return out.transpose(1, 2).contiguous().to(value.dtype), None


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _working_type(query: torch.Tensor, value: torch.Tensor, training: bool) -> torch.dtype:
    if not query.is_meta and torch.is_autocast_enabled(query.device.type):
        return torch.get_autocast_dtype(query.device.type)
    if value.dtype != torch.float32:
        return value.dtype
    # Nobody scales a float32 model's loss, so its gradients would vanish in float16.
    dtype = (
        torch.bfloat16 if training or query.requires_grad or value.requires_grad else torch.float16
    )
    warnings.warn(
        f"memhammer rounds this float32 model's queries, keys and values to {dtype}; "
        "load it with dtype=torch.bfloat16 or torch.float16 to avoid the copies",
        stacklevel=1,
    )
    return dtype
