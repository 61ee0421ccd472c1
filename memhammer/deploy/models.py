"""A model's attention layers, from its config.json and the command line."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_WITH_SINKS = ("flint", "gpt_oss", "granite_swa", "granitemoe_swa")


@dataclass(frozen=True)
class Model:
    """One shape of attention layer. Most models have only one."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    dtype: str = "float16"
    cache_dtype: str | None = None
    window: int = 0
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    bidirectional: bool = False  # some layers are not causal
    biased: bool = False  # a learned position bias is added to the scores

    def __str__(self) -> str:
        shape = f"{self.heads} heads and {self.kv_heads} kv heads of size {self.head_size}"
        options = {
            f"values of size {self.value_size}": self.value_size != self.head_size,
            f"a {self.cache_dtype} cache": self.cache_dtype,
            "a window": self.window,
            "softcap": self.softcap,
            "ALiBi": self.alibi,
            "sinks": self.sinks,
        }
        return ", ".join([shape, self.dtype, *(text for text, on in options.items() if on)])

    def split(self, ranks: int) -> Model:
        """What one of `ranks` GPUs sees. With fewer kv heads than GPUs, those are repeated."""
        if self.heads % ranks or (self.kv_heads % ranks and ranks % self.kv_heads):
            raise ValueError(
                f"{self.heads} heads and {self.kv_heads} kv heads cannot be split {ranks} ways"
            )
        return replace(self, heads=self.heads // ranks, kv_heads=max(self.kv_heads // ranks, 1))


def make_models(config: Path | None, chosen: Mapping[str, Any]) -> list[Model]:
    """Each shape of layer. `chosen` holds fields of `Model`, which override the file's."""
    models = []
    for layer in _read(config) if config else [{}]:
        known = layer | dict(chosen)
        for name in ("heads", "head_size"):
            if name not in known:
                source = f"{config} does not say" if config else "there is no config.json"
                raise ValueError(f"{source}: give --{name.replace('_', '-')}")
        defaults = {"kv_heads": known["heads"], "value_size": known["head_size"]}
        models.append(Model(**defaults | known))
    return list(dict.fromkeys(models))


def read_config(path: Path) -> dict[str, Any]:
    """The file as it stands. `make_models` has already refused a bad one."""
    return dict(json.loads(_file_of(path).read_bytes()))


def _file_of(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


def _read(path: Path) -> list[dict[str, Any]]:
    file = _file_of(path)
    try:
        outer = _completed(file)
        text = outer | {k: v for k, v in (outer.get("text_config") or {}).items() if v}
        layers: list[dict[str, Any]] = [{}, *(text.get("per_layer_config") or {}).values()]
        return [_attention_of(text | layer) for layer in layers]
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{file} is no model's config.json: {error}") from None


def _completed(file: Path) -> dict[str, Any]:
    """A file may leave out what its model's class has by default, even the head size."""
    config: dict[str, Any] = json.loads(file.read_bytes())
    if not config.get("model_type"):
        return config
    # Transformers may be absent or not know this model, and refuses files in many ways.
    with contextlib.suppress(Exception):
        from transformers import CONFIG_MAPPING

        whole = CONFIG_MAPPING[config["model_type"]].from_json_file(file)
        return config | dict(whole.to_dict())
    print(
        f"Transformers is absent or cannot read this '{config['model_type']}' configuration, so "
        "its defaults are unknown: check the shape below",
        file=sys.stderr,
    )
    return config


def _attention_of(config: Mapping[str, Any]) -> dict[str, Any]:
    def size(*names: str) -> int:
        """The first of these that is set, else 0."""
        for name in filter(config.get, names):
            if type(config[name]) is not int or config[name] < 0:
                raise ValueError(f"'{name}' is {config[name]!r}")
            return int(config[name])
        return 0

    heads = size("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
    width = size("hidden_size", "n_embd", "d_model", "dim")
    latent = size("qk_nope_head_dim") and size("qk_nope_head_dim") + size("qk_rope_head_dim")
    single = config.get("multi_query") and not config.get("new_decoder_architecture")
    dtype = config.get("dtype") or config.get("torch_dtype")
    found = {
        "heads": heads,
        "kv_heads": 1 if single else size("num_key_value_heads", "num_kv_heads"),
        "head_size": latent
        or size("head_dim", "d_kv", "kv_channels")
        or (heads and width // heads),
        "value_size": size("v_head_dim"),
        "dtype": dtype == "bfloat16" and dtype,  # else float16, as for a float32 model
        "window": config.get("use_sliding_window", True) and size("sliding_window"),
        "softcap": float(config.get("attn_logit_softcapping") or 0),
        "alibi": bool(config.get("alibi")) or config.get("model_type") in ("bloom", "mpt"),
        "sinks": config.get("model_type") in _WITH_SINKS,
        "bidirectional": bool(config.get("is_encoder_decoder") or config.get("is_causal") is False),
        "biased": bool(config.get("relative_attention_num_buckets")),
    }
    return {name: value for name, value in found.items() if value}
